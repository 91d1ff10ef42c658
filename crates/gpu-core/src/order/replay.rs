//! Ordering a graph's replays without visiting its memory.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::Access;
use super::claims::{Claim, Claims, Wait};
use super::usage::Usage;
use crate::{Result, fail};

/// The one byte that stands for a graph in its own history.
pub(super) const WHOLE_GRAPH: Range<usize> = 0..1;

/// The ranges of one piece of memory that a capture has used. The memory counts each range as held
/// by a graph for as long as its `Arc` lives.
pub(super) struct Captured {
    pub usage: Arc<Usage>,
    pub ranges: BTreeMap<(usize, usize), (HeldRange, Access)>,
}

type HeldRange = Arc<Range<usize>>;

/// What a graph reads and writes of one piece of memory, as sorted ranges that do not touch.
struct Footprint {
    /// The number of the graph's capture.
    capture: u64,
    read: Vec<Range<usize>>,
    written: Vec<Range<usize>>,
}

impl Footprint {
    fn of(capture: u64, captured: &Captured) -> Self {
        let merged = |wanted: Access| {
            let mut merged: Vec<Range<usize>> = Vec::new();
            for (range, _) in captured.ranges.values().filter(|(_, access)| *access == wanted) {
                match merged.last_mut() {
                    Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
                    _ => merged.push(Range::clone(range)),
                }
            }
            merged
        };
        Self { capture, read: merged(Access::Read), written: merged(Access::Write) }
    }

    fn parts(&self) -> impl Iterator<Item = (&Range<usize>, Access)> {
        let read = self.read.iter().map(|range| (range, Access::Read));
        read.chain(self.written.iter().map(|range| (range, Access::Write)))
    }

    fn overlaps(&self, range: &Range<usize>, accesses: &[Access]) -> bool {
        accesses.iter().any(|access| {
            let ranges = match access {
                Access::Hold => return false,
                Access::Read => &self.read,
                Access::Write => &self.written,
            };
            let first = ranges.partition_point(|it| it.end <= range.start);
            ranges.get(first).is_some_and(|it| it.start < range.end)
        })
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let overwrites = |a: &Self, b: &Self| {
            a.written.iter().any(|it| b.overlaps(it, Access::Write.conflicts()))
        };
        overwrites(self, other) || overwrites(other, self)
    }
}

/// What one piece of memory knows of the graphs that use it.
#[derive(Default)]
pub(super) struct Graphs {
    held: Vec<Weak<Range<usize>>>,
    /// The graphs that have been launched: each one's own history, and its footprint here.
    launched: Vec<(Arc<Usage>, Arc<Footprint>)>,
    /// The captures whose first replays, in this order, will initialise the memory.
    initialized_by: Vec<u64>,
}

impl Graphs {
    /// The range counts as a graph's for as long as the result lives.
    pub(super) fn hold(&mut self, range: Range<usize>) -> Arc<Range<usize>> {
        if self.held.len() == self.held.capacity() {
            self.held.retain(|range| range.strong_count() > 0);
        }
        let range = Arc::new(range);
        self.held.push(Arc::downgrade(&range));
        range
    }

    pub(super) fn hold_range_within(&self, bounds: &Range<usize>) -> bool {
        let mut live = self.held.iter().filter_map(Weak::upgrade);
        live.any(|range| bounds.start <= range.start && range.end <= bounds.end)
    }

    pub(super) fn end_of_held(&self) -> usize {
        self.held.iter().filter_map(Weak::upgrade).map(|range| range.end).max().unwrap_or(0)
    }

    pub(super) fn add_initializer(&mut self, capture: u64) {
        if !self.initialized_by.contains(&capture) {
            self.initialized_by.push(capture);
        }
    }

    pub(super) fn check_initialized(&self, replay_of: Option<u64>) -> Result<()> {
        if self.initialized_by.first().is_some_and(|capture| Some(*capture) != replay_of) {
            fail!(
                InvalidInput,
                "this memory was made under capture; launch its graph first, or bring the stream \
                 into the capture with `Stream::fork`"
            );
        }
        Ok(())
    }

    /// The histories of the graphs that have one of the `accesses` to `range`.
    pub(super) fn overlapping(
        &self,
        range: &Range<usize>,
        accesses: &[Access],
    ) -> impl Iterator<Item = &Arc<Usage>> {
        let overlapping = self.launched.iter().filter(|(_, it)| it.overlaps(range, accesses));
        overlapping.map(|(graph, _)| graph)
    }

    /// The histories of the graphs that an access has to be ordered with.
    pub(super) fn conflicting(
        &self,
        range: &Range<usize>,
        access: Access,
    ) -> impl Iterator<Item = &Arc<Usage>> {
        self.overlapping(range, access.conflicts())
    }
}

/// A graph's hold on its memory, and the order of its replays.
pub(crate) struct Replays {
    capture: u64,
    own: Arc<Usage>,
    memory: Vec<(Captured, Arc<Footprint>)>,
    /// How many entries of `memory` have been given the graph's footprint. That happens at the
    /// first launch and not at the capture, since it may have to wait for other threads.
    attached: usize,
    /// What a replay claims: its own history, and those of the graphs that conflict with it and
    /// came to the memory first. Later graphs claim this one's in the same way. All claim in the
    /// order of their captures, so that no two wait for each other.
    claimed: BTreeMap<u64, Arc<Usage>>,
    has_run: bool,
}

impl Replays {
    pub(super) fn new(capture: u64, memory: impl Iterator<Item = Captured>) -> Self {
        let own = Usage::new(None);
        let with_footprint = |captured| {
            let footprint = Arc::new(Footprint::of(capture, &captured));
            (captured, footprint)
        };
        let memory = memory.map(with_footprint).collect();
        let claimed = BTreeMap::from([(capture, own.clone())]);
        Self { capture, own, memory, attached: 0, claimed, has_run: false }
    }

    /// Gives each piece of memory the graph's footprint, unless that has been done. `claims` are
    /// those of the launch.
    #[inline]
    pub(super) fn attach(&mut self, claims: &Claims<'_>) -> Result<()> {
        while self.attached < self.memory.len() {
            self.attach_next(claims)?;
            self.attached += 1;
        }
        Ok(())
    }

    #[cold]
    fn attach_next(&mut self, launch: &Claims<'_>) -> Result<()> {
        let (Captured { usage, .. }, footprint) = &self.memory[self.attached];
        let claims: Vec<Claim> =
            footprint.parts().map(|(range, access)| launch.claim(range, access)).collect();
        let mut state = usage.lock_without_conflict(&claims)?;
        state.graphs.check_initialized(Some(self.capture))?;
        let (mut own, mut copied) = (self.own.lock(), BTreeSet::new());
        for (range, access) in footprint.parts() {
            state.overtake(range, access);
            state.history.visit(range, access.conflicts(), |key, access, earlier| {
                // A pass would bypass the graph. One that this thread is using ends with its claim.
                let _ = earlier.recall_pass();
                if !earlier.is_over() && copied.insert((*key, access)) {
                    own.history.add_copy(&WHOLE_GRAPH, Access::Read, earlier).loans +=
                        earlier.loans;
                }
                true
            });
        }
        for (graph, other) in &state.graphs.launched {
            if footprint.conflicts_with(other) {
                self.claimed.insert(other.capture, graph.clone());
            }
        }
        state.graphs.launched.push((self.own.clone(), footprint.clone()));
        Ok(())
    }

    /// Opens a replay's claims. The graph has been attached.
    #[inline]
    pub(super) fn claim<'a>(&'a self, claims: &mut Claims<'a>, wait: Wait<'_>) -> Result<()> {
        for graph in self.claimed.values() {
            let access = if Arc::ptr_eq(graph, &self.own) { Access::Write } else { Access::Read };
            if !claims.open_by_pass(graph, WHOLE_GRAPH, access) {
                claims.open_in_full(graph, WHOLE_GRAPH, access, wait)?;
            }
        }
        Ok(())
    }

    /// Notes that a replay has been queued, so that what the capture made can be used.
    #[inline]
    pub(crate) fn note_run(&mut self) {
        if !std::mem::replace(&mut self.has_run, true) {
            for (Captured { usage, .. }, _) in &self.memory {
                usage.lock().graphs.initialized_by.retain(|capture| *capture != self.capture);
            }
        }
    }
}

impl Drop for Replays {
    /// Leaves the last replay behind as ordinary uses of the memory.
    fn drop(&mut self) {
        for (Captured { usage, .. }, footprint) in &self.memory[..self.attached] {
            let mut state = usage.lock();
            state.graphs.launched.retain(|(graph, _)| !Arc::ptr_eq(graph, &self.own));
            self.own.lock().history.visit(&WHOLE_GRAPH, &[Access::Write], |_, _, replay| {
                if !replay.timeline.has_finished(replay.epoch()) {
                    for (range, access) in footprint.parts() {
                        state.overtake(range, access);
                        state.history.add_copy(range, access, replay);
                    }
                }
                true
            });
        }
    }
}
