//! Page-locked host memory that the host can read and write.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Zeroable;
use gpu_core::internal::order::Timeline;
use gpu_core::{Device, DeviceCopy, Result};

use crate::align::size_of_elements;
use crate::per_device::PerDevice;
use crate::pool::Requester;
use crate::resource::Pinned;
use crate::transfer::shared::write_elements;
use crate::{Allocation, HostData, Pool};

/// Each device's pinned pool, and the timeline of the host, which never has work pending.
static POOLS: PerDevice<(Pool, Timeline)> = PerDevice::new();

fn pool_of(device: &Device) -> Result<&'static (Pool, Timeline)> {
    POOLS.get_or_make(device, || {
        let pool = Pool::builder(device).upstream(Pinned::new()).build()?;
        Ok((pool, Timeline::fenced_at_once(*device)?))
    })
}

/// A buffer in pinned (page-locked) host memory, for copies that do not block.
///
/// It dereferences to a slice, and its memory comes from a [pool](Pool::pinned). A copy takes the
/// buffer by value and returns a [`Transfer`](crate::Transfer), which gives it back when the copy
/// is done.
///
/// ```
/// use gpu_mem::{Buffer, PinnedBuffer};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let mut on_device = Buffer::<u32>::zeroed(3, &stream)?;
/// let mut host = PinnedBuffer::<u32>::zeroed(3, &device)?;
/// host.copy_from_slice(&[1, 2, 3]);
/// let upload = on_device.copy_from_pinned(host, &stream)?;
/// on_device.slice_mut(..1)?.fill(9, &stream)?; // queued behind the upload
///
/// let host = upload.wait()?; // or `.await`
/// let download = on_device.copy_to_pinned(host, &stream)?;
/// assert_eq!(download.wait()?[..], [9, 2, 3]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// So the host cannot touch the memory during a copy. A graph would repeat its copy after the
/// buffer has come back, and needs a [`HostBuffer`](crate::HostBuffer) instead.
///
/// ```compile_fail,E0382
/// # fn f(mut on_device: gpu_mem::Buffer<f32>, stream: &gpu_core::Stream) -> gpu_mem::Result<()> {
/// let mut host = gpu_mem::PinnedBuffer::zeroed(on_device.len(), &stream.device())?;
/// let transfer = on_device.copy_from_pinned(host, stream)?;
/// host[0] = 1.0;
/// # Ok(()) }
/// ```
pub struct PinnedBuffer<T> {
    pub(crate) allocation: Allocation,
    _elements: PhantomData<T>,
}

impl Pool {
    /// The pool of pinned host memory that `device`'s [`PinnedBuffer`]s come from.
    ///
    /// It is never dropped, but can be [trimmed](Self::trim). It is also a
    /// [`Resource`](crate::Resource) of host memory that kernels can reach.
    pub fn pinned(device: &Device) -> Result<&'static Pool> {
        Ok(&pool_of(device)?.0)
    }
}

impl<T: DeviceCopy> PinnedBuffer<T> {
    /// Allocates `len` zeros from `device`'s [pinned pool](Pool::pinned). Every device can use
    /// them.
    ///
    /// # Errors
    /// `OutOfMemory` if no more can be pinned; `Overflow`.
    pub fn zeroed(len: usize, device: &Device) -> Result<Self>
    where
        T: Zeroable,
    {
        let buffer = Self::uninit(len, device)?;
        // SAFETY: the memory is ours, and zeros are a valid `T`.
        unsafe { buffer.start().write_bytes(0, len) };
        Ok(buffer)
    }

    /// Allocates a pinned copy of `elements`.
    ///
    /// # Errors
    /// As for [`zeroed`](Self::zeroed).
    pub fn from_slice(elements: &[T], device: &Device) -> Result<Self> {
        let buffer = Self::uninit(elements.len(), device)?;
        // SAFETY: the memory is ours, new, and as long as `elements`.
        unsafe { buffer.start().copy_from_nonoverlapping(elements.as_ptr(), elements.len()) };
        Ok(buffer)
    }

    /// A copy of `host`, in C order.
    pub(crate) fn from_host(
        host: &(impl HostData<Element = T> + ?Sized),
        device: &Device,
    ) -> Result<Self> {
        let buffer = Self::uninit(host.host_view().len(), device)?;
        // SAFETY: the memory is ours, new, and has room for them.
        unsafe { write_elements(buffer.start().cast(), host) };
        Ok(buffer)
    }

    fn uninit(len: usize, device: &Device) -> Result<Self> {
        let (pool, host) = pool_of(device)?;
        // With no stream to make wait, the pool gives only memory whose work is done.
        let requester = Requester { timeline: host, stream: None, is_capturing: false };
        let allocation = match size_of_elements::<T>(len)? {
            0 => Allocation::empty(device),
            bytes => Allocation::pooled(pool.allocate_block(bytes, requester)?),
        };
        Ok(Self { allocation, _elements: PhantomData })
    }

    /// Turns it into the untyped allocation that holds its elements.
    pub fn into_allocation(self) -> Allocation {
        self.allocation
    }

    pub(crate) fn start(&self) -> *mut T {
        NonNull::new(self.allocation.ptr().as_ptr()).unwrap_or(NonNull::dangling()).as_ptr()
    }

    pub(crate) fn count(&self) -> usize {
        self.allocation.size_in_bytes() / size_of::<T>()
    }
}

impl<T: DeviceCopy> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: it is initialised host memory, and a running copy would own the buffer.
        unsafe { std::slice::from_raw_parts(self.start(), self.count()) }
    }
}

impl<T: DeviceCopy> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the elements are initialised, no copy uses them, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.count()) }
    }
}

impl<T: DeviceCopy> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer([{}; {}])", std::any::type_name::<T>(), self.count())
    }
}
