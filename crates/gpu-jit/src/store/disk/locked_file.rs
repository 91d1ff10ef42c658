//! A database's file and its log's index, locked at the bytes that SQLite's `unix` locks.
//!
//! The protocol is that of <https://sqlite.org/lockingv3.html> and <https://sqlite.org/walformat.html>.
//! Other processes rely on it, whichever release or SQLite they run.

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rusqlite::ffi::*;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use crate::fork::OwnFile;
use crate::store::byte_locks::{self, Bytes, Hold};

/// A writer holds this byte to keep new readers out. A reader holds it briefly as it starts.
const PENDING: Bytes = (0x4000_0000, 1);
/// The connection that intends to write holds this byte.
const RESERVED: Bytes = (PENDING.0 + 1, 1);
/// Readers share it, and a writer needs it alone.
const SHARED: Bytes = (PENDING.0 + 2, 510);
const ALL: Bytes = (0, 0);
/// The first of the index's eight locks.
const INDEX_LOCKS: i64 = 120;
/// All who use the index share it. Whoever finds it free starts the index afresh.
const IN_USE: Bytes = (128, 1);

/// The error is one of SQLite's codes.
pub(super) type Status<T = ()> = Result<T, c_int>;

pub(super) struct LockedFile {
    pub file: OwnFile,
    pub is_read_only: bool,
    path: PathBuf,
    level: c_int,
    index: Option<Index>,
}

struct Index {
    file: OwnFile,
    is_read_only: bool,
    is_joined: bool,
    /// For each region, a mapping from the file's start to the region's end.
    mappings: Vec<(*mut c_void, usize)>,
}

/// Opens or creates a file, and tells whether it could be opened only for reading.
fn open(path: &Path, mode: u32) -> io::Result<(OwnFile, bool)> {
    let mut options = File::options();
    options.read(true).mode(mode).custom_flags(libc::O_NOFOLLOW);
    match OwnFile::open(options.clone().write(true).create(true), path) {
        Ok(file) => Ok((file, false)),
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::EACCES | libc::EPERM | libc::EROFS)) =>
        {
            Ok((OwnFile::open(&options, path)?, true))
        }
        Err(error) => Err(error),
    }
}

fn set(file: &File, hold: Hold, bytes: Bytes) -> Status {
    match byte_locks::try_set(file, hold, bytes) {
        Ok(true) => Ok(()),
        Ok(false) => Err(SQLITE_BUSY),
        Err(_) => Err(SQLITE_IOERR_LOCK),
    }
}

impl LockedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (file, is_read_only) = open(path, 0o644)?;
        Ok(Self { file, is_read_only, path: path.into(), level: SQLITE_LOCK_NONE, index: None })
    }

    /// If the file ends first, the rest of `buffer` is left as it is.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Status {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.file.read_at(&mut buffer[filled..], offset + filled as u64) {
                Ok(0) => return Err(SQLITE_IOERR_SHORT_READ),
                Ok(length) => filled += length,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return Err(SQLITE_IOERR_READ),
            }
        }
        Ok(())
    }

    pub fn lock(&mut self, level: c_int) -> Status {
        match level {
            _ if level <= self.level => return Ok(()),
            SQLITE_LOCK_SHARED => {
                set(&self.file, Hold::Shared, PENDING)?;
                set(&self.file, Hold::Shared, SHARED).and(set(&self.file, Hold::Free, PENDING))?;
            }
            SQLITE_LOCK_RESERVED => set(&self.file, Hold::Exclusive, RESERVED)?,
            _ => {
                if self.level == SQLITE_LOCK_RESERVED {
                    set(&self.file, Hold::Exclusive, PENDING)?;
                    self.level = SQLITE_LOCK_PENDING;
                }
                set(&self.file, Hold::Exclusive, SHARED)?;
            }
        }
        self.level = level;
        Ok(())
    }

    pub fn unlock(&mut self, level: c_int) -> Status {
        match level {
            _ if level >= self.level => return Ok(()),
            SQLITE_LOCK_SHARED => {
                set(&self.file, Hold::Shared, SHARED)?;
                set(&self.file, Hold::Free, (PENDING.0, 2))?;
            }
            _ => set(&self.file, Hold::Free, ALL)?,
        }
        self.level = level;
        Ok(())
    }

    pub fn is_reserved(&self) -> Status<bool> {
        let other =
            byte_locks::held(&self.file, RESERVED).or(Err(SQLITE_IOERR_CHECKRESERVEDLOCK))?;
        Ok(self.level > SQLITE_LOCK_SHARED || other != Hold::Free)
    }

    pub fn has_moved(&self) -> bool {
        let [named, own] = [fs::metadata(&self.path), self.file.metadata()];
        !named.is_ok_and(|named| own.is_ok_and(|own| named.ino() == own.ino()))
    }

    fn index_path(&self) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        path.push("-shm");
        path.into()
    }

    /// Whoever can write the database must be able to write its index.
    fn open_index(&self) -> io::Result<Index> {
        let database = self.file.metadata()?;
        let (file, is_read_only) = open(&self.index_path(), database.mode() & 0o777)?;
        if file.metadata()?.len() == 0 {
            let _ = file.set_permissions(database.permissions());
        }
        if rustix::process::geteuid().is_root() {
            let _ = std::os::unix::fs::fchown(&*file, Some(database.uid()), Some(database.gid()));
        }
        Ok(Index { file, is_read_only, is_joined: false, mappings: Vec::new() })
    }

    /// Sets `address` to a region of the index, unless it is not there and is not to be made.
    pub fn map_index(
        &mut self,
        region: usize,
        size: usize,
        extends: bool,
        address: &mut *mut c_void,
    ) -> Status {
        let index = match self.index.take() {
            Some(index) => index,
            None => self.open_index().or(Err(SQLITE_CANTOPEN))?,
        };
        let index = self.index.insert(index);
        index.join()?;
        while index.mappings.len() <= region && index.map_next(size, extends)? {}
        if let Some((start, _)) = index.mappings.get(region) {
            *address = start.wrapping_byte_add(region * size);
        }
        if index.is_read_only { Err(SQLITE_READONLY) } else { Ok(()) }
    }

    pub fn lock_index(&self, first: i64, count: i64, flags: c_int) -> Status {
        let hold = match (flags & SQLITE_SHM_UNLOCK, flags & SQLITE_SHM_SHARED) {
            (0, 0) => Hold::Exclusive,
            (0, _) => Hold::Shared,
            _ => Hold::Free,
        };
        let index = self.index.as_ref().ok_or(SQLITE_IOERR_SHMLOCK)?;
        set(&index.file, hold, (INDEX_LOCKS + first, count))
    }

    pub fn close_index(&mut self, deletes: bool) {
        if self.index.is_some() && deletes {
            let _ = fs::remove_file(self.index_path());
        }
        self.index = None;
    }
}

impl Index {
    fn join(&mut self) -> Status {
        if self.is_joined {
            return Ok(());
        }
        match byte_locks::held(&self.file, IN_USE).or(Err(SQLITE_IOERR_LOCK))? {
            Hold::Free if self.is_read_only => return Err(SQLITE_READONLY_CANTINIT),
            Hold::Free => {
                set(&self.file, Hold::Exclusive, IN_USE)?;
                if self.file.set_len(0).is_err() {
                    return set(&self.file, Hold::Free, IN_USE).and(Err(SQLITE_IOERR_SHMOPEN));
                }
            }
            // Its holder may die before it has emptied the index.
            Hold::Exclusive => return Err(SQLITE_BUSY),
            Hold::Shared => {}
        }
        set(&self.file, Hold::Shared, IN_USE).map(|()| self.is_joined = true)
    }

    /// Tells whether there was another region to map.
    fn map_next(&mut self, size: usize, extends: bool) -> Status<bool> {
        const BLOCK: u64 = 4096;
        let end = (self.mappings.len() + 1) * size;
        let length = self.file.metadata().or(Err(SQLITE_IOERR_SHMSIZE))?.len();
        if length < end as u64 && !extends {
            return Ok(false);
        }
        // Each block is written, since a hole that a full disk cannot fill would be a SIGBUS.
        for block in length / BLOCK..end as u64 / BLOCK {
            let last_byte = (block + 1) * BLOCK - 1;
            self.file.write_all_at(&[0], last_byte).or(Err(SQLITE_IOERR_SHMSIZE))?;
        }
        let writing = if self.is_read_only { ProtFlags::empty() } else { ProtFlags::WRITE };
        let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | writing);
        // SAFETY: it is a new mapping, which only SQLite touches, under the index's locks.
        let start = unsafe { mmap(anywhere, end, access, MapFlags::SHARED, &*self.file, 0) }
            .or(Err(SQLITE_IOERR_SHMMAP))?;
        self.mappings.push((start, end));
        // SAFETY: no child uses the mapping. Its copy would keep the file's locks alive.
        let _ = unsafe { madvise(start, end, Advice::LinuxDontFork) };
        Ok(true)
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        for (start, length) in self.mappings.drain(..) {
            // SAFETY: it is our mapping, and SQLite has given up its addresses.
            let _ = unsafe { munmap(start, length) };
        }
        let _ = set(&self.file, Hold::Free, ALL);
    }
}
