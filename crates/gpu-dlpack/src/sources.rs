//! Tensors that take over memory of ours, and that lend theirs as our slices.

use std::sync::Arc;

use gpu_core::{Element, Result, fail};
use gpu_mem::internal::slices::{assume_writable, unaligned_slice};
use gpu_mem::{Buffer, DeviceArray, GrowableBuffer, PinnedBuffer, Slice, SliceMut};
use ndarray::{Array, Dimension};

use crate::Tensor;
use crate::format::Format;
use crate::layout::Layout;
use crate::memory::Memory;

impl Tensor {
    /// The elements at the start of `memory`, which has that many, in C order.
    pub(crate) fn packed(memory: Memory, format: Format, shape: &[usize]) -> Self {
        let address = memory.addresses.start;
        Self::new(Arc::new(memory), address, format, Layout::packed(shape), false)
    }

    /// The elements of a contiguous tensor on a device, with no copy, for what takes a buffer's
    /// slice, such as gpu-mem's copies and its bridge to cuBLAS.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    /// use gpu_dlpack::ndarray::array;
    ///
    /// # let Ok(device) = gpu_dlpack::gpu_core::Device::new(0) else { return Ok(()) };
    /// let stream = device.new_stream()?;
    /// let mut matrix = Tensor::from(array![[1, 2], [3, 4]]).to_device_tensor(&stream)?;
    /// matrix.as_slice_mut::<i32>()?.slice_mut(2..)?.fill(0, &stream)?;
    /// assert_eq!(matrix.as_slice::<i32>()?.to_host(&stream)?, [1, 2, 0, 0]);
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not its type, or if it is not contiguous; `WrongDevice` for a
    /// tensor on the host.
    pub fn as_slice<T: Element>(&self) -> Result<Slice<'_, T>> {
        self.view.format.check_is::<T>()?;
        if !self.is_contiguous() {
            fail!(InvalidInput, "{self:?} is not contiguous; copy it with `to_device_tensor`");
        }
        let allocation = self.device().map(|device| self.view.memory.allocation_for(device));
        let Some(allocation) = allocation.transpose()?.flatten() else {
            fail!(WrongDevice, "{self:?} is not on a device; copy it with `to_device_tensor`");
        };
        let offset = if self.is_empty() { 0 } else { self.range_in(allocation).start };
        // SAFETY: a tensor's elements are initialised.
        unsafe { unaligned_slice(allocation, offset, self.len()) }
    }

    /// As [`as_slice`](Self::as_slice), for writing.
    ///
    /// # Errors
    /// Also `PermissionDenied` if it is read-only.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<SliceMut<'_, T>> {
        self.check_writable()?;
        let slice = self.as_slice()?;
        // SAFETY: the tensor is writable, and the host has no reference into a device's tensor.
        Ok(unsafe { assume_writable(slice) })
    }
}

impl<T: Element> From<Buffer<T>> for Tensor {
    /// With one axis.
    fn from(buffer: Buffer<T>) -> Self {
        let shape = [buffer.len()];
        Self::packed(Memory::of_allocation(buffer.into_allocation()), Format::of::<T>(), &shape)
    }
}

impl<T: Element> From<GrowableBuffer<T>> for Tensor {
    /// With one axis, of its present length.
    fn from(buffer: GrowableBuffer<T>) -> Self {
        buffer.into_buffer().into()
    }
}

impl<T: Element, D: Dimension> From<DeviceArray<T, D>> for Tensor {
    fn from(array: DeviceArray<T, D>) -> Self {
        let shape = array.raw_dim();
        let memory = Memory::of_allocation(array.into_buffer().into_allocation());
        Self::packed(memory, Format::of::<T>(), shape.slice())
    }
}

impl<T: Element> From<PinnedBuffer<T>> for Tensor {
    /// With one axis.
    fn from(buffer: PinnedBuffer<T>) -> Self {
        let shape = [buffer.len()];
        let mut memory = Memory::of_allocation(buffer.into_allocation());
        // An empty allocation has no kind.
        memory.location = crate::Location::Pinned;
        Self::packed(memory, Format::of::<T>(), &shape)
    }
}

impl<T: Element> From<Vec<T>> for Tensor {
    /// With one axis.
    fn from(elements: Vec<T>) -> Self {
        let shape = [elements.len()];
        Self::packed(Memory::of_vec(elements), Format::of::<T>(), &shape)
    }
}

impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor {
    /// With the array's own strides.
    fn from(array: Array<T, D>) -> Self {
        let layout = Layout { shape: array.shape().into(), strides: array.strides().into() };
        let (elements, first) = array.into_raw_vec_and_offset();
        let memory = Memory::of_vec(elements);
        let address = memory.addresses.start + first.unwrap_or(0) * size_of::<T>();
        Self::new(Arc::new(memory), address, Format::of::<T>(), layout, false)
    }
}
