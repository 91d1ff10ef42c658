//! Points in a stream's work.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::driver::types::{
    CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING, CUDA_ERROR_NOT_READY, Handle,
};
use crate::driver::{Failure, api};
use crate::error::{lock, report};
use crate::guard::RelaxedCapture;
use crate::order::EpochEnd;
use crate::{Device, DeviceGuard, Result, fail};

/// Creating an event costs more than recording it, so each device keeps this many for reuse.
const MAX_SPARE_EVENTS: usize = 1024;

/// A CUDA event: a point in a stream's work, made by [`Stream::record`](crate::Stream::record).
///
/// An event is recorded once, so what it stands for never changes, and clones share it. Block on it
/// with [`synchronize`](Self::synchronize), or `.await` it on any executor.
///
/// ```
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let buffer = gpu_mem::Buffer::filled(1024, 7u8, &stream)?;
/// let filled = stream.record()?;
/// filled.synchronize()?;
/// assert!(filled.is_done()?);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Event(Arc<Inner>);

struct Inner {
    handle: Handle,
    device: Device,
    timed: bool,
    is_reusable: bool,
    seen_done: AtomicBool,
    /// Tells the stream's timeline how far its work has got, once this is seen to be done.
    end: Option<EpochEnd>,
}

/// Reads the result of `cuEventQuery` or `cuStreamQuery`.
pub(crate) fn is_ready(query: Result<(), Failure>) -> Result<bool> {
    match query {
        Ok(()) => Ok(true),
        Err(failure) if failure.is(CUDA_ERROR_NOT_READY) => Ok(false),
        Err(failure) => Err(failure.into()),
    }
}

impl Event {
    /// # Safety
    /// `stream` is a live stream of `device`, which is current, and is not being captured.
    pub(crate) unsafe fn record(
        device: Device,
        stream: Handle,
        timed: bool,
        end: Option<EpochEnd>,
    ) -> Result<Self> {
        let event = Self::new(device, timed, !timed, end)?;
        // SAFETY: the event is ours, and the caller keeps the stream alive.
        unsafe { api::cuEventRecord(event.0.handle, stream) }?;
        Ok(event)
    }

    /// Records the event anew, at the end of `epoch`, unless it has a clone. Returns whether it
    /// did.
    ///
    /// # Safety
    /// It was recorded on `stream`, which is alive and is not being captured.
    pub(crate) unsafe fn record_again(
        &mut self,
        stream: Handle,
        epoch: u64,
    ) -> Result<bool, Failure> {
        let Some(Inner { handle, seen_done, end: Some(end), .. }) = Arc::get_mut(&mut self.0)
        else {
            return Ok(false);
        };
        // SAFETY: the event is ours, and the caller keeps the stream alive.
        unsafe { api::cuEventRecord(*handle, stream) }?;
        (*seen_done.get_mut(), end.epoch) = (false, epoch);
        Ok(true)
    }

    /// Records an event in a capture, where it only stands for an edge of the graph.
    ///
    /// # Safety
    /// `stream` is a live stream of `device`, which is current. The result is never queried or
    /// synchronised with, which would ruin the capture.
    pub(crate) unsafe fn record_captured(device: Device, stream: Handle) -> Result<Self> {
        let event = Self::new(device, false, false, None)?;
        // SAFETY: the event is ours, and the caller keeps the stream alive.
        unsafe { api::cuEventRecord(event.0.handle, stream) }?;
        Ok(event)
    }

    /// An event that has not been recorded yet. The caller has made `device` current.
    fn new(device: Device, timed: bool, is_reusable: bool, end: Option<EpochEnd>) -> Result<Self> {
        let spare = if is_reusable { lock(&device.0.spare_events).pop() } else { None };
        let mut handle = spare.unwrap_or(Handle::NULL);
        if spare.is_none() {
            let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
            // SAFETY: the pointer is to a local.
            unsafe { api::cuEventCreate(&mut handle, flags) }?;
        }
        Ok(Self(Arc::new(Inner {
            handle,
            device,
            timed,
            is_reusable,
            seen_done: false.into(),
            end,
        })))
    }

    /// The device of the stream that it was recorded on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Whether the work before it is done. Does not block.
    ///
    /// # Errors
    /// `ContextLost` if a kernel has crashed.
    #[doc(alias = "query")]
    pub fn is_done(&self) -> Result<bool> {
        if self.seen_done() {
            return Ok(true);
        }
        let _relaxed = RelaxedCapture::enter(&self.0.device)?;
        // SAFETY: the event lives as long as `self`.
        let done = is_ready(unsafe { api::cuEventQuery(self.0.handle) })?;
        if done {
            self.note_done();
        }
        Ok(done)
    }

    /// Blocks until the work before it is done.
    ///
    /// # Errors
    /// `ContextLost` if the work before it faulted.
    pub fn synchronize(&self) -> Result<()> {
        if !self.seen_done() {
            let _relaxed = RelaxedCapture::enter(&self.0.device)?;
            // SAFETY: the event lives as long as `self`.
            unsafe { api::cuEventSynchronize(self.0.handle) }?;
            self.note_done();
        }
        Ok(())
    }

    /// The time that passed on the device from `start` to this event. Blocks until both are done.
    ///
    /// ```
    /// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let start = stream.record_timed()?;
    /// let buffer = gpu_mem::Buffer::filled(1 << 20, 7u8, &stream)?;
    /// let elapsed = stream.record_timed()?.elapsed_since(&start)?;
    /// println!("the fill took {elapsed:?}");
    ///
    /// // An event from plain `record` has no time.
    /// assert!(stream.record()?.elapsed_since(&start).is_err());
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` unless both come from [`Stream::record_timed`](crate::Stream::record_timed),
    /// or if `start` is the later one; `WrongDevice` if they are of different devices.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        if !(self.0.timed && start.0.timed) {
            fail!(InvalidInput, "only events from `Stream::record_timed` have a time");
        }
        if self.device() != start.device() {
            fail!(WrongDevice, "cannot time from {} to {}", start.device(), self.device());
        }
        start.synchronize()?;
        self.synchronize()?;
        let _relaxed = RelaxedCapture::enter(&self.0.device)?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the pointer is to a local.
        unsafe { api::cuEventElapsedTime(&mut milliseconds, start.0.handle, self.0.handle) }?;
        match Duration::try_from_secs_f64(f64::from(milliseconds) / 1000.0) {
            Ok(elapsed) => Ok(elapsed),
            Err(_) => fail!(InvalidInput, "the start is {} ms after the end", -milliseconds),
        }
    }

    /// The `CUevent`, valid while this event lives. Do not record or destroy it.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.0.handle.0
    }

    fn note_done(&self) {
        self.0.end.iter().for_each(EpochEnd::reached);
        self.0.seen_done.store(true, Ordering::Release);
    }

    /// Whether an earlier call has found it done. This makes no driver call.
    pub(crate) fn seen_done(&self) -> bool {
        self.0.seen_done.load(Ordering::Acquire)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.is_reusable {
            let mut spare = lock(&self.device.0.spare_events);
            if spare.len() < MAX_SPARE_EVENTS {
                // Waits that are already queued keep the old record when it is recorded anew.
                return spare.push(self.handle);
            }
        }
        let destroyed = DeviceGuard::new(&self.device).and_then(|_current| {
            // SAFETY: nobody else has the event; the driver frees it once it is done.
            Ok(unsafe { api::cuEventDestroy(self.handle) }?)
        });
        report("destroying an event", destroyed);
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.device()).finish_non_exhaustive()
    }
}
