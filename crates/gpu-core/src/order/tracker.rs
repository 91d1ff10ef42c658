//! The ordering state that each piece of memory carries.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::usage::{Claim, Usage};
use super::{Access, Fence, StandingUser, Timeline};
use crate::Result;

/// Which streams have used some memory.
///
/// Memory has a *home*: the timeline that it was allocated on. While nothing else uses it, the
/// tracker stays empty and costs nothing.
#[derive(Debug, Default)]
pub struct Tracker {
    usage: OnceLock<Arc<Usage>>,
}

impl Tracker {
    /// For memory that only its home has used.
    #[inline]
    pub const fn new() -> Self {
        Self { usage: OnceLock::new() }
    }

    /// Whether only its home has used the memory, so that it can be reused there at once.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.usage.get().is_none()
    }

    /// The ends of all work on `range` so far, unless only the home has used the memory.
    pub fn fences(&self, range: Range<usize>) -> Vec<Fence> {
        self.usage.get().map(|usage| usage.fences(range)).unwrap_or_default()
    }

    /// Whether a graph, or a capture, holds the memory.
    pub fn is_in_graph(&self) -> bool {
        self.usage().is_some_and(|usage| Arc::strong_count(usage) > 1)
    }

    /// Whether a graph, or a capture, uses a part of the memory that lies inside `bounds`.
    pub fn is_in_graph_within(&self, bounds: &Range<usize>) -> bool {
        self.usage().is_some_and(|usage| usage.is_captured_within(bounds))
    }

    /// Makes each replay of a graph that holds the memory follow what `user` has queued by then.
    pub fn add_standing_user(&self, user: StandingUser) {
        if let Some(usage) = self.usage() {
            usage.add_standing_user(user);
        }
    }

    /// Fails if the memory was made under a capture whose graph has not been launched.
    pub fn check_initialized(&self) -> Result<()> {
        self.usage().map_or(Ok(()), |usage| usage.check_initialized())
    }

    /// Notes that another library has queued work on `range` in the order of `user`.
    pub fn note(
        &self,
        home: Option<&Timeline>,
        user: &Timeline,
        range: Range<usize>,
        access: Access,
    ) {
        let claim = Claim { timeline: user.clone(), range, access };
        self.start_usage(home).close(claim, false, || user.fence());
    }

    /// For idle memory whose ranges are handed to another process in turn: each use is fenced at
    /// once, and none can be captured, since a replay could come when the range is not ours.
    pub fn set_handed_over(&self) {
        self.start_usage(None).set_handed_over();
    }

    /// Calls `release` once no graph holds the memory, with the ends of the work on it that the
    /// home has not waited for.
    pub fn retire(self, release: impl FnOnce(Vec<Fence>) + Send + 'static) {
        match self.usage.into_inner() {
            Some(usage) => usage.release_on_drop(Box::new(release)),
            None => release(Vec::new()),
        }
    }

    pub(super) fn usage(&self) -> Option<&Arc<Usage>> {
        self.usage.get()
    }

    pub(super) fn start_usage(&self, home: Option<&Timeline>) -> &Arc<Usage> {
        self.usage.get_or_init(|| Arc::new(Usage::new(home)))
    }
}
