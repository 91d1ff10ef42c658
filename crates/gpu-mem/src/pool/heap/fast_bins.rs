//! Fast bins: small blocks that were freed lately and are not merged yet, by exact size.
//!
//! Programs ask for the same few sizes over and over, and skipping the merge and the split that
//! would undo it halves their cost.

use super::{BlockId, Heap, NIL, Node, Units};

/// There is a fast bin for each size up to 32 KiB. Larger blocks are merged at once: kept apart,
/// they would make the heap grow.
const FAST_BINS: usize = 128;
const DEPTH: u8 = 8;

/// Lists of blocks of one size, linked by `next_free`. The rest of the heap counts them as live.
#[derive(Debug)]
pub(super) struct FastBins {
    tops: [BlockId; FAST_BINS],
    depths: [u8; FAST_BINS],
}

impl Default for FastBins {
    fn default() -> Self {
        Self { tops: [NIL; _], depths: [0; _] }
    }
}

#[inline]
fn fast_bin_of(units: Units) -> Option<usize> {
    Some(units.wrapping_sub(1) as usize).filter(|bin| *bin < FAST_BINS)
}

impl Heap {
    /// A block of exactly this size from its fast bin, and its offset.
    #[inline(always)]
    pub(in crate::pool) fn take_from_fast_bin(&mut self, units: Units) -> Option<(BlockId, u64)> {
        let bin = fast_bin_of(units)?;
        let id = Some(self.fast_bins.tops[bin]).filter(|id| *id != NIL)?;
        let Node { offset, next_free, .. } = *self.nodes.get(id as usize)?;
        self.fast_bins.tops[bin] = next_free;
        self.fast_bins.depths[bin] -= 1;
        Some((id, offset))
    }

    /// Frees a live block of this size without merging it, if it has a fast bin with room.
    #[inline(always)]
    pub(in crate::pool) fn free_to_fast_bin(&mut self, id: BlockId, units: Units) -> Option<()> {
        let bin = fast_bin_of(units).filter(|bin| self.fast_bins.depths[*bin] < DEPTH)?;
        let node = self.nodes.get_mut(id as usize)?;
        node.next_free = std::mem::replace(&mut self.fast_bins.tops[bin], id);
        self.fast_bins.depths[bin] += 1;
        Some(())
    }

    /// Merges what `free_to_fast_bin` and `free_soon` have put off. Only then are those blocks
    /// listed as free.
    pub(in crate::pool) fn merge_recent(&mut self) {
        self.free_delayed();
        if self.fast_bins.depths == [0; _] {
            return;
        }
        for mut id in std::mem::take(&mut self.fast_bins).tops {
            while id != NIL {
                let next = self.node(id).next_free;
                self.free(id);
                id = next;
            }
        }
    }
}
