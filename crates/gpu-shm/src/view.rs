//! A range of shared memory, and reading from it.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use gpu_core::internal::host_copy::{into_checked_vec, try_with_capacity};
use gpu_core::internal::order::Fence;
use gpu_core::internal::streams::copy_stream;
use gpu_core::{Device, DeviceCopy, Error, ErrorKind, Result, fail};
use gpu_mem::internal::host_copy::copy_shared;
use gpu_mem::internal::order::AllocationExt;
use gpu_mem::internal::slices::{assume_writable, unaligned_slice};
use gpu_mem::internal::support::element_count;
use gpu_mem::{Allocation, Slice, SliceMut};
use ndarray::{Array, ArrayRef, Dimension, IntoDimension};

use crate::host_memory::Mapping;
use crate::slot::Ledger;

pub(crate) enum Memory {
    Device(Allocation),
    Host(Mapping),
}

/// What all views of a region in this process share.
pub(crate) struct Backing {
    pub memory: Memory,
    pub is_read_only: bool,
    pub slots: Ledger,
}

impl Backing {
    pub(crate) fn new(memory: Memory, is_read_only: bool) -> Arc<Self> {
        Arc::new(Self { memory, is_read_only, slots: Ledger::default() })
    }
}

/// A range of shared memory, with the calls that read and write it.
///
/// Every region, slot, channel's tensor and published tensor dereferences to one.
///
/// Offsets are in bytes from the view's start. Writing needs only `&self`, since no borrow could
/// keep another process out; device work through one region is ordered as for any buffer. Work
/// through a second mapping of the same memory, as after receiving it, is not ordered with that.
/// A read that races with a write gets a mix of old and new bytes.
///
/// ```
/// use gpu_shm::FdRegion;
/// use gpu_shm::ndarray::array;
///
/// # let Ok(device) = gpu_shm::gpu_core::Device::new(0) else { return Ok(()) };
/// let (region, stream) = (FdRegion::on_device(&device, 4096)?, device.new_stream()?);
/// // From the host, which blocks.
/// region.write(0, &[&[1.0f32, 2.0]])?;
/// // On a stream, as a kernel would: 2 elements from byte 8 on.
/// region.slice_mut::<f32>(8, 2)?.fill(9.0, &stream)?;
/// // Reading waits for that work.
/// assert_eq!(region.read::<f32, _>(0, (2, 2))?, array![[1.0, 2.0], [9.0, 9.0]]);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
pub struct RegionView {
    // First, so that a slot is given back while its memory is still there.
    pub(crate) anchor: Option<Arc<dyn Any + Send + Sync>>,
    pub(crate) backing: Arc<Backing>,
    pub(crate) range: Range<usize>,
}

impl RegionView {
    pub(crate) fn new(backing: Arc<Backing>, range: Range<usize>) -> Self {
        Self { anchor: None, backing, range }
    }

    /// The size of the view in bytes.
    pub fn size_in_bytes(&self) -> usize {
        self.range.len()
    }

    /// The device that holds the memory, or `None` for host memory.
    pub fn device(&self) -> Option<Device> {
        self.allocation().map(Allocation::device)
    }

    /// Whether the memory was shared read-only, so that writes fail.
    pub fn is_read_only(&self) -> bool {
        self.backing.is_read_only
    }

    fn locate_elements<T>(&self, offset: usize, len: usize) -> Result<usize> {
        match len.checked_mul(size_of::<T>()) {
            Some(bytes) => self.locate(offset, bytes),
            None => {
                fail!(Overflow, "the size of {len} elements of {} bytes overflows", size_of::<T>())
            }
        }
    }

    /// Views `len` elements from byte `offset` on as a device slice, for a kernel or for copies in
    /// stream order. `offset` must be aligned for `T`.
    ///
    /// # Errors
    /// `OutOfBounds`; `InvalidInput` if they are not aligned; `Unsupported` for host memory.
    pub fn slice<T: DeviceCopy>(&self, offset: usize, len: usize) -> Result<Slice<'_, T>> {
        let Memory::Device(allocation) = &self.backing.memory else {
            fail!(Unsupported, "a region of host memory has no device slice; read or write it");
        };
        // SAFETY: the bytes are initialised, since every region starts zeroed.
        unsafe { Slice::from_allocation(allocation, self.locate_elements::<T>(offset, len)?, len) }
    }

    /// Views elements as [`slice`](Self::slice) does, for writing. Call
    /// [`synchronize`](Self::synchronize) before telling another process of the writes.
    ///
    /// # Errors
    /// `PermissionDenied` if it is read-only; `OutOfBounds` past its end.
    pub fn slice_mut<T: DeviceCopy>(&self, offset: usize, len: usize) -> Result<SliceMut<'_, T>> {
        self.check_writable()?;
        let slice = self.slice(offset, len)?;
        // SAFETY: it is writable, and safe code has no reference into it.
        Ok(unsafe { assume_writable(slice) })
    }

    /// The address of its first byte, if it is host memory. Other processes may write there at
    /// any time, so a reference made from it is the caller's risk.
    pub fn host_ptr(&self) -> Option<*mut u8> {
        match &self.backing.memory {
            Memory::Host(mapping) => Some(mapping.at(self.range.start)),
            Memory::Device(_) => None,
        }
    }

    /// Blocks until all of this process's device work on these bytes is done.
    pub fn synchronize(&self) -> Result<()> {
        self.backing.synchronize(self.range.clone())
    }

    /// Copies elements of this shape, in C order, into a new array. Blocks until that is done.
    ///
    /// Only those bytes move, and `offset` need not be aligned.
    ///
    /// # Errors
    /// `OutOfBounds` past its end; `InvalidData` if the bits are no `T`.
    #[doc(alias = "get_contents_as_numpy")]
    pub fn read<T: DeviceCopy, S: IntoDimension>(
        &self,
        offset: usize,
        shape: S,
    ) -> Result<Array<T, S::Dim>> {
        let shape = shape.into_dimension();
        let elements = self.read_vec(offset, element_count(&shape)?)?;
        Array::from_shape_vec(shape, elements)
            .map_err(|error| Error::new(ErrorKind::Overflow, error))
    }

    /// Copies elements as [`read`](Self::read) does, into an existing array of any layout.
    ///
    /// ```
    /// use gpu_shm::ndarray::{Array2, array};
    ///
    /// let region = gpu_shm::FdRegion::on_host(4096)?;
    /// region.write(0, &[&[1u8, 2]])?;
    /// let mut matrix = Array2::<u8>::zeros((2, 2));
    /// region.read_into(0, &mut matrix.column_mut(1))?;
    /// assert_eq!(matrix, array![[0, 1], [0, 2]]);
    /// # Ok::<(), gpu_shm::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds` past its end; `InvalidData` if the bits are no `T`.
    pub fn read_into<T: DeviceCopy, D: Dimension>(
        &self,
        offset: usize,
        array: &mut ArrayRef<T, D>,
    ) -> Result<()> {
        let start = self.locate_elements::<T>(offset, array.len())?;
        let is_plain = std::any::TypeId::of::<T>() == std::any::TypeId::of::<T::Bits>();
        match (&self.backing.memory, array.as_slice_mut()) {
            (Memory::Device(allocation), Some(out)) => {
                // SAFETY: the bytes are initialised, since every region starts zeroed.
                let slice = unsafe { unaligned_slice(allocation, start, out.len()) }?;
                slice.copy_to_host(out, &copy_stream(&allocation.device())?)?;
            }
            (Memory::Host(mapping), Some(out)) if is_plain => {
                let size = size_of_val(out);
                // SAFETY: the range is mapped, and any bytes are a valid `T`.
                unsafe { copy_shared(out.as_mut_ptr().cast(), mapping.at(start), size) };
            }
            _ => array.assign(&self.read(offset, array.raw_dim())?),
        }
        Ok(())
    }

    pub(crate) fn read_vec<T: DeviceCopy>(&self, offset: usize, len: usize) -> Result<Vec<T>> {
        let start = self.locate_elements::<T>(offset, len)?;
        match &self.backing.memory {
            Memory::Device(allocation) => {
                // SAFETY: the bytes are initialised, since every region starts zeroed.
                unsafe { unaligned_slice(allocation, start, len) }?
                    .to_host(&copy_stream(&allocation.device())?)
            }
            Memory::Host(mapping) => {
                let mut bits = try_with_capacity::<T::Bits>(len)?;
                // SAFETY: the range is mapped, the vector has room, and any bytes are valid `Bits`.
                unsafe {
                    copy_shared(bits.as_mut_ptr().cast(), mapping.at(start), len * size_of::<T>());
                    bits.set_len(len);
                }
                into_checked_vec(bits)
            }
        }
    }
}

impl Backing {
    pub(crate) fn synchronize(&self, range: Range<usize>) -> Result<()> {
        match &self.memory {
            // The stream that a region was allocated on is gone, so the tracker has every use.
            Memory::Device(allocation) => {
                allocation.tracker().fences(range).iter().try_for_each(Fence::synchronize)
            }
            Memory::Host(_) => Ok(()),
        }
    }
}

impl fmt::Debug for RegionView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.device().map_or("the host".into(), |device| device.to_string());
        write!(f, "RegionView(bytes {:?} on {place})", self.range)
    }
}

/// What lies behind a [`RegionView`].
pub trait RegionViewExt: Sized {
    /// Another view of the same bytes, which keeps them, and their slot, taken.
    fn share(&self) -> Self;

    /// The device memory that it is part of.
    fn allocation(&self) -> Option<&Allocation>;

    /// Where `bytes` bytes at `offset` start in the backing memory.
    fn locate(&self, offset: usize, bytes: usize) -> Result<usize>;

    /// Fails if it is read-only.
    fn check_writable(&self) -> Result<()>;
}

impl RegionViewExt for RegionView {
    fn share(&self) -> Self {
        Self {
            anchor: self.anchor.clone(),
            backing: self.backing.clone(),
            range: self.range.clone(),
        }
    }

    #[inline]
    fn allocation(&self) -> Option<&Allocation> {
        match &self.backing.memory {
            Memory::Device(allocation) => Some(allocation),
            Memory::Host(_) => None,
        }
    }

    fn locate(&self, offset: usize, bytes: usize) -> Result<usize> {
        let size = self.size_in_bytes();
        if offset.checked_add(bytes).is_none_or(|end| end > size) {
            fail!(OutOfBounds, "{bytes} bytes at offset {offset} pass the end of {size} bytes");
        }
        Ok(self.range.start + offset)
    }

    fn check_writable(&self) -> Result<()> {
        if self.is_read_only() {
            fail!(PermissionDenied, "the region was shared read-only");
        }
        Ok(())
    }
}
