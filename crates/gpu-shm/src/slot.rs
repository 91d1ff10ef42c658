//! Disjoint parts of a region, for concurrent requests.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use gpu_core::internal::support::lock;
use gpu_core::{Result, fail};
use gpu_mem::internal::order::AllocationExt;
use gpu_mem::{ALIGNMENT, align_size};

use crate::RegionView;
use crate::view::{Backing, Memory};

/// Which parts of some memory are slots. All of this process's mappings of one file share that.
#[derive(Default)]
pub(crate) struct Ledger {
    taken: Arc<Mutex<Taken>>,
    /// Where the mapping starts in the file. `taken` counts from the file's start.
    origin: usize,
}

/// A file's device and inode.
type FileId = (u64, u64);

impl Ledger {
    /// For a mapping that starts at `origin` of `file`.
    pub(crate) fn of_file(file: FileId, origin: usize) -> Self {
        static FILES: Mutex<BTreeMap<FileId, Weak<Mutex<Taken>>>> = Mutex::new(BTreeMap::new());
        let mut files = lock(&FILES);
        files.retain(|_, taken| taken.strong_count() > 0);
        let taken = files.get(&file).and_then(Weak::upgrade).unwrap_or_default();
        files.insert(file, Arc::downgrade(&taken));
        Self { taken, origin }
    }
}

#[derive(Default)]
struct Taken {
    /// The ranges of a region's slots, start to end.
    ranges: BTreeMap<usize, usize>,
    /// Those of them that have been dropped.
    dropped: Vec<Range<usize>>,
}

impl Taken {
    /// Takes the first aligned `size` bytes in `within` that no slot has.
    fn take(&mut self, within: &Range<usize>, size: usize) -> Option<Range<usize>> {
        let mut start = within.start.next_multiple_of(ALIGNMENT);
        for (&other_start, &other_end) in &self.ranges {
            if start.checked_add(size)? <= other_start {
                break;
            }
            start = start.max(other_end.next_multiple_of(ALIGNMENT));
        }
        let end = start.checked_add(size).filter(|end| *end <= within.end)?;
        self.ranges.insert(start, end);
        Some(start..end)
    }

    /// Frees the dropped slots that no replay can touch.
    fn free_dropped(&mut self, memory: &Memory) {
        let is_in_graph = |range: &Range<usize>| match memory {
            Memory::Device(allocation) => allocation.tracker().is_in_graph_within(range),
            Memory::Host(_) => false,
        };
        for range in self.dropped.extract_if(.., |range| !is_in_graph(range)) {
            self.ranges.remove(&range.start);
        }
    }
}

/// A part of a region that is reserved for one user, such as one request to a server.
///
/// [`RegionView::take_slot`] makes one. Dropping it gives it back, once no graph uses it.
///
/// ```
/// let region = gpu_shm::FdRegion::on_host(512)?;
/// let (first, _second) = (region.take_slot(200)?, region.take_slot(200)?);
/// first.write(0, &[&[1u8; 200]])?;
/// assert!(region.take_slot(200).is_err());
/// drop(first);
/// assert!(region.take_slot(200).is_ok());
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct Slot {
    view: RegionView,
}

crate::derefs_to_view!(Slot);

/// Keeps a slot's range taken while any view of it lives.
struct Reservation(Arc<Backing>, Range<usize>);

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.0.slots.taken).dropped.push(self.1.clone());
    }
}

impl RegionView {
    /// Takes `size` bytes of a region, aligned to 256, with whatever they held before.
    ///
    /// Blocks until the device work of their last holder is done, as a server would not wait for it.
    /// Regions of one key share their slots within a process; other processes know nothing of them.
    ///
    /// # Errors
    /// `OutOfMemory` if no free stretch is that long. A slot cannot be divided further.
    pub fn take_slot(&self, size: usize) -> Result<Slot> {
        align_size(size)?;
        if self.anchor.is_some() {
            fail!(Unsupported, "slots are taken from a region, not from another slot");
        }
        let Ledger { taken, origin } = &self.backing.slots;
        let (mut taken, within) = (lock(taken), origin + self.range.start..origin + self.range.end);
        taken.free_dropped(&self.backing.memory);
        let Some(range) = taken.take(&within, size.max(1)) else {
            fail!(
                OutOfMemory,
                "no {size} bytes in a row are free of the region's {}",
                self.size_in_bytes()
            );
        };
        drop(taken);
        let anchor = Arc::new(Reservation(self.backing.clone(), range.clone()));
        let view = RegionView {
            anchor: Some(anchor),
            backing: self.backing.clone(),
            range: range.start - origin..range.start - origin + size,
        };
        view.synchronize()?;
        Ok(Slot { view })
    }
}
