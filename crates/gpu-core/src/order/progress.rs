//! How far a stream's work is known to have got.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::sync::AtomicU64;

/// A timeline's epochs, which count from 1.
#[derive(Debug)]
#[repr(align(64))]
pub(super) struct Progress {
    current: AtomicU64,
    finished: AtomicU64,
}

impl Progress {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { current: AtomicU64::new(1), finished: AtomicU64::new(0) })
    }

    /// The epoch of work that has just been queued.
    #[inline]
    pub(super) fn now(&self) -> u64 {
        // This is a write and not a load, so that whoever ends this epoch is ordered after the
        // work.
        self.current.fetch_add(0, Ordering::AcqRel)
    }

    /// Ends the current epoch and gives its number. An event recorded from now on covers it.
    pub(super) fn advance(&self) -> u64 {
        self.current.fetch_add(1, Ordering::AcqRel)
    }

    /// Ends the current epoch, before the host waits or an event is recorded.
    pub(super) fn end_epoch(self: &Arc<Self>) -> EpochEnd {
        self.end_of(self.advance())
    }

    pub(super) fn end_of(self: &Arc<Self>, epoch: u64) -> EpochEnd {
        EpochEnd { progress: self.clone(), epoch }
    }

    #[inline]
    pub(super) fn has_finished(&self, epoch: u64) -> bool {
        self.finished.load(Ordering::Acquire) >= epoch
    }
}

/// The end of one epoch of a timeline. Whoever sees the work up to there finish reports it here.
#[derive(Debug)]
pub(crate) struct EpochEnd {
    progress: Arc<Progress>,
    pub(crate) epoch: u64,
}

impl EpochEnd {
    /// Notes that the work up to here has been seen to finish.
    pub(crate) fn reached(&self) {
        self.progress.finished.fetch_max(self.epoch, Ordering::AcqRel);
    }
}
