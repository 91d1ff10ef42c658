//! The record of memory that more than one stream, or a graph, has used.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use smallvec::SmallVec;

use super::replays::Replays;
use super::{Fence, StandingUser, Timeline};
use crate::sync::thread::{self, ThreadId};
use crate::sync::{Condvar, Mutex, MutexGuard, lock, wait_while};
use crate::{Result, fail};

/// Past this many ranges of one stream and access, they are merged, which only adds waits.
const MAX_RANGES: usize = 16;
/// Past this many, the oldest stream is forgotten and would wait again.
const MAX_WAITERS: usize = 32;
/// Queueing takes microseconds, so a longer conflict is two threads waiting for each other.
const CONFLICT_PATIENCE: Duration = Duration::from_secs(2);

/// What work does to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Only keeps it from being freed.
    Hold,
    /// Only reads.
    Read,
    /// Writes, and perhaps reads.
    Write,
}

/// One stream's access to a range of bytes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Claim {
    pub(super) timeline: Timeline,
    pub(super) range: Range<usize>,
    pub(super) access: Access,
}

impl Claim {
    fn conflicts_with(&self, other: &Claim) -> bool {
        self.timeline != other.timeline && self.collides_with(other)
    }

    fn collides_with(&self, other: &Claim) -> bool {
        let (weaker, stronger) = (self.access.min(other.access), self.access.max(other.access));
        stronger == Access::Write && weaker != Access::Hold && overlap(&self.range, &other.range)
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// A claim whose work has been queued.
#[derive(Debug)]
struct Queued {
    claim: Claim,
    /// Taken when first needed. A late fence also covers unrelated work, which would serialise
    /// a pipeline, so a claim that was `awaited` once is fenced at once from then on.
    fence: Option<Fence>,
    awaited: bool,
    /// Ids of the timelines that already follow it.
    waiters: SmallVec<[u64; 2]>,
}

impl Queued {
    fn new(claim: Claim) -> Self {
        Self { claim, fence: None, awaited: false, waiters: SmallVec::new() }
    }

    fn fence(&mut self) -> Fence {
        match &self.fence {
            Some(fence) if fence.is_awaitable() => fence.clone(),
            _ => self.fence.insert(self.claim.timeline.fence()).clone(),
        }
    }
}

type Release = Box<dyn FnOnce(Vec<Fence>) + Send>;

pub(crate) struct Usage {
    home: Option<u64>,
    state: Mutex<State>,
    claim_closed: Condvar,
}

#[derive(Default)]
struct State {
    queued: Vec<Queued>,
    /// Claims whose work is being queued now. Borrows keep these from conflicting, except for
    /// memory with shared owners, such as a graph's.
    open: Vec<(Claim, ThreadId)>,
    blocked_threads: usize,
    is_handed_over: bool,
    /// The capture whose first replay will initialise the memory.
    initialized_by: Option<u64>,
    replays: Replays,
    release: Option<Release>,
}

impl State {
    fn check_initialized(&self, replay_of: Option<u64>) -> Result<()> {
        if self.initialized_by.is_some_and(|capture| Some(capture) != replay_of) {
            fail!(InvalidInput, "this memory was made under capture; launch its graph first");
        }
        Ok(())
    }
}

impl Usage {
    pub(super) fn new(home: Option<&Timeline>) -> Self {
        // Until now the home could do anything, as could the memory's previous owner there.
        let so_far = home.map(|home| {
            Queued::new(Claim {
                timeline: home.clone(),
                range: 0..usize::MAX,
                access: Access::Write,
            })
        });
        Self {
            home: home.map(Timeline::id),
            state: Mutex::new(State { queued: Vec::from_iter(so_far), ..State::default() }),
            claim_closed: Condvar::new(),
        }
    }

    /// Calls `wait` with the end of each conflicting claim. On success, `close` must follow.
    pub(super) fn open(
        &self,
        claim: &Claim,
        replay_of: Option<u64>,
        mut wait: impl FnMut(&Fence) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.lock_without_conflict(claim)?;
        state.check_initialized(replay_of)?;
        let id = claim.timeline.id();
        for earlier in &mut state.queued {
            if earlier.claim.conflicts_with(claim) && !earlier.waiters.contains(&id) {
                wait(&earlier.fence())?;
                earlier.awaited = true;
                if earlier.waiters.len() == MAX_WAITERS {
                    earlier.waiters.remove(0);
                }
                earlier.waiters.push(id);
            }
        }
        state.open.push((claim.clone(), thread::current().id()));
        Ok(())
    }

    fn lock_without_conflict(&self, claim: &Claim) -> Result<MutexGuard<'_, State>> {
        let me = thread::current().id();
        // Even on one stream: another thread's staged copy is not in that stream's order.
        let is_in_the_way = |(open, thread): &&(Claim, ThreadId)| {
            if *thread == me { open.conflicts_with(claim) } else { open.collides_with(claim) }
        };
        let holder = |state: &State| state.open.iter().find(is_in_the_way).map(|(_, id)| *id);
        let mut state = lock(&self.state);
        if holder(&state).is_some_and(|holder| holder != me) {
            state.blocked_threads += 1;
            let is_held = |state: &mut State| holder(state).is_some();
            state = wait_while(&self.claim_closed, state, CONFLICT_PATIENCE, is_held);
            state.blocked_threads -= 1;
        }
        if holder(&state).is_some() {
            fail!(Busy, "conflicting work on this memory is being queued elsewhere");
        }
        Ok(state)
    }

    /// Notes that the claim's work has been queued. `fence_now` marks its end.
    pub(super) fn close(&self, claim: Claim, was_opened: bool, fence_now: impl FnOnce() -> Fence) {
        let mut state = lock(&self.state);
        if was_opened
            && let Some(index) = state
                .open
                .iter()
                .position(|open| open.0 == claim && open.1 == thread::current().id())
        {
            state.open.swap_remove(index);
            if state.blocked_threads > 0 {
                self.claim_closed.notify_all();
            }
        }
        let State { queued, is_handed_over, .. } = &mut *state;
        let index = queued.iter().position(|queued| queued.claim == claim).unwrap_or_else(|| {
            add(queued, claim);
            queued.len() - 1
        });
        let queued = &mut queued[index];
        queued.fence = (queued.awaited || *is_handed_over).then(fence_now);
        queued.waiters.clear();
    }

    pub(super) fn note_captured(&self, range: Range<usize>) -> Arc<Range<usize>> {
        lock(&self.state).replays.add_range(range)
    }

    pub(super) fn is_captured_within(&self, bounds: &Range<usize>) -> bool {
        lock(&self.state).replays.has_range_within(bounds)
    }

    pub(super) fn add_standing_user(&self, user: StandingUser) {
        lock(&self.state).replays.add_standing_user(user);
    }

    /// Notes what they may have queued by now, so that a replay's claim waits for it.
    pub(super) fn note_standing_users(&self, next: &Claim) {
        let users = lock(&self.state).replays.standing_users();
        for StandingUser { timeline, range, access, .. } in users {
            let claim = Claim { timeline: timeline.clone(), range, access };
            if claim.conflicts_with(next) {
                self.close(claim, false, || timeline.fence());
            }
        }
    }

    pub(super) fn set_handed_over(&self) {
        lock(&self.state).is_handed_over = true;
    }

    pub(super) fn is_handed_over(&self) -> bool {
        lock(&self.state).is_handed_over
    }

    pub(super) fn set_initialized_by(&self, capture: u64) {
        lock(&self.state).initialized_by = Some(capture);
    }

    pub(super) fn check_initialized(&self) -> Result<()> {
        lock(&self.state).check_initialized(None)
    }

    pub(crate) fn set_initialized(&self) {
        lock(&self.state).initialized_by = None;
    }

    pub(super) fn fences(&self, range: Range<usize>) -> Vec<Fence> {
        let mut state = lock(&self.state);
        let overlapping = state.queued.iter_mut().filter(|it| overlap(&it.claim.range, &range));
        overlapping.map(Queued::fence).filter(|fence| !fence.seen_done()).collect()
    }

    pub(super) fn release_on_drop(&self, release: Release) {
        lock(&self.state).release = Some(release);
    }
}

/// Adds a claim, keeping the list short however many streams and ranges come and go.
fn add(queued: &mut Vec<Queued>, mut claim: Claim) {
    if queued.len() >= MAX_RANGES {
        queued.retain_mut(|earlier| {
            !(earlier.claim.timeline.has_ended() && earlier.fence().is_done().unwrap_or(false))
        });
    }
    let (timeline, access) = (claim.timeline.id(), claim.access);
    let alike =
        |other: &mut Queued| other.claim.timeline.id() == timeline && other.claim.access == access;
    if queued.iter_mut().map(alike).filter(|alike| *alike).count() >= MAX_RANGES {
        for Queued { claim: Claim { range, .. }, .. } in queued.extract_if(.., alike) {
            claim.range = claim.range.start.min(range.start)..claim.range.end.max(range.end);
        }
    }
    queued.push(Queued::new(claim));
}

impl Drop for Usage {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        let Some(release) = state.release.take() else { return };
        let home_follows = |queued: &Queued| {
            self.home.is_some_and(|home| {
                queued.claim.timeline.id() == home || queued.waiters.contains(&home)
            })
        };
        let fences = (state.queued.drain(..))
            .filter(|queued| !home_follows(queued))
            .map(|queued| queued.fence.unwrap_or_else(|| queued.claim.timeline.fence_unless_idle()))
            .filter(|fence| !fence.seen_done())
            .collect();
        release(fences);
    }
}

impl fmt::Debug for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Usage").field("home", &self.home).finish_non_exhaustive()
    }
}
