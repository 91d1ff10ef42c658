//! Page-locked host memory that graphs can copy to and from.

use std::marker::PhantomData;
use std::ptr::NonNull;

use bytemuck::Zeroable;
use gpu_core::internal::host_copy::check_bits;
use gpu_core::internal::order::Access;
use gpu_core::{Device, DeviceCopy, Result};

use super::methods::{readable, writable};
use crate::{Allocation, PinnedBuffer, Slice};

/// A buffer in pinned host memory that a captured graph can copy to and from.
///
/// It is how a graph takes its input from the host and gives its output back. Its uses are ordered
/// between streams as a [`Buffer`](crate::Buffer)'s are.
///
/// It can be a kernel argument, or the source or target of `copy_from`, and those copies do not
/// block. The host reaches the elements only inside [`read`](Self::read) and
/// [`write`](Self::write). Outside graphs a [`PinnedBuffer`] is simpler, as it dereferences to a
/// slice.
///
/// ```
/// # use gpu_mem::{Buffer, HostBuffer, gpu_core::Device};
/// # let Ok(device) = Device::new(0) else { return Ok(()) };
/// let stream = device.new_stream()?;
/// let mut request = HostBuffer::<u32>::zeroed(4, &device)?;
/// let mut reply = HostBuffer::<u32>::zeroed(4, &device)?;
/// let (graph, ()) = stream.capture(|| {
///     let on_device = request.to_buffer(&stream)?;
///     reply.copy_from(&on_device, &stream)
/// })?;
/// for step in 1..4 {
///     request.write(|elements| elements.fill(step))?;
///     graph.launch(&stream)?;
///     assert_eq!(reply.read(|elements| elements[0])?, step);
/// }
/// # Ok::<(), gpu_mem::Error>(())
/// ```
pub struct HostBuffer<T> {
    allocation: Allocation,
    _elements: PhantomData<T>,
}

impl<T: DeviceCopy> HostBuffer<T> {
    /// Allocates `len` zeros from `device`'s [pinned pool](crate::Pool::pinned). Every device can
    /// use them.
    ///
    /// # Errors
    /// `OutOfMemory` if no more can be pinned; `Overflow`.
    pub fn zeroed(len: usize, device: &Device) -> Result<Self>
    where
        T: Zeroable,
    {
        PinnedBuffer::zeroed(len, device).map(Self::from)
    }

    /// Borrows all the elements, as the source of a copy or an argument of a kernel.
    #[inline]
    pub fn as_slice(&self) -> Slice<'_, T> {
        Slice::whole(&self.allocation)
    }

    /// Blocks until the work that writes the elements is done, and calls `look` with them.
    ///
    /// Meanwhile, launching a graph that writes them waits, and fails with `Busy` after 2 seconds.
    /// From inside `look`, such a launch always fails.
    ///
    /// # Errors
    /// `InvalidData` if an element is not a valid `T`, such as a `bool` of 2.
    pub fn read<R>(&self, look: impl FnOnce(&[T]) -> R) -> Result<R> {
        self.allocation.with_host_access(Access::Read, || {
            // SAFETY: the elements are valid, and no work writes them until this returns.
            Ok(look(unsafe { self.checked_elements()?.as_ref() }))
        })?
    }

    /// Blocks until all work on the elements is done, and calls `change` with them.
    ///
    /// Meanwhile, launching a graph that uses them waits, as with [`read`](Self::read).
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    pub fn write<R>(&mut self, change: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        self.allocation.with_host_access(Access::Write, || {
            // SAFETY: the elements are valid, `self` is borrowed exclusively, and no work uses them
            // until this returns.
            Ok(change(unsafe { self.checked_elements()?.as_mut() }))
        })?
    }

    /// # Safety
    /// No work writes the elements during the call.
    unsafe fn checked_elements(&self) -> Result<NonNull<[T]>> {
        let start =
            NonNull::new(self.allocation.ptr().as_ptr()).unwrap_or(NonNull::<T>::dangling());
        // SAFETY: it is initialised host memory that nothing writes, and any bytes are valid `Bits`.
        check_bits::<T>(unsafe {
            NonNull::slice_from_raw_parts(start.cast(), self.len()).as_ref()
        })?;
        Ok(NonNull::slice_from_raw_parts(start, self.len()))
    }
}

impl<T: DeviceCopy> From<PinnedBuffer<T>> for HostBuffer<T> {
    fn from(pinned: PinnedBuffer<T>) -> Self {
        Self { allocation: pinned.into_allocation(), _elements: PhantomData }
    }
}

readable!([T: DeviceCopy] HostBuffer<T>, '_);
writable!([T: DeviceCopy] HostBuffer<T>);
