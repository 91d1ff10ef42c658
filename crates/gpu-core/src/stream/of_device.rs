//! The streams that a device makes or has.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::thread;

use super::{Origin, Stream};
use crate::driver::api;
use crate::driver::types::{CU_STREAM_NON_BLOCKING, Handle};
use crate::error::{get_or_make, report};
use crate::{Device, DeviceGuard, Result, fail};

impl Device {
    /// Creates a stream. It is non-blocking: it does not synchronise with the legacy default
    /// stream.
    pub fn new_stream(&self) -> Result<Stream> {
        self.new_stream_with_priority(0)
    }

    /// Creates a stream with a priority, which is clamped to
    /// [`stream_priorities`](Self::stream_priorities). A lower number runs first.
    pub fn new_stream_with_priority(&self, priority: i32) -> Result<Stream> {
        self.create_stream(priority, Origin::Created)
    }

    /// A non-blocking stream that the whole process shares: every call returns the same one.
    pub fn shared_stream(&self) -> Result<Stream> {
        get_or_make(&self.0.shared_stream, || self.create_stream(0, Origin::Shared)).cloned()
    }

    /// The legacy default stream, which is PyTorch's and CuPy's default.
    #[doc(alias = "default_stream", alias = "cudaStreamLegacy")]
    pub fn legacy_stream(&self) -> Result<Stream> {
        get_or_make(&self.0.legacy_stream, || {
            Stream::wrap(*self, Handle::LEGACY_STREAM, Origin::Shared)
        })
        .cloned()
    }

    /// This thread's default stream, `cudaStreamPerThread`.
    #[doc(alias = "cudaStreamPerThread")]
    pub fn per_thread_stream(&self) -> Result<PerThreadStream> {
        thread_local!(static STREAMS: ThreadStreams = ThreadStreams::default());
        let origin = || Origin::PerThread(thread::current().id());
        let wrap = || Stream::wrap(*self, Handle::PER_THREAD_STREAM, origin());
        match STREAMS.try_with(|streams| streams.get_or_make(self, wrap)) {
            Ok(stream) => Ok(PerThreadStream { stream: stream?, _not_send: PhantomData }),
            Err(_) => fail!(WrongThread, "a thread that is exiting has no default stream"),
        }
    }

    fn create_stream(&self, priority: i32, origin: Origin) -> Result<Stream> {
        let _current = DeviceGuard::new(self)?;
        let mut handle = Handle::NULL;
        // SAFETY: the pointer is to a local.
        unsafe { api::cuStreamCreateWithPriority(&mut handle, CU_STREAM_NON_BLOCKING, priority) }?;
        Stream::wrap(*self, handle, origin).inspect_err(|_| {
            // SAFETY: nobody else has the stream.
            report("destroying a stream", unsafe { api::cuStreamDestroy(handle) });
        })
    }
}

/// This thread's own stream for blocking copies, so that they wait for no other thread's work.
pub fn copy_stream(device: &Device) -> Result<Stream> {
    thread_local!(static STREAMS: ThreadStreams = ThreadStreams::default());
    let kept = STREAMS.try_with(|streams| streams.get_or_make(device, || device.new_stream()));
    kept.unwrap_or_else(|_| device.new_stream())
}

/// A thread's stream for each device.
#[derive(Default)]
struct ThreadStreams(RefCell<Vec<Stream>>);

impl ThreadStreams {
    fn get_or_make(
        &self,
        device: &Device,
        make: impl FnOnce() -> Result<Stream>,
    ) -> Result<Stream> {
        let mut streams = self.0.borrow_mut();
        match streams.iter().find(|stream| stream.device() == *device) {
            Some(stream) => Ok(stream.clone()),
            None => make().inspect(|stream| streams.push(stream.clone())),
        }
    }
}

/// A thread's default stream, from [`Device::per_thread_stream`]. It dereferences to a [`Stream`].
///
/// ```
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// let stream = device.per_thread_stream()?;
/// let buffer = gpu_mem::Buffer::filled(4, 7u8, &stream)?;
/// assert_eq!(buffer.to_host(&stream)?, [7; 4]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// Its handle means another stream on another thread, so it cannot be sent:
///
/// ```compile_fail,E0277
/// # fn f(device: gpu_core::Device) -> gpu_core::Result<()> {
/// let stream = device.per_thread_stream()?;
/// std::thread::spawn(move || stream.synchronize());
/// # Ok(()) }
/// ```
///
/// A clone of the [`Stream`] inside gives [`WrongThread`](crate::ErrorKind::WrongThread) on any
/// other thread. Each use records an event, so that its buffers can move between threads freely.
#[derive(Clone, Debug)]
pub struct PerThreadStream {
    stream: Stream,
    _not_send: PhantomData<*const ()>,
}

impl Deref for PerThreadStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}
