//! An SQLite VFS whose file locks belong to the connection, and not to the process.
//!
//! SQLite's own VFS, `unix`, takes POSIX locks, which belong to the process. Two copies of SQLite
//! in one process, as in two extension modules, do not see each other's locks, and one that closes
//! the file drops the other's too. So the database and its log's index go through `LockedFile`,
//! which locks the same bytes by open file description. Journals and logs have no locks, and are
//! left to SQLite.
//!
//! The simpler ways do not work. The locks of `unix-dotfile` and `unix-flock` are invisible to a
//! process that takes POSIX locks, and those two have no write-ahead log. Replacing `fcntl` through
//! `xSetSystemCall` would also affect the application's own databases, and `unix` takes a lock
//! through one descriptor and releases it through another, which only POSIX locks allow.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{Ordering, fence};

use rusqlite::ffi::*;

use super::locked_file::{LockedFile, Status};

const NAME: &CStr = c"gpu-jit";
const UNIX: &CStr = c"unix";

/// The name of our VFS, which the first call registers.
pub(super) fn name() -> &'static CStr {
    static REGISTERED: OnceLock<()> = OnceLock::new();
    // SAFETY: SQLite on Linux has `unix`, whose files are larger than a `Handle`. The copy is leaked.
    REGISTERED.get_or_init(|| unsafe {
        if let Some(unix) = sqlite3_vfs_find(UNIX.as_ptr()).as_ref() {
            let ours = sqlite3_vfs { zName: NAME.as_ptr(), xOpen: Some(open), ..*unix };
            sqlite3_vfs_register(Box::leak(Box::new(ours)), 0);
        }
    });
    NAME
}

#[repr(C)]
struct Handle {
    base: sqlite3_file,
    file: *mut LockedFile,
}

/// Runs `work` on the file behind a handle.
///
/// # Safety
/// `open` made the handle, and it is not closed. SQLite uses it on one thread at a time.
unsafe fn with(handle: *mut sqlite3_file, work: impl FnOnce(&mut LockedFile) -> Status) -> c_int {
    // SAFETY: the caller ensures that `open` made the handle, so `file` is a live box, and that no
    // other thread is using it.
    work(unsafe { &mut *(*handle.cast::<Handle>()).file }).err().unwrap_or(SQLITE_OK)
}

unsafe extern "C" fn open(
    _: *mut sqlite3_vfs,
    name: *const c_char,
    handle: *mut sqlite3_file,
    flags: c_int,
    granted: *mut c_int,
) -> c_int {
    // SAFETY: SQLite passes a C string, room for a file of `unix`, and null or room for the flags.
    unsafe {
        if flags & SQLITE_OPEN_MAIN_DB == 0 || name.is_null() {
            let unix = sqlite3_vfs_find(UNIX.as_ptr());
            let open = |it: unsafe extern "C" fn(_, _, _, _, _) -> _| {
                it(unix, name, handle, flags, granted)
            };
            return (*unix).xOpen.map_or(SQLITE_CANTOPEN, open);
        }
        (*handle).pMethods = std::ptr::null();
        let Ok(file) =
            LockedFile::open(OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).as_ref())
        else {
            return SQLITE_CANTOPEN;
        };
        if let Some(granted) = granted.as_mut() {
            let writing = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE;
            *granted =
                if file.is_read_only { flags & !writing | SQLITE_OPEN_READONLY } else { flags };
        }
        let base = sqlite3_file { pMethods: &METHODS };
        handle.cast::<Handle>().write(Handle { base, file: Box::into_raw(Box::new(file)) });
    }
    SQLITE_OK
}

/// Defines methods whose bodies get the `LockedFile` and give a `Status`.
macro_rules! methods {
    ($(fn $name:ident($file:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name(handle: *mut sqlite3_file $(, $argument: $type)*) -> c_int {
            // SAFETY: SQLite passes an open handle, and pointers that are valid as sqlite3.h says.
            unsafe { with(handle, |$file| $body) }
        }
    )*};
}

methods! {
    fn read(file, buffer: *mut c_void, length: c_int, offset: i64) {
        // SQLite wants zeros past the file's end, and the buffer may be uninitialised.
        buffer.cast::<u8>().write_bytes(0, length as usize);
        let buffer = std::slice::from_raw_parts_mut(buffer.cast(), length as usize);
        file.read(buffer, offset as u64)
    }
    fn write(file, buffer: *const c_void, length: c_int, offset: i64) {
        let buffer = std::slice::from_raw_parts(buffer.cast(), length as usize);
        file.file.write_all_at(buffer, offset as u64).map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => SQLITE_FULL,
            _ => SQLITE_IOERR_WRITE,
        })
    }
    fn truncate(file, size: i64) {
        file.file.set_len(size as u64).or(Err(SQLITE_IOERR_TRUNCATE))
    }
    fn sync(file, _flags: c_int) {
        file.file.sync_all().or(Err(SQLITE_IOERR_FSYNC))
    }
    fn size(file, size: *mut i64) {
        file.file.metadata().map(|it| *size = it.len() as i64).or(Err(SQLITE_IOERR_FSTAT))
    }
    fn lock(file, level: c_int) {
        file.lock(level)
    }
    fn unlock(file, level: c_int) {
        file.unlock(level)
    }
    fn check_reserved(file, answer: *mut c_int) {
        file.is_reserved().map(|it| *answer = it.into())
    }
    fn control(file, operation: c_int, argument: *mut c_void) {
        // Without this answer, closing a deleted database would delete its successor's log.
        if operation != SQLITE_FCNTL_HAS_MOVED {
            return Err(SQLITE_NOTFOUND);
        }
        *argument.cast::<c_int>() = file.has_moved().into();
        Ok(())
    }
    fn map_index(file, region: c_int, size: c_int, extends: c_int, address: *mut *mut c_void) {
        *address = std::ptr::null_mut();
        file.map_index(region as usize, size as usize, extends != 0, &mut *address)
    }
    fn lock_index(file, first: c_int, count: c_int, flags: c_int) {
        file.lock_index(first.into(), count.into(), flags)
    }
    fn unmap_index(file, deletes: c_int) {
        file.close_index(deletes != 0);
        Ok(())
    }
}

unsafe extern "C" fn close(handle: *mut sqlite3_file) -> c_int {
    // SAFETY: `open` boxed it, and SQLite closes a handle once.
    drop(unsafe { Box::from_raw((*handle.cast::<Handle>()).file) });
    SQLITE_OK
}

extern "C" fn sector_size(_: *mut sqlite3_file) -> c_int {
    4096
}

extern "C" fn characteristics(_: *mut sqlite3_file) -> c_int {
    SQLITE_IOCAP_POWERSAFE_OVERWRITE
}

extern "C" fn barrier(_: *mut sqlite3_file) {
    fence(Ordering::SeqCst);
}

static METHODS: sqlite3_io_methods = sqlite3_io_methods {
    iVersion: 2,
    xClose: Some(close),
    xRead: Some(read),
    xWrite: Some(write),
    xTruncate: Some(truncate),
    xSync: Some(sync),
    xFileSize: Some(size),
    xLock: Some(lock),
    xUnlock: Some(unlock),
    xCheckReservedLock: Some(check_reserved),
    xFileControl: Some(control),
    xSectorSize: Some(sector_size),
    xDeviceCharacteristics: Some(characteristics),
    xShmMap: Some(map_index),
    xShmLock: Some(lock_index),
    xShmBarrier: Some(barrier),
    xShmUnmap: Some(unmap_index),
    xFetch: None,
    xUnfetch: None,
};

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rusqlite::{Connection, OpenFlags};

    use super::*;

    /// The first release uses `unix`, whose locks conflict with ours in one process as in two.
    #[test]
    fn its_locks_and_sqlites_own_exclude_each_other() -> rusqlite::Result<()> {
        for journal in ["wal", "delete"] {
            for pair in [[name(), UNIX], [UNIX, name()], [name(), name()]] {
                let folder = tempfile::tempdir().unwrap();
                let [first, second] = pair.map(|vfs| {
                    let path = folder.path().join("db");
                    let it = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), vfs);
                    it.inspect(|it| it.busy_timeout(Duration::ZERO).unwrap()).unwrap()
                });
                let works = |it: &Connection, sql: &str| match it.execute_batch(sql) {
                    Err(error) if error.to_string().contains("locked") => false,
                    result => result.map(|()| true).unwrap(),
                };
                let count =
                    |it: &Connection| it.query_row("SELECT count(*) FROM t", [], |it| it.get(0));
                first.execute_batch(&format!(
                    "PRAGMA journal_mode = {journal}; CREATE TABLE t (x)"
                ))?;
                assert!(works(&first, "BEGIN; INSERT INTO t VALUES (1)"));
                assert!(!works(&second, "BEGIN IMMEDIATE"));
                // Only with a log can a writer commit while another reads, which then sees nothing.
                assert!(works(&second, "BEGIN") && count(&second) == Ok(0));
                assert_eq!((works(&first, "COMMIT"), count(&second)?), (journal == "wal", 0));
                assert!(works(&second, "COMMIT"));
                if journal == "delete" {
                    assert!(!works(&second, "SELECT * FROM t") && works(&first, "COMMIT"));
                }
                drop(first);
                assert_eq!(folder.path().join("db-wal").exists(), journal == "wal");
                assert_eq!(count(&second)?, 1);
            }
        }
        Ok(())
    }
}
