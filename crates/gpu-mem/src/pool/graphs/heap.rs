//! Placing a capture's blocks: in a hole, else on the pages of several, else on new memory.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpu_core::internal::order::{Access, Capture, Frontier, SubmissionExt};
use gpu_core::internal::streams::StreamExt;
use gpu_core::internal::support::lock;
use gpu_core::{Result, Stream};

use super::holes::{Holes, Parts};
use crate::allocation::AllocationExt;
use crate::pool::class::{Class, PerClass};
use crate::pool::ranges::{RangeSet, join, len};
use crate::{Allocation, align_size};

/// How many of a stream's longest holes are searched for pages.
const BREADTH: usize = 256;
/// Free pages are not worth stitching if they are less than the heap's size divided by this.
const SLACK_DIVISOR: u64 = 256;
/// New memory need not bring whole pages, so after this many tries the whole block is asked for.
const PARTIAL_GROWTHS: usize = 2;
/// A smaller growth could come from the pages of a pool's small blocks.
const LEAST_PARTIAL_GROWTH: u64 = 2 << 20;

/// A block's address, and the ranges of the source that hold its bytes.
pub(super) type Place = (u64, Parts);

/// Where a heap's memory comes from. Ranges that touch may form one block.
pub(super) trait Source {
    /// Whether a block may take less than all of a hole.
    fn is_divisible(&self) -> bool;

    /// Takes at least `bytes` more, for work that is queued on `stream` from now on.
    #[track_caller]
    fn grow(&mut self, bytes: u64, stream: &Stream) -> Result<Parts>;

    /// Gives back the `parts` of some growths, which no block has used.
    fn shrink(&mut self, parts: &[Range<u64>]);

    /// Where it expects the next growth to start, if it knows.
    fn end(&self) -> Option<u64>;

    /// The address of a block with one part, which starts at `start`.
    fn address_of(&self, start: u64) -> u64;

    /// The pages that lie wholly in `runs`, and can be mapped again.
    fn whole_pages(&self, runs: &[Range<u64>]) -> Result<Parts>;

    /// Maps `size` bytes of the sorted `runs` in a row, if they have the pages for that.
    fn stitch(&mut self, runs: &[Range<u64>], size: u64) -> Result<Option<Place>>;

    /// An allocation that keeps the memory of `place` until the work on it is done.
    ///
    /// # Safety
    /// `place` is of this source and has `bytes` bytes. Any other use of them is ordered with the
    /// allocation's.
    unsafe fn block(&self, place: &Place, bytes: usize, stream: &Stream) -> Allocation;
}

/// The first of `pages` that together have `size` bytes.
pub(super) fn enough_of(mut pages: Parts, size: u64) -> Option<Parts> {
    let mut bytes = 0;
    let last = pages.iter().position(|page| {
        bytes += len(page);
        bytes >= size
    })?;
    pages.truncate(last + 1);
    Some(pages)
}

pub(super) struct Heap<S> {
    pub source: S,
    /// The bytes that it has taken from the source.
    pub held: u64,
    holes: PerClass<Holes>,
    /// The addresses of the blocks that have not come back as holes.
    live: HashSet<u64>,
    /// Blocks on their way to the holes. They may be dropped on any thread, and inside a resource.
    dropped: Arc<Mutex<Vec<Dropped>>>,
}

struct Dropped {
    address: u64,
    class: Class,
    home: u64,
    parts: Parts,
    end: Frontier,
}

struct Request<'a> {
    capture: &'a Arc<Capture>,
    stream: &'a Stream,
    bytes: usize,
    /// The least that it takes of a hole: `bytes`, rounded up if the source is divisible.
    size: u64,
    class: Class,
}

impl<S: Source> Heap<S> {
    pub(super) fn new(source: S) -> Self {
        let (holes, live, dropped) = Default::default();
        Self { source, held: 0, holes, live, dropped }
    }

    /// A block, if the holes have room for it.
    pub(super) fn reuse(
        &mut self,
        capture: &Arc<Capture>,
        bytes: usize,
        stream: &Stream,
    ) -> Result<Option<Allocation>> {
        let request = self.request(capture, bytes, stream)?;
        self.find(&request, &[])?.map(|place| self.hand_out(&request, place)).transpose()
    }

    #[track_caller]
    pub(super) fn allocate(
        &mut self,
        capture: &Arc<Capture>,
        bytes: usize,
        stream: &Stream,
    ) -> Result<Allocation> {
        let (request, mut fresh) = (self.request(capture, bytes, stream)?, Vec::new());
        let block = match self.find_or_grow(&request, &mut fresh) {
            Ok(place) => self.hand_out(&request, place),
            Err(error) => Err(error),
        };
        if block.is_err() {
            // With no block, nothing makes the graph wait for this stream's earlier work on the
            // fresh memory, so it must not stay as a hole.
            self.give_back(&request, &mut fresh);
        }
        block
    }

    /// All memory that has no live block, sorted.
    pub(super) fn all_holes(&mut self) -> Parts {
        self.collect_dropped();
        join(self.holes.0.iter().flat_map(Holes::all).collect())
    }

    /// The addresses of the blocks that have not been dropped.
    pub(super) fn live_blocks(&mut self) -> impl Iterator<Item = u64> {
        self.collect_dropped();
        self.live.iter().copied()
    }

    fn request<'a>(
        &mut self,
        capture: &'a Arc<Capture>,
        bytes: usize,
        stream: &'a Stream,
    ) -> Result<Request<'a>> {
        self.collect_dropped();
        let size = if self.source.is_divisible() { align_size(bytes)? } else { bytes } as u64;
        Ok(Request { capture, stream, bytes, size, class: Class::of(size) })
    }

    fn collect_dropped(&mut self) {
        for Dropped { address, class, home, parts, end } in lock(&self.dropped).drain(..) {
            self.holes[class].add(home, parts, end);
            self.live.remove(&address);
        }
    }

    fn usable(
        &mut self,
        Request { capture, stream, class, .. }: &Request<'_>,
    ) -> Vec<&mut RangeSet> {
        self.holes[*class].usable(stream.timeline().id(), |end| capture.follows(stream, end))
    }

    /// The longest holes that the request may take, and all of the `fresh` memory, sorted.
    fn runs(&mut self, request: &Request<'_>, fresh: &[Range<u64>]) -> Parts {
        let usable = self.usable(request);
        let longest = usable.iter().flat_map(|holes| holes.longest_first().take(BREADTH));
        join(longest.chain(fresh.iter().cloned()).collect())
    }

    fn may_stitch(&self, request: &Request<'_>) -> bool {
        request.class == Class::Large && self.source.is_divisible()
    }

    fn find(&mut self, request: &Request<'_>, fresh: &[Range<u64>]) -> Result<Option<Place>> {
        let size = request.size;
        if let Some(Range { start, end }) =
            self.usable(request).iter().find_map(|it| it.best_fit(size))
        {
            let part = start..if self.source.is_divisible() { start + size } else { end };
            return Ok(Some((self.source.address_of(start), vec![part])));
        }
        if !self.may_stitch(request) {
            return Ok(None);
        }
        let runs = self.runs(request, fresh);
        self.source.stitch(&runs, size)
    }

    #[track_caller]
    fn find_or_grow(&mut self, request: &Request<'_>, fresh: &mut Parts) -> Result<Place> {
        let mut growths = 0;
        loop {
            if let Some(place) = self.find(request, fresh)? {
                return Ok(place);
            }
            if growths == PARTIAL_GROWTHS {
                self.give_back(request, fresh);
            }
            let bytes = match growths < PARTIAL_GROWTHS && self.may_stitch(request) {
                true => self.lacking(request, fresh)?,
                false => request.size,
            };
            let parts = self.source.grow(bytes, request.stream)?;
            self.held += parts.iter().map(len).sum::<u64>();
            fresh.extend_from_slice(&parts);
            let home = request.stream.timeline().id();
            self.holes[request.class].add(home, parts, Frontier::default());
            growths += 1;
        }
    }

    fn give_back(&mut self, request: &Request<'_>, fresh: &mut Parts) {
        take(&mut self.usable(request), fresh);
        self.source.shrink(fresh);
        self.held -= fresh.drain(..).map(|part| len(&part)).sum::<u64>();
    }

    /// What the request needs beyond the free pages, or beyond the hole that would grow.
    fn lacking(&mut self, request: &Request<'_>, fresh: &[Range<u64>]) -> Result<u64> {
        let runs = self.runs(request, fresh);
        let in_pages: u64 = self.source.whole_pages(&runs)?.iter().map(len).sum();
        let in_pages = if in_pages < self.held / SLACK_DIVISOR { 0 } else { in_pages };
        let last = runs.iter().find(|run| Some(run.end) == self.source.end()).map_or(0, len);
        let lacking = request.size.saturating_sub(in_pages.max(last));
        Ok(lacking.max(LEAST_PARTIAL_GROWTH).min(request.size))
    }

    fn hand_out(&mut self, request: &Request<'_>, place: Place) -> Result<Allocation> {
        let &Request { capture, stream, bytes, class, .. } = request;
        take(&mut self.usable(request), &place.1);
        // SAFETY: the stream follows all captured work on the holes, which no other work has used.
        // The write below passes that on to the other streams, and to all work outside the graph.
        let block = unsafe { self.source.block(&place, bytes, stream) };
        stream.submit(|submission| {
            block.declare(submission, 0..bytes, Access::Write)?;
            submission.initializes(block.tracker());
            Ok(())
        })?;
        let (capture, dropped) = (Arc::downgrade(capture), self.dropped.clone());
        let (home, (address, parts)) = (stream.timeline().id(), place);
        self.live.insert(address);
        Ok(block.on_drop(move |tracker| {
            if let Some(end) = capture.upgrade().and_then(|it| it.end_of_uses(tracker)) {
                lock(&dropped).push(Dropped { address, class, home, parts, end });
            }
        }))
    }
}

fn take(holes: &mut [&mut RangeSet], parts: &[Range<u64>]) {
    for holes in holes {
        parts.iter().for_each(|part| drop(holes.take(part)));
    }
}
