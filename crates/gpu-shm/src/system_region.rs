//! POSIX shared memory.
#![forbid(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use gpu_core::internal::support::report;
use gpu_core::{Error, Result, fail};
use rustix::fs::{Mode, fchmod, fstat};
use rustix::io::Errno;
use rustix::shm::{self, OFlags};

use crate::host_memory::{Mapping, check_size, reserve};
use crate::registry::{Listed, check_name};
use crate::slot::Ledger;
use crate::view::{Backing, Memory};
use crate::{RegionView, os_error};

/// Host memory that Triton, or any process, attaches to by a key such as `/inputs`.
///
/// Dropping the region that created the key removes it; those who have attached keep the memory.
/// A killed owner leaves the key in `/dev/shm`. If another process truncates the file there, the
/// next access raises `SIGBUS`. [`FdRegion`](crate::FdRegion) has neither fault.
///
/// ```
/// use gpu_shm::SystemRegion;
///
/// let key = format!("/outputs-{}", std::process::id());
/// let region = SystemRegion::create_new("outputs", &key, 4096)?;
/// region.write(0, &[&[1u16, 2, 3]])?;
///
/// // In any process of this user: 4 bytes from offset 2 on.
/// let part = SystemRegion::open("outputs", &key, 2, 4)?;
/// assert_eq!(part.read::<u16, _>(0, 2)?.to_vec(), [2, 3]);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct SystemRegion {
    pub(crate) view: RegionView,
    /// Where the mapping starts in the file.
    pub(crate) mapped_from: usize,
    listed: Listed,
    key: String,
    ownership: Option<Ownership>,
}

crate::derefs_to_view!(SystemRegion);

/// Options for creating a [`SystemRegion`].
///
/// ```
/// use std::os::unix::fs::PermissionsExt;
///
/// let key = format!("/for-the-group-{}", std::process::id());
/// let _region = gpu_shm::SystemRegion::builder().mode(0o660).create("inputs", &key, 4096)?;
/// let file = std::fs::metadata(format!("/dev/shm{key}"))?;
/// assert_eq!(file.permissions().mode() & 0o777, 0o660);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SystemRegionBuilder {
    mode: u32,
    create_new: bool,
}

impl SystemRegionBuilder {
    /// Sets the new key's permission bits, whatever the umask. The default is `0o600`; a server that
    /// runs as another user needs more.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }

    /// Sets whether an existing key is an error. By default it is attached to.
    pub fn create_new(self, create_new: bool) -> Self {
        Self { create_new, ..self }
    }

    /// Creates the region as [`SystemRegion::create`] does, with these options.
    pub fn create(self, name: &str, key: &str, size: usize) -> Result<SystemRegion> {
        check_name(name)?;
        check_size(size)?;
        let private = Mode::RUSR | Mode::WUSR;
        let created = match shm::open(key, OFlags::CREATE | OFlags::EXCL | OFlags::RDWR, private) {
            Ok(file) => Ownership::new(key, &file).and_then(|ownership| {
                reserve(file.as_fd(), 0, size)?;
                fchmod(&file, Mode::from_raw_mode(self.mode & 0o777)).map_err(os_error)?;
                SystemRegion::map(name, key, &file, (0, size), Some(ownership))
            }),
            Err(Errno::EXIST) if !self.create_new => open(key).and_then(|file| {
                // Anyone can create a key, and would then read what we write.
                if fstat(&file).map_err(os_error)?.st_uid != rustix::process::geteuid().as_raw() {
                    fail!(
                        PermissionDenied,
                        "it exists and is another user's; attach to it if that is meant"
                    );
                }
                SystemRegion::map(name, key, &file, (0, size), None)
            }),
            Err(errno) => Err(key_error(errno)),
        };
        created.map_err(|error| error.context(format!("creating the shared memory {key:?}")))
    }
}

fn key_error(errno: Errno) -> Error {
    match errno {
        Errno::INVAL | Errno::NAMETOOLONG => Error::new(
            gpu_core::ErrorKind::InvalidInput,
            "a key is a `/` and up to 255 bytes with no other `/`",
        ),
        _ => os_error(errno),
    }
}

fn open(key: &str) -> Result<OwnedFd> {
    shm::open(key, OFlags::RDWR, Mode::empty()).map_err(key_error)
}

impl SystemRegion {
    /// Creates a region of `size` zero bytes that only this user can open. If this user has the key
    /// already, it attaches to that, as tritonclient does, and does not own it.
    ///
    /// # Errors
    /// `Io` if `/dev/shm` has no room; `OutOfBounds` if the existing region is smaller;
    /// `InvalidInput` unless the name is 1 to 255 of `A-Za-z0-9_-.~:`.
    #[doc(alias = "create_shared_memory_region")]
    pub fn create(name: &str, key: &str, size: usize) -> Result<Self> {
        Self::builder().create(name, key, size)
    }

    /// Creates a region as [`create`](Self::create) does, but fails with `AlreadyExists` if the key exists.
    #[doc(alias = "create_only")]
    pub fn create_new(name: &str, key: &str, size: usize) -> Result<Self> {
        Self::builder().create_new(true).create(name, key, size)
    }

    /// A builder for a region with other options than those of [`create`](Self::create).
    pub fn builder() -> SystemRegionBuilder {
        SystemRegionBuilder { mode: 0o600, create_new: false }
    }

    /// Maps `size` bytes at any `offset` of an existing region.
    ///
    /// # Errors
    /// `NotFound` for no such key; `OutOfBounds` past its end.
    #[doc(alias = "attach")]
    pub fn open(name: &str, key: &str, offset: usize, size: usize) -> Result<Self> {
        check_name(name)?;
        check_size(size)?;
        let attached = open(key).and_then(|file| Self::map(name, key, &file, (offset, size), None));
        attached.map_err(|error| error.context(format!("attaching to the shared memory {key:?}")))
    }

    fn map(
        name: &str,
        key: &str,
        file: &OwnedFd,
        (offset, size): (usize, usize),
        ownership: Option<Ownership>,
    ) -> Result<Self> {
        let skip = offset % rustix::param::page_size();
        let mapping = Mapping::new(file.as_fd(), offset - skip, skip + size, false)?;
        if ownership.is_none() {
            // Its creator may have left it sparse.
            reserve(file.as_fd(), offset, size)?;
        }
        let status = fstat(file).map_err(os_error)?;
        let slots = Ledger::of_file((status.st_dev, status.st_ino), offset - skip);
        let backing = Backing { memory: Memory::Host(mapping), is_read_only: false, slots };
        let view = RegionView::new(Arc::new(backing), skip..skip + size);
        Ok(Self {
            listed: Listed::new(name, &view),
            view,
            mapped_from: offset - skip,
            key: key.into(),
            ownership,
        })
    }

    /// The name that this process gave the region.
    pub fn name(&self) -> &str {
        &self.listed.name
    }

    /// The key with which other processes open the region.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Whether this region created the key, and so removes it when dropped.
    pub fn is_owner(&self) -> bool {
        self.ownership.is_some()
    }

    /// Drops the region, and returns any failure to remove the key.
    #[doc(alias = "destroy_shared_memory_region")]
    pub fn destroy(mut self) -> Result<()> {
        self.ownership.as_mut().map_or(Ok(()), Ownership::unlink)
    }
}

#[derive(Debug)]
struct Ownership {
    key: Option<String>,
    inode: u64,
    process: u32,
}

impl Ownership {
    fn new(key: &str, file: &OwnedFd) -> Result<Self> {
        Ok(Self {
            key: Some(key.into()),
            inode: fstat(file).map_err(os_error)?.st_ino,
            process: crate::process::id(),
        })
    }

    /// Removes the key, unless this is a forked child, or the key has come to name somebody else's memory.
    fn unlink(&mut self) -> Result<()> {
        let Some(key) = self.key.take().filter(|_| self.process == crate::process::id()) else {
            return Ok(());
        };
        let inode =
            shm::open(&key, OFlags::RDONLY, Mode::empty()).and_then(fstat).map(|it| it.st_ino);
        match inode {
            Ok(inode) if inode != self.inode => Ok(()),
            _ => shm::unlink(&key)
                .map_err(|errno| os_error(errno).context(format!("removing {key:?}"))),
        }
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        report("dropping a system region", self.unlink());
    }
}
