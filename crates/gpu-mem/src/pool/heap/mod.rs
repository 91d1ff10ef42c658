//! Two-level segregated fit (TLSF) on offsets: allocating and freeing take constant time.
//!
//! The nodes tile all offsets in order. Each is live, free, or a *gap* that the heap does not own,
//! so that ranges can be added and taken away, and merging needs no test for an end.
#![forbid(unsafe_code)]

mod bins;
mod delay;
mod fast_bins;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use bins::{BinSet, bin_of};

/// Every offset and size is a multiple of this.
pub(super) const UNIT: u64 = crate::ALIGNMENT as u64;

/// A size in multiples of [`UNIT`]. A heap owns fewer than 2^32 units.
pub(super) type Units = u32;

/// `size` in units, rounded up, or `None` if no heap is that large.
#[inline]
pub(super) fn units_of(size: u64) -> Option<Units> {
    size.div_ceil(UNIT).try_into().ok()
}

/// Names a block until it is freed or removed.
pub(super) type BlockId = u32;

/// Every id is below this. So many nodes would take 64 GiB of host memory.
pub(super) const MAX_NODES: BlockId = 1 << 31;

/// Ends every list. Its node takes the writes to missing neighbours, which saves branches.
const NIL: BlockId = 0;
// The values of `bin` in nodes that are not free.
const LIVE: u16 = u16::MAX;
const GAP: u16 = u16::MAX - 1;

/// One block or gap. Two nodes fill a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
struct Node {
    offset: u64,
    /// Its size. A gap may be too large for this, and ends where the node above starts.
    units: Units,
    below: BlockId,
    above: BlockId,
    previous_free: BlockId,
    next_free: BlockId,
    bin: u16,
}

impl Node {
    #[inline]
    fn is_free(&self) -> bool {
        self.bin < GAP
    }
}

#[derive(Debug)]
pub(super) struct Heap {
    nodes: Vec<Node>,
    /// Nodes to reuse, linked by `next_free`.
    unused: BlockId,
    fast_bins: fast_bins::FastBins,
    delayed: delay::Delayed,
    occupied: BinSet,
    /// The first free block of each bin. There are only as many as the owned bytes could need, so
    /// that a stream with little costs little.
    heads: Vec<BlockId>,
    /// The gaps, by offset.
    gaps: BTreeMap<u64, BlockId>,
    owned_bytes: u64,
}

impl Default for Heap {
    fn default() -> Self {
        let nil = Node {
            offset: u64::MAX,
            units: 0,
            below: NIL,
            above: NIL,
            previous_free: NIL,
            next_free: NIL,
            bin: LIVE,
        };
        Self {
            nodes: vec![Node { above: 1, ..nil }, Node { offset: 0, bin: GAP, ..nil }],
            unused: NIL,
            fast_bins: fast_bins::FastBins::default(),
            delayed: delay::Delayed::default(),
            occupied: BinSet::new(),
            heads: Vec::new(),
            gaps: BTreeMap::from([(0, 1)]),
            owned_bytes: 0,
        }
    }
}

impl Heap {
    /// Allocates a block, and returns it with its offset. It may miss a free block that fits but is
    /// under 2% larger than the request.
    #[inline(always)]
    pub(super) fn allocate(&mut self, units: Units) -> Option<(BlockId, u64)> {
        let id = self.good_fit(units)?;
        Some(self.carve(id, units))
    }

    /// As [`allocate`](Self::allocate), but it overlooks no free block.
    pub(super) fn allocate_thoroughly(&mut self, size: u64) -> Option<(BlockId, u64)> {
        let id = self.any_fit(size)?;
        Some(self.carve(id, units_of(size)?))
    }

    /// Frees a live block.
    #[inline(always)]
    pub(super) fn free(&mut self, id: BlockId) {
        let Node { below, above, .. } = *self.node(id);
        if self.node(below).is_free() {
            self.unlink(below);
            self.absorb_below(id);
        }
        if self.node(above).is_free() {
            self.absorb_below(above);
            self.rebin(above);
        } else {
            self.link(id, bin_of(self.node(id).units));
        }
    }

    #[inline(always)]
    fn good_fit(&self, units: Units) -> Option<BlockId> {
        let bin = bin_of(units);
        let head = *self.heads.get(bin)?;
        if self.node(head).units >= units {
            return Some(head);
        }
        Some(self.heads[self.occupied.first_above(bin)?])
    }

    /// A free block of at least `size` bytes.
    pub(super) fn any_fit(&self, size: u64) -> Option<BlockId> {
        let units = units_of(size)?;
        self.good_fit(units)
            .or_else(|| self.list(bin_of(units)).find(|id| self.node(*id).units >= units))
    }

    /// Makes the low end of a free block live.
    #[inline(always)]
    fn carve(&mut self, id: BlockId, units: Units) -> (BlockId, u64) {
        let Node { offset, units: available, .. } = *self.node(id);
        if available == units {
            self.unlink(id);
            self.node_mut(id).bin = LIVE;
            return (id, offset);
        }
        let taken = self.split_low(id, u64::from(units) * UNIT, LIVE);
        self.rebin(id);
        (taken, offset)
    }

    /// Moves the first `size` bytes of `id` into a new node.
    #[inline(always)]
    fn split_low(&mut self, id: BlockId, size: u64, bin: u16) -> BlockId {
        if self.unused == NIL {
            self.add_unused_node();
        }
        let (low, units) = (self.unused, (size / UNIT) as Units);
        let rest = self.node_mut(id);
        let (offset, below) = (rest.offset, rest.below);
        (rest.offset, rest.units, rest.below) =
            (offset + size, rest.units.wrapping_sub(units), low);
        self.node_mut(below).above = low;
        let node = self.node_mut(low);
        (node.offset, node.units, node.below, node.above, node.bin) =
            (offset, units, below, id, bin);
        self.unused = node.next_free;
        low
    }

    #[cold]
    fn add_unused_node(&mut self) {
        assert!(self.nodes.len() < MAX_NODES as usize, "a stream has over 2^31 blocks");
        self.nodes.push(Node { next_free: self.unused, ..*self.node(NIL) });
        self.unused = (self.nodes.len() - 1) as BlockId;
    }

    /// Extends `id` over the node below it, which is in no list.
    #[inline(always)]
    fn absorb_below(&mut self, id: BlockId) {
        let low = self.node(id).below;
        let Node { offset, units, below, .. } = *self.node(low);
        self.node_mut(low).next_free = std::mem::replace(&mut self.unused, low);
        self.node_mut(below).above = id;
        let node = self.node_mut(id);
        (node.offset, node.units, node.below) = (offset, node.units.wrapping_add(units), below);
    }

    /// Moves a free block whose size has changed to the right bin. A large one mostly stays in its
    /// bin.
    #[inline(always)]
    fn rebin(&mut self, id: BlockId) {
        let Node { units, bin, .. } = *self.node(id);
        if bin_of(units) != usize::from(bin) {
            self.unlink(id);
            self.link(id, bin_of(units));
        }
    }

    #[inline(always)]
    fn link(&mut self, id: BlockId, bin: usize) {
        let next = std::mem::replace(&mut self.heads[bin], id);
        self.node_mut(next).previous_free = id;
        let node = self.node_mut(id);
        node.bin = bin as u16;
        node.previous_free = NIL;
        node.next_free = next;
        self.occupied.insert(bin);
    }

    #[inline(always)]
    fn unlink(&mut self, id: BlockId) {
        let Node { previous_free, next_free, bin, .. } = *self.node(id);
        let bin = usize::from(bin);
        self.node_mut(previous_free).next_free = next_free;
        self.node_mut(next_free).previous_free = previous_free;
        let head = &mut self.heads[bin];
        *head = if previous_free == NIL { next_free } else { *head };
        self.occupied.remove_if(bin, *head == NIL);
    }

    #[inline]
    fn node(&self, id: BlockId) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline]
    fn node_mut(&mut self, id: BlockId) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    fn list(&self, bin: usize) -> impl Iterator<Item = BlockId> {
        std::iter::successors(self.heads.get(bin).copied(), |id| Some(self.node(*id).next_free))
            .take_while(|id| *id != NIL)
    }
}

/// Changing what the heap owns. These take more than constant time.
impl Heap {
    /// Adds a free range that the heap does not own yet.
    pub(super) fn add(&mut self, range: Range<u64>) {
        let block = self.add_live(range);
        self.free(block);
    }

    /// As [`add`](Self::add), for a range that is in use.
    pub(super) fn add_live(&mut self, range: Range<u64>) -> BlockId {
        self.owned_bytes += range.end - range.start;
        let owned = units_of(self.owned_bytes).expect("a pool has under 1 TiB");
        self.heads.resize(self.heads.len().max(bin_of(owned) + 1), NIL);
        let (&start, &gap) = self.gaps.range(..=range.start).next_back().expect("it is in a gap");
        assert!(range.end <= self.range(gap).end, "it is in one gap");
        self.gaps.remove(&start);
        if start < range.start {
            let low = self.split_low(gap, range.start - start, GAP);
            self.gaps.insert(start, low);
        }
        let mut block = gap;
        if range.end < self.range(gap).end {
            block = self.split_low(gap, range.end - range.start, LIVE);
            self.gaps.insert(range.end, gap);
        }
        let node = self.node_mut(block);
        (node.units, node.bin) = (((range.end - range.start) / UNIT) as Units, LIVE);
        block
    }

    /// Gives up a block, free or live.
    pub(super) fn remove(&mut self, id: BlockId) -> Range<u64> {
        let range = self.range(id);
        self.owned_bytes -= range.end - range.start;
        if self.node(id).is_free() {
            self.unlink(id);
        }
        self.node_mut(id).bin = GAP;
        let Node { below, above, .. } = *self.node(id);
        if self.node(below).bin == GAP {
            self.absorb_below(id);
        }
        let mut gap = id;
        if self.node(above).bin == GAP {
            self.gaps.remove(&range.end);
            self.absorb_below(above);
            gap = above;
        }
        self.gaps.insert(self.node(gap).offset, gap);
        range
    }

    pub(super) fn range(&self, id: BlockId) -> Range<u64> {
        self.node(id).offset..self.node(self.node(id).above).offset
    }

    /// Live and free bytes together.
    pub(super) fn owned_bytes(&self) -> u64 {
        self.owned_bytes
    }

    /// Where each stretch that the heap owns ends.
    pub(super) fn ends(&self) -> impl Iterator<Item = u64> {
        self.gaps.keys().copied().filter(|start| *start != 0)
    }

    /// The free blocks beside a gap, some twice. Only they can merge with memory from elsewhere.
    pub(super) fn edges(&self) -> impl Iterator<Item = BlockId> {
        let beside = |gap: &BlockId| [self.node(*gap).below, self.node(*gap).above];
        self.gaps.values().flat_map(beside).filter(|id| self.node(*id).is_free())
    }

    /// The free blocks of at least `size` bytes, the smallest bins first.
    pub(super) fn free_blocks(&self, size: u64) -> impl Iterator<Item = BlockId> {
        std::iter::successors(units_of(size).map(bin_of), |bin| self.occupied.first_above(*bin))
            .flat_map(|bin| self.list(bin))
            .filter(move |id| u64::from(self.node(*id).units) * UNIT >= size)
    }

    /// Every block in order, and whether it is free.
    pub(super) fn blocks(&self) -> impl Iterator<Item = (BlockId, bool)> {
        std::iter::successors(Some(self.node(NIL).above), |id| Some(self.node(*id).above))
            .take_while(|id| *id != NIL)
            .filter(|id| self.node(*id).bin != GAP)
            .map(|id| (id, self.node(id).is_free()))
    }
}
