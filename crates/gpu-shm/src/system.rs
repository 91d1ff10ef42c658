//! POSIX shared memory.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use gpu_core::internal::report;
use gpu_core::{Error, Result, fail};
use rustix::fs::{FallocateFlags, Mode, fallocate, fstat};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::shm::{self, OFlags};

/// Host memory that other processes attach to by its key. Clones share it.
#[derive(Clone, Debug)]
pub struct SystemRegion(Arc<Mapping>);

#[derive(Debug)]
struct Mapping {
    address: usize,
    size: usize,
    _created: Option<Created>,
}

/// A key that this process unlinks.
#[derive(Debug)]
struct Created(String);

fn os_error(key: &str) -> impl Fn(rustix::io::Errno) -> Error {
    move |errno| Error::from(std::io::Error::from(errno)).context(format!("shared memory {key:?}"))
}

impl SystemRegion {
    /// A new region of `size` zero bytes that only this user can open. Dropping it removes the key.
    pub fn create(key: &str, size: usize) -> Result<Self> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR;
        let file = shm::open(key, flags, Mode::RUSR | Mode::WUSR).map_err(os_error(key))?;
        let created = Created(key.into());
        // Taking the pages now makes a full /dev/shm an error here, and no SIGBUS later.
        fallocate(&file, FallocateFlags::empty(), 0, size.max(1) as u64).map_err(os_error(key))?;
        Self::map(key, &file, size, Some(created))
    }

    /// The first `size` bytes of an existing region.
    pub fn attach(key: &str, size: usize) -> Result<Self> {
        let file = shm::open(key, OFlags::RDWR, Mode::empty()).map_err(os_error(key))?;
        let available = fstat(&file).map_err(os_error(key))?.st_size as usize;
        if size > available {
            fail!(OutOfBounds, "the region {key:?} has {available} bytes, not {size}");
        }
        Self::map(key, &file, size, None)
    }

    fn map(key: &str, file: &OwnedFd, size: usize, created: Option<Created>) -> Result<Self> {
        let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address.
        let address = unsafe { mmap(anywhere, size.max(1), access, MapFlags::SHARED, file, 0) };
        let address = address.map_err(os_error(key))? as usize;
        Ok(Self(Arc::new(Mapping { address, size, _created: created })))
    }

    /// The address of `size` bytes at `offset`, which other processes may write at any time.
    pub fn ptr(&self, offset: usize, size: usize) -> Result<*mut u8> {
        if offset.saturating_add(size) > self.0.size {
            fail!(OutOfBounds, "{size} bytes at offset {offset} pass the region's {}", self.0.size);
        }
        Ok((self.0.address + offset) as *mut u8)
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range is mapped, and no reference points into it.
        unsafe { self.ptr(offset, bytes.len())?.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing refers to it any more.
        let unmapped = unsafe { munmap(self.address as *mut _, self.size.max(1)) };
        report("unmapping a region", unmapped.map_err(std::io::Error::from));
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        report("removing a region", shm::unlink(&self.0).map_err(os_error(&self.0)));
    }
}
