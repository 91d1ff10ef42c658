//! Capturing a stream's work once, and replaying it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::driver::api;
use crate::driver::types::{CU_STREAM_CAPTURE_MODE_RELAXED, Handle};
use crate::error::{lock, report};
use crate::guard::{RelaxedCapture, or_with_context};
use crate::idle::retry_with_idle_memory;
use crate::order::{Capture, Replays, submit_lightly};
use crate::stream::{StreamExt, is_being_captured};
use crate::{Device, Result, Stream, fail};

/// A CUDA graph: work that [`Stream::capture`] has recorded, ready to be launched many times.
///
/// A graph keeps every buffer and module that it uses alive, even if you drop them. Each launch is
/// ordered with the other uses of that memory. After the first launch, the cost of that does not
/// depend on how many buffers there are. See the guide [Replaying work as a
/// graph](crate::guide::graphs).
///
/// ```
/// # use gpu_core::Device;
/// # use gpu_mem::Buffer;
/// # let Ok(device) = Device::new(0) else { return Ok(()) };
/// let (compute, upload) = (device.new_stream()?, device.new_stream()?);
/// let mut input = Buffer::<u32>::zeroed(4, &compute)?;
/// let (graph, output) = compute.capture(|| input.to_buffer(&compute))?;
/// for step in 1..4 {
///     input.fill(step, &upload)?;
///     graph.launch(&compute)?;
///     assert_eq!(output.to_host(&upload)?, [step; 4]);
/// }
/// # Ok::<(), gpu_core::Error>(())
/// ```
pub struct Graph {
    device: Device,
    executable: Handle,
    /// Locked throughout a launch, because the driver's graph objects are not thread-safe.
    replays: Mutex<Replays>,
    /// By priority, the streams that [`launch_beside`](Self::launch_beside) has needed.
    side_streams: Mutex<BTreeMap<i32, Stream>>,
}

impl Stream {
    /// Calls `queue`, and records the work that it puts on this stream into a [`Graph`] instead of
    /// running it. Returns the graph and what `queue` returned.
    ///
    /// ```
    /// # use gpu_mem::Buffer;
    /// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
    /// let stream = device.new_stream()?;
    /// let mut buffer = Buffer::<u32>::zeroed(4, &stream)?;
    /// let (graph, ()) = stream.capture(|| buffer.fill(7, &stream))?;
    /// assert_eq!(buffer.to_host(&stream)?, [0; 4]); // nothing has run yet
    ///
    /// graph.launch(&stream)?;
    /// assert_eq!(buffer.to_host(&stream)?, [7; 4]);
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    ///
    /// - `queue` may launch kernels, copy between device buffers, fill, allocate and drop. A buffer
    ///   that it makes and fills can be used outside only once the graph has been launched.
    /// - Copying to or from borrowed host memory, recording an event and synchronising fail with
    ///   [`Capturing`](crate::ErrorKind::Capturing), and leave the capture valid.
    /// - Work that `queue` puts on another stream runs at once and is not in the graph, unless
    ///   [`fork`](Self::fork) has brought that stream into the capture.
    /// - The graph reuses the memory of a buffer that is dropped inside, if `filled`, `zeroed` or
    ///   `to_buffer` made it inside.
    ///
    /// The guide [Replaying work as a graph](crate::guide::graphs) has the details.
    ///
    /// This waits for no device work, unless another thread is inside [`Device::synchronize`] or
    /// the device is so full that pools must give back memory.
    ///
    /// # Errors
    /// - `InvalidInput` for the shared and default streams, and for those borrowed from cudarc or
    ///   Python. Other code may be using them, and a graph could not keep that code's memory alive.
    ///   Make a stream with [`Device::new_stream`], and give that to the other library.
    /// - `Capturing` if the stream is being captured already.
    /// - `Busy` while another thread queues work on the stream or waits for it.
    /// - Any error from `queue`, which ends the capture.
    #[doc(alias = "cudaStreamBeginCapture")]
    pub fn capture<T>(&self, queue: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        self.check_can_be_captured()?;
        let mut scope = CaptureScope::begin(self)?;
        let value = queue()?;
        let (replays, template) = scope.end()?;
        let device = self.device();
        let executable = retry_with_idle_memory(&device, None, 0, || {
            let (_relaxed, mut executable) = (RelaxedCapture::enter(&device)?, Handle::NULL);
            // SAFETY: the template is alive, and the pointer is to a local.
            unsafe { api::cuGraphInstantiateWithFlags(&mut executable, template.0, 0) }?;
            Ok(executable)
        })?;
        let (replays, side_streams) = (Mutex::new(replays), Mutex::default());
        Ok((Graph { device, executable, replays, side_streams }, value))
    }
}

/// Ends the capture also after an error or a panic.
struct CaptureScope<'a> {
    stream: &'a Stream,
    capture: Arc<Capture>,
    ended: bool,
}

/// A `CUgraph`, from which the executable graph is instantiated.
struct Template(Handle);

impl<'a> CaptureScope<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        let device = stream.device();
        let _relaxed = RelaxedCapture::enter(&device)?;
        device.0.sync.capture_begins();
        let capture = Capture::new();
        // SAFETY: the stream is alive, and its device is current.
        let begun = stream.timeline().begin_capture(&capture, || unsafe {
            if is_being_captured(stream.handle())? {
                fail!(Capturing, "another library is capturing the stream");
            }
            Ok(api::cuStreamBeginCapture(stream.handle(), CU_STREAM_CAPTURE_MODE_RELAXED)?)
        });
        begun.inspect_err(|_| device.0.sync.capture_ended())?;
        Ok(Self { stream, capture, ended: false })
    }

    fn end(&mut self) -> Result<(Replays, Template)> {
        self.ended = true;
        let device = self.stream.device();
        let relaxed = RelaxedCapture::enter(&device);
        let mut template = Template(Handle::NULL);
        let replays = self.capture.finish(self.stream, || {
            // SAFETY: the stream is alive, and the pointer is to a local.
            Ok(unsafe { api::cuStreamEndCapture(self.stream.handle(), &mut template.0) }?)
        });
        device.0.sync.capture_ended();
        relaxed?;
        Ok((replays?, template))
    }
}

impl Drop for CaptureScope<'_> {
    fn drop(&mut self) {
        if !self.ended {
            report("abandoning a capture", self.end());
        }
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        if self.0 != Handle::NULL {
            // SAFETY: the graph is ours; an executable made from it does not need it.
            report("destroying a graph", unsafe { api::cuGraphDestroy(self.0) });
        }
    }
}

impl Graph {
    /// Queues the captured work on `stream`, which may be any stream of the graph's device.
    ///
    /// The work runs after earlier conflicting work on the graph's memory. This does not block,
    /// unless the device is so full that pools must give back memory. While another thread is using
    /// `stream`, the graph runs on a stream of its own in `stream`'s order. That costs two events, and
    /// a new stream the first time. What that thread queues during this call may then run beside the
    /// graph, unless their declared memory conflicts.
    ///
    /// # Errors
    /// `WrongDevice` for another device's stream; `Capturing` if `stream` is being captured;
    /// `WrongThread` for another thread's default stream; `Busy` if another thread holds the
    /// graph's memory for 2 seconds, as in a [`Stream::submit`] that does not return.
    #[doc(alias = "replay")]
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        if stream.device() != self.device {
            fail!(
                WrongDevice,
                "the graph is of {} and the stream of {}",
                self.device,
                stream.device()
            );
        }
        retry_with_idle_memory(&self.device, Some(stream), 0, || self.launch_once(stream))
    }

    fn launch_once(&self, stream: &Stream) -> Result<()> {
        let replays = &mut *lock(&self.replays);
        let declared = &mut *replays;
        submit_lightly(stream, move |submission| {
            if submission.is_capturing() {
                fail!(Capturing, "cannot launch a graph on a stream that is being captured");
            }
            submission.declare_replay(declared)?;
            // `order/gate.rs` says why it needs the stream to itself.
            // SAFETY: the graph's memory is declared on `stream`, and its lock is held.
            let launched = stream.timeline().alone(|| unsafe { self.launch_raw(stream) });
            // SAFETY: the memory is still declared, and the lock still held.
            launched.unwrap_or_else(|| unsafe { self.launch_beside(stream) })
        })?;
        replays.note_run();
        Ok(())
    }

    /// Launches on a stream of the graph's own, which forks from `stream` and joins it again.
    /// Waiting for the other submissions instead could take as long as their copies, or deadlock.
    ///
    /// # Safety
    /// As for [`launch_raw`](Self::launch_raw).
    #[cold]
    unsafe fn launch_beside(&self, stream: &Stream) -> Result<()> {
        let side = match lock(&self.side_streams).entry(stream.priority()?) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => {
                let side = self.device.new_stream_with_priority(*place.key())?;
                place.insert(side).clone()
            }
        };
        stream.fork(&side)?;
        // SAFETY: `side` follows `stream` now, and `stream` or the host follows it below.
        unsafe { self.launch_raw(&side) }?;
        stream.join(&side).or_else(|_| side.synchronize())
    }

    /// # Safety
    /// The caller holds the lock of `replays`, and has declared the graph's memory on `stream`.
    #[inline]
    unsafe fn launch_raw(&self, stream: &Stream) -> Result<()> {
        // SAFETY: all memory that the graph uses is alive and declared. Whoever launched its
        // kernels under capture promised that they are sound at every replay.
        or_with_context(&self.device, || unsafe {
            api::cuGraphLaunch(self.executable, stream.handle())
        })
    }

    /// The `CUgraphExec`, valid while this graph lives. Do not destroy it, or use it during a
    /// [`launch`](Self::launch). A launch of your own through it is ordered with nothing.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.executable.0
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.device
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let destroyed = RelaxedCapture::enter(&self.device).and_then(|_relaxed| {
            // SAFETY: the executable is ours; the driver frees it once its launches are done.
            Ok(unsafe { api::cuGraphExecDestroy(self.executable) }?)
        });
        report("destroying a graph", destroyed);
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}
