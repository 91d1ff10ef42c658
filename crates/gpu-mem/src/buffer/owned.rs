//! Initialised elements on a device.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use gpu_core::{DeviceCopy, Result, Stream};

use super::methods::{readable, writable};
use crate::allocation::AllocationExt;
use crate::buffer::initialize;
use crate::{Allocation, Resource, Slice, UninitBuffer};

/// An owned run of initialised elements in device memory, like a `Box<[T]>` on the host.
///
/// You may use it on any stream, and drop it at any time and on any thread. Each use waits, on the
/// device, for the earlier uses that conflict with it, and the memory is not reused before they are
/// all done. A kernel takes it as `&buffer` or `&mut buffer`.
///
/// ```
/// use gpu_mem::Buffer;
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// let (first, second) = (device.new_stream()?, device.new_stream()?);
/// let ones = Buffer::filled(2, 1u32, &first)?;
/// let mut padded = Buffer::<u32>::zeroed(4, &second)?;
///
/// // The copy waits for the fill on the other stream, with no event in your code.
/// padded.slice_mut(1..3)?.copy_from(&ones, &second)?;
/// drop(ones); // The copy may not have run yet.
/// assert_eq!(padded.to_host(&first)?, [0, 1, 1, 0]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// Its constructors allocate from the device's [current resource](crate::current_resource), and
/// [`UninitBuffer::new_in`] from any other. [`to_device`](crate::to_device) makes one from host
/// data. Dropping it blocks only if freeing does in that resource, as in
/// [`Plain`](crate::resource::Plain).
#[doc(alias = "DeviceBuffer")]
pub struct Buffer<T> {
    allocation: Allocation,
    _elements: PhantomData<T>,
}

impl<T: DeviceCopy> Buffer<T> {
    /// Allocates a buffer of `len` zeros. Blocks only if the allocation does.
    ///
    /// # Errors
    /// `OutOfMemory`; `Overflow` if the size in bytes does not fit a `usize`.
    #[track_caller]
    pub fn zeroed(len: usize, stream: &Stream) -> Result<Self>
    where
        T: Zeroable,
    {
        Self::filled(len, T::zeroed(), stream)
    }

    /// Allocates a buffer of `len` copies of `value`. Blocks only if the allocation does.
    ///
    /// # Errors
    /// `OutOfMemory`; `Overflow` if the size in bytes does not fit a `usize`.
    #[track_caller]
    pub fn filled(len: usize, value: T, stream: &Stream) -> Result<Self> {
        UninitBuffer::to_write_now(len, stream)?.fill(value, stream)
    }

    #[inline]
    pub(super) fn initialized(allocation: Allocation) -> Self {
        Self { allocation, _elements: PhantomData }
    }

    /// Borrows all the elements.
    #[inline]
    pub fn as_slice(&self) -> Slice<'_, T> {
        Slice::whole(&self.allocation)
    }

    /// Changes the length, and sets any new elements to `value`. Blocks only if allocating or
    /// freeing does.
    ///
    /// Shrinking keeps the memory. Growing moves to new memory from the current resource. A graph
    /// that was captured before goes on using the old memory, so growing then logs a warning
    /// through `tracing`: capture the graph again. A [`GrowableBuffer`](crate::GrowableBuffer) grows
    /// in place, and stays valid in graphs.
    ///
    /// ```
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let mut buffer = gpu_mem::to_device(&[1, 2], &stream)?;
    /// buffer.resize(4, 9, &stream)?;
    /// assert_eq!(buffer.to_host(&stream)?, [1, 2, 9, 9]);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfMemory` or `Overflow`, and then it is unchanged.
    #[track_caller]
    pub fn resize(&mut self, len: usize, value: T, stream: &Stream) -> Result<()> {
        self.resize_in(len, value, &crate::current_resource(&stream.device())?, stream)
    }

    /// Changes the length as [`resize`](Self::resize) does, with any new memory from `resource`.
    #[track_caller]
    pub fn resize_in(
        &mut self,
        len: usize,
        value: T,
        resource: &(impl Resource + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        if len <= self.len() {
            return self.allocation.narrow(0, len * size_of::<T>());
        }
        let is_left_behind = self.allocation.tracker().is_in_graph();
        let room = UninitBuffer::new_in(len, resource, stream)?;
        let write_all = |mut all: crate::SliceMut<'_, T>| {
            let (mut kept, mut added) = all.split_at_mut(self.len())?;
            kept.copy_from(&*self, stream)?;
            added.fill(value, stream)
        };
        // SAFETY: the copy and the fill together write every element, and read none.
        let grown = unsafe { initialize(room, stream, write_all) }?;
        if is_left_behind {
            tracing::warn!(
                "{self:?} has moved to grow; the graphs that use it go on using the old memory"
            );
        }
        *self = grown;
        Ok(())
    }

    /// Turns it into a buffer of `U` with the same bytes, with no copy or conversion.
    ///
    /// ```
    /// # use gpu_mem::{Buffer, gpu_core::Device};
    /// # let Ok(device) = Device::new(0) else { return Ok(()) };
    /// let stream = device.new_stream()?;
    /// let bits = Buffer::filled(2, 1.0f32, &stream)?.into_cast::<u32>()?;
    /// assert_eq!(bits.to_host(&stream)?, [0x3f80_0000; 2]);
    /// assert_eq!(bits.cast::<u8>()?.len(), 8);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`cast`](Self::cast), and the buffer is then dropped. To keep it, try `cast` first.
    pub fn into_cast<U: DeviceCopy + Pod>(self) -> Result<Buffer<U>>
    where
        T: Pod,
    {
        self.cast::<U>()?;
        Ok(Buffer::initialized(self.allocation))
    }

    /// Turns it into the untyped allocation that holds its elements.
    pub fn into_allocation(self) -> Allocation {
        self.allocation
    }
}

readable!([T: DeviceCopy] Buffer<T>, '_);
writable!([T: DeviceCopy] Buffer<T>);
