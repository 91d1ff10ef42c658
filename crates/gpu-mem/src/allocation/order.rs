//! Keeping the uses of an allocation in order.

use std::ops::Range;

use gpu_core::internal::order::{Access, Fence, Loan, SubmissionExt, Timeline, Tracker};
use gpu_core::internal::streams::StreamExt;
use gpu_core::{Device, DeviceMemory, DeviceMemoryMut, DevicePtr, Result, Stream, Submission};

use super::owner::Grant;
use super::{Allocation, MemoryKind, Owner};
use crate::per_device::PerDevice;

impl Allocation {
    #[inline]
    fn is_pooled_on(&self, stream: &Stream) -> bool {
        matches!(&self.owner, Owner::Pool(receipt) if receipt.home_index() == stream.index())
    }

    /// Prepares a use of memory that is not a pool's block on the stream's device, and returns the
    /// range to claim.
    #[inline(never)]
    fn claim_of_other_memory(
        &self,
        submission: &Submission<'_>,
        mut range: Range<usize>,
    ) -> Result<Range<usize>> {
        // A graph that takes all of a growable buffer may touch what it grows by later.
        if submission.is_capturing() && range == (0..self.size) {
            range.end = self.size.max(self.owner.capacity());
        }
        let (user, holder) = (submission.stream().device(), self.device());
        if !range.is_empty() && user != holder && user.has_peer_access(&holder) {
            self.grant(&user)?;
        }
        Ok(range)
    }

    /// Its home stream while the tracker is empty, since the tracker learns it with the first use.
    fn unknown_home(&self) -> Option<Timeline> {
        self.tracker.is_empty().then(|| self.owner.home()).flatten()
    }

    /// Waits for the work that conflicts with the host's access, and keeps such work out meanwhile.
    pub(crate) fn with_host_access<T>(
        &self,
        access: Access,
        use_it: impl FnOnce() -> T,
    ) -> Result<T> {
        self.tracker.with_host_access(self.unknown_home().as_ref(), 0..self.size, access, use_it)
    }

    pub(crate) fn grant(&self, peer: &Device) -> Result<()> {
        self.owner.grant(peer)
    }
}

// SAFETY: the tracker orders each declared use, and the memory goes back only through it.
unsafe impl DeviceMemory for Allocation {
    #[inline]
    fn resident_on(&self) -> Option<Device> {
        let (kind, device) = self.owner.place();
        let has_bytes = self.size > 0 || self.owner.capacity() > 0;
        (has_bytes && kind == MemoryKind::Device).then_some(device)
    }

    fn span_in_bytes(&self) -> usize {
        self.size
    }

    #[inline]
    fn needs_current_device(&self) -> bool {
        false
    }

    fn declare_read<'a>(&'a self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
        self.declare(submission, 0..self.size, Access::Read)
    }
}

// SAFETY: the tracker orders each declared write, and the memory is freed only through it.
unsafe impl DeviceMemoryMut for Allocation {
    fn declare_write<'a>(&'a mut self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
        self.declare(submission, 0..self.size, Access::Write)
    }
}

/// How the upper layers order their uses of an [`Allocation`].
pub trait AllocationExt: Sized {
    /// The record of its uses.
    fn tracker(&self) -> &Tracker;

    /// Sets how a peer device is given access, for memory that ordinary peer access does not cover.
    #[must_use]
    fn with_grant(self, grant: Grant) -> Self;

    /// Orders the submission with other accesses to `range`, and gives the address of its start.
    fn declare<'a>(
        &'a self,
        submission: &mut Submission<'a>,
        range: Range<usize>,
        access: Access,
    ) -> Result<DevicePtr>;

    /// Gives every peer device access, since another library may turn peer access on without
    /// telling us.
    fn open_to_peers(&self);

    /// Whether all of its uses are known to be in `stream`'s order.
    fn is_only_used_on(&self, stream: &Stream) -> bool;

    /// Notes that another library has queued work on `range`, on `stream`.
    fn note_use(&self, stream: &Stream, range: Range<usize>, access: Access);

    /// Lets another library queue work on `range`, on `stream`, until the result is dropped.
    fn lend(&self, stream: Stream, range: Range<usize>, access: Access) -> Loan;

    /// Keeps `range` from reuse until the device has been synchronised.
    fn hold_until_synchronized(&self, range: Range<usize>) -> Result<()>;

    /// Blocks until the work on `range` is done.
    fn synchronize(&self, range: Range<usize>) -> Result<()>;
}

impl AllocationExt for Allocation {
    #[inline]
    fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    fn with_grant(mut self, grant: Grant) -> Self {
        if let Owner::Custom(custom) = &mut self.owner {
            custom.grant = Some(grant);
        }
        self
    }

    #[inline(always)]
    fn declare<'a>(
        &'a self,
        submission: &mut Submission<'a>,
        range: Range<usize>,
        access: Access,
    ) -> Result<DevicePtr> {
        let start = DevicePtr::new(self.address + range.start as u64);
        let stream = submission.stream();
        let range = match &self.owner {
            Owner::Pool(receipt) if receipt.home_index() == stream.index() => {
                if !range.is_empty()
                    && submission.declare_at_home(&self.tracker, range.clone(), access)
                {
                    return Ok(start);
                }
                range
            }
            Owner::Pool(receipt) if receipt.device() == stream.device() => range,
            _ => self.claim_of_other_memory(submission, range)?,
        };
        if !range.is_empty() {
            submission.declare(&self.tracker, || self.owner.home(), range, access)?;
        }
        Ok(start)
    }

    #[inline]
    fn open_to_peers(&self) {
        if crate::peers::exist() {
            self.owner.open_to_peers();
        }
    }

    #[inline]
    fn is_only_used_on(&self, stream: &Stream) -> bool {
        self.is_pooled_on(stream) && self.tracker.is_empty()
    }

    fn note_use(&self, stream: &Stream, range: Range<usize>, access: Access) {
        self.tracker.note(self.unknown_home().as_ref(), stream.timeline(), range, access);
    }

    fn lend(&self, stream: Stream, range: Range<usize>, access: Access) -> Loan {
        self.tracker.lend(self.unknown_home().as_ref(), stream, range, access)
    }

    fn hold_until_synchronized(&self, range: Range<usize>) -> Result<()> {
        static UNKNOWN: PerDevice<Timeline> = PerDevice::new();
        let device = self.device();
        let user = UNKNOWN.get_or_make(&device, || Timeline::detached(device))?;
        self.tracker.note(self.unknown_home().as_ref(), user, range, Access::Hold);
        Ok(())
    }

    fn synchronize(&self, range: Range<usize>) -> Result<()> {
        self.tracker.check_initialized()?;
        match self.owner.home() {
            Some(home) if self.tracker.is_empty() => home.fence_unless_idle().synchronize(),
            _ => self.tracker.fences(range).iter().try_for_each(Fence::synchronize),
        }
    }
}
