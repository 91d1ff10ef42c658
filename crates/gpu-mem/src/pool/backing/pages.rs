//! Growing by mapping pages into reserved addresses, so that free neighbours always merge.

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_core::internal::types::{AccessDescription, MemoryProperties};
use gpu_core::internal::{RelaxedCapture, api, report};
use gpu_core::{Device, Result};

use super::Backing;
use super::address_space::Holes;

/// Larger pages map faster, and smaller ones come free sooner: a page cannot be split.
const LARGEST_PAGE: u64 = 32 << 20;
/// Addresses to reserve for each byte that the pool may hold, so that streams can grow apart.
const ADDRESSES_PER_BYTE: u64 = 8;

pub(in crate::pool) struct Pages {
    device: Device,
    granularity: u64,
    reservation_size: u64,
    reservations: Vec<Range<u64>>,
    holes: Holes,
    pages: BTreeMap<u64, Page>,
    access: Vec<AccessDescription>,
}

#[derive(Clone, Copy)]
struct Page {
    mapped: u64,
    /// Less than `mapped` where the pool's maximum size ends inside the page.
    usable: u64,
}

impl Pages {
    /// For a pool that never holds more than `limit` bytes.
    pub(in crate::pool) fn new(device: Device, limit: u64) -> Result<Self> {
        let _relaxed = RelaxedCapture::enter(&device)?;
        let mut granularity = 0;
        // SAFETY: the pointers are to locals.
        unsafe {
            api::cuMemGetAllocationGranularity(&mut granularity, &MemoryProperties::on(device), 0)
        }?;
        let granularity = granularity.max(1) as u64;
        Ok(Self {
            device,
            granularity,
            reservation_size: limit.next_multiple_of(granularity) * ADDRESSES_PER_BYTE,
            reservations: Vec::new(),
            holes: Holes::default(),
            pages: BTreeMap::new(),
            access: vec![AccessDescription::read_write(device)],
        })
    }

    fn place(&mut self, bytes: u64) -> Result<u64> {
        loop {
            match self.holes.place(bytes, self.granularity) {
                Some(start) => return Ok(start),
                None => self.reserve(bytes)?,
            }
        }
    }

    /// Reserves addresses for at least `bytes`; fewer than wanted if `ulimit -v` says so.
    fn reserve(&mut self, bytes: u64) -> Result<()> {
        let mut wanted = self.reservation_size.max(bytes);
        loop {
            // The last granule stays unused, so that no block spans two reservations.
            let (mut start, size) = (0, wanted + self.granularity);
            // SAFETY: the pointer is to a local.
            match unsafe { api::cuMemAddressReserve(&mut start, size as usize, 0, 0, 0) } {
                Ok(()) => {
                    self.reservations.push(start..start + size);
                    self.holes.insert(start..start + wanted);
                    return Ok(());
                }
                Err(failure) if wanted == bytes => return Err(failure.into()),
                Err(_) => {
                    wanted = (wanted / 2)
                        .next_multiple_of(self.granularity)
                        .min(wanted - self.granularity)
                        .max(bytes)
                }
            }
        }
    }

    /// Maps pages over `range`, which is a hole, and leaves them in `self.pages` even on failure.
    fn map(&mut self, range: &Range<u64>) -> Result<()> {
        let properties = MemoryProperties::on(self.device);
        let largest = LARGEST_PAGE.next_multiple_of(self.granularity);
        for start in range.clone().step_by(largest as usize) {
            let size = largest.min(range.end - start);
            let mut memory = 0;
            // SAFETY: the addresses are ours and unmapped. The mapping keeps the memory alive, so
            // its handle can go at once.
            unsafe {
                api::cuMemCreate(&mut memory, size as usize, &properties, 0)?;
                let mapped = api::cuMemMap(start, size as usize, 0, memory, 0);
                report("releasing a page's handle", api::cuMemRelease(memory));
                mapped?;
            }
            self.holes.remove(&(start..start + size));
            self.pages.insert(start, Page { mapped: size, usable: size });
        }
        set_access(range, &self.access)
    }
}

fn set_access(range: &Range<u64>, access: &[AccessDescription]) -> Result<()> {
    let size = (range.end - range.start) as usize;
    // SAFETY: the pointer and count are a slice's; the driver checks the range.
    Ok(unsafe { api::cuMemSetAccess(range.start, size, access.as_ptr(), access.len()) }?)
}

impl Backing for Pages {
    fn can_extend(&self, end: u64, bytes: u64) -> bool {
        self.holes.room_at(end) >= bytes.max(1)
    }

    fn grow(&mut self, end: Option<u64>, bytes: u64, room: u64) -> Result<Range<u64>> {
        let _relaxed = RelaxedCapture::enter(&self.device)?;
        let size = bytes.next_multiple_of(self.granularity);
        let start = end.map_or_else(|| self.place(size), Ok)?;
        let range = start..start + size;
        if let Err(error) = self.map(&range) {
            while let Some(Some(_)) = report("undoing a failed growth", self.release_one(&range)) {}
            return Err(error);
        }
        let hidden = size.saturating_sub(room);
        if let Some((_, last)) = self.pages.range_mut(range.clone()).next_back() {
            last.usable -= hidden;
        }
        Ok(start..range.end - hidden)
    }

    fn release_one(&mut self, idle: &Range<u64>) -> Result<Option<Range<u64>>> {
        let mut inside = self.pages.range(idle.clone());
        let Some((&start, &page)) = inside.find(|(start, page)| *start + page.usable <= idle.end)
        else {
            return Ok(None);
        };
        let _relaxed = RelaxedCapture::enter(&self.device)?;
        // SAFETY: it is one whole mapping, which no work uses.
        unsafe { api::cuMemUnmap(start, page.mapped as usize) }?;
        self.pages.remove(&start);
        self.holes.insert(start..start + page.mapped);
        Ok(Some(start..start + page.usable))
    }

    fn grant(&mut self, peer: &Device) -> Result<()> {
        let _relaxed = RelaxedCapture::enter(&self.device)?;
        let access = AccessDescription::read_write(*peer);
        for (&start, page) in &self.pages {
            set_access(&(start..start + page.mapped), &[access])?;
        }
        self.access.push(access);
        Ok(())
    }

    fn leak(&mut self) {
        self.pages.clear();
        self.reservations.clear();
    }
}

impl Drop for Pages {
    /// The pool has waited for all work.
    fn drop(&mut self) {
        let mut release_all = || -> Result<()> {
            let _relaxed = RelaxedCapture::enter(&self.device)?;
            while self.release_one(&(0..u64::MAX))?.is_some() {}
            for Range { start, end } in self.reservations.drain(..) {
                // SAFETY: the addresses are ours, and nothing is mapped there.
                unsafe { api::cuMemAddressFree(start, (end - start) as usize) }?;
            }
            Ok(())
        };
        report("releasing a pool's pages", release_all());
    }
}
