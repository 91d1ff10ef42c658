//! Counting who is using a stream, so that a capture or a single driver call can have it alone.
//!
//! With driver 580, `cuGraphLaunch` can make a stream lose a wait that another thread is queueing on
//! it. The test `mem::stream_threads` shows that.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sync::{AtomicU64, Backoff};

const IS_CAPTURING: u64 = 1;
const IS_ALONE: u64 = 2;
const ONE_USER: u64 = 4;

/// Its users are the open submissions, and whoever is recording a fence.
#[derive(Debug)]
pub(super) struct Gate(AtomicU64);

impl Gate {
    pub(super) fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Adds a user, once no call is being made [alone](Self::alone). Gives whether a capture is in
    /// progress.
    #[inline]
    pub(super) fn enter(&self) -> bool {
        let before = self.0.fetch_add(ONE_USER, AcqRel);
        if before & IS_ALONE != 0 {
            self.wait_for_call();
        }
        before & IS_CAPTURING != 0
    }

    /// The caller counts as a user already, so no further call can begin alone.
    #[cold]
    fn wait_for_call(&self) {
        let backoff = Backoff::new();
        while self.0.load(Acquire) & IS_ALONE != 0 {
            backoff.pause();
        }
    }

    #[inline]
    pub(super) fn leave(&self) {
        self.0.fetch_sub(ONE_USER, AcqRel);
    }

    /// Makes `call` as a user.
    #[inline]
    pub(super) fn as_user<T>(&self, call: impl FnOnce() -> T) -> T {
        self.enter();
        let outcome = call();
        self.leave();
        outcome
    }

    /// Makes `call` while the caller is the only user, or gives `None` at once if there is another.
    /// `call` must not enter.
    #[inline]
    pub(super) fn alone<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let only_one = |now| (now & !IS_CAPTURING == ONE_USER).then_some(now | IS_ALONE);
        self.0.fetch_update(AcqRel, Acquire, only_one).ok()?;
        let outcome = call();
        self.0.fetch_and(!IS_ALONE, AcqRel);
        Some(outcome)
    }

    #[inline]
    pub(super) fn is_capturing(&self) -> bool {
        self.0.load(Acquire) & IS_CAPTURING != 0
    }

    /// Marks a capture, unless there is a user. Gives whether it did.
    pub(super) fn begin_capture(&self) -> bool {
        self.0.compare_exchange(0, IS_CAPTURING, AcqRel, Acquire).is_ok()
    }

    pub(super) fn end_capture(&self) {
        self.0.fetch_and(!IS_CAPTURING, AcqRel);
    }
}
