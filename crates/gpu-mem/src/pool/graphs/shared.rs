//! Pages that several graphs map, each at addresses of its own.
//!
//! Nobody knows at allocation which blocks will outlive a capture, so all lie on shared pages at
//! first. Captured work does not run, so at the end the pages under its results can be exchanged for
//! private ones with no copy.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use gpu_core::internal::support::{lock, report};
use gpu_core::{Result, Stream};

use super::heap::{Place, Source, enough_of};
use super::holes::Parts;
use crate::Allocation;
use crate::address_space::{AddressSpace, ChargedPage};
use crate::pool::ranges::{covers, join, len};

/// A capture that runs out of addresses reserves this many for each byte that it then has.
const ADDRESSES_PER_BYTE: u64 = 8;

/// The shared pages by age. Every capture takes the oldest first, so that small graphs use a part
/// of what large ones do. A page lives while a graph maps it.
#[derive(Default)]
pub(super) struct PageList {
    pages: BTreeMap<u64, Weak<Page>>,
    next_id: u64,
}

struct Page {
    id: u64,
    memory: ChargedPage,
}

/// One capture's mappings.
pub(super) struct SharedPages {
    list: Arc<Mutex<PageList>>,
    /// This capture has already mapped the listed pages whose id is below this.
    next_id: u64,
    space: Arc<AddressSpace>,
    unused: Range<u64>,
    /// The mapped pages, by their first address.
    frames: BTreeMap<u64, Arc<Mutex<Frame>>>,
    /// The address of each view, by its pages' first addresses.
    views: HashMap<Parts, u64>,
}

/// A page, and all the addresses where one graph has it. Dropping it unmaps those.
struct Frame {
    space: Arc<AddressSpace>,
    addresses: Vec<u64>,
    page: Arc<Page>,
}

impl SharedPages {
    pub(super) fn new(list: Arc<Mutex<PageList>>, space: Arc<AddressSpace>) -> Self {
        let (frames, views) = Default::default();
        Self { list, next_id: 0, space, unused: 0..0, frames, views }
    }

    /// Makes the pages under this graph's results private. Those are the pages outside the sorted
    /// runs `free`. One that another graph maps is first exchanged for one that none does, which
    /// loses nothing, since the graph has not run.
    pub(super) fn set_results_apart(&self, free: &[Range<u64>], stream: &Stream) -> Result<()> {
        let list = &mut *lock(&self.list);
        let (temporary, kept): (Vec<_>, Vec<_>) =
            self.frames.iter().partition(|(start, _)| covers(free, &self.page_at(**start)));
        let mut spare = temporary.into_iter().filter(|(_, frame)| lock(frame).is_alone());
        for (start, frame) in kept {
            let frame = &mut *lock(frame);
            if !frame.is_alone() {
                match spare.next() {
                    Some((_, other)) => {
                        let (other, shared) = (&mut *lock(other), frame.page.clone());
                        frame.remap(other.page.clone())?;
                        other.remap(shared)?;
                    }
                    None => frame.remap(self.add_page(list, *start, stream)?)?,
                }
            }
            list.pages.remove(&frame.page.id);
        }
        Ok(())
    }

    fn page_at(&self, start: u64) -> Range<u64> {
        start..start + self.space.granularity
    }

    fn add_page(&self, list: &mut PageList, start: u64, stream: &Stream) -> Result<Arc<Page>> {
        let memory = self.space.create(self.page_at(start), stream)?;
        let page = Arc::new(Page { id: list.next_id, memory });
        list.pages.insert(page.id, Arc::downgrade(&page));
        list.next_id += 1;
        Ok(page)
    }
}

impl Source for SharedPages {
    fn is_divisible(&self) -> bool {
        true
    }

    fn grow(&mut self, bytes: u64, stream: &Stream) -> Result<Parts> {
        let (list, page_size) = (&mut *lock(&self.list), self.space.granularity);
        if self.frames.is_empty() {
            list.pages.retain(|_, page| page.strong_count() > 0);
        }
        let count = bytes.div_ceil(page_size);
        let listed = list.pages.range(self.next_id..).filter_map(|(_, page)| page.upgrade());
        let mut pages = Vec::from_iter(listed.take(count as usize));
        self.space.make_room((count - pages.len() as u64).saturating_mul(page_size), stream)?;
        if len(&self.unused) < count * page_size {
            let size = (self.frames.len() as u64 + count) * page_size * ADDRESSES_PER_BYTE;
            // The last page stays unused, so that no block spans two reservations.
            let start = self.space.reserve(size + page_size)?;
            self.unused = start..start + size;
        }
        let range = self.unused.start..self.unused.start + count * page_size;
        for start in range.clone().step_by(page_size as usize).skip(pages.len()) {
            pages.push(self.add_page(list, start, stream)?);
        }
        let next_id = pages.last().map_or(self.next_id, |page| page.id + 1);
        let starts = range.clone().step_by(page_size as usize);
        let frames = starts.zip(pages).map(|(start, page)| {
            let mut frame = Frame { space: self.space.clone(), addresses: Vec::new(), page };
            frame.map_at(start).map(|()| (start, Arc::new(Mutex::new(frame))))
        });
        self.frames.extend(frames.collect::<Result<Vec<_>>>()?);
        (self.next_id, self.unused.start) = (next_id, range.end);
        Ok(vec![range])
    }

    fn shrink(&mut self, parts: &[Range<u64>]) {
        self.frames.retain(|start, _| !parts.iter().any(|part| part.contains(start)));
    }

    fn end(&self) -> Option<u64> {
        Some(self.unused.start)
    }

    fn address_of(&self, start: u64) -> u64 {
        start
    }

    fn whole_pages(&self, runs: &[Range<u64>]) -> Result<Parts> {
        let inside = runs.iter().flat_map(|run| {
            let pages = self.frames.range(run.clone()).map(|(start, _)| self.page_at(*start));
            pages.filter(|page| page.end <= run.end)
        });
        Ok(inside.collect())
    }

    fn stitch(&mut self, runs: &[Range<u64>], size: u64) -> Result<Option<Place>> {
        let Some(mut pages) = enough_of(self.whole_pages(runs)?, size) else { return Ok(None) };
        let page_size = self.space.granularity;
        let mapped = pages.len() as u64 * page_size;
        let key = join(pages.clone());
        if !self.views.contains_key(&key) {
            let start = self.space.reserve(mapped)?;
            for (page, address) in pages.iter().zip((start..).step_by(page_size as usize)) {
                lock(&self.frames[&page.start]).map_at(address)?;
            }
            self.views.insert(key.clone(), start);
        }
        pages.last_mut().into_iter().for_each(|last| last.end -= mapped - size);
        Ok(Some((self.views[&key], join(pages))))
    }

    unsafe fn block(&self, (address, parts): &Place, bytes: usize, stream: &Stream) -> Allocation {
        let under = |part: &Range<u64>| {
            self.frames.range(part.start - part.start % self.space.granularity..part.end)
        };
        let frames = Vec::from_iter(parts.iter().flat_map(under).map(|(_, it)| it.clone()));
        // SAFETY: the frames keep the bytes mapped. The caller promises that this graph's other
        // uses of them are ordered, and `Group::turn` orders the graphs that share them.
        unsafe { self.space.allocation(*address, bytes, frames, stream) }
    }
}

impl Frame {
    /// Whether no other graph has its page. The list is locked, so none can take it meanwhile.
    fn is_alone(&self) -> bool {
        Arc::strong_count(&self.page) == 1
    }

    fn map_at(&mut self, address: u64) -> Result<()> {
        self.space.map(address, &self.page.memory)?;
        self.addresses.push(address);
        Ok(())
    }

    fn unmap(&self) -> Result<()> {
        self.addresses.iter().try_for_each(|address| self.space.unmap(*address))
    }

    fn remap(&mut self, page: Arc<Page>) -> Result<()> {
        self.unmap()?;
        self.page = page;
        self.addresses.iter().try_for_each(|address| self.space.map(*address, &self.page.memory))
    }
}

impl Drop for Frame {
    /// No work uses the page: each block waited for its own before it dropped the frame.
    fn drop(&mut self) {
        report("unmapping a graph's memory", self.unmap());
    }
}
