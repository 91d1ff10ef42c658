//! Tensors over [cudarc](https://docs.rs/cudarc)'s slices (feature `cudarc`).

use std::sync::Arc;

use ::cudarc::driver::{CudaSlice, DevicePtrMut};
use gpu_core::{DeviceGuard, Element, Result};

use crate::foreign::Foreign;
use crate::format::Format;
use crate::memory::{Memory, Owner};
use crate::{Location, Tensor};

/// Takes over a slice, as a tensor with one axis. Does not block.
///
/// Its uses follow cudarc's earlier work, and the slice is freed once they are done.
///
/// ```
/// # if gpu_dlpack::gpu_core::Device::new(0).is_err() { return Ok(()); }
/// let theirs = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let tensor = gpu_dlpack::cudarc::into_tensor(theirs.alloc_zeros::<f32>(6)?)?;
/// assert_eq!(tensor.shape(), [6]);
/// assert_eq!(tensor.to_host_array::<f32>()?.sum(), 0.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// `WrongDevice` if the slice's context is not a primary one.
pub fn into_tensor<T: Element>(mut slice: CudaSlice<T>) -> Result<Tensor> {
    let theirs = Arc::clone(slice.stream());
    let stream = gpu_core::cudarc::borrow_stream(&theirs)?;
    // cudarc makes its context current and leaves it so.
    let _restore = DeviceGuard::new(&stream.device())?;
    // This makes the slice's stream wait for its uses on others.
    let start = slice.device_ptr_mut(&theirs).0 as usize;
    let (addresses, shape) = (start..start + slice.num_bytes(), [slice.len()]);
    let location = Location::Device(stream.device());
    let stream = crate::order::for_any_thread(&stream)?;
    // SAFETY: the slice owns those bytes, and its work is in its stream's order.
    let owner = Owner::Foreign(unsafe { Foreign::new(Box::new(Owned(Some(slice))), Some(stream)) });
    Ok(Tensor::packed(Memory::new(addresses, location, owner), Format::of::<T>(), &shape))
}

/// Restores the thread's context after the slice's drop.
struct Owned<T>(Option<CudaSlice<T>>);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        let device = self.0.as_ref().map(|slice| gpu_core::Device::new(slice.ordinal()));
        let _restore = device.map(|device| DeviceGuard::new(&device?));
        self.0 = None;
    }
}
