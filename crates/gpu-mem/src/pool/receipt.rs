//! A live block, and its way back to its arena.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_core::internal::order::{Fence, Timeline};
use gpu_core::{Device, Result};

use super::Shared;
use super::arena::{Arena, ArenaState, Deferred, all_done};
use super::class::Class;
use super::heap::{BlockId, UNIT, Units};
use crate::MemoryKind;

/// Past this many deferred blocks, each new one polls the oldest, which bounds their events.
const DEFERRED_BEFORE_POLLING: usize = 64;

/// What a pool returns for a request. `size` is as asked for, and not rounded up.
pub(crate) struct PooledBlock {
    pub address: u64,
    pub size: usize,
    pub receipt: Receipt,
}

/// A live block. Dropping it frees the block on its arena's stream.
///
/// It holds no reference count: an arena with live bytes keeps its pool alive through `keep_alive`.
pub(crate) struct Receipt {
    arena: NonNull<Arena>,
    block: BlockId,
    /// Its size, so that freeing need not wait for a cache miss on its node in the heap.
    units: Units,
}

// SAFETY: it is a shared reference to an arena, which is `Sync`.
unsafe impl Send for Receipt {}
// SAFETY: it is a shared reference to an arena, which is `Sync`.
unsafe impl Sync for Receipt {}

impl Receipt {
    /// `arena` must already count `block` as live.
    #[inline]
    pub(super) fn new(arena: &Arena, block: BlockId, units: Units) -> Self {
        Self { arena: arena.into(), block, units }
    }

    #[inline]
    fn arena(&self) -> &Arena {
        const fn is_sync<T: Sync>() {}
        is_sync::<Arena>();
        // SAFETY: arenas never move, and the pool lives while this block counts as live.
        unsafe { self.arena.as_ref() }
    }

    #[inline]
    pub(crate) fn device(&self) -> Device {
        self.arena().device
    }

    #[inline]
    pub(crate) fn kind(&self) -> MemoryKind {
        self.arena().kind
    }

    /// The index of its home stream, which no other stream has while the block lives.
    #[inline]
    pub(crate) fn home_index(&self) -> usize {
        self.arena().index
    }

    pub(crate) fn home(&self) -> Option<Timeline> {
        self.arena().lock().timeline.clone()
    }

    /// The pool's offsets of its bytes. A stitched block has several ranges.
    pub(super) fn parts(&self) -> Vec<std::ops::Range<u64>> {
        let state = self.arena().lock();
        let heap = &state.heaps[Class::of(u64::from(self.units) * UNIT)];
        match state.stitched.get(&self.block) {
            Some(stitched) => stitched.parts.iter().map(|part| heap.range(*part)).collect(),
            None => vec![heap.range(self.block)],
        }
    }

    pub(crate) fn grant(&self, peer: &Device) -> Result<()> {
        self.arena().pool.upgrade().map_or(Ok(()), |pool| pool.grant(peer))
    }

    pub(crate) fn open_to_peers(&self) {
        self.arena().pool.upgrade().inspect(|pool| pool.open_to_peers());
    }

    /// Frees the block once `fences` are done too.
    pub(crate) fn release_after(self, fences: Vec<Fence>) {
        if fences.is_empty() {
            return;
        }
        let this = ManuallyDrop::new(self);
        if this.arena().lock().deferred.len() >= DEFERRED_BEFORE_POLLING {
            this.arena().settle_deferred(|it| all_done(&it.fences).then_some(true));
        }
        this.end(|state, bytes| {
            let blocks = state.parts_of(this.block);
            state.deferred.push_back(Deferred { class: Class::of(bytes), blocks, bytes, fences });
        });
    }

    /// Frees the block through `give_back`, which is told its size. `self` must not be used
    /// afterwards.
    #[inline(always)]
    fn end(&self, give_back: impl FnOnce(&mut ArenaState, u64)) {
        let size = u64::from(self.units) * UNIT;
        let mut state = self.arena().lock();
        give_back(&mut state, size);
        state.live_bytes -= size;
        if state.live_bytes < state.alarm {
            let pool = answer_alarm(self.arena(), &mut state);
            // Unlock first: this may be the last reference, and then the lock goes too.
            drop(state);
            drop(pool);
        }
    }
}

#[cold]
fn answer_alarm(arena: &Arena, state: &mut ArenaState) -> Option<Arc<Shared>> {
    arena.offer(state);
    if state.live_bytes == 0 { state.keep_alive.take() } else { None }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        free(self.arena, self.block, self.units);
    }
}

/// Drops the receipt that has these fields, which unlike a `Receipt` are passed in registers.
#[inline(never)]
fn free(arena: NonNull<Arena>, block: BlockId, units: Units) {
    ManuallyDrop::new(Receipt { arena, block, units }).end(|state, _| state.free(block, units));
}
