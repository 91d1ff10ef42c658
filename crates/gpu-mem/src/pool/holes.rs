//! The free memory that one stream may use at once: its own, and what is ready.
#![forbid(unsafe_code)]

use std::ops::Range;

use gpu_core::Result;

use super::arena::Arena;
use super::central::Locked;
use super::class::{Class, PerClass, Piece};
use super::ranges::{RangeSet, join};

/// A shorter hole cannot hold a whole page, unless it joins another.
const SHORTEST: u64 = 1 << 20;

/// The free ranges that one miss may choose from. The stream's own are out of its arena while this
/// lives, so that another thread on the same stream cannot take them in the meantime.
pub(super) struct Holes<'a, 'pool> {
    pub locked: &'a mut Locked<'pool>,
    pub arena: &'a Arena,
    own: PerClass<RangeSet>,
    breadth: usize,
}

impl<'a, 'pool> Holes<'a, 'pool> {
    /// The holes that could serve, or help to serve, a request of `size` bytes: those that may
    /// merge, and the `breadth` longest.
    pub(super) fn gather(
        locked: &'a mut Locked<'pool>,
        arena: &'a Arena,
        size: u64,
        breadth: usize,
    ) -> Self {
        let mut own = PerClass::<RangeSet>::default();
        let mut state = arena.lock();
        for class in Class::BOTH {
            let heap = &mut state.heaps[class];
            heap.merge_recent();
            let mut blocks = Vec::from_iter(heap.free_blocks(SHORTEST));
            blocks.drain(..blocks.len().saturating_sub(breadth));
            blocks.extend(heap.edges().chain(heap.any_fit(size)));
            blocks.sort_unstable();
            blocks.dedup();
            blocks.into_iter().for_each(|block| own[class].insert(heap.remove(block)));
        }
        Self { locked, arena, own, breadth }
    }

    /// The unbroken stretches of the holes of `classes`, in order of address.
    pub(super) fn runs(&self, classes: &[Class]) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        for &class in classes {
            let ready = &self.locked.central.ready[class];
            ranges.extend(ready.longest_first().take(self.breadth));
            for own in self.own[class].longest_first() {
                ranges.extend(ready.neighbours(&own).chain([own]));
            }
        }
        join(ranges)
    }

    /// Adds a hole of at least `bytes`, right after `end` if that is given.
    pub(super) fn grow(&mut self, class: Class, end: Option<u64>, bytes: u64) -> Result<()> {
        self.locked.grow(class, end, bytes, self.bytes(class))
    }

    pub(super) fn bytes(&self, class: Class) -> u64 {
        self.own[class].bytes() + self.locked.central.ready[class].bytes()
    }

    /// Moves the holes in `window` to `class`.
    pub(super) fn reclassify(&mut self, window: &Range<u64>, class: Class) {
        for sets in [&mut self.own, &mut self.locked.central.ready] {
            let parts = Vec::from_iter(sets.0.iter_mut().flat_map(|set| set.take(window)));
            parts.into_iter().for_each(|part| sets[class].insert(part));
        }
    }

    /// Removes `window`, which lies in a run.
    pub(super) fn claim(&mut self, window: &Range<u64>) {
        for set in self.own.0.iter_mut().chain(&mut self.locked.central.ready.0) {
            set.take(window);
        }
    }
}

impl Drop for Holes<'_, '_> {
    fn drop(&mut self) {
        let of_class = |class| self.own[class].longest_first().map(move |range| (class, range));
        let pieces: Vec<Piece> = Class::BOTH.into_iter().flat_map(of_class).collect();
        self.arena.lock().add(pieces, Vec::new());
    }
}
