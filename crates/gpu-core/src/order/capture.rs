//! What a graph capture has used so far, and the order between its streams.
//!
//! Captured work does not run, so it stays out of the memory's history. Once a stream has forked
//! from the capture, conflicting work on two of its streams needs an edge in the graph. Then each
//! submission records an event, which costs nothing at a replay.
//!
//! An allocator can [attach](Capture::attachment) its own state, and hand a dropped block out again
//! on any stream that [follows](Capture::follows) the [end of its uses](Capture::end_of_uses).

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::claims::Claim;
use super::history::EVERYTHING;
use super::intervals::Intervals;
use super::replay::{Captured, Replays};
use super::usage::Usage;
use super::{Access, Timeline, Tracker};
use crate::driver::api;
use crate::driver::types::Handle;
use crate::error::lock;
use crate::stream::{StreamExt, is_being_captured};
use crate::sync::current_thread;
use crate::{DeviceGuard, Error, Event, Result, Stream, fail};

/// A graph capture that this library began. Only the thread that began it adds to it.
pub struct Capture {
    pub(super) id: u64,
    pub(super) thread: u64,
    log: Mutex<Log>,
}

/// A position in a capture: for each stream that it names, the last event that it includes. It
/// always includes the work before the capture's first fork.
#[derive(Clone, Debug, Default)]
pub struct Frontier(BTreeMap<u64, usize>);

/// An event of a capture.
struct Point {
    event: Event,
    timeline: u64,
    /// The work that its stream had waited for when it was recorded.
    followed: Arc<Frontier>,
}

#[derive(Default)]
struct Log {
    /// By the address of the `Usage`, as in the fields below.
    memory: BTreeMap<usize, Captured>,
    submissions: u64,
    /// Claims whose work is being queued, each with its submission's number.
    open: Vec<(u64, usize, Claim)>,
    forks: Vec<Stream>,
    /// The ends of the submissions since the first fork. The fields below hold indices into it.
    points: Vec<Point>,
    uses: HashMap<usize, [Intervals<usize>; Access::ALL.len()]>,
    /// What each timeline has waited for, directly or through others.
    followed: HashMap<u64, Arc<Frontier>>,
    /// An edge may be missing, so the graph must not be used.
    failure: Option<Error>,
    attachments: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Frontier {
    /// The ids of the timelines that it names.
    pub fn streams(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    /// Adds the work of `other`.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(timeline, index)| self.advance(*timeline, *index));
    }

    fn advance(&mut self, timeline: u64, index: usize) {
        let last = self.0.entry(timeline).or_insert(index);
        *last = index.max(*last);
    }

    fn has(&self, timeline: u64, index: usize) -> bool {
        self.0.get(&timeline).is_some_and(|last| *last >= index)
    }
}

impl Capture {
    pub(crate) fn new() -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { id, thread: current_thread(), log: Mutex::default() })
    }

    /// The capture of this thread that `stream` is part of.
    #[inline]
    pub fn of(stream: &Stream) -> Option<Arc<Self>> {
        stream.timeline().capture().filter(|capture| capture.thread == current_thread())
    }

    /// The capture's one value of type `T`, which is made on first use and kept until the capture
    /// ends.
    pub fn attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let attachments = &mut lock(&self.log).attachments;
        attachments.iter().find_map(|it| it.clone().downcast().ok()).unwrap_or_else(|| {
            let new = Arc::<T>::default();
            attachments.push(new.clone());
            new
        })
    }

    /// The end of all work on the tracker's memory. It is `None` if this capture has ended, or if
    /// anything outside it has used the memory.
    pub fn end_of_uses(&self, tracker: &Tracker) -> Option<Frontier> {
        let (address, log) = (std::ptr::from_ref(tracker.usage()?).addr(), &mut *lock(&self.log));
        let usage = &log.memory.get(&address)?.usage;
        // The tracker and this capture each have a reference. A third is another graph's or a
        // loan's.
        let mut is_used_outside = Arc::strong_count(usage) > 2;
        // A use of `EVERYTHING` is the work from before the memory was allocated, and does not
        // count.
        usage.lock().history.visit(&EVERYTHING, &Access::ALL, |key, _, earlier| {
            is_used_outside |= key.range() != EVERYTHING || earlier.loans > 0;
            true
        });
        let mut end = Frontier::default();
        for uses in log.uses.get_mut(&address).into_iter().flatten() {
            uses.visit(&EVERYTHING, |key, index| {
                end.advance(key.timeline, *index);
                true
            });
        }
        (!is_used_outside).then_some(end)
    }

    /// Whether what `stream` queues from now on runs after the work of `frontier`.
    pub fn follows(&self, stream: &Stream, frontier: &Frontier) -> bool {
        let (log, own) = (lock(&self.log), stream.timeline().id());
        let followed = log.followed.get(&own);
        frontier.0.iter().all(|(&timeline, &index)| {
            timeline == own || followed.is_some_and(|it| it.has(timeline, index))
        })
    }

    /// Numbers a new submission.
    pub(super) fn open_submission(&self) -> u64 {
        let mut log = lock(&self.log);
        log.submissions += 1;
        log.submissions
    }

    /// Makes the graph hold the memory, and `stream` follow the other streams' conflicting work.
    pub(super) fn declare(
        &self,
        submission: u64,
        stream: &Stream,
        (tracker, home): (&Tracker, Option<&Timeline>),
        claim: Claim,
    ) -> Result<()> {
        let (usage, range) = (tracker.share(home), claim.key.range());
        let address = Arc::as_ptr(&usage).addr();
        let log = &mut *lock(&self.log);
        if !log.forks.is_empty() {
            log.follow_conflicts(stream, address, &claim)?;
        }
        log.hold(usage, range, claim.access);
        log.open.push((submission, address, claim));
        Ok(())
    }

    /// Notes that the submission's work has been queued on `stream`.
    pub(super) fn close_submission(&self, submission: u64, stream: &Stream) {
        let log = &mut *lock(&self.log);
        let closed: Vec<_> = log.open.extract_if(.., |open| open.0 == submission).collect();
        if closed.is_empty() || log.forks.is_empty() {
            return;
        }
        let index = match log.record(stream) {
            Ok(index) => index,
            Err(error) => return log.failure = Some(error),
        };
        for (_, address, Claim { key, access }) in closed {
            let uses = log.uses.entry(address).or_default();
            if access == Access::Write {
                for earlier in &mut *uses {
                    earlier.visit(&key.range(), |other, _| !other.is_within(&key.range()));
                }
            }
            *uses[access as usize].get_or_insert(key, || index).0 = index;
        }
    }

    /// Makes `waiter` follow what `source`, a stream of this capture, has queued. That brings
    /// `waiter` into the capture if it is not.
    pub(crate) fn fork(self: &Arc<Self>, source: &Stream, waiter: &Stream) -> Result<()> {
        let log = &mut *lock(&self.log);
        let index = log.record(source)?;
        if self.has(waiter) {
            return log.wait(waiter, index);
        }
        waiter.timeline().begin_capture(self, || {
            // SAFETY: the stream is alive, and the caller has made its device current.
            if unsafe { is_being_captured(waiter.handle()) }? {
                fail!(Capturing, "another library is capturing the stream");
            }
            log.wait(waiter, index)
        })?;
        log.forks.push(waiter.clone());
        Ok(())
    }

    /// Whether `stream` is part of this capture.
    pub(crate) fn has(&self, stream: &Stream) -> bool {
        stream.timeline().capture().is_some_and(|capture| capture.id == self.id)
    }

    /// Joins every fork to `origin`, calls `end` to end the capture, and lets all its streams go.
    pub(crate) fn finish(
        &self,
        origin: &Stream,
        end: impl FnOnce() -> Result<()>,
    ) -> Result<Replays> {
        let mut log = std::mem::take(&mut *lock(&self.log));
        let forks = std::mem::take(&mut log.forks);
        let joined = forks.iter().try_for_each(|fork| {
            let index = log.record(fork)?;
            log.wait(origin, index)
        });
        let ended = origin.timeline().end_capture(end);
        forks.iter().for_each(|fork| fork.timeline().end_capture(|| ()));
        log.failure.map_or(Ok(()), Err).and(joined).and(ended)?;
        Ok(Replays::new(self.id, log.memory.into_values()))
    }
}

impl Log {
    fn hold(&mut self, usage: Arc<Usage>, range: Range<usize>, access: Access) {
        let Captured { usage, ranges } = (self.memory.entry(Arc::as_ptr(&usage).addr()))
            .or_insert_with(|| Captured { usage, ranges: BTreeMap::new() });
        let (_, strongest) = (ranges.entry((range.start, range.end)))
            .or_insert_with(|| (usage.lock().graphs.hold(range), access));
        *strongest = access.max(*strongest);
    }

    fn follow_conflicts(&mut self, stream: &Stream, address: usize, claim: &Claim) -> Result<()> {
        if self.open.iter().any(|(_, other, open)| *other == address && open.excludes(claim)) {
            fail!(Busy, "conflicting work on this memory is being queued on another stream");
        }
        let mut latest = Frontier::default();
        let uses = self.uses.entry(address).or_default();
        for &access in claim.access.conflicts() {
            uses[access as usize].visit(&claim.key.range(), |key, index| {
                latest.advance(key.timeline, *index);
                true
            });
        }
        latest.0.remove(&claim.key.timeline);
        latest.0.into_values().try_for_each(|index| self.wait(stream, index))
    }

    fn record(&mut self, stream: &Stream) -> Result<usize> {
        let _current = DeviceGuard::unless_current(&stream.device())?;
        // SAFETY: the stream is alive and its device current. The event is only ever waited for,
        // inside this capture.
        let event = unsafe { Event::record_captured(stream.device(), stream.handle()) }?;
        let timeline = stream.timeline().id();
        let followed = self.followed.entry(timeline).or_default().clone();
        self.points.push(Point { event, timeline, followed });
        Ok(self.points.len() - 1)
    }

    fn wait(&mut self, waiter: &Stream, index: usize) -> Result<()> {
        let point = &self.points[index];
        let followed = self.followed.entry(waiter.timeline().id()).or_default();
        if !followed.has(point.timeline, index) {
            let _current = DeviceGuard::unless_current(&waiter.device())?;
            // SAFETY: the stream and the event are alive.
            unsafe { api::cuStreamWaitEvent(waiter.handle(), Handle(point.event.as_raw()), 0) }?;
            let followed = Arc::make_mut(followed);
            followed.merge(&point.followed);
            followed.advance(point.timeline, index);
        }
        Ok(())
    }
}

impl std::fmt::Debug for Capture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Capture").field("id", &self.id).finish_non_exhaustive()
    }
}
