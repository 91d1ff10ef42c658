//! Uses [cudarc](https://docs.rs/cudarc)'s streams and memory with this crate (feature `cudarc`).
//!
//! Both libraries use a device's primary context. [`borrow_stream`] shares a stream, and a
//! `CudaSlice`, `CudaView` or `CudaViewMut` is [`DeviceMemory`]: pass it to a launch as it is. The
//! guide [Working beside cudarc](crate::guide::beside_cudarc) has examples.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use ::cudarc::driver::{
    CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr as _, DevicePtrMut as _,
    DeviceSlice, SyncOnDrop,
};
use smallvec::SmallVec;

use crate::driver::api;
use crate::driver::types::Handle;
use crate::error::report;
use crate::stream::{Origin, is_being_captured};
use crate::{
    Device, DeviceGuard, DeviceMemory, DeviceMemoryMut, DevicePtr, Event, Result, Stream,
    Submission, fail,
};

/// Wraps a cudarc stream as a [`Stream`], so that both libraries queue their work on it.
///
/// The result keeps the original alive, and cannot be captured. Keep it, and do not borrow for each
/// call: gpu-mem's pool caches memory for each borrow separately.
///
/// The exception is a stream from [`Device::new_stream`] that was given to cudarc's unsafe
/// `wrap_borrowed_stream`. It comes back as the original `Stream`, which can be captured. Whoever
/// made that wrapper must then ensure that any cudarc memory which goes into the graph outlives the
/// graph's launches, and that its other uses are ordered with them.
///
/// ```
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// let theirs = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let ours = gpu_core::cudarc::borrow_stream(&theirs)?;
/// assert_eq!(ours.as_raw(), theirs.cu_stream().cast());
/// assert_eq!(ours.device(), device);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// [`WrongDevice`](crate::ErrorKind::WrongDevice) if its context is not a primary one.
pub fn borrow_stream(stream: &Arc<CudaStream>) -> Result<Stream> {
    let (device, handle) = (device_of(stream)?, handle_of(stream));
    if let Some(ours) = Stream::created_with(&device, handle) {
        return Ok(ours);
    }
    let origin = Origin::Borrowed { _owner: Some(Box::new(AssertUnwindSafe(stream.clone()))) };
    // SAFETY: the borrow holds the stream's owner.
    unsafe { Stream::borrow(&device, handle, origin) }
}

fn device_of(stream: &CudaStream) -> Result<Device> {
    let device = Device::new(stream.context().ordinal())?;
    if stream.context().cu_ctx().cast() != device.raw_context()? {
        fail!(WrongDevice, "the cudarc stream is not of {device}'s primary context");
    }
    Ok(device)
}

fn handle_of(stream: &CudaStream) -> Handle {
    let handle = Handle(stream.cu_stream().cast());
    if handle == Handle::NULL { Handle::LEGACY_STREAM } else { handle }
}

/// The cudarc streams that own the slices which a submission uses.
///
/// The work is ordered as if it were queued on each of them. That is right whether or not cudarc's
/// event tracking is on, and also orders a slice's free.
#[derive(Default)]
pub(crate) struct SliceStreams(SmallVec<[SliceStream; 1]>);

struct SliceStream {
    own: Arc<CudaStream>,
    device: Device,
    /// Whether a slice has been declared since the submission's stream last waited for this one.
    is_ahead: bool,
    /// The events in which cudarc notes the last uses of the slices. The slices own them.
    events: SmallVec<[Handle; 16]>,
}

impl SliceStreams {
    #[inline]
    fn of(&mut self, own: &Arc<CudaStream>) -> Result<&mut SliceStream> {
        let known = self.0.iter().position(|it| Arc::ptr_eq(&it.own, own));
        let index = known.unwrap_or(self.0.len());
        if known.is_none() {
            let (own, device) = (own.clone(), device_of(own)?);
            self.0.push(SliceStream { own, device, is_ahead: false, events: SmallVec::new() });
        }
        Ok(&mut self.0[index])
    }

    /// Makes `ours` wait for the work queued so far on the slices' streams.
    #[inline]
    pub(crate) fn follow(&mut self, ours: &Stream) -> Result<()> {
        for theirs in self.0.iter_mut().filter(|it| it.is_ahead) {
            // SAFETY: `own` keeps cudarc's stream alive, and `ours` is borrowed.
            unsafe { follow(theirs.stream(), (ours.device(), ours.handle())) }?;
            theirs.is_ahead = false;
        }
        Ok(())
    }

    /// Makes the slices' streams wait for the work queued so far on `ours`.
    #[inline]
    pub(crate) fn settle(&self, ours: &Stream) {
        for theirs in &self.0 {
            if theirs.settle(ours).is_err() {
                report("ordering a cudarc slice", ours.synchronize());
            }
        }
    }
}

impl SliceStream {
    fn stream(&self) -> (Device, Handle) {
        (self.device, handle_of(&self.own))
    }

    /// Makes this stream wait for `ours`, and then records the slices' events on it.
    ///
    /// Threads that read one slice share one event, and each record replaces the last. Only on the
    /// slice's own stream does the last record cover the work of all those threads.
    fn settle(&self, ours: &Stream) -> Result<()> {
        // SAFETY: `own` keeps cudarc's stream alive, and `ours` is borrowed.
        unsafe { follow((ours.device(), ours.handle()), self.stream()) }?;
        if self.events.is_empty() {
            return Ok(());
        }
        let (_current, own) = (DeviceGuard::unless_current(&self.device)?, handle_of(&self.own));
        // SAFETY: the slices are borrowed, so their events live, and they are of the stream's device.
        Ok(self.events.iter().try_for_each(|event| unsafe { api::cuEventRecord(*event, own) })?)
    }
}

/// Makes the stream `waiter` follow what is queued on `source`.
///
/// # Safety
/// Both are live streams of their devices.
unsafe fn follow(source: (Device, Handle), waiter: (Device, Handle)) -> Result<()> {
    if source == waiter {
        return Ok(());
    }
    let _current = DeviceGuard::unless_current(&source.0)?;
    // SAFETY: the caller keeps both streams alive, and each call has its stream's device current.
    unsafe {
        if is_being_captured(source.1)? {
            fail!(Capturing, "cannot use a cudarc slice whose stream is being captured");
        }
        let end = Event::record(source.0, source.1, false, None)?;
        let _current = (waiter.0 != source.0).then(|| DeviceGuard::new(&waiter.0)).transpose()?;
        Ok(api::cuStreamWaitEvent(waiter.1, Handle(end.as_raw()), 0)?)
    }
}

/// Orders the submission with a slice of the stream `own`. `device_ptr` calls the slice's method of
/// that name, which makes the stream that it is given wait for the slice's events.
#[inline]
fn declare(
    own: &Arc<CudaStream>,
    submission: &mut Submission<'_>,
    device_ptr: impl FnOnce(&CudaStream) -> (u64, Option<Handle>),
) -> Result<DevicePtr> {
    if submission.is_capturing() {
        fail!(Capturing, "a graph cannot keep a cudarc slice alive; use a gpu-mem buffer");
    }
    if submission.slice_streams.0.is_empty() {
        // cudarc would make its context current, and leave it so.
        submission.make_current()?;
    }
    let user = submission.stream().device();
    let theirs = submission.slice_streams.of(own)?;
    let restore = (theirs.device != user).then(|| DeviceGuard::new(&user)).transpose()?;
    let (address, event) = device_ptr(own);
    drop(restore);
    if let Some(event) = event.filter(|_| own.context().is_managing_stream_synchronization()) {
        theirs.events.push(event);
    }
    theirs.is_ahead = true;
    if !submission.is_isolated() {
        submission.follow_slice_streams()?;
    }
    Ok(DevicePtr::new(address))
}

/// Takes the event out of a slice's guard, which would otherwise record it before the work.
#[inline]
fn without_guard((address, guard): (u64, SyncOnDrop<'_>)) -> (u64, Option<Handle>) {
    let handle = |(event, _): (&CudaEvent, _)| Handle(event.cu_event().cast());
    let SyncOnDrop::Record(target) = guard else { return (address, None) };
    std::mem::forget(guard);
    (address, target.map(handle))
}

macro_rules! readable {
    ($($type:ty),*) => {$(
        // SAFETY: `declare` orders the work with cudarc's own, and before the slice's free.
        unsafe impl<T> DeviceMemory for $type {
            #[inline]
            fn resident_on(&self) -> Option<Device> {
                Device::new(DeviceSlice::stream(self).context().ordinal()).ok()
            }

            fn span_in_bytes(&self) -> usize {
                DeviceSlice::num_bytes(self)
            }

            #[inline]
            fn needs_current_device(&self) -> bool {
                false
            }

            #[inline]
            fn declare_read<'a>(&'a self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
                declare(DeviceSlice::stream(self), submission, |it| without_guard(self.device_ptr(it)))
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        // SAFETY: `declare` orders the work with all of cudarc's on the slice, and before its free.
        unsafe impl<T> DeviceMemoryMut for $type {
            fn declare_write<'a>(&'a mut self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
                let own = DeviceSlice::stream(self).clone();
                declare(&own, submission, |it| without_guard(self.device_ptr_mut(it)))
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
