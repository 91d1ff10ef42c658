//! Growing by mapping pages into reserved addresses, so that free neighbours always merge.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_core::internal::order::Fence;
use gpu_core::internal::support::report;
use gpu_core::{Device, Result};

use super::addresses::Addresses;
use super::views::{Stitching, Views};
use super::{Backing, Growth};
use crate::pool::ranges::len;
use crate::virtual_memory::{Page, PageSource};

/// Larger pages map faster, and smaller ones come free sooner, since a page cannot be split.
/// So pages grow with the pool and the request, up to this size.
const LARGEST_PAGE: u64 = 32 << 20;
const PAGES_PER_POOL: u64 = 128;
const PAGES_PER_GROWTH: u64 = 16;
/// Before growing by this much, the pool asks what the device has free.
const WORTH_ASKING: u64 = 64 << 20;
/// For smaller growths it asks this many times while it grows back after a trim.
const ASKS_PER_REGROWTH: u64 = 8;

pub(in crate::pool) struct Pages {
    source: PageSource,
    views: Views,
    addresses: Addresses,
    /// By their first address.
    pages: BTreeMap<u64, Mapped>,
    held: u64,
    /// The most that it has held since a growth last failed.
    most_held: u64,
    answer: Answer,
}

/// What the device last said of its free memory.
#[derive(Default)]
struct Answer {
    /// What the pool held then, and what was free.
    could_hold: u64,
    /// The pool asks again once it holds this much, or has given pages back.
    stands_until: u64,
}

struct Mapped {
    page: Page,
    /// Less than its size where the pool's maximum size ends inside the page.
    usable: u64,
}

impl Pages {
    /// For a pool that never holds more than `limit` bytes.
    pub(in crate::pool) fn new(device: Device, limit: u64) -> Result<Self> {
        let source = PageSource::new(device)?;
        let addresses = Addresses::new(device, source.granularity(), limit);
        let (views, pages, held, most_held, answer) = Default::default();
        Ok(Self { source, views, addresses, pages, held, most_held, answer })
    }

    /// How many bytes could follow on from `end`.
    pub(in crate::pool) fn room_after(&self, end: u64) -> u64 {
        self.addresses.room_after(end)
    }

    /// The pages that lie wholly in `range`.
    pub(in crate::pool) fn whole_pages(
        &self,
        range: &Range<u64>,
    ) -> impl Iterator<Item = Range<u64>> {
        let pages = self.pages.range(range.clone());
        pages.map(|(start, it)| *start..start + it.page.size()).filter(|page| page.end <= range.end)
    }

    /// A view for a block of `size` bytes that lie in the sorted runs `free`.
    pub(in crate::pool) fn find_view(
        &mut self,
        free: &[Range<u64>],
        size: u64,
    ) -> Option<Stitching> {
        self.views.find(free, size)
    }

    /// The pages that the latest stitched block may grow into, if it lies outside the runs `free`.
    pub(in crate::pool) fn headroom(&self, free: &[Range<u64>]) -> &[Range<u64>] {
        self.views.headroom(free)
    }

    /// A new view of `pages`, which come from [`whole_pages`](Self::whole_pages).
    pub(in crate::pool) fn make_view(
        &mut self,
        pages: &[Range<u64>],
        size: u64,
    ) -> Result<Stitching> {
        let pages = Vec::from_iter(pages.iter().map(|it| (it.start, &self.pages[&it.start].page)));
        self.views.make(&self.source, &pages, size)
    }

    /// Lets old views go if there are many. The work on the sorted runs `free` ends at `fence`.
    pub(in crate::pool) fn retire_views(
        &mut self,
        free: &[Range<u64>],
        fence: impl FnOnce() -> Option<Fence>,
    ) {
        self.views.retire(free, self.held, fence);
    }

    /// Asks the device what it has free.
    fn ask_device(&mut self) -> Result<u64> {
        let free = self.source.device().memory_info()?.free as u64;
        let stands_until = self.held + self.most_held / ASKS_PER_REGROWTH;
        self.answer = Answer { could_hold: self.held + free, stands_until };
        Ok(free)
    }

    /// The size of pool that the pages for `size` more bytes should suit. It may take `room` more.
    ///
    /// A page takes the same time whatever its size, and a job that trims after every epoch pays
    /// for each again. So where memory is plentiful, it gets pages that suit the size that it had.
    fn expected_size(&mut self, size: u64, room: u64) -> u64 {
        let plenty = 2 * self.most_held;
        // Asking the device takes time, which a growth of one page cannot win back.
        let grows_back = size > self.source.granularity()
            && self.held + size < self.most_held
            && plenty - self.held <= room
            && (self.held < self.answer.stands_until || self.ask_device().is_ok())
            && plenty <= self.answer.could_hold;
        if grows_back { self.most_held } else { self.held + size }
    }

    /// The sizes of the pages to make for `bytes` more.
    fn page_sizes(&mut self, bytes: u64, room: u64) -> Result<Vec<u64>> {
        let granularity = self.source.granularity();
        let size = bytes.next_multiple_of(granularity);
        // Page by page, it would hold all free memory before it failed. It is not just refused,
        // since a device that shares the host's memory can have more than it reports.
        if size >= WORTH_ASKING && size > self.ask_device()? {
            return Ok(vec![size]);
        }
        let largest =
            (self.expected_size(size, room) / PAGES_PER_POOL).max(size / PAGES_PER_GROWTH);
        let largest = largest.clamp(1, LARGEST_PAGE).next_multiple_of(granularity);
        // The page that the next block will share is a small one, so that it pins little.
        let unshared = bytes / granularity * granularity;
        let sizes = (0..unshared).step_by(largest as usize).map(|at| largest.min(unshared - at));
        Ok(sizes.chain((unshared < size).then_some(granularity)).collect())
    }

    /// Fills `range` with pages, and leaves those that it made in `self.pages` even on failure.
    fn create(&mut self, range: &Range<u64>, sizes: Vec<u64>) -> Result<()> {
        let mut start = range.start;
        for size in sizes {
            let page = self.source.create(size)?;
            self.addresses.map(start, &page)?;
            self.pages.insert(start, Mapped { page, usable: size });
            self.held += size;
            start += size;
        }
        self.source.open(range)
    }

    fn release_pages(
        &mut self,
        idle: &[Range<u64>],
        mut most: u64,
        released: &mut dyn FnMut(Range<u64>),
    ) -> Result<()> {
        for run in idle {
            let inside = self.pages.range(run.clone());
            let inside = Vec::from_iter(inside.map(|(at, it)| (*at, it.page.size(), it.usable)));
            for (start, size, usable) in inside.into_iter().rev() {
                if start + usable <= run.end && usable <= most {
                    self.addresses.unmap(start..start + size)?;
                    self.pages.remove(&start);
                    self.held -= size;
                    most -= usable;
                    released(start..start + usable);
                }
            }
        }
        self.answer = Answer::default();
        self.addresses.free_empty_reservations();
        Ok(())
    }
}

impl Backing for Pages {
    fn grow(&mut self, Growth { end, bytes, room, .. }: Growth) -> Result<Range<u64>> {
        let sizes = self.page_sizes(bytes, room)?;
        let size = sizes.iter().sum();
        let start = end.map_or_else(|| self.addresses.place(size, self.held + size), Ok)?;
        let range = start..start + size;
        if let Err(error) = self.create(&range, sizes) {
            report("undoing a failed growth", self.release_pages(&[range], size, &mut drop));
            self.most_held = 0;
            return Err(error);
        }
        self.most_held = self.most_held.max(self.held);
        let hidden = len(&range).saturating_sub(room);
        if let Some((_, last)) = self.pages.range_mut(range.clone()).next_back() {
            last.usable -= hidden;
        }
        Ok(start..range.end - hidden)
    }

    fn release(
        &mut self,
        idle: &[Range<u64>],
        most: u64,
        released: &mut dyn FnMut(Range<u64>),
    ) -> Result<()> {
        self.views.unmap_within(idle)?;
        self.release_pages(idle, most, released)
    }

    fn as_pages(&mut self) -> Option<&mut Pages> {
        Some(self)
    }

    fn grant(&mut self, peer: &Device) -> Result<()> {
        self.source.grant(peer, self.addresses.reservations().chain(self.views.reservations()))
    }

    fn leak(&mut self) {
        self.addresses.leak();
        std::mem::forget((std::mem::take(&mut self.views), std::mem::take(&mut self.pages)));
    }
}
