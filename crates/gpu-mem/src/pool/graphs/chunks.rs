//! The memory of a capture's heap, taken in chunks from the resource that its buffers would have
//! used.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpu_core::internal::order::{Access, Fence, Timeline};
use gpu_core::internal::streams::StreamExt;
use gpu_core::internal::support::lock;
use gpu_core::{Device, DevicePtr, Result, Stream};

use super::heap::{Place, Source, enough_of};
use super::holes::Parts;
use crate::allocation::AllocationExt;
use crate::current::Choice;
use crate::pool::backing::{Pages, address_of};
use crate::{Allocation, PendingWork};

/// A pool's chunks are known by the pool's own offsets, and are cut, joined and stitched as in the
/// pool. Another resource may promise more of each allocation, such as an alignment, so its chunks
/// stay whole.
pub(super) struct Chunks {
    choice: Choice,
    /// By the start of each part.
    chunks: BTreeMap<u64, Arc<Chunk>>,
    /// The made-up offset of the next chunk that is not a pool's.
    next: u64,
}

/// One allocation of the resource. It is freed with the last block that lies on it, after the work
/// on all of them.
struct Chunk {
    allocation: Allocation,
    home: Timeline,
    elsewhere: Mutex<Vec<Fence>>,
}

impl Chunks {
    pub(super) fn new(choice: Choice) -> Self {
        Self { choice, chunks: BTreeMap::new(), next: 0 }
    }

    /// Calls `use_them` under the pool's lock, if there is a pool and it maps pages.
    fn with_pages<T>(&self, use_them: impl FnOnce(&mut Pages) -> T) -> Result<Option<T>> {
        let Some(pool) = &self.choice.pool else { return Ok(None) };
        Ok(pool.shared.lock()?.central.backing.as_pages().map(use_them))
    }

    /// The chunks that `part` lies on.
    fn under(&self, part: &Range<u64>) -> impl Iterator<Item = &Arc<Chunk>> {
        let first = self.chunks.range(..=part.start).next_back();
        let later = self.chunks.range(part.start + 1..part.end);
        first.into_iter().chain(later).map(|(_, chunk)| chunk)
    }
}

impl Source for Chunks {
    fn is_divisible(&self) -> bool {
        self.choice.pool.is_some()
    }

    fn grow(&mut self, bytes: u64, stream: &Stream) -> Result<Parts> {
        let allocation = self.choice.resource.allocate(bytes as usize, stream)?;
        let home = allocation.home().unwrap_or_else(|| stream.timeline().clone());
        // A resource may hand on what other streams have used. Then the graph has to follow those,
        // and they have to follow the graph.
        if home != *stream.timeline() || !allocation.tracker().is_empty() {
            let whole = 0..allocation.size_in_bytes();
            stream.submit(|submission| allocation.declare(submission, whole, Access::Write))?;
        }
        let parts = match allocation.receipt().filter(|_| self.is_divisible()) {
            Some(receipt) => receipt.parts(),
            None => {
                // The gap keeps it from being joined to the next.
                let whole = self.next..self.next + bytes;
                self.next = whole.end + 1;
                vec![whole]
            }
        };
        if let [run] = &parts[..] {
            // No block is in a view that starts here, so the views that earlier graphs made of
            // these pages may be unmapped.
            self.with_pages(|pages| {
                for _ in 0..pages.whole_pages(run).count() {
                    pages.retire_views(&parts, || Some(home.fence()));
                }
            })?;
        }
        let chunk = Arc::new(Chunk { allocation, home, elsewhere: Mutex::default() });
        self.chunks.extend(parts.iter().map(|part| (part.start, chunk.clone())));
        Ok(parts)
    }

    fn shrink(&mut self, parts: &[Range<u64>]) {
        parts.iter().for_each(|part| drop(self.chunks.remove(&part.start)));
    }

    fn end(&self) -> Option<u64> {
        None
    }

    fn address_of(&self, start: u64) -> u64 {
        match self.is_divisible() {
            true => address_of(start),
            false => self.chunks[&start].allocation.ptr().address(),
        }
    }

    fn whole_pages(&self, runs: &[Range<u64>]) -> Result<Parts> {
        Ok(self.with_pages(|pages| pages_in(pages, runs))?.unwrap_or_default())
    }

    /// The view stays mapped while its pages are live, and the block's chunks keep them live.
    fn stitch(&mut self, runs: &[Range<u64>], size: u64) -> Result<Option<Place>> {
        let stitched = self.with_pages(|pages| {
            pages.find_view(runs, size).map(Ok).or_else(|| {
                enough_of(pages_in(pages, runs), size).map(|free| pages.make_view(&free, size))
            })
        })?;
        stitched.flatten().transpose()
    }

    unsafe fn block(&self, (address, parts): &Place, bytes: usize, stream: &Stream) -> Allocation {
        let chunks: Arc<[_]> = parts.iter().flat_map(|part| self.under(part)).cloned().collect();
        let (kind, to_grant) = (chunks[0].allocation.kind(), chunks.clone());
        let release = move |pending| chunks.iter().for_each(|chunk| chunk.stay_for(&pending));
        let grant =
            move |peer: &Device| to_grant.iter().try_for_each(|it| it.allocation.grant(peer));
        // SAFETY: the caller promises that `place` is ours and that its other uses are ordered.
        // `release` keeps the chunks until the work is done.
        unsafe {
            Allocation::from_raw_parts(DevicePtr::new(*address), bytes, kind, stream, release)
        }
        .with_grant(Box::new(grant))
    }
}

fn pages_in(pages: &Pages, runs: &[Range<u64>]) -> Parts {
    runs.iter().flat_map(|run| pages.whole_pages(run)).collect()
}

impl Chunk {
    fn stay_for(&self, PendingWork { home, elsewhere }: &PendingWork) {
        let of_home = (*home != self.home).then(|| home.fence_unless_idle());
        let fences = &mut *lock(&self.elsewhere);
        for fence in elsewhere.iter().chain(&of_home).filter(|fence| !fence.seen_done()) {
            // A graph's blocks all end with the same replay.
            let is_repeat = matches!((fences.last(), fence),
                (Some(Fence::Event(last)), Fence::Event(new)) if last.as_raw() == new.as_raw());
            if !is_repeat {
                fences.push(fence.clone());
            }
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let nothing = Allocation::empty(&self.home.device());
        let fences = std::mem::take(&mut *lock(&self.elsewhere));
        std::mem::replace(&mut self.allocation, nothing).release_after(fences);
    }
}
