//! The driver's two ways to share device memory.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use gpu_core::internal::driver::types::{
    AccessDescription, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CU_MEM_ALLOC_GRANULARITY_MINIMUM,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, IpcHandle, MemoryProperties,
};
use gpu_core::internal::driver::{Failure, RelaxedCapture, api};
use gpu_core::internal::idle::retry_with_idle_memory;
use gpu_core::internal::streams::copy_stream;
use gpu_core::internal::support::{lock, report};
use gpu_core::{Capability, Device, DevicePtr, Result, fail};
use gpu_mem::internal::order::AllocationExt;
use gpu_mem::internal::slices::assume_writable;
use gpu_mem::{Allocation, MemoryKind, PendingWork, Slice, align_size_to};

use crate::{Handle, drop_waits, os_error};

/// Smaller allocations share a block, which a handle would expose whole.
const BLOCK: usize = 2 << 20;

/// Receives the result of freeing the memory, for `Region::destroy` to return.
pub(crate) type Outcome = Arc<Mutex<Unclaimed>>;

/// A result that is logged if nobody takes it.
#[derive(Debug, Default)]
pub(crate) struct Unclaimed(pub Option<Result<()>>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        self.0.take().map(|freed| report("freeing a region", freed));
    }
}

/// # Safety
/// As for [`Allocation::from_raw_parts`]; `free` may run once no work uses the memory.
unsafe fn own(
    device: Device,
    (address, size): (u64, usize),
    outcome: &Outcome,
    free: impl Fn() -> Result<(), Failure> + Send + Sync + 'static,
) -> Result<Allocation> {
    // Uses on an allocation's own stream are not recorded, so that stream ends with this call.
    let home = device.new_stream().inspect_err(|_| _ = free())?;
    let outcome = outcome.clone();
    let release = move |pending: PendingWork| {
        drop_waits::run(|| {
            let freed = RelaxedCapture::enter(&device).and_then(|_relaxed| {
                pending.synchronize()?;
                Ok(free()?)
            });
            lock(&outcome).0 = Some(freed);
        });
    };
    // SAFETY: the caller lends the memory until `free`, which runs after the work on it is done.
    Ok(unsafe {
        Allocation::from_raw_parts(
            DevicePtr::new(address),
            size,
            MemoryKind::Device,
            &home,
            release,
        )
    })
}

fn zeroed(allocation: Allocation) -> Result<Allocation> {
    let stream = copy_stream(&allocation.device())?;
    let size = allocation.size_in_bytes();
    // SAFETY: it is new, and filling reads none of it.
    let mut bytes = unsafe { assume_writable(Slice::from_allocation(&allocation, 0, size)?) };
    bytes.fill(0u8, &stream)?;
    stream.synchronize()?;
    Ok(allocation)
}

/// At least `size` zero bytes, and their IPC handle.
pub(crate) fn create_with_handle(
    device: &Device,
    size: usize,
    outcome: &Outcome,
) -> Result<(Allocation, Handle)> {
    let (size, _relaxed) = (align_size_to(size, BLOCK)?, RelaxedCapture::enter(device)?);
    let (mut address, mut handle) = (0, IpcHandle { bytes: [0; 64] });
    // SAFETY: the pointers are to locals, the memory is new, and only its owner frees it.
    unsafe {
        retry_with_idle_memory(device, None, size, || Ok(api::cuMemAlloc(&mut address, size)?))?;
        let allocation =
            zeroed(own(*device, (address, size), outcome, move || api::cuMemFree(address))?)?;
        api::cuIpcGetMemHandle(&mut handle, address)?;
        Ok((allocation, Handle::from_bytes(handle.bytes)))
    }
}

/// Maps all the memory that `handle` shares.
///
/// # Safety
/// Its owner keeps the memory for as long as the result and the work on it last.
pub(crate) unsafe fn open_handle(
    device: &Device,
    handle: &Handle,
    outcome: &Outcome,
) -> Result<Allocation> {
    let _relaxed = RelaxedCapture::enter(device)?;
    let (mut address, mut base, mut size) = (0, 0, 0);
    // SAFETY: the pointers are to locals, and the driver checks the handle.
    unsafe {
        api::cuIpcOpenMemHandle(
            &mut address,
            IpcHandle { bytes: handle.to_bytes() },
            CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
        )
        .map_err(|failure| failure.context("the handle is wrong, or its region is gone"))?;
        let close = move || api::cuIpcCloseMemHandle(address);
        api::cuMemGetAddressRange(&mut base, &mut size, address).inspect_err(|_| _ = close())?;
        own(*device, (address, size - (address - base) as usize), outcome, close)
    }
}

/// A handle from `cuMemCreate` or an import. Mappings and descriptors keep the memory without it.
struct Physical(u64);

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        report("releasing shared memory", unsafe { api::cuMemRelease(self.0) });
    }
}

/// At least `size` zero bytes, and a descriptor for them.
pub(crate) fn create_with_descriptor(
    device: &Device,
    size: usize,
) -> Result<(Allocation, OwnedFd)> {
    if !device.supports(Capability::FileDescriptorSharing)? {
        fail!(Unsupported, "{device} cannot share memory as a file descriptor");
    }
    let _relaxed = RelaxedCapture::enter(device)?;
    let mut properties = MemoryProperties::on(*device);
    properties.handle_types = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    let (mut granularity, mut memory, mut descriptor) = (0, 0, -1);
    // SAFETY: the pointers are to locals, and the descriptor is new.
    let (physical, size, descriptor) = unsafe {
        api::cuMemGetAllocationGranularity(
            &mut granularity,
            &properties,
            CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        )?;
        let size = align_size_to(size, granularity)?;
        retry_with_idle_memory(device, None, size, || {
            Ok(api::cuMemCreate(&mut memory, size, &properties, 0)?)
        })?;
        let physical = Physical(memory);
        api::cuMemExportToShareableHandle(
            &mut descriptor,
            memory,
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            0,
        )?;
        (physical, size, OwnedFd::from_raw_fd(descriptor))
    };
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC).map_err(os_error)?;
    Ok((zeroed(map(*device, &physical, size, false)?)?, descriptor))
}

/// The memory of a descriptor, which the driver checks to be `size` bytes of its own.
pub(crate) fn import(
    device: &Device,
    descriptor: BorrowedFd<'_>,
    size: usize,
    is_read_only: bool,
) -> Result<Allocation> {
    let _relaxed = RelaxedCapture::enter(device)?;
    let mut memory = 0;
    // SAFETY: the pointer is to a local, and the descriptor is open.
    unsafe {
        api::cuMemImportFromShareableHandle(
            &mut memory,
            std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize),
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        )
    }?;
    map(*device, &Physical(memory), size, is_read_only)
}

fn map(device: Device, physical: &Physical, size: usize, is_read_only: bool) -> Result<Allocation> {
    let mut address = 0;
    // SAFETY: the pointer is to a local, the addresses are new, and only their owner frees them.
    let allocation = unsafe {
        api::cuMemAddressReserve(&mut address, size, 0, 0, 0)?;
        let unreserve = move || api::cuMemAddressFree(address, size);
        api::cuMemMap(address, size, 0, physical.0, 0).inspect_err(|_| _ = unreserve())?;
        own(device, (address, size), &Outcome::default(), move || {
            api::cuMemUnmap(address, size).and_then(|()| unreserve())
        })?
    };
    let granted = Mutex::new(Vec::new());
    let grant = move |user: &Device| {
        let mut granted = lock(&granted);
        if !granted.contains(user) {
            let access = if is_read_only {
                AccessDescription::read_only
            } else {
                AccessDescription::read_write
            };
            // SAFETY: the range is mapped, and the pointer is to one description.
            unsafe { api::cuMemSetAccess(address, size, &access(*user), 1) }?;
            granted.push(*user);
        }
        Ok(())
    };
    grant(&device)?;
    Ok(allocation.with_grant(Box::new(grant)))
}
