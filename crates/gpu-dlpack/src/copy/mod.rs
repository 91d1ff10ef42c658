//! Copies of any tensor, in C order.

mod from_host;
mod gather;
mod units;

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use gpu_core::internal::host_copy::{into_checked_vec, try_with_capacity};
use gpu_core::internal::streams::copy_stream;
use gpu_core::{Device, DeviceCopy, Element, Error, ErrorKind, Result, Stream, fail};
use gpu_mem::internal::host_copy::download_to;
use gpu_mem::internal::slices::{cast_for_copy, initialize, unaligned_slice};
use gpu_mem::{Buffer, DeviceArray, Resource, Slice, SliceMut, UninitBuffer};
use ndarray::{ArrayD, IxDyn};

use crate::Tensor;
use crate::memory::Memory;

/// The unit of a host copy's memory. JAX copies host memory that is not aligned to 64 bytes.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

// SAFETY: it is 64 bytes with no padding.
unsafe impl Zeroable for Line {}
// SAFETY: it is 64 bytes with no padding, and any bits are valid.
unsafe impl Pod for Line {}

/// Copies, always in C order and after all earlier work on the tensor.
///
/// A device's strided tensor is read by a small kernel that ships with this crate. Its first use
/// loads it, and for that the driver may wait until the device is idle.
impl Tensor {
    /// Copies it into a new ndarray array on the host. Blocks until that is done.
    ///
    /// [`Tensor`] has an example.
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not its type; `InvalidData` if an element is not a valid `T`.
    #[doc(alias = "numpy", alias = "asnumpy")]
    pub fn to_host_array<T: Element>(&self) -> Result<ArrayD<T>> {
        self.view.format.check_is::<T>()?;
        let elements = match self.device() {
            _ if self.is_empty() => Vec::new(),
            Some(device) => {
                let stream = copy_stream(&device)?;
                self.contiguous(&stream)?.elements(device)?.to_host(&stream)?
            }
            None => {
                let mut bits = try_with_capacity::<T::Bits>(self.len())?;
                // SAFETY: the vector is new and has room; then all of it has been written.
                unsafe {
                    from_host::copy(bits.as_mut_ptr().cast(), self)?;
                    bits.set_len(self.len());
                }
                into_checked_vec(bits)?
            }
        };
        ArrayD::from_shape_vec(self.shape(), elements)
            .map_err(|it| Error::new(ErrorKind::Overflow, it))
    }

    /// Copies it into a new typed array on `stream`'s device.
    ///
    /// The memory comes from the device's current resource. The copy blocks only for a host tensor.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let on_device = Tensor::from(vec![1u32, 2, 3]).to_device_array::<u32>(&stream)?;
    /// assert_eq!(on_device.slice(1..)?.to_host(&stream)?, [2, 3]);
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not its type.
    #[track_caller]
    pub fn to_device_array<T: Element>(&self, stream: &Stream) -> Result<DeviceArray<T>> {
        self.view.format.check_is::<T>()?;
        DeviceArray::from_buffer(self.to_buffer(stream)?, IxDyn(self.shape()))
    }

    /// Copies it into a new contiguous tensor on `stream`'s device.
    ///
    /// It works as [`to_device_array`](Self::to_device_array) does, for any element type.
    ///
    /// ```
    /// use gpu_dlpack::{Location, Tensor};
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let on_device = Tensor::from(vec![1u32, 2, 3]).to_device_tensor(&stream)?;
    /// assert_eq!(on_device.location(), Location::Device(device));
    /// let on_host = on_device.to_host_tensor()?;
    /// assert_eq!(on_host.view::<u32>()?.as_slice(), Some(&[1, 2, 3][..]));
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "contiguous", alias = "cuda", alias = "to_device")]
    pub fn to_device_tensor(&self, stream: &Stream) -> Result<Self> {
        self.copy_in(&gpu_mem::current_resource(&stream.device())?, stream)
    }

    #[track_caller]
    pub(crate) fn copy_in(&self, resource: &dyn Resource, stream: &Stream) -> Result<Self> {
        let room = UninitBuffer::<u8>::new_in(self.size_in_bytes(), resource, stream)?;
        let bytes = self.fill(room, stream)?;
        Ok(self.copied_to(Memory::of_allocation(bytes.into_allocation())))
    }

    /// Copies it into a new contiguous tensor on the host. Blocks until that is done.
    ///
    /// Unlike [`to_host_array`](Self::to_host_array), it takes any element type.
    #[doc(alias = "cpu", alias = "to_host")]
    pub fn to_host_tensor(&self) -> Result<Self> {
        let count = self.size_in_bytes().div_ceil(size_of::<Line>());
        let mut lines = try_with_capacity(count)?;
        lines.resize(count, Line::zeroed());
        // SAFETY: the vector is new and has room.
        unsafe { self.copy_to_address(lines.as_mut_ptr().cast()) }?;
        Ok(self.copied_to(Memory::of_vec(lines)))
    }

    /// Copies its elements, as bytes in C order, into existing memory on any device.
    ///
    /// It blocks only for a host tensor.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    /// use gpu_dlpack::gpu_mem::Buffer;
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let mut batch = Buffer::<u32>::zeroed(4, &stream)?;
    /// Tensor::from(vec![7u32, 8]).copy_to(batch.slice_mut(2..)?.cast_mut::<u8>()?, &stream)?;
    /// assert_eq!(batch.to_host(&stream)?, [0, 0, 7, 8]);
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` unless `target` has [`size_in_bytes`](Self::size_in_bytes) bytes. Under
    /// capture, `Capturing` for a tensor of another device that is strided or overlaps `target`.
    pub fn copy_to<'a>(&self, target: impl Into<SliceMut<'a, u8>>, stream: &Stream) -> Result<()> {
        let mut target = target.into();
        if target.len() != self.size_in_bytes() {
            fail!(
                InvalidInput,
                "{self:?} has {} bytes, and the target {}",
                self.size_in_bytes(),
                target.len()
            );
        }
        let Some(device) = self.device().filter(|_| !self.is_empty()) else {
            return if self.is_empty() { Ok(()) } else { from_host::upload(target, self, stream) };
        };
        let start = target.ptr().address() as usize;
        let overlaps = self.overlaps(start..start + target.len());
        if self.is_contiguous() && !overlaps {
            return target.copy_from(self.elements(device)?, stream);
        }
        if device == stream.device() && device == target.device() && !overlaps {
            return gather::gather(target, self, stream);
        }
        if device != stream.device() && stream.submit(|submission| Ok(submission.is_capturing()))? {
            // That kernel would run now, and each replay would copy what it read.
            fail!(
                Capturing,
                "a graph on {} cannot gather {self:?}; make it contiguous first",
                stream.device()
            );
        }
        // The kernel runs on the tensor's own device, which needs no peer access.
        let near = if device == stream.device() { stream.clone() } else { copy_stream(&device)? };
        target.copy_from(&self.to_buffer::<u8>(&near)?, stream)
    }

    /// Copies its elements to the host in C order, and blocks until that is done.
    ///
    /// # Safety
    /// `to` is host memory with room for its bytes, and no Rust reference points into that memory.
    pub(crate) unsafe fn copy_to_address(&self, to: *mut u8) -> Result<()> {
        let size = self.size_in_bytes();
        match self.device() {
            _ if size == 0 => Ok(()),
            Some(device) => {
                let stream = copy_stream(&device)?;
                let packed = self.contiguous(&stream)?;
                // SAFETY: the caller promises room at `to` that no reference points into.
                unsafe { download_to(to, packed.elements::<u8>(device)?, &stream) }
            }
            // SAFETY: the caller promises room at `to` that no reference points into. The source
            // does not overlap it, or is a new copy.
            None => unsafe {
                match self.overlaps(to as usize..to as usize + size) {
                    true => from_host::copy(to, &self.to_host_tensor()?),
                    false => from_host::copy(to, self),
                }
            },
        }
    }

    fn overlaps(&self, addresses: Range<usize>) -> bool {
        let span = self.span();
        span.start < addresses.end && addresses.start < span.end
    }

    /// Copies it into a new buffer. `T` must be its element type, or `u8`.
    #[track_caller]
    fn to_buffer<T: DeviceCopy>(&self, stream: &Stream) -> Result<Buffer<T>> {
        self.fill(UninitBuffer::new(self.size_in_bytes() / size_of::<T>(), stream)?, stream)
    }

    fn fill<T: DeviceCopy>(&self, room: UninitBuffer<T>, stream: &Stream) -> Result<Buffer<T>> {
        // SAFETY: a copy writes all of its target, or fails.
        unsafe { initialize(room, stream, |all| self.copy_to(cast_for_copy(all), stream)) }
    }

    fn contiguous(&self, stream: &Stream) -> Result<Cow<'_, Self>> {
        Ok(if self.is_contiguous() {
            Cow::Borrowed(self)
        } else {
            Cow::Owned(self.to_device_tensor(stream)?)
        })
    }

    /// Its elements as a slice. It must be contiguous, on `device` and not empty, and `T` must be
    /// its element type or `u8`.
    pub(crate) fn elements<T: DeviceCopy>(&self, device: Device) -> Result<Slice<'_, T>> {
        let Some(allocation) = self.view.memory.allocation_for(device)? else {
            fail!(WrongDevice, "{self:?} is not device memory");
        };
        let range = self.range_in(allocation);
        // SAFETY: a tensor's elements are initialised.
        unsafe { unaligned_slice(allocation, range.start, range.len() / size_of::<T>()) }
    }

    fn copied_to(&self, memory: Memory) -> Self {
        Self::packed(Memory { is_copied: true, ..memory }, self.view.format, self.shape())
    }
}
