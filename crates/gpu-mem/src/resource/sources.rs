//! Resources that call the driver for every allocation.

use gpu_core::internal::driver::types::{CU_MEM_ATTACH_GLOBAL, CU_MEMHOSTALLOC_PORTABLE};
use gpu_core::internal::driver::{Failure, RelaxedCapture, api};
use gpu_core::internal::idle::retry_with_idle_memory;
use gpu_core::internal::support::report;
use gpu_core::{DevicePtr, Result, Stream};

use crate::{Allocation, MemoryKind, Resource, align_size};

macro_rules! source {
    ($(#[$doc:meta])* $name:ident, $kind:expr) => {
        $(#[$doc])*
        ///
        /// Each allocation is a slow driver call, and dropping one blocks until the work on it is
        /// done. A [`Pool`](crate::Pool) with this as its [upstream](crate::PoolBuilder::upstream)
        /// pays that only when it grows or shrinks.
        #[derive(Clone, Debug, Default)]
        #[non_exhaustive]
        pub struct $name;

        impl $name {
            /// Makes the resource. It allocates for the device of whichever stream it is given.
            pub const fn new() -> Self {
                Self
            }
        }

        // SAFETY: the driver gives new memory of that kind, aligned to at least 256 bytes.
        unsafe impl Resource for $name {
            fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
                allocate(bytes, $kind, stream)
            }

            fn kind(&self) -> MemoryKind {
                $kind
            }
        }
    };
}

source! {
    /// A resource that allocates device memory as `cudaMalloc` does, with no pooling.
    ///
    /// Each buffer is then an allocation of its own to the driver, so compute-sanitizer can see a
    /// kernel that runs past its end.
    ///
    /// ```
    /// use gpu_mem::Buffer;
    /// use gpu_mem::resource::Plain;
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let _unpooled = gpu_mem::override_resource(&device, Plain::new())?;
    /// let _buffer = Buffer::<f32>::zeroed(1024, &stream)?;
    /// assert_eq!(gpu_mem::default_pool(&device)?.pool_size(), 0);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    #[doc(alias = "cudaMalloc", alias = "cuda_memory_resource")]
    Plain, MemoryKind::Device
}

source! {
    /// A resource that allocates managed memory as `cudaMallocManaged` does, with no pooling.
    ///
    /// The driver migrates that memory to whichever processor uses it.
    ///
    /// ```
    /// use gpu_mem::resource::Managed;
    /// use gpu_mem::{MemoryKind, Resource};
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// assert_eq!(Managed::new().allocate(1024, &stream)?.kind(), MemoryKind::Managed);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    #[doc(alias = "cudaMallocManaged", alias = "managed_memory_resource")]
    Managed, MemoryKind::Managed
}

source! {
    /// A resource that allocates page-locked host memory as `cudaHostAlloc` does, with no pooling.
    ///
    /// For pooled memory that the host can read and write, use a
    /// [`PinnedBuffer`](crate::PinnedBuffer).
    ///
    /// ```
    /// use gpu_mem::resource::Pinned;
    /// use gpu_mem::{MemoryKind, Resource};
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// assert_eq!(Pinned::new().allocate(1024, &stream)?.kind(), MemoryKind::Pinned);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    #[doc(alias = "cudaHostAlloc", alias = "pinned_host_memory_resource")]
    Pinned, MemoryKind::Pinned
}

fn allocate(bytes: usize, kind: MemoryKind, stream: &Stream) -> Result<Allocation> {
    let device = stream.device();
    if bytes == 0 {
        return Ok(Allocation::empty(&device));
    }
    let size = align_size(bytes)?;
    let _relaxed = RelaxedCapture::enter(&device)?;
    let attempt = || {
        driver_allocate(size, kind)
            .map_err(|failure| failure.context(format!("allocating {bytes} bytes for {device}")))
    };
    let address = match kind {
        MemoryKind::Pinned => attempt(),
        _ => retry_with_idle_memory(&device, Some(stream), size, attempt),
    }?;
    let release = move |pending: crate::PendingWork| {
        let freed = RelaxedCapture::enter(&device).and_then(|_relaxed| {
            pending.synchronize()?;
            // SAFETY: the memory is ours, and no work uses it any more.
            Ok(unsafe {
                match kind {
                    MemoryKind::Pinned => api::cuMemFreeHost(address as *mut _),
                    _ => api::cuMemFree(address),
                }
            }?)
        });
        report("freeing memory", freed);
    };
    // SAFETY: the memory is new, and only `release` frees it.
    Ok(unsafe { Allocation::from_raw_parts(DevicePtr::new(address), bytes, kind, stream, release) })
}

fn driver_allocate(size: usize, kind: MemoryKind) -> Result<u64, Failure> {
    let mut address = 0;
    let out = &raw mut address;
    // SAFETY: the pointer is to a local, which has a host pointer's size.
    unsafe {
        match kind {
            MemoryKind::Device => api::cuMemAlloc(out, size),
            MemoryKind::Managed => api::cuMemAllocManaged(out, size, CU_MEM_ATTACH_GLOBAL),
            MemoryKind::Pinned => api::cuMemHostAlloc(out.cast(), size, CU_MEMHOSTALLOC_PORTABLE),
        }
    }?;
    Ok(address)
}
