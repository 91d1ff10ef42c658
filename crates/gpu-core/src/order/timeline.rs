//! What memory remembers of a stream.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::gate::Gate;
use super::progress::Progress;
use super::{Capture, EpochEnd, Fence};
use crate::driver::api;
use crate::driver::types::Handle;
use crate::error::{self, report};
use crate::event::is_ready;
use crate::guard::{RelaxedCapture, or_with_context};
use crate::stream::{ask_if_captured, is_being_captured};
use crate::sync::{Mutex, MutexGuard, current_thread, lock};
use crate::{Device, DeviceGuard, Event, Result, fail};

/// Every [`Timeline::index`] is below this.
pub const MAX_TIMELINES: usize = 1 << 16;

/// A timeline remembers this many others that it has waited for. Forgetting one costs only a
/// needless wait.
const MAX_FOLLOWED: usize = 32;

/// What memory remembers of a stream. Any thread can ask it for a [`Fence`] at the end of the
/// stream's work, even after the stream is destroyed.
#[derive(Clone, Debug)]
pub struct Timeline(Arc<Inner>);

/// Each submission writes to it, so it shares no cache line with another stream's.
#[derive(Debug)]
#[repr(align(64))]
struct Inner {
    id: u64,
    index: usize,
    device: Device,
    progress: Arc<Progress>,
    gate: Gate,
    state: Mutex<State>,
    followed: Mutex<Followed>,
}

/// The ids of the timelines that a timeline has waited for, each with the last epoch covered.
#[derive(Debug, Default)]
pub(super) struct Followed(SmallVec<[(u64, u64); 2]>);

impl Followed {
    pub(super) fn covers(&self, other: u64, epoch: u64) -> bool {
        self.0.iter().any(|&(id, last)| id == other && last >= epoch)
    }

    pub(super) fn add(&mut self, other: u64, epoch: u64) {
        if let Some((_, last)) = self.0.iter_mut().find(|(id, _)| *id == other) {
            *last = epoch.max(*last);
            return;
        }
        if self.0.len() == MAX_FOLLOWED {
            self.0.remove(0);
        }
        self.0.push((other, epoch));
    }
}

#[derive(Debug)]
struct State {
    reach: Reach,
    /// The newest event that was recorded for a fence.
    last: Option<Mark>,
    /// The capture in progress, and a fence from before it began. Captured work does not run, so
    /// that fence covers all real work on the stream.
    capture: Option<(Arc<Capture>, Fence)>,
    ended: bool,
}

/// A fence, and the last epoch that it covers.
#[derive(Clone, Debug)]
pub(super) struct Mark {
    pub fence: Fence,
    pub epoch: u64,
}

/// How to get a fence.
#[derive(Debug)]
enum Reach {
    /// Record an event on this stream, which is alive.
    Stream(Handle),
    /// Take this one: it covers all work so far.
    Fenced(Fence),
    /// The stream cannot be touched, so only a synchronisation of the device shows its work done.
    Detached,
}

struct Indices {
    next: usize,
    returned: Vec<usize>,
}

static INDICES: std::sync::Mutex<Indices> =
    std::sync::Mutex::new(Indices { next: 0, returned: Vec::new() });

fn next_id() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Timeline {
    pub(crate) fn of_stream(device: Device, stream: Handle) -> Result<Self> {
        Self::new(device, Reach::Stream(stream))
    }

    /// A timeline whose work gets its event as soon as it is queued, or one for the host, which
    /// queues no work.
    pub fn fenced_at_once(device: Device) -> Result<Self> {
        Self::new(device, Reach::Fenced(Fence::Done))
    }

    /// A timeline for a stream that we cannot touch, because its owner may destroy it at any time.
    pub fn detached(device: Device) -> Result<Self> {
        Self::new(device, Reach::Detached)
    }

    fn new(device: Device, reach: Reach) -> Result<Self> {
        let mut indices = error::lock(&INDICES);
        let index = match indices.returned.pop() {
            Some(index) => index,
            None if indices.next < MAX_TIMELINES => {
                indices.next += 1;
                indices.next - 1
            }
            None => fail!(Unsupported, "more than {MAX_TIMELINES} streams are in use at once"),
        };
        drop(indices);
        let state = State { reach, last: None, capture: None, ended: false };
        let (state, gate, progress) = (Mutex::new(state), Gate::new(), Progress::new());
        device.0.sync.report_to(&progress);
        let followed = Mutex::new(Followed::default());
        Ok(Self(Arc::new(Inner { id: next_id(), index, device, progress, gate, state, followed })))
    }

    /// A number that no other timeline ever has.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Its index: a small number that no other living timeline has, for tables with an entry for
    /// each stream.
    #[inline]
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// The stream's device.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Whether its stream is gone, so that no more work can come.
    pub fn has_ended(&self) -> bool {
        lock(&self.0.state).ended
    }

    /// Whether [`Stream::capture`](crate::Stream::capture) is running on it.
    pub fn is_capturing(&self) -> bool {
        lock(&self.0.state).capture.is_some()
    }

    /// Whether its memory can go to another stream now, with an event to wait for.
    pub fn can_be_fenced(&self) -> bool {
        !matches!(lock(&self.0.state).reach, Reach::Detached)
    }

    /// The end of the work queued so far.
    pub fn fence(&self) -> Fence {
        self.new_mark(&mut lock(&self.0.state), false).fence
    }

    /// As [`fence`](Self::fence), but [`Fence::Done`] for a stream that is idle and has no submission
    /// open, at the cost of a query.
    pub fn fence_unless_idle(&self) -> Fence {
        self.new_mark(&mut lock(&self.0.state), true).fence
    }

    /// The end of `epoch`, from the last event if that covers it. `is_isolated` says that the caller
    /// is an isolated submission on this stream.
    pub(super) fn mark(&self, epoch: u64, is_isolated: bool) -> Mark {
        let state = &mut *lock(&self.0.state);
        if let Some(last) = &mut state.last
            && (last.epoch >= epoch
                || (state.capture.is_none() && self.renew(last, &state.reach, is_isolated)))
        {
            return last.clone();
        }
        self.new_last_mark(state, false)
    }

    /// As [`mark`](Self::mark), but it asks whether the stream is idle before it records an event.
    pub(super) fn fence_for_release(&self, epoch: u64) -> Fence {
        let state = &mut *lock(&self.0.state);
        match &state.last {
            Some(last) if last.epoch >= epoch => last.fence.clone(),
            _ => self.new_last_mark(state, true).fence,
        }
    }

    #[inline(never)]
    fn new_last_mark(&self, state: &mut State, query_first: bool) -> Mark {
        let mark = self.new_mark(state, query_first);
        if mark.fence.is_awaitable() {
            state.last = Some(mark.clone());
        }
        mark
    }

    /// Records the mark's event anew at the end of the work so far, unless someone else has that
    /// event. That is cheaper than a new one. The caller holds the lock.
    fn renew(&self, mark: &mut Mark, reach: &Reach, is_isolated: bool) -> bool {
        let (&Reach::Stream(stream), Fence::Event(event)) = (reach, &mut mark.fence) else {
            return false;
        };
        let current = if is_isolated {
            Ok(None)
        } else {
            DeviceGuard::unless_implied(&self.device(), stream)
        };
        let Ok(_current) = current else { return false };
        let epoch = self.0.progress.advance();
        // SAFETY: the stream is alive until `end`, which needs the lock, and the event was recorded
        // on it. An isolated submission has found that it is not being captured.
        let record = || unsafe {
            Ok((is_isolated || !ask_if_captured(stream)?) && event.record_again(stream, epoch)?)
        };
        // After an error a new event is tried, which reports it.
        let has_moved =
            self.0.gate.as_user(|| or_with_context(&self.device(), record)).unwrap_or(false);
        if has_moved {
            mark.epoch = epoch;
        }
        has_moved
    }

    fn new_mark(&self, state: &mut State, query_first: bool) -> Mark {
        let epoch = self.0.progress.advance();
        let fence = match (&state.capture, &state.reach) {
            (Some((_, fence)), _) | (_, Reach::Fenced(fence)) => fence.clone(),
            (_, Reach::Detached) => Fence::whole(self.device()),
            // SAFETY: the stream is alive until `end`, which needs the lock that we hold.
            (_, Reach::Stream(stream)) => unsafe { self.record(*stream, epoch, query_first) },
        };
        Mark { fence, epoch }
    }

    /// Records an event at the end of `epoch`, which has just ended.
    ///
    /// # Safety
    /// `stream` is this timeline's, and is alive.
    unsafe fn record(&self, stream: Handle, epoch: u64, query_first: bool) -> Fence {
        let (device, end) = (self.device(), self.0.progress.end_of(epoch));
        let record = || {
            let _current = DeviceGuard::unless_current(&device)?;
            // SAFETY: the caller keeps the stream alive, and its device is current.
            if unsafe { is_being_captured(stream) }? {
                return Ok(Fence::whole(device));
            }
            if query_first {
                let _relaxed = RelaxedCapture::enter(&device)?;
                // SAFETY: the caller keeps the stream alive, and its device is current.
                let query = || is_ready(unsafe { api::cuStreamQuery(stream) });
                // A stream that another thread is using is seldom idle, so it is not asked.
                if self.0.gate.alone(query).transpose()? == Some(true) {
                    end.reached();
                    return Ok(Fence::Done);
                }
            }
            // SAFETY: the stream is alive and is not being captured, and its device is current.
            unsafe { Event::record(device, stream, false, Some(end)) }.map(Fence::Event)
        };
        report("fencing a stream", self.0.gate.as_user(record))
            .unwrap_or_else(|| Fence::whole(device))
    }

    /// The epoch of work that has just been queued.
    #[inline]
    pub(super) fn now(&self) -> u64 {
        self.0.progress.now()
    }

    /// Records an event after the work that has just been queued, and returns that work's epoch. It
    /// is for a timeline from [`fenced_at_once`](Self::fenced_at_once).
    ///
    /// # Safety
    /// `stream` is this timeline's on this thread, and is alive.
    pub(super) unsafe fn fence_now(&self, stream: Handle) -> u64 {
        let mut state = lock(&self.0.state);
        let epoch = self.0.progress.advance();
        // SAFETY: the caller keeps the stream alive.
        state.reach = Reach::Fenced(unsafe { self.record(stream, epoch, false) });
        epoch
    }

    /// Ends the current epoch, before the host waits for the stream or records an event on it.
    pub(crate) fn end_epoch(&self) -> EpochEnd {
        self.0.progress.end_epoch()
    }

    /// Whether one of our calls has seen the work of `epoch` finish.
    #[inline]
    pub(super) fn has_finished(&self, epoch: u64) -> bool {
        self.0.progress.has_finished(epoch)
    }

    /// What it has been made to wait for.
    pub(super) fn followed(&self) -> MutexGuard<'_, Followed> {
        lock(&self.0.followed)
    }

    /// Calls `queue` with the stream if work can be queued on it from any thread, and would run.
    /// The device must be current.
    pub fn with_live_stream<T>(&self, queue: impl FnOnce(Handle) -> T) -> Option<T> {
        let state = lock(&self.0.state);
        let Reach::Stream(stream) = state.reach else { return None };
        // SAFETY: the stream is alive until `end`, which needs the lock that we hold.
        let would_run = matches!(unsafe { is_being_captured(stream) }, Ok(false));
        would_run.then(|| self.0.gate.as_user(|| queue(stream)))
    }

    /// Takes the last fence and lets go of the stream's handle.
    pub(crate) fn end(&self) {
        let mut state = lock(&self.0.state);
        let fence = match state.reach {
            // SAFETY: the stream is alive until this returns. No work comes later, so the fence
            // covers every epoch.
            Reach::Stream(stream) => unsafe { self.record(stream, u64::MAX, true) },
            _ => self.new_mark(&mut state, true).fence,
        };
        (state.reach, state.last) = (Reach::Fenced(fence), None);
        state.ended = true;
    }

    /// For a [detached](Self::detached) timeline: says whether its work is known to be done.
    /// While it is, its fences need no synchronisation of the device.
    pub fn set_idle(&self, is_idle: bool) {
        lock(&self.0.state).reach =
            if is_idle { Reach::Fenced(Fence::Done) } else { Reach::Detached };
    }

    /// Marks a detached timeline as ended, although its stream may still be alive, so that an
    /// allocator can forget it.
    pub fn abandon(&self) {
        let mut state = lock(&self.0.state);
        state.ended |= matches!(state.reach, Reach::Detached);
    }

    /// Keeps a capture from beginning until `close_submission`. Returns the capture that is already
    /// in progress, if there is one.
    #[inline]
    pub(crate) fn open_submission(&self) -> Result<Option<Arc<Capture>>> {
        if !self.0.gate.enter() {
            return Ok(None);
        }
        self.capture_of_this_thread().inspect_err(|_| self.close_submission())
    }

    #[inline]
    pub(crate) fn close_submission(&self) {
        self.0.gate.leave();
    }

    /// Makes `call` with no other submission open and no fence being recorded, or else gives `None`
    /// at once. The caller has a submission open, and `call` uses no timeline.
    #[inline]
    pub(crate) fn alone<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        self.0.gate.alone(call)
    }

    #[inline]
    pub(super) fn capture(&self) -> Option<Arc<Capture>> {
        if !self.0.gate.is_capturing() {
            return None;
        }
        lock(&self.0.state).capture.as_ref().map(|(capture, _)| capture.clone())
    }

    fn capture_of_this_thread(&self) -> Result<Option<Arc<Capture>>> {
        match self.capture() {
            Some(capture) if capture.thread != current_thread() => {
                fail!(Capturing, "another thread is capturing this stream")
            }
            capture => Ok(capture),
        }
    }

    /// Fences the stream and calls `begin`, with no submission or other fence in between.
    pub(crate) fn begin_capture(
        &self,
        capture: &Arc<Capture>,
        begin: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut state = lock(&self.0.state);
        if state.capture.is_some() {
            fail!(Capturing, "the stream is being captured already");
        }
        if !self.0.gate.begin_capture() {
            fail!(
                Busy,
                "cannot begin a capture while work on the stream is being queued or awaited"
            );
        }
        let before = self.new_mark(&mut state, true).fence;
        begin().inspect_err(|_| self.0.gate.end_capture())?;
        state.capture = Some((capture.clone(), before));
        Ok(())
    }

    /// Calls `end`, with no submission or fence in between.
    pub(super) fn end_capture<T>(&self, end: impl FnOnce() -> T) -> T {
        let mut state = lock(&self.0.state);
        let ended = end();
        state.capture = None;
        self.0.gate.end_capture();
        ended
    }
}

impl PartialEq for Timeline {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        error::lock(&INDICES).returned.push(self.index);
    }
}
