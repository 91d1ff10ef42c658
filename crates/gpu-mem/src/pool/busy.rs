//! Free memory that has left its arena, and that queued work may still use.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use gpu_core::internal::order::{Fence, Timeline};

use super::arena::all_done;
use super::class::Piece;
use super::ranges::len;

/// The owner id of a batch whose stream has ended. No timeline has this id.
const NO_OWNER: u64 = 0;

/// Memory that left one arena at one time.
pub(super) struct Batch {
    pub pieces: Vec<Piece>,
    /// The stream that it was freed on, until that is seen to have ended.
    pub owner: Option<Timeline>,
    /// The end of that stream's work on it.
    pub home: Fence,
    /// The ends of other streams' work on it.
    pub elsewhere: Vec<Fence>,
}

impl Batch {
    pub(super) fn fences(&self) -> impl Iterator<Item = &Fence> {
        [&self.home].into_iter().chain(&self.elsewhere)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pieces.iter().map(|(_, range)| len(range)).sum()
    }

    fn owner_id(&self) -> u64 {
        self.owner.as_ref().map_or(NO_OWNER, Timeline::id)
    }
}

/// An amount of dropped memory that queued work still uses.
#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    pub count: usize,
    pub bytes: u64,
}

#[derive(Default)]
pub(super) struct Busy {
    /// By serial number, so oldest first.
    batches: BTreeMap<u64, Batch>,
    /// Pairs of an owner's id and a number.
    by_owner: BTreeSet<(u64, u64)>,
    next_number: u64,
    next_to_poll: u64,
    bytes: u64,
    ownerless: Backlog,
}

impl Busy {
    pub(super) fn insert(&mut self, batch: Batch) {
        self.next_number += 1;
        self.put(self.next_number, batch);
    }

    fn put(&mut self, number: u64, mut batch: Batch) {
        batch.owner.take_if(|owner| owner.has_ended());
        self.bytes += batch.bytes();
        if batch.owner.is_none() {
            self.ownerless.count += 1;
            self.ownerless.bytes += batch.bytes();
        }
        self.by_owner.insert((batch.owner_id(), number));
        self.batches.insert(number, batch);
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<Batch> {
        let batch = self.batches.remove(&number)?;
        self.by_owner.remove(&(batch.owner_id(), number));
        self.bytes -= batch.bytes();
        if batch.owner.is_none() {
            self.ownerless.count -= 1;
            self.ownerless.bytes -= batch.bytes();
        }
        Some(batch)
    }

    /// Polls the next `count` batches in turn, and removes those whose work is done.
    pub(super) fn poll(&mut self, count: usize) -> Vec<Batch> {
        let first = self.next_to_poll;
        let in_turn = self.batches.range(first..).chain(self.batches.range(..first));
        let numbers = Vec::from_iter(in_turn.take(count).map(|(number, _)| *number));
        let mut done = Vec::new();
        for number in numbers {
            self.next_to_poll = number + 1;
            let batch = &self.batches[&number];
            if all_done(batch.fences()) {
                done.extend(self.remove(number));
            } else if batch.owner.as_ref().is_some_and(Timeline::has_ended)
                && let Some(batch) = self.remove(number)
            {
                self.put(number, batch);
            }
        }
        done
    }

    /// Removes what was freed on `owner`.
    pub(super) fn take_back(&mut self, owner: &Timeline) -> Vec<Batch> {
        let numbers = Vec::from_iter(self.owned_by(owner.id()).map(|(number, _)| number));
        numbers.into_iter().filter_map(|number| self.remove(number)).collect()
    }

    /// Every batch and its number, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Batch)> {
        self.batches.iter().map(|(number, batch)| (*number, batch))
    }

    /// As [`iter`](Self::iter), for those of streams that have ended.
    pub(super) fn ownerless(&self) -> impl Iterator<Item = (u64, &Batch)> {
        self.owned_by(NO_OWNER)
    }

    fn owned_by(&self, id: u64) -> impl Iterator<Item = (u64, &Batch)> {
        let owned = self.by_owner.range((id, 0)..=(id, u64::MAX));
        owned.map(|(_, number)| (*number, &self.batches[number]))
    }

    pub(super) fn ownerless_backlog(&self) -> Backlog {
        self.ownerless
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }
}
