//! Memory that another library owns.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use gpu_core::internal::order::{Fence, SubmissionExt};
use gpu_core::internal::support::{lock, report};
use gpu_core::{Device, DevicePtr, Result, Stream};
use gpu_mem::internal::order::AllocationExt;
use gpu_mem::internal::order::PendingWorkExt;
use gpu_mem::{Allocation, MemoryKind, PendingWork};

use crate::Location;
use crate::reaper::{self, KeepAlive};

pub(crate) struct Foreign {
    /// The stream in whose order its owner uses it, unless the owner's work is done.
    stream: Option<Stream>,
    /// Moves into the allocation when that is made. Until then we have queued no work, so it may be
    /// dropped at once.
    keep_alive: Mutex<Option<KeepAlive>>,
    allocation: OnceLock<Allocation>,
}

impl Foreign {
    /// # Safety
    /// The bytes that `track` will be given are valid until `keep_alive` is dropped, and their
    /// owner's work on them is done or is queued on `stream`.
    #[inline]
    pub(crate) unsafe fn new(keep_alive: KeepAlive, stream: Option<Stream>) -> Self {
        Self { stream, keep_alive: Mutex::new(Some(keep_alive)), allocation: OnceLock::new() }
    }

    pub(crate) fn stream(&self) -> Option<&Stream> {
        self.stream.as_ref()
    }

    #[inline]
    pub(crate) fn allocation(&self) -> Option<&Allocation> {
        self.allocation.get()
    }

    /// Returns the allocation that orders the device work on it, and makes that on first use.
    pub(crate) fn track(
        &self,
        addresses: Range<usize>,
        location: Location,
        user: Device,
    ) -> Result<&Allocation> {
        if let Some(allocation) = self.allocation() {
            return Ok(allocation);
        }
        // With no producer's stream, the home is a new stream that is dropped at once. No use is
        // then at home, so every use is tracked.
        let new_stream = || location.device().unwrap_or(user).new_stream();
        let home = self.stream.clone().map_or_else(new_stream, Ok)?;
        let kind = match location {
            Location::Managed(_) => MemoryKind::Managed,
            Location::Pinned => MemoryKind::Pinned,
            _ => MemoryKind::Device,
        };
        Ok(self.allocation.get_or_init(|| {
            let (stream, keep_alive) =
                (self.stream.clone(), Mutex::new(lock(&self.keep_alive).take()));
            let release = move |pending| give_back(&pending, stream, lock(&keep_alive).take());
            let start = DevicePtr::new(addresses.start as u64);
            // SAFETY: `new` was promised that the bytes are valid until `keep_alive` is dropped,
            // and ready on `home`. `release` drops `keep_alive` only once the work is done.
            let allocation =
                unsafe { Allocation::from_raw_parts(start, addresses.len(), kind, &home, release) };
            // Its owner may go on queueing work there.
            if self.stream.is_some() {
                allocation.tracker().lend_at_home();
            }
            allocation
        }))
    }
}

fn give_back(pending: &PendingWork, stream: Option<Stream>, keep_alive: Option<KeepAlive>) {
    let fences: Vec<_> = pending.fences().filter(|fence| !fence.seen_done()).collect();
    // The owner may still have the memory, and its next work must follow ours on other streams.
    if let Some(stream) = stream.filter(|_| pending.is_elsewhere()) {
        let mut events = fences.iter().filter(|fence| matches!(fence, Fence::Event(_)));
        let ordered = stream.submit(|submission| events.try_for_each(|it| submission.wait(it)));
        report("ordering a tensor's producer after our work", ordered);
    }
    if let Some(keep_alive) = keep_alive {
        reaper::drop_after(fences, keep_alive);
    }
}
