//! The uses of some memory that are not known to be finished.
#![forbid(unsafe_code)]

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::intervals::{Intervals, Key};
use super::pass::Pass;
use super::timeline::Mark;
use super::{Access, Timeline};

pub(super) const EVERYTHING: Range<usize> = 0..usize::MAX;
/// Finished uses are swept out whenever the history has doubled, and has at least this many.
const FIRST_SWEEP: usize = 16;
/// From this size on, a sweep asks the driver about live streams, in case nobody ever waits.
const POLLING_SWEEP: usize = 4096;

/// The newest work of one stream on one range.
pub(super) struct Use {
    pub timeline: Timeline,
    epoch: u64,
    mark: Option<Mark>,
    /// How many loans it stands for. While there are any, the use has not ended.
    pub loans: usize,
    pub pass: Option<Arc<Pass>>,
}

impl Use {
    /// The epoch of its work so far.
    #[inline]
    pub(super) fn epoch(&self) -> u64 {
        if self.loans > 0 { self.timeline.now() } else { self.epoch_apart_from_loans() }
    }

    /// The epoch of the work that we queued ourselves, leaving out what a loan may have added.
    #[inline]
    pub(super) fn epoch_apart_from_loans(&self) -> u64 {
        self.pass.as_ref().map_or(self.epoch, |pass| self.epoch.max(pass.epoch()))
    }

    /// Whether its work is finished, and no loan or pass can add more.
    pub(super) fn is_over(&self) -> bool {
        let last = if self.loans > 0 { u64::MAX } else { self.epoch };
        self.pass.is_none() && self.timeline.has_finished(last)
    }

    /// The end of its work so far. This records an event unless one covers that already.
    pub(super) fn mark(&mut self) -> &Mark {
        self.mark_from(false)
    }

    /// As [`mark`](Self::mark). `is_isolated` says that the caller is an isolated submission on this
    /// use's stream, which spares some checks.
    pub(super) fn mark_from(&mut self, is_isolated: bool) -> &Mark {
        let epoch = self.epoch();
        self.mark.take_if(|mark| mark.epoch < epoch || !mark.fence.is_awaitable());
        self.mark.get_or_insert_with(|| self.timeline.mark(epoch, is_isolated))
    }

    /// The end of its work, if an event was recorded for it.
    pub(super) fn known_mark(&self) -> Option<&Mark> {
        self.mark.as_ref().filter(|mark| mark.epoch >= self.epoch() && mark.fence.is_awaitable())
    }

    /// Recalls its pass, if it has one. The error is the thread that is using the pass now.
    pub(super) fn recall_pass(&mut self) -> Result<(), u64> {
        if let Some(pass) = &self.pass {
            self.epoch = self.epoch.max(pass.recall()?);
            self.pass = None;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct History {
    by_access: [Intervals<Use>; Access::ALL.len()],
    size_after_sweep: usize,
}

impl History {
    /// Notes work in `epoch`. Also gives whether the same use was there already.
    pub(super) fn add(
        &mut self,
        key: Key,
        access: Access,
        timeline: &Timeline,
        epoch: u64,
    ) -> (&mut Use, bool) {
        if self.len() >= FIRST_SWEEP.max(2 * self.size_after_sweep) {
            self.sweep();
        }
        let (added, is_repeat) = self.by_access[access as usize].get_or_insert(key, || Use {
            timeline: timeline.clone(),
            epoch,
            mark: None,
            loans: 0,
            pass: None,
        });
        added.epoch = added.epoch.max(epoch);
        (added, is_repeat)
    }

    /// Notes the work of a use in another history, as an access to `range` here.
    pub(super) fn add_copy(&mut self, range: &Range<usize>, access: Access, of: &Use) -> &mut Use {
        let key = Key::new(range, of.timeline.id(), 0);
        let (copy, _) = self.add(key, access, &of.timeline, of.epoch());
        if let Some(mark) = of.known_mark().filter(|mark| mark.epoch >= copy.epoch) {
            copy.mark = Some(mark.clone());
        }
        copy
    }

    /// Visits the uses that overlap `range` and have one of the `accesses`, and removes each for
    /// which `keep` gives false.
    #[inline]
    pub(super) fn visit(
        &mut self,
        range: &Range<usize>,
        accesses: &[Access],
        mut keep: impl FnMut(&Key, Access, &mut Use) -> bool,
    ) {
        for &access in accesses {
            self.by_access[access as usize].visit(range, |key, it| keep(key, access, it));
        }
    }

    fn len(&self) -> usize {
        self.by_access.iter().map(Intervals::len).sum()
    }

    #[cold]
    fn sweep(&mut self) {
        let (polls_all, mut polled) = (self.len() >= POLLING_SWEEP, HashSet::new());
        self.visit(&EVERYTHING, &Access::ALL, |key, _, earlier| {
            let is_finished = |it: &Use| it.timeline.has_finished(it.epoch());
            if !is_finished(earlier)
                && (polls_all || earlier.timeline.has_ended())
                && polled.insert(key.timeline)
            {
                // An error here shows again in the next call that waits.
                let _ = earlier.mark().fence.is_done();
            }
            !(is_finished(earlier) && earlier.recall_pass().is_ok() && earlier.is_over())
        });
        self.size_after_sweep = self.len();
    }
}
