//! Working beside [cudarc](https://docs.rs/cudarc) (feature `cudarc`).
//!
//! Both libraries use a device's primary context. [`borrow_stream`] shares a stream, and a
//! `CudaSlice`, `CudaView` or `CudaViewMut` is [`DeviceMemory`]: pass it to a launch as it is.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use ::cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr as _, DevicePtrMut as _, DeviceSlice,
    SyncOnDrop,
};

use crate::driver::types::Handle;
use crate::error::report;
use crate::stream::Origin;
use crate::{Device, DeviceMemory, DeviceMemoryMut, DevicePtr, Result, Stream, Submission, fail};

/// A cudarc stream as one of ours. It keeps the original alive, and cannot be captured.
///
/// # Errors
/// [`WrongDevice`](crate::ErrorKind::WrongDevice) if its context is not a primary one.
pub fn borrow_stream(stream: &Arc<CudaStream>) -> Result<Stream> {
    let device = Device::new(stream.context().ordinal())?;
    if stream.context().cu_ctx().cast() != device.raw_context()? {
        fail!(WrongDevice, "the cudarc stream is not of {device}'s primary context");
    }
    let origin = Origin::Borrowed { _owner: Some(Box::new(AssertUnwindSafe(stream.clone()))) };
    // SAFETY: the borrow holds the stream's owner.
    unsafe { Stream::borrow(&device, Handle(stream.cu_stream().cast()), origin) }
}

/// Orders the submission's work as if it were queued on `own`, the slice's stream. That is right
/// whether or not cudarc's event tracking is on, and also orders the slice's free.
fn declare<'a>(
    own: &Arc<CudaStream>,
    (address, record_use): (u64, SyncOnDrop<'a>),
    submission: &mut Submission<'a>,
) -> Result<DevicePtr> {
    if submission.is_capturing() {
        fail!(Capturing, "a graph cannot keep a cudarc slice alive; use a gpu-mem buffer");
    }
    let (own, ours) = (borrow_stream(own)?, submission.stream());
    let same = own.device() == ours.device() && own.as_raw() == ours.as_raw();
    if !same {
        ours.wait_event(&own.record()?)?;
    }
    submission.on_close(move || {
        if !same && ours.record().and_then(|event| own.wait_event(&event)).is_err() {
            report("ordering a cudarc slice", ours.synchronize());
        }
        // cudarc makes its context current and leaves it so.
        let _restore = crate::DeviceGuard::new(&own.device());
        drop(record_use);
    });
    Ok(DevicePtr::new(address))
}

/// A slice's stream, for as long as the slice is borrowed.
///
/// # Safety
/// The slice that holds `stream` stays borrowed for `'a`.
unsafe fn held_for<'a>(stream: &Arc<CudaStream>) -> &'a CudaStream {
    // SAFETY: the slice keeps the stream alive, in an allocation of its own that nothing mutates.
    unsafe { &*Arc::as_ptr(stream) }
}

macro_rules! readable {
    ($($type:ty),*) => {$(
        // SAFETY: `declare` orders the work with cudarc's own, and before the slice's free.
        unsafe impl<T> DeviceMemory for $type {
            fn resident_on(&self) -> Option<Device> {
                Device::new(DeviceSlice::stream(self).context().ordinal()).ok()
            }

            fn span_in_bytes(&self) -> usize {
                DeviceSlice::num_bytes(self)
            }

            fn declare_read<'a>(&'a self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
                let own = DeviceSlice::stream(self);
                let _restore = crate::DeviceGuard::new(&submission.stream().device())?;
                declare(own, self.device_ptr(own), submission)
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        // SAFETY: as for `DeviceMemory`.
        unsafe impl<T> DeviceMemoryMut for $type {
            fn declare_write<'a>(&'a mut self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
                let own = DeviceSlice::stream(self).clone();
                let _restore = crate::DeviceGuard::new(&submission.stream().device())?;
                // SAFETY: `self` holds the stream and is borrowed for `'a`.
                declare(&own, self.device_ptr_mut(unsafe { held_for(&own) }), submission)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
