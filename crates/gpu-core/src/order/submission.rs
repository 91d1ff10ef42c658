//! The scope in which work is queued on a stream.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::claims::Claims;
use super::{Access, Capture, Fence, Replays, Timeline, Tracker};
use crate::driver::api;
use crate::driver::types::Handle;
use crate::guard::{RelaxedMode, or_with_context};
use crate::stream::{Origin, StreamExt, ask_if_captured};
use crate::{
    Device, DeviceGuard, DeviceMemory, DeviceMemoryMut, DevicePtr, Event, Result, Stream, fail,
};

/// The scope in which work is queued, inside [`Stream::submit`].
///
/// Tell it which memory the work [reads](Self::read) and [writes](Self::write), and it gives you
/// the addresses. They are valid for work that you queue on its stream before `submit` returns.
pub struct Submission<'a> {
    stream: &'a Stream,
    mode: Mode,
    claims: Claims<'a>,
    #[cfg(feature = "cudarc")]
    pub(crate) slice_streams: crate::cudarc::SliceStreams,
    /// A guard is not `Send`, so this also keeps the submission on the thread that made its claims.
    current: Option<DeviceGuard>,
}

enum Mode {
    Direct,
    /// Under [`Stream::capture`], with the submission's number there.
    Captured(Arc<Capture>, u64),
    /// Under a capture that another library began.
    ForeignCapture,
}

impl Stream {
    /// Gives `queue` the raw addresses of memory, to queue work through a C library or the driver.
    ///
    /// Inside `queue` the stream's device is current. Work that you queue there, on this stream, is
    /// ordered with every other use of the memory, exactly as a launch is. Does not block.
    ///
    /// ```
    /// use gpu_core::check;
    /// use gpu_mem::Buffer;
    ///
    /// # use cudarc::driver::sys::cuMemcpyDtoDAsync_v2 as cuMemcpyDtoDAsync;
    /// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
    /// let (stream, other) = (device.new_stream()?, device.new_stream()?);
    /// let (input, mut output) = (Buffer::filled(4, 7u8, &other)?, Buffer::<u8>::zeroed(4, &other)?);
    /// stream.submit(|submission| {
    ///     let from = submission.read(&input)?.address();
    ///     let to = submission.write(&mut output)?.address();
    ///     // SAFETY: both have 4 bytes, and the copy is on the submission's stream.
    ///     let code = unsafe { cuMemcpyDtoDAsync(to, from, 4, stream.as_raw().cast()) };
    ///     check("cuMemcpyDtoDAsync", code as u32)
    /// })?;
    /// assert_eq!(output.to_host(&other)?, [7; 4]);
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// `WrongThread` for another thread's default stream; `Capturing` if another thread is
    /// capturing this stream; and any error from `queue`.
    pub fn submit<'a, T>(
        &'a self,
        queue: impl FnOnce(&mut Submission<'a>) -> Result<T>,
    ) -> Result<T> {
        let _current = DeviceGuard::new(&self.device())?;
        self.submit_while_current(queue)
    }

    /// As [`submit`](Self::submit), but the caller takes care of the current context.
    #[inline]
    pub(crate) fn submit_while_current<'a, T>(
        &'a self,
        queue: impl FnOnce(&mut Submission<'a>) -> Result<T>,
    ) -> Result<T> {
        self.check_thread()?;
        let capture = self.timeline().open_submission()?;
        let mut submission = Submission {
            stream: self,
            mode: Mode::Direct,
            claims: Claims::new(Some(self.timeline())),
            #[cfg(feature = "cudarc")]
            slice_streams: Default::default(),
            current: None,
        };
        // SAFETY: the stream lives as long as `self`.
        let ask = || unsafe { ask_if_captured(self.handle()) };
        if capture.is_some() || or_with_context(&self.device(), ask)? {
            submission.enter_capture(capture)?;
        }
        queue(&mut submission)
    }
}

/// As [`Stream::submit`], for a `queue` that changes no context, and makes its driver calls through
/// [`or_with_context`]. There may be no current context inside.
///
/// The submission is *isolated*: it assumes that no other library is called until it ends. Declaring
/// memory that [needs a current device](DeviceMemory::needs_current_device) ends that.
#[inline]
pub fn submit_lightly<'a, T>(
    stream: &'a Stream,
    queue: impl FnOnce(&mut Submission<'a>) -> Result<T>,
) -> Result<T> {
    let _current = DeviceGuard::unless_implied(&stream.device(), stream.handle())?;
    stream.submit_while_current(|submission| {
        submission.claims.claimant.is_isolated = !submission.is_capturing();
        queue(submission)
    })
}

impl<'a> Submission<'a> {
    /// The stream to queue the work on.
    #[inline]
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// Whether the work goes into a graph instead of running.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        !matches!(self.mode, Mode::Direct)
    }

    /// Declares that the work only reads `memory`, and returns its address. The stream waits for
    /// earlier writes to it.
    ///
    /// # Errors
    /// [`WrongDevice`](crate::ErrorKind::WrongDevice) if the stream's device cannot reach it;
    /// `Busy` if another thread is still queueing conflicting work on it after 2 seconds.
    #[inline]
    pub fn read(&mut self, memory: &'a (impl DeviceMemory + ?Sized)) -> Result<DevicePtr> {
        self.prepare_for(memory)?;
        memory.declare_read(self)
    }

    /// Declares that the work writes `memory` and may read it, and returns its address. The stream
    /// waits for earlier reads and writes of it.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    #[inline]
    pub fn write(&mut self, memory: &'a mut (impl DeviceMemoryMut + ?Sized)) -> Result<DevicePtr> {
        self.prepare_for(memory)?;
        memory.declare_write(self)
    }

    #[inline]
    fn prepare_for(&mut self, memory: &(impl DeviceMemory + ?Sized)) -> Result<()> {
        if memory.needs_current_device() {
            self.end_isolation()?;
        }
        self.check_reach(memory)
    }

    /// Whether no code but ours runs until it ends.
    #[inline]
    pub(crate) fn is_isolated(&self) -> bool {
        self.claims.claimant.is_isolated
    }

    /// Lets other libraries' code run inside it from now on, as in [`Stream::submit`].
    fn end_isolation(&mut self) -> Result<()> {
        if self.current.is_none() && self.is_isolated() {
            self.current = Some(DeviceGuard::new(&self.stream.device())?);
        }
        self.claims.claimant.is_isolated = false;
        self.follow_slice_streams()
    }

    /// Waits for the streams of cudarc's slices, which an isolated submission does once for them all.
    #[inline]
    pub(crate) fn follow_slice_streams(&mut self) -> Result<()> {
        #[cfg(feature = "cudarc")]
        self.slice_streams.follow(self.stream)?;
        Ok(())
    }

    fn waiter(&self) -> impl FnMut(&Fence) -> Result<()> + use<'a> {
        let (stream, is_capturing, is_isolated) =
            (self.stream, self.is_capturing(), self.is_isolated());
        move |fence| wait(stream, is_capturing, is_isolated, fence)
    }

    #[cold]
    fn enter_capture(&mut self, ours: Option<Arc<Capture>>) -> Result<()> {
        self.mode = ours
            .map_or(Mode::ForeignCapture, |it| Mode::Captured(it.clone(), it.open_submission()));
        // A call that is refused for lack of a context might ruin the capture.
        self.current = Some(DeviceGuard::new(&self.stream.device())?);
        Ok(())
    }

    /// Makes the stream's device current for the rest of the submission.
    #[cfg(feature = "cudarc")]
    pub(crate) fn make_current(&mut self) -> Result<()> {
        if self.current.is_none() {
            self.current = DeviceGuard::unless_current(&self.stream.device())?;
        }
        Ok(())
    }

    /// The capture of ours that the work goes into.
    pub(crate) fn capture(&self) -> Option<&Arc<Capture>> {
        if let Mode::Captured(capture, _) = &self.mode { Some(capture) } else { None }
    }

    /// Orders a replay of a graph with the other uses of its memory.
    #[inline]
    pub(crate) fn declare_replay(&mut self, replays: &'a mut Replays) -> Result<()> {
        replays.attach(&self.claims)?;
        let wait = &mut self.waiter();
        replays.claim(&mut self.claims, wait)
    }

    #[inline(never)]
    fn declare_in_full(
        &mut self,
        tracker: &'a Tracker,
        home: impl FnOnce() -> Option<Timeline>,
        range: Range<usize>,
        access: Access,
    ) -> Result<()> {
        let home = tracker.is_empty().then(home).flatten();
        let home = home.as_ref();
        let (stream, is_capturing) = (self.stream, self.is_capturing());
        if is_capturing && tracker.usage().is_some_and(|usage| usage.lock().is_handed_over) {
            fail!(Capturing, "a graph cannot use memory that is handed to another process in turn");
        }
        match &self.mode {
            Mode::Captured(capture, number) => {
                capture.declare(*number, stream, (tracker, home), self.claims.claim(&range, access))
            }
            Mode::ForeignCapture if !stream.origin().is_private() => fail!(
                Capturing,
                "another library's graph cannot keep this memory alive; use `Stream::capture`, on a \
                 stream from `Device::new_stream`"
            ),
            _ if home == Some(stream.timeline()) && tracker.is_empty() => {
                self.claims.open_at_home(tracker, range, access);
                Ok(())
            }
            _ => {
                let wait = &mut self.waiter();
                self.claims.open_in_full(tracker.start_usage(home), range, access, wait)
            }
        }
    }

    /// Notes that the work declared so far has been queued.
    #[inline]
    fn close_claims(&mut self) {
        let timeline = self.stream.timeline();
        if let Origin::PerThread(_) = self.stream.origin() {
            // SAFETY: a submission stays on the thread whose stream this is.
            self.claims.close(unsafe { timeline.fence_now(self.stream.handle()) });
        } else if !self.claims.is_empty() {
            self.claims.close(timeline.now());
        }
    }
}

/// Makes `stream` wait for `fence`, without blocking.
#[inline]
fn wait(stream: &Stream, is_capturing: bool, is_isolated: bool, fence: &Fence) -> Result<()> {
    match fence {
        _ if fence.seen_done() => Ok(()),
        Fence::Event(event) if !is_capturing => {
            let (device, handle) = (stream.device(), stream.handle());
            let _current =
                if is_isolated { None } else { DeviceGuard::unless_implied(&device, handle)? };
            // SAFETY: the stream and the event are alive.
            or_with_context(&device, || unsafe {
                api::cuStreamWaitEvent(handle, Handle(event.as_raw()), 0)
            })
        }
        _ => refuse_unless_done(fence),
    }
}

#[cold]
fn refuse_unless_done(fence: &Fence) -> Result<()> {
    match fence {
        _ if fence.is_done()? => Ok(()),
        Fence::Event(_) => {
            fail!(Capturing, "a captured stream cannot wait for unfinished work outside it")
        }
        _ => fail!(
            Capturing,
            "the memory's last stream could not be fenced, as when another library is \
             capturing it; synchronise the device first"
        ),
    }
}

#[cold]
fn check_peer(user: Device, owner: Device) -> Result<()> {
    if !user.has_peer_access(&owner) {
        fail!(
            WrongDevice,
            "the memory is on {owner} and the stream on {user}; copy it, or enable peer access"
        );
    }
    Ok(())
}

impl Drop for Submission<'_> {
    #[inline]
    fn drop(&mut self) {
        match &self.mode {
            Mode::Captured(capture, number) => capture.close_submission(*number, self.stream),
            _ => self.close_claims(),
        }
        #[cfg(feature = "cudarc")]
        self.slice_streams.settle(self.stream);
        self.stream.timeline().close_submission();
    }
}

impl fmt::Debug for Submission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission").field("stream", self.stream).finish_non_exhaustive()
    }
}

/// What memory calls on a [`Submission`] to declare its use.
pub trait SubmissionExt<'a>: Sized {
    /// Fails unless the stream's device can reach the memory.
    fn check_reach(&self, memory: &(impl DeviceMemory + ?Sized)) -> Result<()>;

    /// A faster [`declare`](Self::declare) for memory whose home is this stream. If anything else
    /// has used the memory, or under capture, it declares nothing and returns false.
    fn declare_at_home(
        &mut self,
        tracker: &'a Tracker,
        range: Range<usize>,
        access: Access,
    ) -> bool;

    /// Orders the work with other accesses to `range` of tracked memory. The range is not empty.
    /// `home` is asked for only if the tracker is empty.
    fn declare(
        &mut self,
        tracker: &'a Tracker,
        home: impl FnOnce() -> Option<Timeline>,
        range: Range<usize>,
        access: Access,
    ) -> Result<()>;

    /// Notes that this work gives declared memory its first contents. Under capture it does not
    /// run, so the memory is refused until its graph has been launched.
    fn initializes(&self, tracker: &Tracker);

    /// Makes the stream wait for `fence`, without blocking.
    fn wait(&self, fence: &Fence) -> Result<()>;

    /// Ends the work declared so far, and marks that point. It is refused under capture.
    fn close_and_record(&mut self, timed: bool) -> Result<Event>;

    /// Ends the work declared so far, and blocks until it is done. It is refused under capture.
    fn close_and_synchronize(&mut self) -> Result<()>;
}

impl<'a> SubmissionExt<'a> for Submission<'a> {
    #[inline]
    fn check_reach(&self, memory: &(impl DeviceMemory + ?Sized)) -> Result<()> {
        let device = self.stream.device();
        match memory.resident_on() {
            Some(owner) if owner != device => check_peer(device, owner),
            _ => Ok(()),
        }
    }

    #[inline]
    fn declare_at_home(
        &mut self,
        tracker: &'a Tracker,
        range: Range<usize>,
        access: Access,
    ) -> bool {
        let is_enough = !self.is_capturing() && tracker.is_empty();
        if is_enough {
            self.claims.open_at_home(tracker, range, access);
        }
        is_enough
    }

    #[inline]
    fn declare(
        &mut self,
        tracker: &'a Tracker,
        home: impl FnOnce() -> Option<Timeline>,
        range: Range<usize>,
        access: Access,
    ) -> Result<()> {
        if let Some(usage) = tracker.usage()
            && !self.is_capturing()
            && self.claims.open_by_pass(usage, range.clone(), access)
        {
            return Ok(());
        }
        self.declare_in_full(tracker, home, range, access)
    }

    fn initializes(&self, tracker: &Tracker) {
        if let (Some(capture), Some(usage)) = (self.capture(), tracker.usage()) {
            usage.lock().graphs.add_initializer(capture.id);
        }
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        self.waiter()(fence)
    }

    fn close_and_record(&mut self, timed: bool) -> Result<Event> {
        if self.is_capturing() {
            fail!(
                Capturing,
                "cannot record an event on a stream that is being captured; `Stream::fork` orders \
                 streams there"
            );
        }
        if !self.claims.is_empty() {
            self.close_claims();
        }
        debug_assert!(!self.is_isolated(), "there may be no current context");
        let (stream, end) = (self.stream, self.stream.timeline().end_epoch());
        // SAFETY: the submission has made the device current, and keeps a capture from starting.
        unsafe { Event::record(stream.device(), stream.handle(), timed, Some(end)) }
    }

    fn close_and_synchronize(&mut self) -> Result<()> {
        if self.is_capturing() {
            fail!(Capturing, "cannot synchronise with a stream that is being captured");
        }
        self.close_claims();
        debug_assert!(!self.is_isolated(), "there may be no current context");
        // Nothing may fail before the wait, since the work may use memory that is only borrowed.
        let (_relaxed, end) = (RelaxedMode::enter(), self.stream.timeline().end_epoch());
        // SAFETY: the stream is alive, and the submission keeps a capture from starting.
        let wait = || unsafe { api::cuStreamSynchronize(self.stream.handle()) };
        // After an error the caller's borrows end too. If a second wait fails, the context is dead.
        wait().inspect_err(|_| _ = wait())?;
        end.reached();
        Ok(())
    }
}
