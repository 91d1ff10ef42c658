//! The driver's own stream-ordered allocator.

use std::sync::{Arc, Mutex};

use gpu_core::internal::driver::types::{
    AccessDescription, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
    CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CUmemPool_attribute, Handle, PoolProperties,
};
use gpu_core::internal::driver::{RelaxedCapture, api};
use gpu_core::internal::idle::{self, Holder};
use gpu_core::internal::support::{lock, report};
use gpu_core::{Capability, Device, DevicePtr, Result, Stream, fail};

use crate::internal::order::AllocationExt;
use crate::{Allocation, MemoryKind, PendingWork, Resource, align_size};

/// Before a request of this size, the pool asks what the device has free.
const WORTH_ASKING: usize = 256 << 20;

/// A resource that allocates as `cudaMallocAsync` does, from a driver pool of its own.
///
/// Allocating under graph capture blocks, to keep the memory out of the driver's graph allocator.
///
/// ```
/// use gpu_mem::Resource;
/// use gpu_mem::resource::Async;
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let driver_pool = Async::new(&device)?;
/// let _block = driver_pool.allocate(1 << 20, &stream)?;
/// assert!(driver_pool.pool_size()? >= 1 << 20);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "cudaMallocAsync", alias = "cuda_async_memory_resource")]
pub struct Async(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Device,
    pool: Handle,
    /// Stands in for a stream that is gone or being captured.
    spare_stream: Stream,
    peers: Mutex<Vec<Device>>,
}

impl Async {
    /// Makes a driver pool that keeps its free memory until [`trim`](Self::trim), or until the
    /// device is full.
    ///
    /// # Errors
    /// `Unsupported` if the device has no stream-ordered allocator.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_release_threshold(device, usize::MAX)
    }

    /// Makes a driver pool that gives back what it holds beyond `bytes` whenever the host
    /// synchronises.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn with_release_threshold(device: &Device, bytes: usize) -> Result<Self> {
        if !device.supports(Capability::AsyncAllocation)? {
            fail!(Unsupported, "{device} has no stream-ordered allocator; use a `Pool`");
        }
        let _relaxed = RelaxedCapture::enter(device)?;
        let (spare_stream, mut pool) = (device.new_stream()?, Handle::NULL);
        // SAFETY: the pointers are to locals.
        unsafe { api::cuMemPoolCreate(&mut pool, &PoolProperties::on(*device)) }?;
        let inner = Inner { device: *device, pool, spare_stream, peers: Mutex::default() };
        // SAFETY: the pool is alive, and this attribute is a `u64`.
        unsafe {
            api::cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &mut (bytes as u64))
        }?;
        let inner = Arc::new(inner);
        idle::register(device, Arc::<Inner>::downgrade(&inner));
        Ok(Self(inner))
    }

    /// The bytes that it holds, live or free.
    pub fn pool_size(&self) -> Result<usize> {
        self.0.bytes(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    }

    /// Gives its free memory back to the driver, and returns how many bytes that was.
    /// Blocks until the device is idle.
    pub fn trim(&self) -> Result<usize> {
        let before = self.pool_size()?;
        self.0.give_back()?;
        Ok(before.saturating_sub(self.pool_size()?))
    }
}

impl Holder for Inner {
    fn idle_bytes(&self) -> usize {
        let idle = || {
            Ok::<_, gpu_core::Error>(
                self.bytes(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?
                    .saturating_sub(self.bytes(CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?),
            )
        };
        report("measuring a driver pool", idle()).unwrap_or(0)
    }

    fn give_back(&self) -> Result<()> {
        self.device.synchronize()?;
        let _relaxed = RelaxedCapture::enter(&self.device)?;
        // SAFETY: the pool is alive.
        Ok(unsafe { api::cuMemPoolTrimTo(self.pool, 0) }?)
    }
}

impl Inner {
    fn bytes(&self, attribute: CUmemPool_attribute) -> Result<usize> {
        let (_relaxed, mut bytes) = (RelaxedCapture::enter(&self.device)?, 0);
        // SAFETY: the pool is alive, and both attributes that count bytes are a `u64`.
        unsafe { api::cuMemPoolGetAttribute(self.pool, attribute, &mut bytes) }?;
        Ok(bytes as usize)
    }

    /// Fails at once if `size` bytes cannot fit. The driver may take all free memory before it
    /// gives up, which makes other threads and processes fail meanwhile.
    fn refuse_if_hopeless(&self, size: usize) -> Result<()> {
        let lacking = if size < WORTH_ASKING {
            0
        } else {
            size.saturating_sub(self.bytes(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?)
        };
        if lacking == 0 {
            return Ok(());
        }
        // A device that shares the host's memory can have more than it reports as free.
        let most = match self.device.supports(Capability::CoherentHostMemory)? {
            true => self.device.total_memory(),
            false => self.device.memory_info()?.free,
        };
        if lacking > most {
            fail!(OutOfMemory, "asked for {size} bytes, and {} has {most} to give", self.device);
        }
        Ok(())
    }

    /// Returns the address, and whether the allocation was queued on the spare stream.
    fn allocate(&self, size: usize, stream: &Stream) -> Result<(u64, bool)> {
        stream.submit(|submission| {
            let _relaxed = RelaxedCapture::enter(&self.device)?;
            let on = if submission.is_capturing() { &self.spare_stream } else { stream };
            let mut address = 0;
            // SAFETY: the pool and the stream are alive, and the pointer is to a local.
            unsafe {
                api::cuMemAllocFromPoolAsync(&mut address, size, self.pool, Handle(on.as_raw()))
            }
            .map_err(|failure| failure.context(format!("allocating {size} bytes")))?;
            Ok((address, submission.is_capturing()))
        })
    }

    fn free(&self, address: u64, pending: &PendingWork) -> Result<()> {
        let _relaxed = RelaxedCapture::enter(&self.device)?;
        // SAFETY: each call below is on a live stream that follows all work on the memory.
        let free_on = |stream| Ok(unsafe { api::cuMemFreeAsync(address, stream) }?);
        // On its own stream the driver can reuse it at once.
        if pending.elsewhere.is_empty()
            && let Some(freed) = pending.home.with_live_stream(free_on)
        {
            return freed;
        }
        pending.order_before(&self.spare_stream).or_else(|_| pending.synchronize())?;
        free_on(Handle(self.spare_stream.as_raw()))
    }

    fn grant(&self, peer: &Device) -> Result<()> {
        let mut peers = lock(&self.peers);
        if !peers.contains(peer) {
            let _relaxed = RelaxedCapture::enter(&self.device)?;
            // SAFETY: the pool is alive, and the pointer is to one description.
            unsafe {
                api::cuMemPoolSetAccess(self.pool, &AccessDescription::read_write(*peer), 1)
            }?;
            peers.push(*peer);
        }
        Ok(())
    }
}

// SAFETY: the driver orders new memory on the stream, and `free` follows all work on it.
unsafe impl Resource for Async {
    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        let device = self.0.device;
        if bytes == 0 {
            return Ok(Allocation::empty(&stream.device()));
        }
        if stream.device() != device {
            fail!(WrongDevice, "the pool is of {device} and the stream of {}", stream.device());
        }
        let size = align_size(bytes)?;
        let (address, is_on_spare) =
            idle::retry_with_idle_memory(&device, Some(stream), size, || {
                self.0.refuse_if_hopeless(size)?;
                self.0.allocate(size, stream)
            })?;
        let ptr = DevicePtr::new(address);
        let (owner, granter) = (self.0.clone(), self.0.clone());
        let release =
            move |pending| _ = report("freeing memory", owner.free(ptr.address(), &pending));
        // SAFETY: the memory is new on `stream`, and only `release` frees it.
        let allocation =
            unsafe { Allocation::from_raw_parts(ptr, bytes, self.kind(), stream, release) };
        if is_on_spare {
            self.0.spare_stream.synchronize()?;
        }
        Ok(allocation.with_grant(Box::new(move |peer| granter.grant(peer))))
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Device
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let destroyed = RelaxedCapture::enter(&self.device).and_then(|_relaxed| {
            // SAFETY: every allocation has been freed; the driver waits for frees still queued.
            Ok(unsafe { api::cuMemPoolDestroy(self.pool) }?)
        });
        report("destroying a driver pool", destroyed);
    }
}
