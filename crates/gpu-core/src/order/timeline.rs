//! What memory remembers of a stream.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Fence;
use super::usage::{Access, Usage};
use crate::driver::api;
use crate::driver::types::Handle;
use crate::error::{self, report};
use crate::event::is_ready;
use crate::guard::RelaxedCapture;
use crate::stream::is_being_captured;
use crate::sync::thread::{self, ThreadId};
use crate::sync::{Mutex, lock};
use crate::{Device, Event, Result, fail};

/// Every [`Timeline::slot`] is below this.
pub const MAX_TIMELINES: usize = 1 << 16;

/// The order of work on one stream. It can be fenced from any thread, also after the stream is gone.
#[derive(Clone, Debug)]
pub struct Timeline(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    id: u64,
    slot: usize,
    device: Device,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    reach: Reach,
    open_submissions: usize,
    fences_taken: u64,
    capture: Option<Capture>,
    ended: bool,
}

/// How to get a fence.
#[derive(Debug)]
enum Reach {
    /// Record an event on this stream, which is alive.
    Stream(Handle),
    /// Take this one: it covers all work so far.
    Fenced(Fence),
    /// Only by synchronising the device.
    Detached,
}

/// A graph capture that this library began.
#[derive(Debug)]
pub(crate) struct Capture {
    pub(crate) id: u64,
    pub(crate) uses: Vec<CapturedUse>,
    thread: ThreadId,
    /// Covers all real work on the stream, since captured work does not run.
    before: Fence,
}

#[derive(Clone, Debug)]
pub(crate) struct CapturedUse {
    pub(crate) usage: Arc<Usage>,
    /// Shared, so that the memory can tell which ranges graphs still have.
    pub(crate) range: Arc<Range<usize>>,
    pub(crate) access: Access,
}

struct Slots {
    next: usize,
    returned: Vec<usize>,
}

static SLOTS: std::sync::Mutex<Slots> =
    std::sync::Mutex::new(Slots { next: 0, returned: Vec::new() });

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Timeline {
    pub(crate) fn of_stream(device: Device, stream: Handle) -> Result<Self> {
        Self::new(device, Reach::Stream(stream))
    }

    /// For work that is fenced as it is queued, or for the host, which queues none.
    pub fn fenced_at_once(device: Device) -> Result<Self> {
        Self::new(device, Reach::Fenced(Fence::Done))
    }

    /// For a stream whose handle may be destroyed at any time.
    pub fn detached(device: Device) -> Result<Self> {
        Self::new(device, Reach::Detached)
    }

    fn new(device: Device, reach: Reach) -> Result<Self> {
        let mut slots = error::lock(&SLOTS);
        let slot = match slots.returned.pop() {
            Some(slot) => slot,
            None if slots.next < MAX_TIMELINES => {
                slots.next += 1;
                slots.next - 1
            }
            None => fail!(Unsupported, "more than {MAX_TIMELINES} streams are in use at once"),
        };
        let state =
            State { reach, open_submissions: 0, fences_taken: 0, capture: None, ended: false };
        let state = Mutex::new(state);
        Ok(Self(Arc::new(Inner { id: next_id(), slot, device, state })))
    }

    /// A number that no other timeline ever has.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// A small number that no other living timeline has.
    #[inline]
    pub fn slot(&self) -> usize {
        self.0.slot
    }

    /// The stream's device.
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
        let state = lock(&self.0.state);
        state.capture.is_none() && !matches!(state.reach, Reach::Detached)
    }

    /// The end of the work queued so far.
    pub fn fence(&self) -> Fence {
        self.fence_of(&mut lock(&self.0.state), false)
    }

    /// As [`fence`](Self::fence), but [`Fence::Done`] for an idle stream, at the cost of a query.
    pub fn fence_unless_idle(&self) -> Fence {
        self.fence_of(&mut lock(&self.0.state), true)
    }

    /// As [`fence`](Self::fence), but it reuses `last` unless a newer one has been taken, which it
    /// must never replace.
    pub(super) fn newest_fence(&self, last: &mut Option<(u64, Fence)>) -> Fence {
        let mut state = lock(&self.0.state);
        last.take_if(|(number, _)| *number != state.fences_taken);
        let take = || {
            let fence = self.fence_of(&mut state, false);
            (state.fences_taken, fence)
        };
        last.get_or_insert_with(take).1.clone()
    }

    fn fence_of(&self, state: &mut State, query_first: bool) -> Fence {
        state.fences_taken += 1;
        let device = self.device();
        let stream = match (&state.capture, &state.reach) {
            (Some(Capture { before: fence, .. }), _) | (_, Reach::Fenced(fence)) => {
                return fence.clone();
            }
            (_, Reach::Detached) => return Fence::whole(device),
            (_, Reach::Stream(stream)) => *stream,
        };
        let fence = RelaxedCapture::enter(&device).and_then(|_relaxed| {
            // SAFETY: the stream is alive until `end`, which needs the lock that we hold.
            unsafe {
                Ok(if is_being_captured(stream)? {
                    Fence::whole(device)
                } else if query_first && is_ready(api::cuStreamQuery(stream))? {
                    Fence::Done
                } else {
                    Fence::Event(Event::record(device, stream, false)?)
                })
            }
        });
        report("fencing a stream", fence).unwrap_or_else(|| Fence::whole(device))
    }

    /// Calls `queue` with the stream if work can be queued on it from any thread, and would run.
    /// The device must be current.
    pub fn with_live_stream<T>(&self, queue: impl FnOnce(Handle) -> T) -> Option<T> {
        let state = lock(&self.0.state);
        let Reach::Stream(stream) = state.reach else { return None };
        // SAFETY: the stream is alive until `end`, which needs the lock that we hold.
        matches!(unsafe { is_being_captured(stream) }, Ok(false)).then(|| queue(stream))
    }

    /// Takes the last fence and lets go of the stream's handle.
    pub(crate) fn end(&self) {
        let mut state = lock(&self.0.state);
        state.reach = Reach::Fenced(self.fence_of(&mut state, true));
        state.ended = true;
    }

    /// Lets pools forget a detached timeline once it has no memory. Its stream may be alive still.
    pub fn abandon(&self) {
        let mut state = lock(&self.0.state);
        state.ended |= matches!(state.reach, Reach::Detached);
    }

    /// Keeps a capture from beginning until `close_submission`. Gives the id of one in progress.
    pub(crate) fn open_submission(&self) -> Result<Option<u64>> {
        let mut state = lock(&self.0.state);
        if state.capture.as_ref().is_some_and(|capture| capture.thread != thread::current().id()) {
            fail!(Capturing, "another thread is capturing this stream");
        }
        state.open_submissions += 1;
        Ok(state.capture.as_ref().map(|capture| capture.id))
    }

    /// `fence` replaces that of a timeline that is fenced at once.
    pub(super) fn note_queued(&self, fence: Option<Fence>) {
        let mut state = lock(&self.0.state);
        if let Some(fence) = fence {
            state.reach = Reach::Fenced(fence);
        }
    }

    pub(crate) fn close_submission(&self) {
        lock(&self.0.state).open_submissions -= 1;
    }

    pub(super) fn add_to_capture(&self, captured: CapturedUse) {
        if let Some(capture) = &mut lock(&self.0.state).capture {
            capture.uses.push(captured);
        }
    }

    /// Fences the stream and calls `begin`, with no submission or other fence in between.
    pub(crate) fn begin_capture(&self, begin: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.0.state);
        if state.capture.is_some() {
            fail!(Capturing, "the stream is being captured already");
        }
        if state.open_submissions > 0 {
            fail!(
                Busy,
                "cannot begin a capture while work on the stream is being queued or awaited"
            );
        }
        let before = self.fence_of(&mut state, true);
        begin()?;
        let thread = thread::current().id();
        state.capture = Some(Capture { id: next_id(), uses: Vec::new(), thread, before });
        Ok(())
    }

    /// Calls `end`, with no submission or fence in between.
    pub(crate) fn end_capture<T>(&self, end: impl FnOnce() -> T) -> (Option<Capture>, T) {
        let mut state = lock(&self.0.state);
        (state.capture.take(), end())
    }
}

impl PartialEq for Timeline {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        error::lock(&SLOTS).returned.push(self.slot);
    }
}
