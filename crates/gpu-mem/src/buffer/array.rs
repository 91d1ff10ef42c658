//! A buffer with a shape.

use bytemuck::Zeroable;
use gpu_core::{DeviceCopy, Error, ErrorKind, Result, Stream, fail};
use ndarray::{Array, Dimension, IntoDimension, IxDyn};

use super::methods::{readable, writable};
use crate::{Buffer, Slice};

/// An n-dimensional array on a device, always in C order.
pub struct DeviceArray<T, D = IxDyn> {
    buffer: Buffer<T>,
    shape: D,
}

/// The number of elements in a shape that ndarray would accept.
pub fn element_count(shape: &impl Dimension) -> Result<usize> {
    let mut lengths = shape.slice().iter().map(|len| (*len).max(1));
    match lengths.try_fold(1usize, usize::checked_mul).map(isize::try_from) {
        Some(Ok(_)) => Ok(shape.size()),
        _ => fail!(Overflow, "the number of elements in the shape {:?} overflows", shape.slice()),
    }
}

impl<T: DeviceCopy, D: Dimension> DeviceArray<T, D> {
    /// Zeros in this shape. Blocks only if its resource does.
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

    /// Copies of `value` in this shape. Blocks only if its resource does.
    ///
    /// # Errors
    /// As for [`zeroed`](Self::zeroed).
    #[track_caller]
    pub fn filled(shape: impl IntoDimension<Dim = D>, value: T, stream: &Stream) -> Result<Self> {
        let shape = shape.into_dimension();
        Ok(Self { buffer: Buffer::filled(element_count(&shape)?, value, stream)?, shape })
    }

    /// Gives a buffer a shape with as many elements.
    ///
    /// # Errors
    /// `InvalidInput` if the counts differ; the buffer is then dropped.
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

    /// Its shape as ndarray's constructors and ours take it.
    pub fn raw_dim(&self) -> D {
        self.shape.clone()
    }

    /// Its elements in C order, for reading.
    pub fn as_slice(&self) -> Slice<'_, T> {
        self.buffer.as_slice()
    }

    /// Its elements in C order.
    pub fn into_buffer(self) -> Buffer<T> {
        self.buffer
    }

    /// Copies it into a new array. Blocks until that is done.
    ///
    /// # Errors
    /// `InvalidData` if the bits of an element are not a `T`, as with a `bool` of 2.
    #[doc(alias = "asnumpy")]
    pub fn to_host(&self, stream: &Stream) -> Result<Array<T, D>> {
        Array::from_shape_vec(self.raw_dim(), self.buffer.to_host(stream)?)
            .map_err(|error| Error::new(ErrorKind::Overflow, error))
    }
}

readable!(@flat [T: DeviceCopy, D: Dimension] DeviceArray<T, D>, '_);
writable!([T: DeviceCopy, D: Dimension] DeviceArray<T, D>);
