//! Borrowed ranges of device memory.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use gpu_core::internal::order::Access;
use gpu_core::{DeviceCopy, DevicePtr, Result, Submission, fail};

use super::methods::{readable, writable};
use crate::Allocation;
use crate::align::size_of_elements;
use crate::internal::order::AllocationExt;

/// A borrowed range of a buffer that device work may read, like a `&[T]` on the host.
///
/// It is `Copy`, and can be a kernel argument or the source of a copy.
///
/// ```
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let buffer = gpu_mem::to_device(&[1u16, 2, 3, 4], &stream)?;
/// let middle = buffer.slice(1..3)?;
/// assert_eq!(middle.to_host(&stream)?, [2, 3]);
/// assert_eq!(middle.cast::<u8>()?.to_host(&stream)?, [2, 0, 3, 0]);
/// assert!(buffer.slice(3..5).is_err());
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// It cannot outlive its buffer:
///
/// ```compile_fail,E0505
/// # fn f(buffer: gpu_mem::Buffer<f32>, stream: &gpu_core::Stream) -> gpu_mem::Result<()> {
/// let head = buffer.slice(..10)?;
/// drop(buffer);
/// head.to_host(stream)?;
/// # Ok(()) }
/// ```
///
/// It cannot be cast to a type that has invalid values:
///
/// ```compile_fail,E0277
/// # fn f(bytes: gpu_mem::Slice<'_, u8>) -> gpu_mem::Result<()> {
/// bytes.cast::<bool>()?;
/// # Ok(()) }
/// ```
pub struct Slice<'a, T> {
    pub(crate) allocation: &'a Allocation,
    /// In bytes.
    offset: usize,
    len: usize,
    _elements: PhantomData<&'a [T]>,
}

/// A borrowed range of a buffer that device work may write, like a `&mut [T]` on the host.
///
/// Streams that work on disjoint slices of one buffer do not wait for each other.
///
/// ```
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// let (left, right) = (device.new_stream()?, device.new_stream()?);
/// let mut buffer = gpu_mem::Buffer::<u8>::zeroed(4, &left)?;
/// let (mut low, mut high) = buffer.split_at_mut(2)?;
/// low.fill(1, &left)?;
/// high.fill(2, &right)?;
/// assert_eq!(buffer.to_host(&left)?, [1, 1, 2, 2]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// The compiler refuses slices that may overlap:
///
/// ```compile_fail,E0502
/// # fn f(mut buffer: gpu_mem::Buffer<f32>, stream: &gpu_core::Stream) -> gpu_mem::Result<()> {
/// let head = buffer.slice(..10)?;
/// buffer.slice_mut(5..15)?.copy_from(head, stream)?;
/// # Ok(()) }
/// ```
///
/// It also refuses a cast through which an invalid element could be written:
///
/// ```compile_fail,E0277
/// # fn f(mut flags: gpu_mem::Buffer<bool>, stream: &gpu_core::Stream) -> gpu_mem::Result<()> {
/// flags.cast_mut::<u8>()?.fill(2, stream)?;
/// # Ok(()) }
/// ```
pub struct SliceMut<'a, T> {
    pub(crate) shared: Slice<'a, T>,
    _elements: PhantomData<&'a mut [T]>,
}

impl<T> Clone for Slice<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slice<'_, T> {}

impl<'a, T: DeviceCopy> Slice<'a, T> {
    #[inline]
    pub(crate) fn whole(allocation: &'a Allocation) -> Self {
        let len = allocation.size_in_bytes() / size_of::<T>();
        Self { allocation, offset: 0, len, _elements: PhantomData }
    }

    /// Borrows `len` elements that start `offset` bytes into an untyped allocation.
    ///
    /// ```
    /// use gpu_mem::{Slice, to_device};
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let allocation = to_device(&[1u32, 2, 3], &stream)?.into_allocation();
    /// // SAFETY: the upload has initialised all 12 bytes.
    /// let tail = unsafe { Slice::<u32>::from_allocation(&allocation, 4, 2) }?;
    /// assert_eq!(tail.to_host(&stream)?, [2, 3]);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    ///
    /// # Safety
    /// Those bytes are initialised.
    ///
    /// # Errors
    /// `OutOfBounds`, or `InvalidInput` if the start is not aligned for `T`.
    pub unsafe fn from_allocation(
        allocation: &'a Allocation,
        offset: usize,
        len: usize,
    ) -> Result<Self> {
        if !(allocation.ptr().address() as usize)
            .wrapping_add(offset)
            .is_multiple_of(align_of::<T>())
        {
            fail!(InvalidInput, "offset {offset} is not aligned to {} bytes", align_of::<T>());
        }
        // SAFETY: the caller promises that the bytes are initialised.
        unsafe { unaligned_slice(allocation, offset, len) }
    }

    /// Returns this slice again, as a buffer's `as_slice` would. It copies no elements.
    pub fn as_slice(&self) -> Slice<'a, T> {
        *self
    }

    pub(crate) fn count(self) -> usize {
        self.len
    }

    pub(crate) fn bytes(self) -> Range<usize> {
        self.offset..self.offset + self.len * size_of::<T>()
    }

    #[inline(always)]
    pub(crate) fn declare(
        self,
        submission: &mut Submission<'a>,
        access: Access,
    ) -> Result<DevicePtr> {
        self.allocation.declare(submission, self.bytes(), access)
    }

    pub(crate) fn part(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            fail!(OutOfBounds, "the range {start}..{end} is not within {} elements", self.len);
        }
        let offset = self.offset + start as usize * size_of::<T>();
        Ok(Self { offset, len: (end - start) as usize, ..self })
    }

    pub(crate) fn halves(self, middle: usize) -> Result<(Self, Self)> {
        Ok((self.part(..middle)?, self.part(middle..)?))
    }

    /// The same bytes as `U`s. Any bits must be a valid `U`, and a valid `T` if the result is
    /// written.
    pub(crate) fn reinterpret<U: DeviceCopy>(self) -> Result<Slice<'a, U>> {
        let (bytes, size, name) = (self.bytes().len(), size_of_elements::<U>(1)?, type_name::<U>());
        if !bytes.is_multiple_of(size) {
            fail!(InvalidInput, "{bytes} bytes are not a whole number of {name}, of {size} bytes");
        }
        let (start, alignment) = (self.ptr(), align_of::<U>());
        if !start.address().is_multiple_of(alignment as u64) {
            fail!(InvalidInput, "{start:?} is not aligned for {name}, to {alignment} bytes");
        }
        let Self { allocation, offset, .. } = self;
        Ok(Slice { allocation, offset, len: bytes / size, _elements: PhantomData })
    }

    pub(crate) fn check_same_len(self, other: usize) -> Result<()> {
        if self.len != other {
            fail!(InvalidInput, "the device side has {} elements, and the other {other}", self.len);
        }
        Ok(())
    }
}

impl<'a, T: DeviceCopy> SliceMut<'a, T> {
    /// Makes `shared` writable. The caller must have the right to write its elements for `'a`.
    pub(crate) fn exclusive(shared: Slice<'a, T>) -> Self {
        Self { shared, _elements: PhantomData }
    }

    /// Borrows the same elements for reading.
    pub fn as_slice(&self) -> Slice<'_, T> {
        self.shared
    }
}

/// As [`Slice::from_allocation`], but with no check of alignment, so the result is only for copies.
///
/// # Safety
/// Those bytes are initialised.
pub unsafe fn unaligned_slice<T: DeviceCopy>(
    allocation: &Allocation,
    offset: usize,
    len: usize,
) -> Result<Slice<'_, T>> {
    let (bytes, size) = (size_of_elements::<T>(len)?, allocation.size_in_bytes());
    if offset.checked_add(bytes).is_none_or(|end| end > size) {
        fail!(OutOfBounds, "{bytes} bytes at offset {offset} pass the end of {size} bytes");
    }
    Ok(Slice { allocation, offset, len, _elements: PhantomData })
}

/// Turns a shared slice into a writable one.
///
/// # Safety
/// The elements may be written while they are borrowed, and no host reference to them exists.
pub unsafe fn assume_writable<T: DeviceCopy>(shared: Slice<'_, T>) -> SliceMut<'_, T> {
    SliceMut::exclusive(shared)
}

/// The slice's bytes as `U`s, with no check of alignment, so the result is only for copies.
pub fn cast_for_copy<'a, U: bytemuck::Pod + DeviceCopy>(
    slice: SliceMut<'a, impl DeviceCopy>,
) -> SliceMut<'a, U> {
    let Slice { allocation, offset, .. } = slice.shared;
    let len = slice.shared.bytes().len() / size_of::<U>();
    SliceMut::exclusive(Slice { allocation, offset, len, _elements: PhantomData })
}

readable!(['a, T: DeviceCopy] Slice<'a, T>, 'a);
readable!(['a, T: DeviceCopy] SliceMut<'a, T>, '_);
writable!(['a, T: DeviceCopy] SliceMut<'a, T>);
