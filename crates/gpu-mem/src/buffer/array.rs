//! A buffer with a shape.

use bytemuck::Zeroable;
use gpu_core::{DeviceCopy, Error, ErrorKind, Result, Stream, fail};
use ndarray::{Array, Dimension, IntoDimension, IxDyn};

use super::methods::{readable, writable};
use crate::{Buffer, Slice};

/// An n-dimensional array on a device, always in C order.
///
/// It is a [`Buffer`] with a shape. [`to_device`](crate::to_device) makes one from an ndarray
/// array.
///
/// ```
/// use gpu_mem::DeviceArray;
/// use gpu_mem::ndarray::array;
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let mut matrix = DeviceArray::<i32, _>::zeroed((2, 3), &stream)?;
/// matrix.slice_mut(3..)?.fill(7, &stream)?; // the second row
/// assert_eq!(matrix.shape(), [2, 3]);
/// assert_eq!(matrix.to_host(&stream)?, array![[0, 0, 0], [7, 7, 7]]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
pub struct DeviceArray<T, D = IxDyn> {
    buffer: Buffer<T>,
    shape: D,
}

/// The number of elements in `shape`, or `Overflow` if ndarray would refuse that shape.
pub fn element_count(shape: &impl Dimension) -> Result<usize> {
    let mut lengths = shape.slice().iter().map(|len| (*len).max(1));
    match lengths.try_fold(1usize, usize::checked_mul).map(isize::try_from) {
        Some(Ok(_)) => Ok(shape.size()),
        _ => fail!(Overflow, "the number of elements in the shape {:?} overflows", shape.slice()),
    }
}

impl<T: DeviceCopy, D: Dimension> DeviceArray<T, D> {
    /// Allocates an array of zeros. Blocks only if the allocation does.
    ///
    /// # Errors
    /// `OutOfMemory`; `Overflow` if the shape's size does not fit.
    #[track_caller]
    #[doc(alias = "zeros")]
    pub fn zeroed(shape: impl IntoDimension<Dim = D>, stream: &Stream) -> Result<Self>
    where
        T: Zeroable,
    {
        Self::filled(shape, T::zeroed(), stream)
    }

    /// Allocates an array whose elements are all `value`. Blocks only if the allocation does.
    ///
    /// # Errors
    /// As for [`zeroed`](Self::zeroed).
    #[track_caller]
    pub fn filled(shape: impl IntoDimension<Dim = D>, value: T, stream: &Stream) -> Result<Self> {
        let shape = shape.into_dimension();
        Ok(Self { buffer: Buffer::filled(element_count(&shape)?, value, stream)?, shape })
    }

    /// Gives a buffer a shape, with no copy.
    ///
    /// # Errors
    /// `InvalidInput` if the shape has another number of elements. The buffer is then dropped.
    pub fn from_buffer(buffer: Buffer<T>, shape: impl IntoDimension<Dim = D>) -> Result<Self> {
        let shape = shape.into_dimension();
        if element_count(&shape)? != buffer.len() {
            fail!(
                InvalidInput,
                "{} elements cannot have the shape {:?}",
                buffer.len(),
                shape.slice()
            );
        }
        Ok(Self { buffer, shape })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.shape.slice()
    }

    /// The shape as an ndarray dimension, for making another array of the same shape.
    pub fn raw_dim(&self) -> D {
        self.shape.clone()
    }

    /// Borrows all the elements, in C order.
    pub fn as_slice(&self) -> Slice<'_, T> {
        self.buffer.as_slice()
    }

    /// Turns it into a flat buffer of its elements in C order, with no copy.
    pub fn into_buffer(self) -> Buffer<T> {
        self.buffer
    }

    /// Copies it into a new ndarray array on the host. Blocks until that is done.
    ///
    /// # Errors
    /// `InvalidData` if an element is not a valid `T`, such as a `bool` of 2; `Capturing` under
    /// capture.
    #[doc(alias = "asnumpy")]
    pub fn to_host(&self, stream: &Stream) -> Result<Array<T, D>> {
        Array::from_shape_vec(self.raw_dim(), self.buffer.to_host(stream)?)
            .map_err(|error| Error::new(ErrorKind::Overflow, error))
    }
}

readable!(@flat [T: DeviceCopy, D: Dimension] DeviceArray<T, D>, '_);
writable!([T: DeviceCopy, D: Dimension] DeviceArray<T, D>);
