//! In a heap too large for the processor's cache, each free is put off while its nodes are
//! prefetched.
//!
//! Freeing reads a node, then its neighbours, then theirs. Each read would wait for the one before
//! it, and the arena's lock keeps one free's cache misses from overlapping the next one's.

use super::{BlockId, Heap, NIL};
use crate::prefetch::prefetch;

/// This many nodes fill a core's own cache.
pub(super) const CROWDED: usize = 24 << 10;
/// How many frees pass between two reads of that chain. They take about as long as a cache miss.
const STEP: usize = 2;
const TURNS: usize = 3 * STEP;

/// Freed blocks that the rest of the heap counts as live, newest first.
#[derive(Debug, Default)]
pub(super) struct Delayed([BlockId; TURNS]);

impl Heap {
    /// Frees a live block. In a crowded heap, that happens a few frees later.
    #[inline(always)]
    pub(in crate::pool) fn free_soon(&mut self, mut id: BlockId) {
        if self.nodes.len() > CROWDED {
            id = self.delay(id);
        }
        if id != NIL {
            self.free(id);
        }
    }

    /// Queues `id`, and gives the block that has waited long enough, or `NIL`.
    #[inline(never)]
    fn delay(&mut self, id: BlockId) -> BlockId {
        let queue = self.delayed.0;
        self.delayed.0 = std::array::from_fn(|turn| if turn == 0 { id } else { queue[turn - 1] });
        self.fetch(id);
        let neighbours = |id| [self.node(id).below, self.node(id).above];
        neighbours(queue[STEP - 1]).into_iter().for_each(|neighbour| self.fetch(neighbour));
        let [below, above] = neighbours(queue[2 * STEP - 1]).map(|id| self.node(id));
        for (node, beyond) in [(below, below.below), (above, NIL)] {
            if node.is_free() {
                [beyond, node.previous_free, node.next_free]
                    .into_iter()
                    .for_each(|id| self.fetch(id));
            }
        }
        queue[TURNS - 1]
    }

    pub(super) fn free_delayed(&mut self) {
        for id in std::mem::take(&mut self.delayed).0.into_iter().filter(|id| *id != NIL) {
            self.free(id);
        }
    }

    #[inline]
    fn fetch(&self, id: BlockId) {
        prefetch(self.nodes.as_ptr().wrapping_add(id as usize));
    }
}
