//! Queues of device work.

mod borrow;
pub(crate) mod foreign;
mod fork;
mod of_device;

use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

pub use borrow::borrow_shared;
pub use of_device::{PerThreadStream, copy_stream};

use crate::driver::types::{
    CU_STREAM_CAPTURE_STATUS_NONE, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, Handle,
};
use crate::driver::{Failure, api};
use crate::error::{lock, report};
use crate::event::is_ready;
use crate::guard::RelaxedCapture;
use crate::order::{Fence, SubmissionExt, Timeline};
use crate::{Device, DeviceGuard, Event, Result, fail};

/// A `CUstream`, which is also a `cudaStream_t`.
pub type RawStream = *mut std::ffi::c_void;

/// A CUDA stream: a queue of work on one device. Clones share the queue.
///
/// Memory knows which streams use it, so passing a buffer from one stream to another needs no
/// explicit [`wait_event`](Self::wait_event). The guide [Using several
/// streams](crate::guide::streams) explains how.
///
/// ```
/// # use gpu_mem::Buffer;
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// let (producer, consumer) = (device.new_stream()?, device.new_stream()?);
/// let data = Buffer::filled(4, 7u32, &producer)?;
/// assert_eq!(data.to_host(&consumer)?, [7; 4]); // the copy waits for the fill
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// Dropping a stream does not block, and its work still runs. At most 65,536 streams can exist at
/// once, counting dropped ones that some memory still refers to.
#[derive(Clone)]
#[doc(alias = "cuda_stream")]
pub struct Stream(Arc<Inner>);

pub(crate) struct Inner {
    // Copies of the timeline's, one pointer closer to the allocator's hot path.
    index: usize,
    device: Device,
    handle: Handle,
    timeline: Timeline,
    origin: Origin,
}

pub(crate) enum Origin {
    Created,
    /// The legacy default stream or the shared one: any code may be using it.
    Shared,
    PerThread(ThreadId),
    Borrowed {
        _owner: Option<StreamOwner>,
    },
}

impl Origin {
    /// Whether other libraries can reach the stream only through `unsafe` code, whose author is
    /// then responsible for what they queue.
    pub(crate) fn is_private(&self) -> bool {
        matches!(self, Self::Created | Self::Borrowed { _owner: None })
    }
}

/// What keeps a borrowed stream alive.
pub type StreamOwner = Box<dyn Send + Sync + std::panic::RefUnwindSafe>;

impl Stream {
    fn wrap(device: Device, handle: Handle, origin: Origin) -> Result<Self> {
        let timeline = match origin {
            Origin::PerThread(_) => Timeline::fenced_at_once(device),
            _ => Timeline::of_stream(device, handle),
        }?;
        let inner = Arc::new(Inner { index: timeline.index(), device, handle, timeline, origin });
        if matches!(inner.origin, Origin::Created) {
            lock(&device.0.created_streams).insert(handle.0.addr(), Arc::downgrade(&inner));
        }
        Ok(Self(inner))
    }

    /// The stream from [`Device::new_stream`] that has this handle.
    #[cfg(feature = "cudarc")]
    pub(crate) fn created_with(device: &Device, handle: Handle) -> Option<Self> {
        lock(&device.0.created_streams).get(&handle.0.addr())?.upgrade().map(Self)
    }

    /// The device that it runs on.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The `CUstream`, valid while this stream lives. To queue work on this library's memory
    /// through it, use [`submit`](Self::submit).
    #[inline]
    pub fn as_raw(&self) -> RawStream {
        self.0.handle.0
    }

    /// Its priority. A lower number runs first.
    pub fn priority(&self) -> Result<i32> {
        let _relaxed = self.enter()?;
        let mut priority = 0;
        // SAFETY: the stream lives as long as `self`, and the pointer is to a local.
        unsafe { api::cuStreamGetPriority(self.0.handle, &mut priority) }?;
        Ok(priority)
    }

    /// Blocks until the work queued so far is done.
    ///
    /// # Errors
    /// `Capturing` during a capture; `ContextLost` if a kernel has crashed.
    pub fn synchronize(&self) -> Result<()> {
        let end = self.timeline().end_epoch();
        // SAFETY: the stream lives as long as `self`.
        let wait = || unsafe { api::cuStreamSynchronize(self.0.handle) };
        self.outside_capture("synchronise with", wait)??;
        end.reached();
        Ok(())
    }

    /// Whether the work queued so far is done. Does not block.
    ///
    /// # Errors
    /// `Capturing` during a capture; `ContextLost` if a kernel has crashed.
    #[doc(alias = "query")]
    pub fn is_done(&self) -> Result<bool> {
        let end = self.timeline().end_epoch();
        // SAFETY: the stream lives as long as `self`.
        let query = || unsafe { api::cuStreamQuery(self.0.handle) };
        let is_done = is_ready(self.outside_capture("query", query)?)?;
        if is_done {
            end.reached();
        }
        Ok(is_done)
    }

    /// Records an [`Event`] at the end of the work queued so far. Does not block.
    ///
    /// # Errors
    /// `Capturing` during a capture.
    pub fn record(&self) -> Result<Event> {
        self.submit(|submission| submission.close_and_record(false))
    }

    /// Records an [`Event`] that has a time, for [`Event::elapsed_since`]. It costs more than one
    /// from [`record`](Self::record).
    pub fn record_timed(&self) -> Result<Event> {
        self.submit(|submission| submission.close_and_record(true))
    }

    /// Makes the work queued from now on wait for `event`, which may be of another device.
    /// Does not block.
    ///
    /// You need this only for memory that this library does not track, such as a raw pointer's.
    ///
    /// ```
    /// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
    /// let (first, second) = (device.new_stream()?, device.new_stream()?);
    /// let buffer = gpu_mem::Buffer::filled(1024, 7u8, &first)?;
    /// let filled = first.record()?;
    /// second.wait_event(&filled)?;
    /// second.synchronize()?;
    /// assert!(filled.is_done()?);
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.submit(|submission| submission.wait(&Fence::Event(event.clone())))
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        self.0.handle
    }

    #[inline]
    pub(crate) fn origin(&self) -> &Origin {
        &self.0.origin
    }

    #[inline]
    pub(crate) fn check_thread(&self) -> Result<()> {
        match self.0.origin {
            Origin::PerThread(owner) if owner != thread::current().id() => {
                fail!(WrongThread, "a per-thread default stream was used on another thread")
            }
            _ => Ok(()),
        }
    }

    fn enter(&self) -> Result<RelaxedCapture> {
        self.check_thread()?;
        RelaxedCapture::enter(&self.0.device)
    }

    /// Makes a driver call that would ruin a capture. It fails if the stream is being captured, and
    /// keeps a capture from beginning meanwhile.
    fn outside_capture<T>(&self, doing: &str, call: impl FnOnce() -> T) -> Result<T> {
        let _relaxed = self.enter()?;
        self.timeline().open_submission()?;
        // SAFETY: the stream lives as long as `self`.
        let answer = unsafe { is_being_captured(self.0.handle) }.map(|is| (!is).then(call));
        self.timeline().close_submission();
        match answer? {
            Some(answer) => Ok(answer),
            None => fail!(Capturing, "cannot {doing} a stream that is being captured"),
        }
    }
}

/// What the upper layers know of a [`Stream`].
pub trait StreamExt {
    /// The [index](Timeline::index) of its timeline.
    fn index(&self) -> usize;

    /// Its timeline, by which memory remembers it.
    fn timeline(&self) -> &Timeline;

    /// Whether another library may go on using it after its last clone is dropped.
    fn is_borrowed(&self) -> bool;
}

impl StreamExt for Stream {
    #[inline]
    fn index(&self) -> usize {
        self.0.index
    }

    #[inline]
    fn timeline(&self) -> &Timeline {
        &self.0.timeline
    }

    #[inline]
    fn is_borrowed(&self) -> bool {
        matches!(self.0.origin, Origin::Borrowed { .. })
    }
}

/// Whether work on the stream would go into a graph, or would ruin a capture.
///
/// # Safety
/// `stream` is alive, and its device is current.
#[inline]
pub unsafe fn is_being_captured(stream: Handle) -> Result<bool> {
    // SAFETY: the caller keeps the stream alive.
    Ok(unsafe { ask_if_captured(stream) }?)
}

/// As [`is_being_captured`], for [`or_with_context`](crate::guard::or_with_context).
///
/// # Safety
/// `stream` is alive.
#[inline]
pub(crate) unsafe fn ask_if_captured(stream: Handle) -> Result<bool, Failure> {
    let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller keeps the stream alive, and the pointer is to a local.
    match unsafe { api::cuStreamIsCapturing(stream, &mut status) } {
        Err(failure) if failure.is(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
        result => result.map(|()| status != CU_STREAM_CAPTURE_STATUS_NONE),
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if matches!(self.origin, Origin::Created) {
            lock(&self.device.0.created_streams).remove(&self.handle.0.addr());
        }
        self.timeline.end();
        if matches!(self.origin, Origin::Created | Origin::Shared)
            && self.handle != Handle::LEGACY_STREAM
        {
            let destroyed = DeviceGuard::new(&self.device).and_then(|_current| {
                // SAFETY: the stream is ours, and its timeline has let go of the handle.
                Ok(unsafe { api::cuStreamDestroy(self.handle) }?)
            });
            report("destroying a stream", destroyed);
        }
    }
}

impl PartialEq for Stream {
    /// Whether both are clones of one stream.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.device().ordinal()).field(&self.as_raw()).finish()
    }
}
