//! Memory shared as a file descriptor.
#![forbid(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use gpu_core::{Device, Result, Uuid, fail};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::handle::field;
use crate::host_memory::{Mapping, check_size, reserve};
use crate::internal::RegionViewExt;
use crate::view::{Backing, Memory};
use crate::{Link, RegionView, device_memory, os_error};

const MAGIC: &[u8; 4] = b"GSHF";
const VERSION: u16 = 1;
const MESSAGE_LEN: usize = 40;

/// What the receiver of an [`FdRegion`] may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Permission {
    /// Its mapping cannot be written. That guards against mistakes, not against a hostile process.
    ReadOnly,
    /// It may read and write.
    ReadWrite,
}

/// Device or host memory that is sent over a [`Link`].
///
/// It lives until its last holder in any process is gone, however that ends, and leaves nothing
/// behind. Dropping device memory blocks until this process's work on it is done.
///
/// ```
/// use gpu_shm::{FdRegion, Link, Listener, Permission};
///
/// # let Ok(device) = gpu_shm::gpu_core::Device::new(0) else { return Ok(()) };
/// let name = format!("table-{}", std::process::id());
/// let listener = Listener::bind(&name)?;
///
/// // In one process.
/// let region = FdRegion::on_device(&device, 4096)?;
/// region.write(0, &[&[1u32, 2, 3]])?;
/// region.send(&mut Link::connect(&name)?, Permission::ReadOnly)?;
/// drop(region);
///
/// // In the process that listens.
/// let received = FdRegion::receive(&mut listener.accept()?)?;
/// assert_eq!(received.read::<u32, _>(0, 3)?.to_vec(), [1, 2, 3]);
/// assert!(received.is_read_only());
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct FdRegion {
    pub(crate) view: RegionView,
    descriptor: OwnedFd,
}

crate::derefs_to_view!(FdRegion);

impl FdRegion {
    /// Creates a region of `size` zero bytes on `device`, in whole pages of 2 MiB. Blocks until
    /// they are zeroed.
    ///
    /// # Errors
    /// `InvalidInput` unless `size` is 1 byte to 1 TiB; `OutOfMemory`.
    pub fn on_device(device: &Device, size: usize) -> Result<Self> {
        check_size(size)?;
        let (allocation, descriptor) = device_memory::create_with_descriptor(device, size)?;
        Ok(Self::new(Memory::Device(allocation), size, false, descriptor))
    }

    /// Creates a region of `size` zero bytes in host memory. No process can shrink it.
    ///
    /// # Errors
    /// As for [`on_device`](Self::on_device).
    pub fn on_host(size: usize) -> Result<Self> {
        check_size(size)?;
        // Reserving would go on until the kernel kills something.
        let system = rustix::system::sysinfo();
        let installed = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
        if size > installed {
            fail!(OutOfMemory, "asked for {size} bytes, and the machine has {installed}");
        }
        let file = memfd_create("gpu-shm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(os_error)?;
        reserve(file.as_fd(), 0, size)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(os_error)?;
        Ok(Self::new(Memory::Host(Mapping::new(file.as_fd(), 0, size, false)?), size, false, file))
    }

    fn new(memory: Memory, size: usize, is_read_only: bool, descriptor: OwnedFd) -> Self {
        Self { view: RegionView::new(Backing::new(memory, is_read_only), 0..size), descriptor }
    }

    /// Sends the region to the other end, which calls [`receive`](Self::receive). Blocks until this
    /// process's work on it is done; later writes need a signal of your own.
    ///
    /// # Errors
    /// `PermissionDenied` for more rights than this process has; `Disconnected`; `TimedOut` after
    /// the link's timeout.
    pub fn send(&self, link: &mut Link, permission: Permission) -> Result<()> {
        let is_read_only = permission == Permission::ReadOnly;
        if !is_read_only {
            self.check_writable()?;
        }
        self.synchronize()?;
        let reopened = if is_read_only { self.reopen_read_only()? } else { None };
        let descriptor = reopened.as_ref().unwrap_or(&self.descriptor);
        link.send(&self.message(is_read_only), descriptor.as_fd())
    }

    /// Prepares the region to be sent read-only. This does not wait for the work on it.
    pub(crate) fn to_parcel(&self) -> Result<Parcel> {
        let descriptor =
            self.reopen_read_only()?.map_or_else(|| self.descriptor.try_clone(), Ok)?;
        Ok(Parcel { message: self.message(true), descriptor })
    }

    /// Only host memory has descriptors that cannot write.
    fn reopen_read_only(&self) -> Result<Option<OwnedFd>> {
        let reopen = || File::open(format!("/proc/self/fd/{}", self.descriptor.as_raw_fd()));
        Ok(self.device().is_none().then(reopen).transpose()?.map(OwnedFd::from))
    }

    fn message(&self, is_read_only: bool) -> [u8; MESSAGE_LEN] {
        let (mapped, uuid) = match &self.backing.memory {
            Memory::Device(it) => (it.size_in_bytes(), Some(it.device().uuid().to_bytes())),
            Memory::Host(_) => (self.size_in_bytes(), None),
        };
        let [size, mapped] =
            [self.size_in_bytes(), mapped].map(|bytes| (bytes as u64).to_le_bytes());
        let flags = [uuid.is_some().into(), is_read_only.into()];
        let message =
            [&MAGIC[..], &VERSION.to_le_bytes(), &flags, &size, &mapped, &uuid.unwrap_or_default()]
                .concat();
        field(&message, 0)
    }

    /// Blocks until the other end has sent a region, and maps it.
    ///
    /// # Errors
    /// `Disconnected`; `NoDevice` if this process does not see its device; `InvalidData` or the
    /// driver's error if what came is not what it claims to be.
    pub fn receive(link: &mut Link) -> Result<Self> {
        Parcel::receive(link)?.open()
    }
}

/// A region as it crosses a link. It keeps the memory without mapping it, so it needs no CUDA call.
#[derive(Debug)]
pub(crate) struct Parcel {
    message: [u8; MESSAGE_LEN],
    descriptor: OwnedFd,
}

impl Parcel {
    pub(crate) fn send(&self, link: &mut Link) -> Result<()> {
        link.send(&self.message, self.descriptor.as_fd())
    }

    pub(crate) fn receive(link: &mut Link) -> Result<Self> {
        link.receive().map(|(message, descriptor)| Self { message, descriptor })
    }

    /// Checks the message against the descriptor, and maps the region.
    pub(crate) fn open(self) -> Result<FdRegion> {
        let Self { message, descriptor } = self;
        let [size, mapped] =
            [8, 16].map(|offset| u64::from_le_bytes(field(&message, offset)) as usize);
        let (version, [is_on_device, is_read_only]) =
            (u16::from_le_bytes(field(&message, 4)), field(&message, 6));
        if message.starts_with(MAGIC) && version != VERSION {
            fail!(
                Unsupported,
                "the region's message has version {version}, and this release reads {VERSION}"
            );
        }
        if !message.starts_with(MAGIC) || is_on_device.max(is_read_only) > 1 || size > mapped {
            fail!(InvalidData, "the other end sent no region");
        }
        check_size(mapped)?;
        let is_read_only = is_read_only == 1;
        let memory = if is_on_device == 1 {
            let device = Device::from_uuid(Uuid::from_bytes(field(&message, 24)))?;
            Memory::Device(device_memory::import(
                &device,
                descriptor.as_fd(),
                mapped,
                is_read_only,
            )?)
        } else if fcntl_get_seals(&descriptor).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
        {
            Memory::Host(Mapping::new(descriptor.as_fd(), 0, mapped, is_read_only)?)
        } else {
            fail!(InvalidData, "the other end sent a file that it could still shrink");
        };
        Ok(FdRegion::new(memory, size, is_read_only, descriptor))
    }
}
