//! The ordering state that each piece of memory carries.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};

use super::claims::Claims;
use super::history::EVERYTHING;
use super::intervals::Key;
use super::usage::Usage;
use super::{Access, Fence, Timeline};
use crate::Result;
use crate::sync::{self, AtomicPtr, AtomicU32};

// The values of `read` and `written` that are not epochs.
const NEVER: u32 = 0;
const TOO_LATE_TO_COUNT: u32 = u32::MAX - 1;
const LENT: u32 = u32::MAX;

/// Which streams have used some memory.
///
/// Memory has a *home*: the timeline that it was allocated on. While nothing else uses it, the
/// tracker is *empty*: it holds only the epochs of the home's last read and write. It is two words,
/// because every allocation has one.
#[derive(Debug, Default)]
pub struct Tracker {
    /// Null, or from `Arc::into_raw`. It is set once.
    usage: AtomicPtr<Usage>,
    read: AtomicU32,
    written: AtomicU32,
}

impl Tracker {
    /// An empty tracker, for memory that only its home has used.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether only its home has used the memory, so that it can be reused there at once.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.usage().is_none()
    }

    /// The ends of all work on `range` so far. There are none while the tracker is empty.
    pub fn fences(&self, range: Range<usize>) -> Vec<Fence> {
        let usage = self.usage().filter(|_| !range.is_empty());
        usage.map(|usage| usage.fences(&range, &Access::ALL)).unwrap_or_default()
    }

    /// Whether a graph, or a capture, holds the memory.
    pub fn is_in_graph(&self) -> bool {
        self.is_in_graph_within(&EVERYTHING)
    }

    /// Whether a graph, or a capture, uses a part of the memory that lies inside `bounds`.
    pub fn is_in_graph_within(&self, bounds: &Range<usize>) -> bool {
        self.usage().is_some_and(|usage| usage.lock().graphs.hold_range_within(bounds))
    }

    /// The end of the last range that a graph or a capture uses, or 0.
    pub fn end_in_graphs(&self) -> usize {
        self.usage().map_or(0, |usage| usage.lock().graphs.end_of_held())
    }

    /// Fails if the memory was made under a capture whose graph has not been launched.
    pub fn check_initialized(&self) -> Result<()> {
        self.usage().map_or(Ok(()), |usage| usage.lock().graphs.check_initialized(None))
    }

    /// Notes that another library has queued work on `range`, which is not empty, in the order of
    /// `user`.
    pub fn note(
        &self,
        home: Option<&Timeline>,
        user: &Timeline,
        range: Range<usize>,
        access: Access,
    ) {
        self.start_usage(home).note(user, &range, access);
    }

    /// Lends all of the memory for work on its home, with no end. Unlike [`lend`](Self::lend), this
    /// leaves the tracker empty, so it allocates nothing.
    pub fn lend_at_home(&self) {
        self.written.store(LENT, Relaxed);
        // A thread that begins to track the memory either sees the loan, or is seen here.
        sync::fence(SeqCst);
        if let Some(usage) = self.usage()
            && let Some(home) = usage.home()
        {
            usage.lock().note(home, &EVERYTHING, Access::Write, 1);
        }
    }

    /// Whether [`lend_at_home`](Self::lend_at_home) has been called.
    #[inline]
    pub fn is_lent_at_home(&self) -> bool {
        self.written.load(Relaxed) == LENT
    }

    /// Waits for the work that conflicts with the host's access to `range`, and calls `use_it`
    /// while no such work can be queued.
    pub fn with_host_access<T>(
        &self,
        home: Option<&Timeline>,
        range: Range<usize>,
        access: Access,
        use_it: impl FnOnce() -> T,
    ) -> Result<T> {
        if range.is_empty() {
            return Ok(use_it());
        }
        let usage = self.start_usage(home);
        // The long wait comes first, so that it holds up no other thread's use of the memory.
        usage.fences(&range, access.conflicts()).iter().try_for_each(Fence::synchronize)?;
        let (mut claims, mut fences) = (Claims::new(None), Vec::new());
        claims.open_in_full(usage, range, access, &mut |fence| {
            fences.push(fence.clone());
            Ok(())
        })?;
        fences.iter().try_for_each(Fence::synchronize)?;
        Ok(use_it())
    }

    /// Marks idle memory whose ranges this process and another take turns to use. From now on each
    /// use records its event at once, and none can be captured, since a replay could come during
    /// the other process's turn.
    pub fn set_handed_over(&self) {
        self.start_usage(None).lock().is_handed_over = true;
    }

    /// Calls `release` once no graph or loan holds the memory, with the ends of the work on it that
    /// the home has not waited for.
    pub fn retire(self, release: impl FnOnce(Vec<Fence>) + Send + 'static) {
        match self.usage() {
            Some(usage) => usage.lock().release = Some(Box::new(release)),
            None => release(Vec::new()),
        }
    }

    #[inline]
    pub(super) fn note_at_home(&self, access: Access, epoch: u64) {
        let last = if access == Access::Write { &self.written } else { &self.read };
        let epoch = epoch.min(TOO_LATE_TO_COUNT.into()) as u32;
        if last.load(Relaxed) < epoch {
            last.fetch_max(epoch, Relaxed);
        }
    }

    #[inline]
    pub(super) fn usage(&self) -> Option<&Usage> {
        // SAFETY: it is null or from `Arc::into_raw`, and the tracker keeps that count until dropped.
        unsafe { self.usage.load(Acquire).as_ref() }
    }

    /// As [`start_usage`](Self::start_usage), for a graph or a loan, which may outlive the tracker.
    pub(super) fn share(&self, home: Option<&Timeline>) -> Arc<Usage> {
        self.start_usage(home);
        let usage = self.usage.load(Acquire);
        // SAFETY: it is from `Arc::into_raw`, and the tracker's own count keeps it alive meanwhile.
        unsafe {
            Arc::increment_strong_count(usage);
            Arc::from_raw(usage)
        }
    }

    /// The memory's shared state, which is made on first use. `home` is needed only then.
    pub(super) fn start_usage(&self, home: Option<&Timeline>) -> &Usage {
        loop {
            match self.usage() {
                Some(usage) => return usage,
                None => self.try_to_start(home),
            }
        }
    }

    fn try_to_start(&self, home: Option<&Timeline>) {
        let usage = Usage::new(home);
        // Locked before others can see it, until it has the home's uses.
        let mut state = usage.lock();
        let raw = Arc::into_raw(usage.clone()).cast_mut();
        if self.usage.compare_exchange(std::ptr::null_mut(), raw, AcqRel, Acquire).is_err() {
            // SAFETY: it is from `Arc::into_raw` above, and nobody else has seen it.
            return drop(unsafe { Arc::from_raw(raw) });
        }
        let Some(home) = home else { return };
        // The other half of the fences in `Claims::close` and `lend_at_home`.
        sync::fence(SeqCst);
        let key = Key::new(&EVERYTHING, home.id(), 0);
        for (access, last) in [(Access::Read, &self.read), (Access::Write, &self.written)] {
            let last = last.load(Relaxed);
            let epoch = match (last, access) {
                (NEVER, Access::Read) => continue,
                // The loan, which never ends, stands for all of the home's work.
                (LENT, _) => 0,
                // Until its first write, the memory's previous owner may have work there.
                (NEVER | TOO_LATE_TO_COUNT, _) => home.now(),
                _ => last.into(),
            };
            if last == LENT || !home.has_finished(epoch) {
                state.history.add(key, access, home, epoch).0.loans = usize::from(last == LENT);
            }
        }
    }
}

impl Drop for Tracker {
    #[inline]
    fn drop(&mut self) {
        let usage = self.usage.load(Acquire);
        if !usage.is_null() {
            // SAFETY: it is from `Arc::into_raw`, and this gives up the tracker's count, once.
            drop(unsafe { Arc::from_raw(usage) });
        }
    }
}
