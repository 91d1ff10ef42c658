//! Lets go of foreign memory once the device work on it is done.
//!
//! It has a thread of its own, since a deleter may block, and would then delay awaited events.

use std::sync::LazyLock;
use std::time::Duration;

use gpu_core::Result;
use gpu_core::internal::order::Fence;
use gpu_core::internal::polling::{Job, Pace, Poller};
use gpu_core::internal::support::report;

/// Nobody waits for this, and polling takes the driver's locks.
const PACE: Pace = Pace {
    spin: Duration::ZERO,
    shortest_pause: Duration::from_micros(250),
    age_divisor: 8,
    longest_pause: Duration::from_millis(8),
    pause_per_job: Duration::from_micros(10),
};

/// Keeps memory alive until it is dropped.
pub(crate) type KeepAlive = Box<dyn Send>;

struct Waiting {
    fences: Vec<Fence>,
    keep_alive: KeepAlive,
}

/// Drops `keep_alive` now if there are no fences, and otherwise on the polling thread once they are
/// done. Does not block.
pub(crate) fn drop_after(fences: Vec<Fence>, keep_alive: KeepAlive) {
    static POLLER: LazyLock<Poller<Waiting>> =
        LazyLock::new(|| Poller::new("gpu-dlpack-free", PACE));
    if !fences.is_empty() {
        report(
            "starting the thread that frees tensors",
            POLLER.add(Waiting { fences, keep_alive }),
        );
    }
}

impl Job for Waiting {
    fn poll(self) -> Option<Self> {
        let is_done: Result<bool> =
            self.fences.iter().try_fold(true, |done, fence| Ok(done && fence.is_done()?));
        match report("waiting for the work on a foreign tensor", is_done) {
            Some(false) => return Some(self),
            Some(true) => drop(self.keep_alive),
            // Work may still be using the memory, so it has to stay.
            None => std::mem::forget(self.keep_alive),
        }
        None
    }
}
