//! Serving a large request from free pages that do not lie together.
//!
//! Best fit alone leaves up to two fifths of some jobs' memory in holes. So the pages of several
//! holes are *stitched*: mapped a second time, in a row, as a *view*. They also stay where they
//! were, and are holes there again after the free, so a job that repeats itself meets the same
//! holes and finds its view still mapped. Moving the pages for good was slower: one job moved 900
//! on every pass.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::time::Instant;

use gpu_core::Result;

use super::class::Class;
use super::holes::Holes;
use super::place::Effort;
use super::ranges::len;
use super::receipt::PooledBlock;
use super::refill::Request;

/// Holes that add up to less than this, or than one part in `SLACK_DIVISOR`, are left alone.
const LEAST_SLACK: u64 = 8 << 20;
const SLACK_DIVISOR: u64 = 256;
/// A request of at least the pool's size divided by this needs no credit: growing instead would
/// cost too much.
const HUGE_DIVISOR: u64 = 32;
/// When credit has run out, a view that makes the pool grow gets headroom: its block's size divided
/// by this.
const HEADROOM_DIVISOR: u64 = 8;

/// Limits the time spent on stitching, counted in pages mapped, at about 50 µs each.
/// A job whose holes never repeat runs out of credit, and then the pool grows once instead.
#[derive(Debug)]
pub(super) struct Credit {
    pages: f64,
    earned_until: Instant,
}

impl Default for Credit {
    fn default() -> Self {
        Self { pages: Self::MOST, earned_until: Instant::now() }
    }
}

impl Credit {
    const MOST: f64 = 4096.0;
    /// Mapping this many pages takes half a percent of a second.
    const PER_SECOND: f64 = 100.0;
    /// The cost of a search for pages, even if none has to be mapped.
    const PER_SEARCH: f64 = 0.5;

    fn is_left(&mut self) -> bool {
        let since = std::mem::replace(&mut self.earned_until, Instant::now());
        self.pages = Self::MOST.min(self.pages + since.elapsed().as_secs_f64() * Self::PER_SECOND);
        self.pages >= 1.0
    }

    fn spend(&mut self, pages: f64) {
        self.pages = (self.pages - pages).max(0.0);
    }
}

impl Holes<'_, '_> {
    /// Whether to stitch `size` bytes rather than grow by them.
    pub(super) fn may_stitch(&mut self, size: u64) -> bool {
        size >= self.locked.pool.reserved_bytes() / HUGE_DIVISOR
            || self.locked.central.credit.is_left()
    }

    /// How much longer than `size` a view should be, if the pool has to grow for it.
    ///
    /// A huge block that is replaced by a slightly larger one at every step, as with `torch.cat`,
    /// would be mapped anew each time. With headroom, one view serves many steps.
    pub(super) fn headroom_for(&mut self, size: u64, effort: Effort) -> u64 {
        let is_due = effort.has_room() && !self.locked.central.credit.is_left();
        if is_due { size / HEADROOM_DIVISOR } else { 0 }
    }

    /// The whole pages in `runs` that a new view may take.
    pub(super) fn pages_for_view(
        &mut self,
        runs: &[Range<u64>],
        effort: Effort,
    ) -> Vec<Range<u64>> {
        let mut free = self.whole_pages(runs);
        if effort.has_room()
            && let Some(pages) = self.locked.central.backing.as_pages()
        {
            let headroom = pages.headroom(runs);
            free.retain(|page| !headroom.contains(page));
        }
        free
    }

    /// Whether `bytes` in holes are enough to be worth stitching.
    pub(super) fn exceeds_slack(&self, bytes: u64) -> bool {
        bytes >= LEAST_SLACK.max(self.locked.pool.reserved_bytes() / SLACK_DIVISOR)
    }

    /// The whole pages in `runs`, those of the highest run first. Blocks are cut from the low end
    /// of a hole, so these pages tend to stay free, and their views can be used again.
    pub(super) fn whole_pages(&mut self, runs: &[Range<u64>]) -> Vec<Range<u64>> {
        let Some(pages) = self.locked.central.backing.as_pages() else { return Vec::new() };
        runs.iter().rev().flat_map(|run| pages.whole_pages(run)).collect()
    }

    /// A block from a view that exists, or else from a new one, if the holes of `classes` have
    /// enough whole pages. A new view is `headroom` bytes longer.
    pub(super) fn stitch(
        &mut self,
        classes: &[Class],
        request: &Request<'_>,
        headroom: u64,
        effort: Effort,
    ) -> Result<Option<PooledBlock>> {
        let runs = self.runs(classes);
        let mut free = self.pages_for_view(&runs, effort);
        let (pool, central) = (self.locked.pool, &mut *self.locked.central);
        let Some(pages) = central.backing.as_pages() else { return Ok(None) };
        central.credit.spend(Credit::PER_SEARCH);
        let (address, parts) = match pages.find_view(&runs, request.size) {
            Some(found) => found,
            None => {
                let mut bytes = 0;
                let Some(last) = free.iter().position(|page| {
                    bytes += len(page);
                    bytes >= request.size + headroom
                }) else {
                    return Ok(None);
                };
                free.truncate(last + 1);
                central.credit.spend(free.len() as f64);
                if pool.gives_back {
                    pages.retire_views(&runs, || request.requester.fence());
                }
                pages.make_view(&free, request.size)?
            }
        };
        parts.iter().for_each(|part| self.claim(part));
        Ok(Some(self.arena.allocate_stitched(request.bytes, address, parts)))
    }
}
