//! The state that a pool's streams share, and the accounts of its size.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::thread::{self, ThreadId};

use gpu_core::internal::idle::NoGiveBack;
use gpu_core::internal::support::lock;
use gpu_core::{Device, Error, ErrorKind, Result, fail};

use super::Shared;
use super::backing::{Backing, Growth};
use super::busy::Busy;
use super::class::{Class, PerClass};
use super::ranges::{RangeSet, join, len};
use super::stitch::Credit;

pub(super) struct Central {
    /// Free memory that no work uses, and that any stream may take.
    pub ready: PerClass<RangeSet>,
    pub busy: Busy,
    /// The indices of arenas that may have free memory which they have not offered.
    pub keepers: VecDeque<usize>,
    pub backing: Box<dyn Backing>,
    pub credit: Credit,
    /// How much it has grown for small blocks since it last gave memory back.
    pub grown_for_small: u64,
    peers: Vec<Device>,
}

impl Central {
    pub(super) fn new(backing: Box<dyn Backing>) -> Self {
        let (ready, busy, keepers, credit, peers) = Default::default();
        Self { ready, busy, keepers, backing, credit, grown_for_small: 0, peers }
    }
}

/// A pool under its central lock. That lock comes before an arena's.
pub(super) struct Locked<'a> {
    pub pool: &'a Shared,
    pub central: MutexGuard<'a, Central>,
    pub thread: ThreadId,
    _no_give_back: NoGiveBack,
}

impl Shared {
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        let thread = thread::current().id();
        if *self.holder.lock() == Some(thread) {
            fail!(Busy, "a pool was used from its own upstream resource, where it can only free");
        }
        let central = lock(&self.central);
        *self.holder.lock() = Some(thread);
        Ok(Locked { pool: self, central, thread, _no_give_back: NoGiveBack::enter() })
    }

    pub(super) fn grant(&self, peer: &Device) -> Result<()> {
        let central = &mut self.lock()?.central;
        if !central.peers.contains(peer) {
            central.backing.grant(peer)?;
            central.peers.push(*peer);
        }
        Ok(())
    }

    /// It visits every arena, so a miss that succeeds must not call it.
    pub(super) fn live_bytes(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.lock().live_bytes).sum::<u64>() + self.charges.bytes()
    }

    pub(super) fn reserved_bytes(&self) -> u64 {
        self.reserved.load(Ordering::Relaxed)
    }

    pub(super) fn initial_size(&self) -> u64 {
        self.initial_size.load(Ordering::Relaxed)
    }

    /// How much more it may hold.
    pub(super) fn room(&self) -> u64 {
        self.limit.min(self.outside.cap()).saturating_sub(self.reserved_bytes())
    }

    /// Why it may not grow past its `room`.
    pub(super) fn at_limit(&self) -> Error {
        let cause = match self.is_capped || self.outside.cap() < self.limit {
            true => "that would pass the pool's maximum size",
            false => "there is not that much memory",
        };
        Error::new(ErrorKind::OutOfMemory, cause)
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        *self.pool.holder.lock() = None;
    }
}

impl Locked<'_> {
    /// Adds at least `bytes` to the ready memory of `class`, right after `end` if that is given.
    /// The stream that asks has `unfit` bytes of that class free, in pieces that are too short.
    pub(super) fn grow(
        &mut self,
        class: Class,
        end: Option<u64>,
        bytes: u64,
        unfit: u64,
    ) -> Result<()> {
        let room = self.pool.room();
        if bytes > room {
            return Err(self.pool.at_limit());
        }
        let is_outgrown = unfit >= bytes / 2;
        let range = self.central.backing.grow(Growth { class, end, bytes, room, is_outgrown })?;
        self.pool.reserved.fetch_add(len(&range), Ordering::Relaxed);
        self.pool.peak_reserved.fetch_max(self.pool.reserved_bytes(), Ordering::Relaxed);
        if class == Class::Small {
            self.central.grown_for_small += len(&range);
        }
        self.central.ready[class].insert(range);
        Ok(())
    }

    /// Gives back whole pages of the ready memory, but keeps the pool at `floor` bytes or more.
    /// Says how many bytes that was.
    pub(super) fn release_ready(&mut self, floor: u64) -> Result<u64> {
        let (pool, before) = (self.pool, self.pool.reserved_bytes());
        self.central.grown_for_small = 0;
        let Central { ready, backing, .. } = &mut *self.central;
        let idle = join(ready.0.iter().flat_map(RangeSet::longest_first).collect());
        backing.release(&idle, before.saturating_sub(floor), &mut |page| {
            ready.0.iter_mut().for_each(|ranges| drop(ranges.take(&page)));
            pool.reserved.fetch_sub(len(&page), Ordering::Relaxed);
        })?;
        Ok(before - pool.reserved_bytes())
    }
}
