//! Taking free memory from streams that do not need it.
//!
//! A miss never looks at all streams. A free that leaves an arena with more free memory than it
//! keeps lists it as an *offer*, and a miss visits only a few of those. Arenas that keep some free
//! memory are *keepers*. A miss also checks a few of them in turn, which is how ended streams are
//! found.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use gpu_core::internal::order::{Fence, Timeline};
use gpu_core::internal::support::lock;
use gpu_core::{ErrorKind, Result};

use super::Shared;
use super::arena::{Arena, ArenaState, all_done};
use super::busy::Batch;
use super::central::Locked;
use super::class::{Class, Piece};
use super::heap::UNIT;

/// A stream keeps this many free bytes until memory is short: moving so little is not worth the
/// time.
const KEPT: u64 = 4 << 20;
/// It also keeps every hole that is smaller than this.
const WORTH_TAKING: u64 = 1 << 20;
/// Once another thread has taken from a stream, none does for this long. Threads that took each
/// other's working space at every miss would miss in turn, without end. It has to outlast the misses
/// that one such round causes, which may grow the pool.
const RESPITE: Duration = Duration::from_secs(1);
/// How many offers, and how many busy batches, one round looks at.
pub(super) const PER_ROUND: usize = 16;
/// Each new stream starts a round, so as long as this is above 1, ended streams cannot pile up.
const KEEPERS_PER_ROUND: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// Streams keep their working space.
    Ordinary,
    /// Streams keep no free memory.
    Urgent,
    /// The host is going to wait, so also streams that cannot be fenced give up their memory.
    Blocking,
}

impl Shared {
    /// Locks it after a [`reclaim`](Locked::reclaim) that lets other threads allocate meanwhile.
    pub(super) fn lock_reclaimed(&self) -> Result<Locked<'_>> {
        let fences = self.lock()?.take_everything();
        synchronize(&fences)?;
        let mut locked = self.lock()?;
        locked.poll_busy(usize::MAX);
        Ok(locked)
    }
}

/// Blocks until `fences` are done, apart from those that a capture forbids waiting for.
fn synchronize(fences: &[Fence]) -> Result<()> {
    fences.iter().try_for_each(|fence| match fence.synchronize() {
        Err(error) if error.kind() == ErrorKind::Capturing => Ok(()),
        waited => waited,
    })
}

impl Locked<'_> {
    /// Takes free memory from a bounded number of arenas other than `asker`. Returns whether there
    /// was any offer.
    pub(super) fn collect(&mut self, asker: &Arena) -> bool {
        let has_offers = self.visit_offers(asker, PER_ROUND, Need::Ordinary);
        self.visit_keepers(asker, KEEPERS_PER_ROUND, Need::Ordinary);
        self.poll_busy(PER_ROUND);
        has_offers
    }

    /// Takes all that other streams have free, without blocking.
    pub(super) fn collect_all(&mut self, asker: &Arena) {
        self.visit_offers(asker, usize::MAX, Need::Urgent);
        self.visit_keepers(asker, usize::MAX, Need::Urgent);
        self.poll_busy(PER_ROUND);
    }

    /// Takes every stream's free memory, and blocks until the work on it is done.
    ///
    /// During a capture, what only a device synchronisation could free stays busy.
    pub(super) fn reclaim(&mut self, may_synchronize_device: bool) -> Result<()> {
        let mut fences = self.take_everything();
        fences.retain(|fence| fence.is_awaitable() || may_synchronize_device);
        synchronize(&fences)?;
        self.poll_busy(usize::MAX);
        Ok(())
    }

    /// Takes every stream's free memory, and returns the fences of the work on it.
    fn take_everything(&mut self) -> Vec<Fence> {
        for arena in self.pool.arenas.iter() {
            self.visit(arena, Need::Blocking);
        }
        self.central.busy.iter().flat_map(|(_, batch)| batch.fences()).cloned().collect()
    }

    /// Lets an arena that has missed keep some free memory, and offer the rest.
    pub(super) fn note_miss(&mut self, arena: &Arena) {
        let mut state = arena.lock();
        state.user = Some(self.thread);
        self.list_keeper(arena, &mut state);
        match state.owned_bytes().saturating_sub(KEPT) {
            alarm if state.live_bytes < alarm => arena.offer(&mut state),
            alarm => state.set_alarm(alarm),
        }
    }

    fn visit_offers(&mut self, asker: &Arena, most: usize, need: Need) -> bool {
        let indices: Vec<_> = {
            let mut offers = lock(&self.pool.offers);
            let count = most.min(offers.len());
            offers.drain(..count).collect()
        };
        for arena in indices.iter().filter_map(|index| self.pool.arenas.get(*index)) {
            arena.lock().is_offered = false;
            if arena.index != asker.index {
                self.visit(arena, need);
            }
        }
        !indices.is_empty()
    }

    fn visit_keepers(&mut self, asker: &Arena, most: usize, need: Need) {
        for _ in 0..most.min(self.central.keepers.len()) {
            let index = self.central.keepers.pop_front();
            if let Some(arena) = index.and_then(|index| self.pool.arenas.get(index)) {
                arena.lock().is_keeper = false;
                if arena.index != asker.index {
                    self.visit(arena, need);
                }
            }
        }
    }

    fn list_keeper(&mut self, arena: &Arena, state: &mut ArenaState) {
        if !std::mem::replace(&mut state.is_keeper, true) {
            self.central.keepers.push_back(arena.index);
        }
    }

    /// Takes what `arena` does not keep, and sets the alarm for its next offer.
    fn visit(&mut self, arena: &Arena, need: Need) {
        let Some(timeline) = arena.lock().timeline.clone() else { return };
        let has_ended = timeline.has_ended();
        // A graph holds the blocks that it uses, so a stream under capture can give up the others.
        let can_give = need == Need::Blocking || timeline.can_be_fenced();
        let mut state = arena.lock();
        if !can_give {
            return self.list_keeper(arena, &mut state);
        }
        if has_ended || need != Need::Ordinary {
            state.user = None;
        }
        let keeps = state.user.map_or(0, |_| KEPT);
        if keeps > 0 {
            self.list_keeper(arena, &mut state);
        }
        if keeps > 0 && state.free_bytes() <= keeps {
            let alarm = state.owned_bytes().saturating_sub(keeps);
            return state.set_alarm(alarm);
        }
        let alarm = state.live_bytes.saturating_sub(keeps);
        state.set_alarm(alarm);
        if state.user.is_some_and(|user| user != self.thread) {
            if state.taken_from_at.is_some_and(|then| then.elapsed() < RESPITE) {
                return;
            }
            state.taken_from_at = Some(Instant::now());
        }

        let taken = take_free(&mut state, if keeps == 0 { UNIT } else { WORTH_TAKING });
        if state.owned_bytes() == 0 {
            // The clone above keeps another stream from getting this index until this call ends.
            state.timeline = None;
            if has_ended {
                (state.heaps, state.taken_from_at) = Default::default();
            }
        }
        drop(state);
        self.add_taken(taken, &timeline);
    }

    fn add_taken(&mut self, taken: Vec<(Vec<Piece>, Vec<Fence>)>, owner: &Timeline) {
        if taken.is_empty() {
            return;
        }
        // The blocks have left the arena by now, so this fence follows all work on them.
        let home = owner.fence_unless_idle();
        for (pieces, elsewhere) in taken {
            let batch = Batch { pieces, owner: Some(owner.clone()), home: home.clone(), elsewhere };
            match home.seen_done() && all_done(&batch.elsewhere) {
                true => self.make_ready(batch),
                false => self.central.busy.insert(batch),
            }
        }
    }

    fn poll_busy(&mut self, count: usize) {
        self.central.busy.poll(count).into_iter().for_each(|batch| self.make_ready(batch));
    }

    fn make_ready(&mut self, batch: Batch) {
        batch.pieces.into_iter().for_each(|(class, range)| self.central.ready[class].insert(range));
    }
}

/// Removes the free blocks of at least `smallest` bytes and all deferred ones, in groups that
/// each have the fences of other streams' work on them.
fn take_free(state: &mut ArenaState, smallest: u64) -> Vec<(Vec<Piece>, Vec<Fence>)> {
    let mut free = Vec::new();
    for class in Class::BOTH {
        let heap = &mut state.heaps[class];
        heap.merge_recent();
        let blocks = Vec::from_iter(heap.free_blocks(smallest));
        free.extend(blocks.into_iter().map(|block| (class, heap.remove(block))));
    }
    let mut taken = Vec::from_iter((!free.is_empty()).then(|| (free, Vec::new())));
    for deferred in std::mem::take(&mut state.deferred) {
        let (class, heap) = (deferred.class, &mut state.heaps[deferred.class]);
        let pieces = deferred.blocks.iter().map(|block| (class, heap.remove(*block)));
        taken.push((pieces.collect(), deferred.fences));
    }
    taken
}
