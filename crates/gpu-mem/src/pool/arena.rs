//! One stream's share of a pool. The hot path touches nothing else.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZero;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::ThreadId;
use std::time::Instant;

use gpu_core::Device;
use gpu_core::internal::order::{Fence, MAX_TIMELINES, Timeline};
use gpu_core::internal::support::{lock, report};

use super::Shared;
use super::backing::address_of;
use super::class::{Class, PerClass, Piece};
use super::heap::{BlockId, Heap, MAX_NODES, UNIT, Units, units_of};
use super::ranges::len;
use super::receipt::{PooledBlock, Receipt};
use crate::MemoryKind;
use crate::lock::{Guard, ShortLock};

/// Set in the id of a stitched block, which no heap knows.
const STITCHED: BlockId = MAX_NODES;

/// A block, whose id is never 0, and its address. As an `Option` it fits two registers.
type Taken = (NonZero<BlockId>, u64);

/// The indices of the arenas that have more free memory than they keep, oldest first. The next miss
/// takes that memory.
pub(super) type Offers = Arc<Mutex<VecDeque<usize>>>;

/// Aligned so that two threads' arenas share no cache line.
#[repr(align(128))]
pub(super) struct Arena {
    state: ShortLock<ArenaState>,
    pub pool: Weak<Shared>,
    offers: Offers,
    /// The index of its timeline, which is also its place in the [`ArenaTable`].
    pub index: usize,
    pub device: Device,
    pub kind: MemoryKind,
}

#[derive(Default)]
pub(super) struct ArenaState {
    /// `timeline` may use their free blocks at once. Other streams must first wait for its work.
    pub heaps: PerClass<Heap>,
    pub live_bytes: u64,
    /// A free that takes `live_bytes` below this leaves the hot path, to make an offer or to let
    /// go of `keep_alive`.
    pub alarm: u64,
    /// Set once the pool's handles are gone, while blocks are live.
    pub keep_alive: Option<Arc<Shared>>,
    /// It is set while the arena owns anything, so that no other stream can get the same index.
    pub timeline: Option<Timeline>,
    /// Dropped blocks that other streams still use, oldest first. The heaps count them as live.
    pub deferred: VecDeque<Deferred>,
    pub stitched: BTreeMap<BlockId, Stitched>,
    /// The thread of the last miss. It is cleared when the arena has to give up all its free
    /// memory.
    pub user: Option<ThreadId>,
    /// When a thread other than `user` last took free memory from it.
    pub taken_from_at: Option<Instant>,
    /// Whether it is listed in the pool's [`Offers`].
    pub is_offered: bool,
    /// Whether it is listed in `Central::keepers`.
    pub is_keeper: bool,
}

pub(super) struct Deferred {
    pub class: Class,
    pub blocks: Vec<BlockId>,
    pub bytes: u64,
    pub fences: Vec<Fence>,
}

/// A live block that is made of several in the large heap, and has an address of its own.
pub(super) struct Stitched {
    pub address: u64,
    pub parts: Vec<BlockId>,
}

impl Arena {
    pub(super) fn new(pool: &Arc<Shared>, index: usize) -> Self {
        let (device, kind, offers) = (pool.device, pool.kind, pool.offers.clone());
        Self {
            state: ShortLock::default(),
            pool: Arc::downgrade(pool),
            offers,
            index,
            device,
            kind,
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, ArenaState> {
        self.state.lock()
    }

    /// The hot path: allocates a block of `units` for a request of `bytes`.
    #[inline(always)]
    pub(super) fn try_allocate(&self, bytes: usize, units: Units) -> Option<PooledBlock> {
        let (block, address) = self.take(units)?;
        Some(PooledBlock { address, size: bytes, receipt: Receipt::new(self, block.get(), units) })
    }

    #[inline(never)]
    fn take(&self, units: Units) -> Option<Taken> {
        let mut state = self.lock();
        match state.heaps[Class::Small].take_from_fast_bin(units) {
            Some(found) => state.count_as_live(found, units),
            None => state.take_from_heap(units),
        }
    }

    /// Adds the free range `window`, and allocates a block of `size` for a request of `bytes`.
    /// Unlike the hot path, it finds a free block if any fits.
    pub(super) fn allocate(
        &self,
        bytes: usize,
        size: u64,
        window: Option<Range<u64>>,
    ) -> Option<PooledBlock> {
        let (mut state, units) = (self.lock(), units_of(size)?);
        let heap = &mut state.heaps[Class::of(size)];
        heap.merge_recent();
        window.into_iter().for_each(|window| heap.add(window));
        let found = heap.allocate_thoroughly(size)?;
        let (block, address) = state.count_as_live(found, units)?;
        Some(PooledBlock { address, size: bytes, receipt: Receipt::new(self, block.get(), units) })
    }

    /// Makes one live block of `parts`, which are also mapped in a row at `address`, for a request
    /// of `bytes`.
    pub(super) fn allocate_stitched(
        &self,
        bytes: usize,
        address: u64,
        parts: Vec<Range<u64>>,
    ) -> PooledBlock {
        let size: u64 = parts.iter().map(len).sum();
        let mut state = self.lock();
        let parts = parts.into_iter().map(|part| state.heaps[Class::Large].add_live(part));
        let parts = Vec::from_iter(parts);
        let block = parts[0] | STITCHED;
        state.stitched.insert(block, Stitched { address, parts });
        state.live_bytes += size;
        PooledBlock {
            address,
            size: bytes,
            receipt: Receipt::new(self, block, (size / UNIT) as Units),
        }
    }

    /// Tells the pool that this arena has memory to spare. `state` is its own.
    pub(super) fn offer(&self, state: &mut ArenaState) {
        state.set_alarm(0);
        if !std::mem::replace(&mut state.is_offered, true) {
            lock(&self.offers).push_back(self.index);
        }
    }

    /// Calls `settle` on the deferred blocks, oldest first. `Some(true)` frees a block,
    /// `Some(false)` keeps it, and `None` keeps it and stops.
    pub(super) fn settle_deferred(&self, mut settle: impl FnMut(&Deferred) -> Option<bool>) {
        let mut unsettled = Vec::new();
        let count = self.lock().deferred.len();
        for _ in 0..count {
            let Some(deferred) = self.lock().deferred.pop_front() else { break };
            let outcome = settle(&deferred);
            if outcome == Some(true) {
                let heap = &mut self.lock().heaps[deferred.class];
                deferred.blocks.iter().for_each(|block| heap.free(*block));
            } else {
                unsettled.push(deferred);
            }
            if outcome.is_none() {
                break;
            }
        }
        if !unsettled.is_empty() {
            let mut state = self.lock();
            unsettled.into_iter().rev().for_each(|deferred| state.deferred.push_front(deferred));
        }
    }
}

impl ArenaState {
    #[inline(never)]
    fn take_from_heap(&mut self, units: Units) -> Option<Taken> {
        let found = self.heaps[Class::of(u64::from(units) * UNIT)].allocate(units)?;
        self.count_as_live(found, units)
    }

    #[inline(always)]
    fn count_as_live(&mut self, (block, offset): (BlockId, u64), units: Units) -> Option<Taken> {
        self.live_bytes += u64::from(units) * UNIT;
        Some((NonZero::new(block)?, address_of(offset)))
    }

    #[inline(always)]
    pub(super) fn free(&mut self, block: BlockId, units: Units) {
        if self.heaps[Class::Small].free_to_fast_bin(block, units).is_none() {
            self.free_in_heap(block, units);
        }
    }

    #[inline(never)]
    fn free_in_heap(&mut self, block: BlockId, units: Units) {
        match block & STITCHED {
            0 => self.heaps[Class::of(u64::from(units) * UNIT)].free_soon(block),
            _ => self.free_stitched(block),
        }
    }

    #[cold]
    fn free_stitched(&mut self, block: BlockId) {
        self.parts_of(block).into_iter().for_each(|part| self.heaps[Class::Large].free(part));
    }

    /// The heap's blocks behind a block that is being dropped.
    pub(super) fn parts_of(&mut self, block: BlockId) -> Vec<BlockId> {
        self.stitched.remove(&block).map_or_else(|| vec![block], |stitched| stitched.parts)
    }

    /// Takes in memory that its stream may use once `fences` are done. If there is a fence, the
    /// pieces must be of one class.
    pub(super) fn add(&mut self, pieces: Vec<Piece>, fences: Vec<Fence>) {
        match pieces.first() {
            Some(&(class, _)) if !fences.is_empty() => {
                let bytes = pieces.iter().map(|(_, range)| len(range)).sum();
                let blocks = pieces.into_iter().map(|(_, it)| self.heaps[class].add_live(it));
                let blocks = blocks.collect();
                self.deferred.push_back(Deferred { class, blocks, bytes, fences });
            }
            _ => pieces.into_iter().for_each(|(class, range)| self.heaps[class].add(range)),
        }
    }

    pub(super) fn owned_bytes(&self) -> u64 {
        self.heaps.0.iter().map(Heap::owned_bytes).sum()
    }

    /// The bytes that are not live, deferred blocks included.
    pub(super) fn free_bytes(&self) -> u64 {
        self.owned_bytes() - self.live_bytes
    }

    pub(super) fn set_alarm(&mut self, live_bytes: u64) {
        self.alarm = live_bytes.max(self.keep_alive.is_some().into());
    }
}

/// Polls `fences`. One that cannot be polled counts as not done, so its memory stays out of use.
pub(super) fn all_done<'a>(fences: impl IntoIterator<Item = &'a Fence>) -> bool {
    fences.into_iter().all(|fence| report("polling freed memory", fence.is_done()) == Some(true))
}

const ROW: usize = 256;
type Row = [OnceLock<Box<Arena>>; ROW];

/// A pool's arenas by their timeline's index, read with no lock.
pub(super) struct ArenaTable([OnceLock<Box<Row>>; MAX_TIMELINES / ROW]);

impl ArenaTable {
    pub(super) fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&Arena> {
        Some(self.0.get(index / ROW)?.get()?[index % ROW].get()?)
    }

    pub(super) fn get_or_insert(&self, index: usize, make: impl FnOnce() -> Arena) -> &Arena {
        let row = self.0[index / ROW].get_or_init(|| Box::new([const { OnceLock::new() }; _]));
        row[index % ROW].get_or_init(|| Box::new(make()))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arena> {
        let rows = self.0.iter().filter_map(OnceLock::get);
        rows.flat_map(|row| row.iter().filter_map(|arena| Some(&**arena.get()?)))
    }
}
