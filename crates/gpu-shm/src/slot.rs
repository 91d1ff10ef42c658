//! Disjoint parts of a region, for concurrent requests.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gpu_core::internal::lock;
use gpu_core::{Result, fail};
use gpu_mem::{ALIGNMENT, align_size};

use crate::RegionView;
use crate::view::Backing;

/// The ranges of a region's live slots, start to end.
#[derive(Default)]
pub(crate) struct Taken(BTreeMap<usize, usize>);

impl Taken {
    /// Takes the first aligned `size` bytes in `within` that no slot has.
    fn take(&mut self, within: &Range<usize>, size: usize) -> Option<Range<usize>> {
        let mut start = within.start.next_multiple_of(ALIGNMENT);
        for (&other_start, &other_end) in &self.0 {
            if start.checked_add(size)? <= other_start {
                break;
            }
            start = start.max(other_end.next_multiple_of(ALIGNMENT));
        }
        let end = start.checked_add(size).filter(|end| *end <= within.end)?;
        self.0.insert(start, end);
        Some(start..end)
    }
}

/// Part of a region that none of its other slots has. Dropping it gives it back.
#[derive(Debug)]
pub struct Slot {
    view: RegionView,
}

crate::derefs_to_view!(Slot);

struct Lease(Arc<Backing>, usize);

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.0.taken).0.remove(&self.1);
    }
}

impl RegionView {
    /// Takes `size` bytes of a region, aligned to 256, with whatever they held before.
    ///
    /// Blocks until the device work of their last holder is done, as a server would not wait for it.
    ///
    /// # Errors
    /// `OutOfMemory` if no free stretch is that long. A slot cannot be divided further.
    pub fn take_slot(&self, size: usize) -> Result<Slot> {
        align_size(size)?;
        if self.lease.is_some() {
            fail!(Unsupported, "slots are taken from a region, not from another slot");
        }
        let Some(range) = lock(&self.backing.taken).take(&self.range, size.max(1)) else {
            fail!(
                OutOfMemory,
                "no {size} bytes in a row are free of the region's {}",
                self.size_in_bytes()
            );
        };
        let lease = Arc::new(Lease(self.backing.clone(), range.start));
        let view = RegionView {
            lease: Some(lease),
            backing: self.backing.clone(),
            range: range.start..range.start + size,
        };
        view.synchronize()?;
        Ok(Slot { view })
    }
}
