//! The shared state of memory that more than its home has used.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use smallvec::SmallVec;

use super::claims::{Claim, Claimant, Wait};
use super::history::{EVERYTHING, History, Use};
use super::intervals::Key;
use super::pass::Passes;
use super::replay::{Graphs, WHOLE_GRAPH};
use super::{Access, Fence, Timeline};
use crate::sync::{Backoff, Mutex, MutexGuard, lock};
use crate::{Result, fail};

/// Queueing takes microseconds, so a longer conflict is two threads waiting for each other.
const CONFLICT_PATIENCE: Duration = Duration::from_secs(2);
/// How long a claim gives way to one that has waited longer. There is a limit because its thread
/// may have another claim open, which that one is waiting for.
const COURTESY: Duration = Duration::from_millis(1);
/// How many of a stream's uses record their event at once, after one of them was waited for.
const EAGER_USES: u32 = 16;
/// Past this many such streams, the oldest goes back to late events.
const MAX_EAGER_STREAMS: usize = 32;

type Release = Box<dyn FnOnce(Vec<Fence>) + Send>;

pub(super) struct Usage {
    pub passes: Passes,
    home: Option<Timeline>,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub history: History,
    pub graphs: Graphs,
    /// The claims that are open now. Rust's borrows keep most from conflicting, but not those on
    /// memory with several owners, such as a graph's.
    open: SmallVec<[Open; 1]>,
    /// Claims that wait to open, oldest first.
    blocked: Vec<Claim>,
    eager: Vec<Eager>,
    has_granted_passes: bool,
    pub is_handed_over: bool,
    pub release: Option<Release>,
}

/// A stream whose uses have been waited for, so that its next few record their event at once.
struct Eager {
    timeline: u64,
    access: Access,
    uses_left: u32,
}

struct Open {
    claim: Claim,
    /// A loan or a graph conflicts with it, so a repeat would have to look again.
    is_contested: bool,
    /// Something that conflicts has come since it opened, and was not waited for.
    is_overtaken: bool,
}

impl Usage {
    pub(super) fn new(home: Option<&Timeline>) -> Arc<Self> {
        let state = Mutex::new(State::default());
        Arc::new(Self { passes: Passes::default(), home: home.cloned(), state })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn home(&self) -> Option<&Timeline> {
        self.home.as_ref()
    }

    /// Makes the claimant wait for each conflicting use, and shows `on_graph` each graph that
    /// conflicts. On success, `close` must follow.
    pub(super) fn open(
        &self,
        claim: &Claim,
        claimant: &mut Claimant<'_>,
        wait: Wait<'_>,
        on_graph: &mut dyn FnMut(&Arc<Usage>),
    ) -> Result<()> {
        let mut state = self.lock_without_conflict(std::slice::from_ref(claim))?;
        state.graphs.check_initialized(None)?;
        let State { history, eager, .. } = &mut *state;
        let (range, mut is_lent, mut outcome) = (claim.key.range(), false, Ok(()));
        history.visit(&range, claim.access.conflicts(), |key, access, earlier| {
            if earlier.is_over() {
                return false;
            }
            if key.timeline != claim.key.timeline && outcome.is_ok() {
                is_lent |= earlier.loans > 0;
                outcome = follow(earlier, claimant, wait).map(|has_waited| {
                    if has_waited && claimant.timeline.is_some() {
                        make_eager(eager, key.timeline, access);
                    }
                });
            }
            true
        });
        outcome?;
        let mut is_contested = is_lent;
        for graph in state.graphs.conflicting(&range, claim.access) {
            is_contested = true;
            on_graph(graph);
        }
        state.open.push(Open { claim: *claim, is_contested, is_overtaken: false });
        Ok(())
    }

    /// Locks the state at a moment when no open claim excludes one of the `claims`, which are all
    /// of this thread.
    #[inline]
    pub(super) fn lock_without_conflict(&self, claims: &[Claim]) -> Result<MutexGuard<'_, State>> {
        let mut state = self.lock();
        if state.blocked.is_empty() && state.obstacle(claims).is_none() {
            return Ok(state);
        }
        self.wait_for_turn(state, claims)
    }

    /// Waits for such a moment. It polls, because returning a pass takes no lock and signals
    /// nobody.
    #[cold]
    fn wait_for_turn<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        claims: &[Claim],
    ) -> Result<MutexGuard<'a, State>> {
        let (me, backoff) = (claims[0].key.thread, Backoff::new());
        state.blocked.extend_from_slice(claims);
        let is_free = loop {
            let mut ahead = state.blocked.iter().take_while(|other| other.key.thread != me);
            let is_behind = ahead.any(|other| claims.iter().any(|claim| claim.excludes(other)));
            match state.obstacle(claims) {
                Some(blocker) if blocker == me || backoff.elapsed() > CONFLICT_PATIENCE => {
                    break false;
                }
                None if !is_behind || backoff.elapsed() > COURTESY => break true,
                _ => {}
            }
            drop(state);
            backoff.pause();
            state = self.lock();
        };
        state.blocked.retain(|claim| claim.key.thread != me);
        if !is_free {
            fail!(Busy, "conflicting work on this memory is being queued elsewhere");
        }
        Ok(state)
    }

    /// Notes that the claim's work has been queued in `epoch`, or that the host's access is over.
    pub(super) fn close(&self, claim: &Claim, claimant: &Claimant<'_>, epoch: u64) {
        let state = &mut *self.lock();
        let index = state.open.iter().rposition(|open| open.claim == *claim);
        let opened = index.map(|index| state.open.remove(index));
        let (Some(opened), Some(timeline)) = (opened, claimant.timeline) else { return };
        let range = claim.key.range();
        if opened.is_overtaken {
            return state.note(timeline, &range, claim.access, 0);
        }
        if claim.access == Access::Write {
            // Whoever would wait for a use that this write has followed now waits for the write.
            state.history.visit(&range, Access::Write.conflicts(), |key, access, earlier| {
                let has_ended = earlier.loans == 0 && earlier.pass.is_none();
                let is_same = (*key, access) == (claim.key, claim.access);
                is_same || !(has_ended && key.is_within(&range))
            });
        }
        let is_eager = state.take_eager(claim.key.timeline, claim.access);
        let (added, is_repeat) = state.history.add(claim.key, claim.access, timeline, epoch);
        if is_eager {
            added.mark_from(claimant.is_isolated);
        } else if is_repeat
            && !opened.is_contested
            && state.blocked.is_empty()
            && (added.pass.as_ref().is_none_or(|pass| !pass.is_valid())
                && added.recall_pass().is_ok())
        {
            added.pass = Some(self.passes.grant(claim));
            state.has_granted_passes = true;
        }
    }

    /// Notes work that has been queued with no claim, and so may have waited for nothing.
    pub(super) fn note(&self, timeline: &Timeline, range: &Range<usize>, access: Access) {
        self.lock().note(timeline, range, access, 0);
    }

    /// The ends of all work so far on `range` that has one of the `accesses`.
    pub(super) fn fences(&self, range: &Range<usize>, accesses: &[Access]) -> Vec<Fence> {
        let (mut state, mut fences) = (self.lock(), Vec::new());
        state.history.visit(range, accesses, |_, _, earlier| {
            if !earlier.timeline.has_finished(earlier.epoch()) {
                fences.push(earlier.mark().fence.clone());
            }
            !earlier.is_over()
        });
        for graph in state.graphs.overlapping(range, accesses) {
            fences.extend(graph.fences(&WHOLE_GRAPH, &[Access::Write]));
        }
        fences.retain(|fence| !fence.seen_done());
        fences
    }
}

impl State {
    /// Finds a thread with an open claim that excludes one of the `claims`. It also recalls every
    /// pass that conflicts with them.
    #[inline]
    fn obstacle(&mut self, claims: &[Claim]) -> Option<u64> {
        let mut blocker = None;
        for claim in claims {
            let open = self.open.iter().find(|open| open.claim.excludes(claim));
            blocker = blocker.or(open.map(|open| open.claim.key.thread));
            if self.has_granted_passes {
                let conflicts = claim.access.conflicts();
                self.history.visit(&claim.key.range(), conflicts, |&key, access, earlier| {
                    if claim.excludes(&Claim { key, access }) {
                        blocker = blocker.or(earlier.recall_pass().err());
                    }
                    true
                });
            }
        }
        blocker
    }

    /// Adds a use that had no claim, here and to the graphs that it conflicts with. `loans` is the
    /// change in how many loans it stands for.
    pub(super) fn note(
        &mut self,
        timeline: &Timeline,
        range: &Range<usize>,
        access: Access,
        loans: isize,
    ) {
        self.overtake(range, access);
        if self.has_granted_passes {
            self.history.visit(range, access.conflicts(), |key, _, other| {
                if key.timeline != timeline.id() {
                    // A pass that is in use ends with its claim.
                    let _ = other.recall_pass();
                }
                true
            });
        }
        let is_eager = loans <= 0 && self.take_eager(timeline.id(), access);
        let key = Key::new(range, timeline.id(), 0);
        let (added, _) = self.history.add(key, access, timeline, timeline.now());
        added.loans = added.loans.saturating_add_signed(loans);
        if is_eager {
            added.mark();
        }
        for graph in self.graphs.conflicting(range, access) {
            graph.lock().note(timeline, &WHOLE_GRAPH, Access::Read, loans);
        }
    }

    /// Tells the open claims that conflict with an access that they have not waited for it.
    pub(super) fn overtake(&mut self, range: &Range<usize>, access: Access) {
        for Open { claim, is_overtaken, .. } in &mut self.open {
            *is_overtaken |=
                access.conflicts().contains(&claim.access) && claim.key.overlaps(range);
        }
    }

    /// Whether this use is to record its event at once.
    fn take_eager(&mut self, timeline: u64, access: Access) -> bool {
        let found = self.eager.iter().position(|it| (it.timeline, it.access) == (timeline, access));
        if let Some(index) = found {
            self.eager[index].uses_left -= 1;
            if self.eager[index].uses_left == 0 {
                self.eager.remove(index);
            }
        }
        found.is_some() || self.is_handed_over
    }
}

/// Makes the claimant follow `earlier`. Gives whether that took a wait.
fn follow(earlier: &mut Use, claimant: &mut Claimant<'_>, wait: Wait<'_>) -> Result<bool> {
    let source = earlier.timeline.id();
    // One wait covers all that another library had queued there when the claims began.
    let is_met = claimant.is_isolated && claimant.awaited_loans.contains(&source);
    let epoch = if is_met { earlier.epoch_apart_from_loans() } else { earlier.epoch() };
    if earlier.timeline.has_finished(epoch) {
        return Ok(false);
    }
    let mut followed = claimant.timeline.map(Timeline::followed);
    if followed.as_ref().is_some_and(|it| it.covers(source, epoch)) {
        return Ok(false);
    }
    let is_lent = earlier.loans > 0;
    let mark = earlier.mark();
    wait(&mark.fence)?;
    followed.iter_mut().for_each(|it| it.add(source, mark.epoch));
    if is_lent && !is_met {
        claimant.awaited_loans.push(source);
    }
    Ok(true)
}

fn make_eager(eager: &mut Vec<Eager>, timeline: u64, access: Access) {
    if let Some(known) = eager.iter_mut().find(|it| (it.timeline, it.access) == (timeline, access))
    {
        known.uses_left = EAGER_USES;
        return;
    }
    if eager.len() == MAX_EAGER_STREAMS {
        eager.remove(0);
    }
    eager.push(Eager { timeline, access, uses_left: EAGER_USES });
}

impl Drop for Usage {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        let Some(release) = state.release.take() else { return };
        // A stream's last use stands for its earlier ones.
        let mut last = HashMap::new();
        state.history.visit(&EVERYTHING, &Access::ALL, |key, _, it| {
            let epoch = it.epoch();
            let is_followed = |home: &Timeline| {
                *home == it.timeline || home.followed().covers(key.timeline, epoch)
            };
            if !it.timeline.has_finished(epoch)
                && !self.home.as_ref().is_some_and(is_followed)
                && last.get(&key.timeline).is_none_or(|(other, _, _)| *other < epoch)
            {
                let fence = it.known_mark().map(|mark| mark.fence.clone());
                last.insert(key.timeline, (epoch, it.timeline.clone(), fence));
            }
            true
        });
        let fences = (last.into_values())
            .map(|(epoch, timeline, fence)| {
                fence.unwrap_or_else(|| timeline.fence_for_release(epoch))
            })
            .filter(|fence| !fence.seen_done())
            .collect();
        release(fences);
    }
}

impl fmt::Debug for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Usage").finish_non_exhaustive()
    }
}
