//! The policy: what a pool does when a stream's own free blocks do not fit a request.
//!
//! 1. **Reuse** memory that the stream need not wait for: its own, and any whose work is done.
//! 2. **Grow**, by as little as the holes leave lacking.
//! 3. **Wait** for busy memory: before growing if the host runs far ahead or the pool is past its
//!    wait threshold, and otherwise only if growing fails. The stream waits, and last the host.
#![forbid(unsafe_code)]

use std::sync::Arc;

use gpu_core::internal::idle::make_room;
use gpu_core::internal::order::{Fence, SubmissionExt, Timeline};
use gpu_core::{Error, ErrorKind, Result, Stream, fail};

use super::Shared;
use super::arena::{Arena, all_done};
use super::busy::{Backlog, Batch};
use super::central::Locked;
use super::class::Class;
use super::collect::PER_ROUND;
use super::place::{Effort, place};
use super::ranges::{RangeSet, len};
use super::receipt::PooledBlock;
use crate::MemoryKind;

/// The host runs far ahead once it has dropped this many blocks that are still in use, and they
/// add up to this many times the request, and to `FAR_AHEAD_BYTES`.
const FAR_AHEAD: usize = 4;
const FAR_AHEAD_BYTES: u64 = 64 << 20;
const ROOM_FOR_UNMERGED: u64 = 1 << 20;

/// The stream that asks.
#[derive(Clone, Copy)]
pub(crate) struct Requester<'a> {
    pub timeline: &'a Timeline,
    /// `None` if it cannot be made to wait for an event.
    pub stream: Option<&'a Stream>,
    pub is_capturing: bool,
}

impl<'a> Requester<'a> {
    fn waitable_stream(&self) -> Option<&'a Stream> {
        self.stream.filter(|_| !self.is_capturing)
    }

    /// The end of its work so far, if an event can mark that.
    pub(super) fn fence(&self) -> Option<Fence> {
        self.waitable_stream()?.record().ok().map(Fence::Event)
    }
}

pub(super) struct Request<'a> {
    pub requester: Requester<'a>,
    /// As asked for.
    pub bytes: usize,
    /// Rounded up to the alignment.
    pub size: u64,
}

struct Miss<'a> {
    locked: Locked<'a>,
    arena: &'a Arena,
    request: &'a Request<'a>,
}

pub(super) type Attempt = Result<Option<PooledBlock>>;

/// Returns from the function with an attempt's block or error, if it has one.
macro_rules! attempt {
    ($attempt:expr) => {
        if let Some(block) = $attempt? {
            return Ok(Some(block));
        }
    };
}
pub(super) use attempt;

#[cold]
pub(super) fn allocate(
    pool: &Arc<Shared>,
    requester: Requester<'_>,
    bytes: usize,
) -> Result<PooledBlock> {
    let request = Request { requester, bytes, size: crate::align_size(bytes)? as u64 };
    let device = requester.timeline.device();
    if device != pool.device {
        fail!(WrongDevice, "the pool is of {} and the stream of {device}", pool.device);
    }
    allocate_once(pool, &request).or_else(|error| {
        pool.ask_other_pools(requester.stream, request.size, error)?;
        allocate_once(pool, &request)
    })
}

fn allocate_once(pool: &Arc<Shared>, request: &Request<'_>) -> Result<PooledBlock> {
    let index = request.requester.timeline.index();
    let locked = pool.lock()?;
    let arena = pool.arenas.get_or_insert(index, || Arena::new(pool, index));
    let mut miss = Miss { locked, arena, request };
    if miss.enroll() {
        miss.locked.collect(arena);
    }
    let outcome = loop {
        // With no block, another thread on this stream has taken what was counted on.
        if let Some(outcome) = miss.serve().transpose() {
            break outcome;
        }
    };
    miss.locked.note_miss(arena);
    outcome.map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory => miss.locked.out_of_memory(request.bytes, error),
        _ => error.context(format!("allocating {} bytes", request.bytes)),
    })
}

impl Shared {
    /// Gives `error` back, unless it came from a full device whose pools have now made room for
    /// `size` bytes. No lock may be held.
    pub(super) fn ask_other_pools(
        &self,
        stream: Option<&Stream>,
        size: u64,
        error: Error,
    ) -> Result<()> {
        let is_own_limit = self.is_capped
            && (size > self.limit.saturating_sub(self.live_bytes())
                || self
                    .device
                    .memory_info()
                    .is_ok_and(|info| info.free as u64 >= self.room() + size));
        if self.kind == MemoryKind::Pinned || is_own_limit {
            return Err(error);
        }
        make_room(&self.device, stream, size as usize, error)
    }
}

impl Miss<'_> {
    /// Ties the arena to the requester, and says whether it was not yet.
    fn enroll(&mut self) -> bool {
        self.arena.lock().timeline.replace(self.request.requester.timeline.clone()).is_none()
    }

    fn serve(&mut self) -> Attempt {
        if self.request.size > self.locked.pool.limit {
            return Err(self.locked.pool.at_limit());
        }
        if let Some(block) = self.reuse() {
            return Ok(Some(block));
        }
        attempt!(self.wait_rather_than_grow());
        match self.place(Effort::ORDINARY) {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => self.recover(cause),
            placed => placed,
        }
    }

    /// One free block that fits: the stream's own, a ready one, or another stream's.
    fn reuse(&mut self) -> Option<PooledBlock> {
        for batch in self.locked.central.busy.take_back(self.request.requester.timeline) {
            self.arena.lock().add(batch.pieces, batch.elsewhere);
        }
        self.arena.settle_deferred(|it| Some(all_done(&it.fences)));
        // Small blocks that wait unmerged need room too, or the stream would miss again and again.
        if self.arena.lock().heaps[Class::Small].owned_bytes() < ROOM_FOR_UNMERGED
            && Class::of(self.request.size) == Class::Small
            && let Some(block) = self.take_ready()
        {
            return Some(block);
        }
        let mut may_be_more = true;
        loop {
            let block = self.take_own().or_else(|| self.take_ready());
            if block.is_some() || !may_be_more {
                return block;
            }
            may_be_more = self.locked.collect(self.arena);
        }
    }

    fn take_own(&self) -> Option<PooledBlock> {
        self.request.allocate(self.arena, None)
    }

    fn take_ready(&mut self) -> Option<PooledBlock> {
        let ready = &mut self.locked.central.ready[Class::of(self.request.size)];
        let window = self.request.share_of(&ready.best_fit(self.request.size)?, self.arena);
        ready.take(&window);
        self.request.allocate(self.arena, Some(window))
    }

    fn place(&mut self, effort: Effort) -> Attempt {
        place(&mut self.locked, self.arena, self.request, effort)
    }

    /// As `place`, but being out of memory is no error.
    fn try_place(&mut self, effort: Effort) -> Attempt {
        match self.place(effort) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            placed => placed,
        }
    }

    /// Every stream is bounded by its own working set, as it takes back what it freed. That leaves
    /// two ways to grow without bound: blocks that other streams still use, and ever new streams.
    fn wait_rather_than_grow(&mut self) -> Attempt {
        let (pool, size) = (self.locked.pool, self.request.size);
        let is_far_ahead = |backlog: Backlog| {
            backlog.count >= FAR_AHEAD
                && backlog.bytes >= FAR_AHEAD_BYTES.max(FAR_AHEAD as u64 * size)
        };
        let deferred = {
            let state = self.arena.lock();
            let of_class = state.deferred.iter().filter(|it| it.class == Class::of(size));
            Backlog { count: of_class.clone().count(), bytes: of_class.map(|it| it.bytes).sum() }
        };
        let is_past_threshold = pool.reserved_bytes() + size > pool.wait_threshold;
        let for_deferred = is_past_threshold || is_far_ahead(deferred);
        let for_ended = is_far_ahead(self.locked.central.busy.ownerless_backlog());
        if !for_deferred && !for_ended {
            return Ok(None);
        }
        if is_past_threshold {
            self.locked.collect_all(self.arena);
        }
        attempt!(self.place(Effort::NO_GROWTH));
        if for_deferred {
            attempt!(self.wait_for_deferred(Effort::NO_GROWTH));
        }
        if is_past_threshold || for_ended {
            attempt!(self.wait_for_batches(is_past_threshold, Effort::NO_GROWTH));
        }
        Ok(None)
    }

    /// What is left to try once the pool could not grow, because of `cause`.
    fn recover(&mut self, cause: Error) -> Attempt {
        let (pool, size) = (self.locked.pool, self.request.size);
        self.locked.collect_all(self.arena);
        attempt!(self.try_place(Effort::SHORT));

        // A request that cannot be met makes nobody wait, and takes nothing from the pool.
        let device_free = match self.locked.central.backing.as_pages() {
            Some(_) => pool.device.memory_info()?.free as u64,
            None => u64::MAX,
        };
        let lacking = size.saturating_sub(pool.room().min(device_free));
        let central = &self.locked.central;
        let collected: u64 = central.ready.0.iter().map(RangeSet::bytes).sum();
        if collected + central.busy.bytes() + self.arena.lock().free_bytes() >= lacking {
            attempt!(self.wait_for_deferred(Effort::SHORT));
            attempt!(self.wait_for_batches(true, Effort::SHORT));
            attempt!(self.try_place(Effort::LAST));
        }
        if pool.reserved_bytes().saturating_sub(pool.live_bytes()) < lacking {
            return Err(cause);
        }

        self.locked.reclaim(!self.request.requester.is_capturing)?;
        // That may have emptied this arena too.
        self.enroll();
        attempt!(self.try_place(Effort::LAST));
        if pool.gives_back {
            // Whole free pages have been tried in a row, but an upstream's chunks cannot be.
            let has_pages = self.locked.central.backing.as_pages().is_some();
            self.locked.release_ready(if has_pages { pool.initial_size() } else { 0 })?;
        }
        self.place(Effort::LAST)
    }

    /// Makes the stream wait for other streams' work on its own dropped blocks, oldest first.
    fn wait_for_deferred(&mut self, effort: Effort) -> Attempt {
        let Some(stream) = self.request.requester.waitable_stream() else { return Ok(None) };
        loop {
            let (mut gained, mut outcome) = (0, Ok(()));
            self.arena.settle_deferred(|deferred| {
                if gained >= self.request.size {
                    return None;
                }
                let helps = effort.is_short || deferred.class == Class::of(self.request.size);
                if !helps || !deferred.fences.iter().all(Fence::is_awaitable) {
                    return Some(false);
                }
                gained += deferred.bytes;
                outcome = wait(stream, &deferred.fences);
                outcome.is_ok().then_some(true)
            });
            outcome?;
            if gained == 0 {
                return Ok(None);
            }
            attempt!(self.try_place(effort));
        }
    }

    /// Makes the stream wait for the memory of ended streams, or with `of_any` of all streams.
    fn wait_for_batches(&mut self, of_any: bool, effort: Effort) -> Attempt {
        let Some(stream) = self.request.requester.waitable_stream() else { return Ok(None) };
        let mut gained = 0;
        while let Some(batch) = self.batch_to_wait_for(of_any, effort) {
            if let Err(error) = wait(stream, batch.fences()) {
                self.locked.central.busy.insert(batch);
                return Err(error);
            }
            gained += batch.bytes();
            self.arena.lock().add(batch.pieces, Vec::new());
            if gained >= self.request.size {
                attempt!(self.try_place(effort));
                gained = 0;
            }
        }
        if gained > 0 { self.try_place(effort) } else { Ok(None) }
    }

    /// The oldest batch, unless one that is nearly as old fits the request by itself.
    fn batch_to_wait_for(&mut self, of_any: bool, effort: Effort) -> Option<Batch> {
        let (busy, size) = (&mut self.locked.central.busy, self.request.size);
        let candidates: Box<dyn Iterator<Item = _>> =
            if of_any { Box::new(busy.iter()) } else { Box::new(busy.ownerless()) };
        let longest = |batch: &Batch| {
            let of_class = batch.pieces.iter().filter(|(class, _)| *class == Class::of(size));
            of_class.map(|(_, range)| len(range)).max()
        };
        let helpful = candidates.take(effort.breadth()).filter(|(_, batch)| {
            (effort.is_short || longest(batch).is_some()) && batch.fences().all(Fence::is_awaitable)
        });
        let (number, _) = helpful.take(PER_ROUND).min_by_key(|(_, it)| longest(it) < Some(size))?;
        busy.remove(number)
    }
}

fn wait<'a>(stream: &Stream, fences: impl IntoIterator<Item = &'a Fence>) -> Result<()> {
    stream.submit(|submission| fences.into_iter().try_for_each(|fence| submission.wait(fence)))
}
