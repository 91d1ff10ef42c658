//! Finding room for a request among the holes, and growing by what they lack.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::arena::Arena;
use super::central::Locked;
use super::class::Class;
use super::heap::UNIT;
use super::holes::Holes;
use super::ranges::len;
use super::receipt::PooledBlock;
use super::refill::{Attempt, Request, attempt};

/// A miss takes more than it needs, so that misses stay rare: as much as its stream has, up to
/// this, or else a fraction of what it has.
const DOUBLES_UNTIL: u64 = 64 << 10;
const SHARE_DIVISOR: u64 = 32;
/// Free pages change class only if one part in this many of the pool is at stake. Otherwise they
/// would go back and forth with each phase of a job, and its holes would never repeat.
const TRADE_DIVISOR: u64 = 16;
/// What small blocks take from large holes at a time.
const SLICE: u64 = 2 << 20;

#[derive(Clone, Copy)]
pub(super) struct Effort {
    may_grow: bool,
    /// Memory is short, so any hole is worth any time.
    pub is_short: bool,
    /// Small and large blocks may share a page.
    may_mix: bool,
}

impl Effort {
    pub(super) const NO_GROWTH: Self = Self { may_grow: false, is_short: false, may_mix: false };
    pub(super) const ORDINARY: Self = Self { may_grow: true, ..Self::NO_GROWTH };
    pub(super) const SHORT: Self = Self { is_short: true, ..Self::ORDINARY };
    pub(super) const LAST: Self = Self { may_mix: true, ..Self::SHORT };

    /// Whether some memory may be spent to save time.
    pub(super) fn has_room(self) -> bool {
        self.may_grow && !self.is_short
    }

    /// How many holes, or busy batches, to look at. This bounds the time of an ordinary miss.
    pub(super) fn breadth(self) -> usize {
        if self.is_short { usize::MAX } else { 256 }
    }
}

impl Request<'_> {
    /// The start of `run`, which fits the request, for `arena` to take.
    pub(super) fn share_of(&self, run: &Range<u64>, arena: &Arena) -> Range<u64> {
        let owned = arena.lock().heaps[Class::of(self.size)].owned_bytes();
        let extra = owned.min(DOUBLES_UNTIL).max(owned / SHARE_DIVISOR);
        // Blocks whose sizes are all multiples of two units then have such addresses too.
        let extra = extra / (2 * UNIT) * (2 * UNIT);
        run.start..run.end.min(run.start + self.size + extra)
    }

    /// Allocates from `arena`, after adding `window` to it.
    pub(super) fn allocate(
        &self,
        arena: &Arena,
        window: Option<Range<u64>>,
    ) -> Option<PooledBlock> {
        arena.allocate(self.bytes, self.size, window)
    }
}

/// Serves `request` with no wait. Unless it may not grow, it gives a block or an error.
pub(super) fn place(
    locked: &mut Locked<'_>,
    arena: &Arena,
    request: &Request<'_>,
    effort: Effort,
) -> Attempt {
    let (class, size) = (Class::of(request.size), request.size);
    let classes = if effort.may_mix { &Class::BOTH[..] } else { &[class] };
    let mut holes = Holes::gather(locked, arena, size, effort.breadth());
    attempt!(holes.best_fit(classes, request));

    attempt!(match class {
        Class::Small => holes.take_from_large_holes(classes, request, effort),
        Class::Large => holes.stitch_if_worthwhile(classes, request, effort),
    });
    if !effort.may_grow {
        return Ok(None);
    }
    let run = holes.run_to_extend(classes, size);
    let lacking = size - run.as_ref().map_or(0, len);
    holes.grow(class, run.map(|run| run.end), lacking)?;
    holes.best_fit(classes, request)
}

impl Holes<'_, '_> {
    fn best_fit(&mut self, classes: &[Class], request: &Request<'_>) -> Attempt {
        let fitting = self.runs(classes).into_iter().filter(|run| len(run) >= request.size);
        let Some(run) = fitting.min_by_key(len) else { return Ok(None) };
        let window = request.share_of(&run, self.arena);
        self.claim(&window);
        Ok(request.allocate(self.arena, Some(window)))
    }

    /// The longest run that can grow to `size`. An empty one marks where the stream's memory ends.
    fn run_to_extend(&mut self, classes: &[Class], size: u64) -> Option<Range<u64>> {
        let mut runs = self.runs(classes);
        runs.extend(self.arena.lock().heaps[Class::of(size)].ends().map(|end| end..end));
        let pages = self.locked.central.backing.as_pages()?;
        runs.retain(|run| len(run) < size && pages.room_after(run.end) >= size - len(run));
        runs.into_iter().max_by_key(len)
    }

    fn has_room_after(&mut self, end: u64, bytes: u64) -> bool {
        self.locked.central.backing.as_pages().is_some_and(|pages| pages.room_after(end) >= bytes)
    }

    fn is_worth_trading(&self, bytes: u64, effort: Effort) -> bool {
        effort.is_short || bytes > self.locked.pool.reserved_bytes() / TRADE_DIVISOR
    }

    /// Turns some free memory of the large class into room for small blocks.
    fn take_from_large_holes(
        &mut self,
        classes: &[Class],
        request: &Request<'_>,
        effort: Effort,
    ) -> Attempt {
        let (pool, runs) = (self.locked.pool, self.runs(&[Class::Large]));
        let window = if pool.reserved_bytes() <= pool.initial_size() {
            // The initial size is meant to serve every request, and is kept in any case.
            let run = runs.into_iter().filter(|run| len(run) >= request.size).min_by_key(len);
            run.map(|run| run.start..run.end.min(run.start + SLICE))
        } else if self.is_worth_trading(self.locked.central.grown_for_small, effort) {
            self.whole_pages(&runs).into_iter().min_by_key(len)
        } else {
            None
        };
        let Some(window) = window else { return Ok(None) };
        self.reclassify(&window, Class::Small);
        self.best_fit(classes, request)
    }

    /// Stitches a large block, with some new pages if need be, if that saves enough growth.
    fn stitch_if_worthwhile(
        &mut self,
        classes: &[Class],
        request: &Request<'_>,
        effort: Effort,
    ) -> Attempt {
        if !effort.is_short && !self.may_stitch(request.size) {
            return Ok(None);
        }
        let sources = match self.is_worth_trading(self.bytes(Class::Small), effort) {
            true => &Class::BOTH[..],
            false => &[Class::Large],
        };
        let pages = self.pages_for_view(&self.runs(sources), effort);
        // Plain growth would use this run too.
        let run = self.run_to_extend(classes, request.size);
        let extended = run.clone().unwrap_or_default();
        let in_pages: u64 = pages.iter().map(len).sum();
        let apart: u64 = pages.iter().filter(|it| !extended.contains(&it.start)).map(len).sum();
        if in_pages <= len(&extended) || !(effort.is_short || self.exceeds_slack(apart)) {
            return Ok(None);
        }
        let mut headroom = 0;
        if in_pages < request.size {
            if !effort.may_grow {
                return Ok(None);
            }
            headroom = self.headroom_for(request.size, effort);
            let bytes = request.size + headroom - in_pages;
            let end = run.map(|run| run.end).filter(|end| self.has_room_after(*end, bytes));
            self.grow(Class::Large, end, bytes)?;
            attempt!(self.best_fit(classes, request));
        }
        self.stitch(sources, request, headroom, effort)
    }
}
