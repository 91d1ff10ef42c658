//! The claims of one piece of work, from when they open until it has been queued.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::intervals::Key;
use super::pass::Pass;
use super::replay::WHOLE_GRAPH;
use super::usage::Usage;
use super::{Fence, Timeline, Tracker};
use crate::Result;
use crate::sync::{self, current_thread};

/// What work does to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Only keeps it from being freed.
    Hold,
    /// Only reads.
    Read,
    /// Writes, and perhaps reads.
    Write,
}

impl Access {
    pub(super) const ALL: [Self; 3] = [Self::Hold, Self::Read, Self::Write];

    /// The accesses that it has to be ordered with.
    #[inline]
    pub(super) fn conflicts(self) -> &'static [Self] {
        match self {
            Self::Hold => &[],
            Self::Read => &[Self::Write],
            Self::Write => &[Self::Read, Self::Write],
        }
    }
}

/// One thread's access to a range, on one stream or on the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Claim {
    pub key: Key,
    pub access: Access,
}

impl Claim {
    /// Whether the two must not be open at once. That holds for two threads on one stream too,
    /// since a staged copy is not in its stream's order.
    pub(super) fn excludes(&self, other: &Claim) -> bool {
        (self.key.thread, self.key.timeline) != (other.key.thread, other.key.timeline)
            && self.access.conflicts().contains(&other.access)
            && self.key.overlaps(&other.key.range())
    }
}

/// Makes the claimant wait for a fence.
pub(super) type Wait<'w> = &'w mut dyn FnMut(&Fence) -> Result<()>;

/// The history that a claim searched when it opened, because it had no pass and was not at home.
enum Searched<'a> {
    Memory(&'a Usage),
    Graph(Arc<Usage>),
}

/// The stream, or the host, on whose behalf claims are made.
pub(super) struct Claimant<'a> {
    /// `None` for the host, whose accesses are over when their claims close.
    pub timeline: Option<&'a Timeline>,
    /// Whether no code but ours runs until the claims close. Nobody can then change the context,
    /// begin a capture, or queue work on lent memory between two claims.
    pub is_isolated: bool,
    /// The timelines whose loans these claims have already waited for.
    pub awaited_loans: SmallVec<[u64; 2]>,
}

/// Open claims. Dropping it closes them.
pub(super) struct Claims<'a> {
    pub claimant: Claimant<'a>,
    timeline_id: u64,
    thread: u64,
    at_home: SmallVec<[(&'a Tracker, Range<usize>, Access); 16]>,
    by_pass: SmallVec<[(&'a Usage, &'a Pass); 16]>,
    in_full: SmallVec<[(Searched<'a>, Range<usize>, Access); 4]>,
}

impl<'a> Claims<'a> {
    #[inline]
    pub(super) fn new(timeline: Option<&'a Timeline>) -> Self {
        let timeline_id = timeline.map_or(0, Timeline::id);
        Self {
            claimant: Claimant { timeline, is_isolated: false, awaited_loans: SmallVec::new() },
            timeline_id,
            thread: current_thread(),
            at_home: SmallVec::new(),
            by_pass: SmallVec::new(),
            in_full: SmallVec::new(),
        }
    }

    #[inline]
    pub(super) fn claim(&self, range: &Range<usize>, access: Access) -> Claim {
        Claim { key: Key::new(range, self.timeline_id, self.thread), access }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.by_pass.is_empty() && self.at_home.is_empty() && self.in_full.is_empty()
    }

    /// Opens a claim on memory whose tracker is empty and whose home is this timeline.
    #[inline]
    pub(super) fn open_at_home(
        &mut self,
        tracker: &'a Tracker,
        range: Range<usize>,
        access: Access,
    ) {
        self.at_home.push((tracker, range, access));
    }

    /// Opens the claim if there is a pass for it.
    #[inline]
    pub(super) fn open_by_pass(
        &mut self,
        usage: &'a Usage,
        range: Range<usize>,
        access: Access,
    ) -> bool {
        let Some(pass) = usage.passes.take(&self.claim(&range, access)) else { return false };
        self.by_pass.push((usage, pass));
        true
    }

    /// Opens the claim, and one on each graph that it conflicts with.
    pub(super) fn open_in_full(
        &mut self,
        usage: &'a Usage,
        range: Range<usize>,
        access: Access,
        wait: Wait<'_>,
    ) -> Result<()> {
        let mut graphs = SmallVec::<[Arc<Usage>; 2]>::new();
        usage.open(&self.claim(&range, access), &mut self.claimant, wait, &mut |graph| {
            let is_open = |(it, _, _): &(_, _, _)| matches!(it, Searched::Graph(it) if Arc::ptr_eq(it, graph));
            if !self.in_full.iter().any(is_open) {
                graphs.push(graph.clone());
            }
        })?;
        self.in_full.push((Searched::Memory(usage), range, access));
        graphs.reverse();
        while let Some(graph) = graphs.pop() {
            graph.open(
                &self.claim(&WHOLE_GRAPH, Access::Read),
                &mut self.claimant,
                wait,
                &mut |_| (),
            )?;
            self.in_full.push((Searched::Graph(graph), WHOLE_GRAPH, Access::Read));
        }
        Ok(())
    }

    /// Notes that the work has been queued, in `epoch` of the timeline.
    pub(super) fn close(&mut self, epoch: u64) {
        if !self.at_home.is_empty() {
            for (tracker, _, access) in &self.at_home {
                tracker.note_at_home(*access, epoch);
            }
            // A thread that begins to track some memory either sees that epoch, or is seen below.
            sync::fence(Ordering::SeqCst);
            for (tracker, range, access) in &self.at_home {
                if let Some(usage) = tracker.usage() {
                    self.note_unordered(usage, range, *access);
                }
            }
            self.at_home.clear();
        }
        for (usage, pass) in &self.by_pass {
            // A graph may have come to the memory meanwhile.
            if !pass.is_valid() {
                let (range, access) = pass.claimed();
                self.note_unordered(usage, &range, access);
            }
            pass.give_back(epoch);
        }
        self.by_pass.clear();
        for (searched, range, access) in &self.in_full {
            let usage = match searched {
                Searched::Memory(usage) => *usage,
                Searched::Graph(graph) => graph,
            };
            usage.close(&self.claim(range, *access), &self.claimant, epoch);
        }
        self.in_full.clear();
    }

    #[cold]
    fn note_unordered(&self, usage: &Usage, range: &Range<usize>, access: Access) {
        self.claimant.timeline.inspect(|timeline| usage.note(timeline, range, access));
    }
}

impl Drop for Claims<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_empty() {
            self.close(self.claimant.timeline.map_or(0, Timeline::now));
        }
    }
}
