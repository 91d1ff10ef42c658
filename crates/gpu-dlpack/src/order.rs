//! Ordering a tensor's uses between streams.

use std::ops::Range;

use gpu_core::internal::driver::types::Handle;
use gpu_core::internal::order::Access;
use gpu_core::{
    Device, DeviceMemory, DeviceMemoryMut, DevicePtr, Result, Stream, Submission, fail,
};
use gpu_mem::Allocation;
use gpu_mem::internal::order::AllocationExt;

use crate::memory::Owner;
use crate::{Location, Tensor};

/// Replaces a per-thread default stream with the legacy one, which CUDA orders with it. A deleter
/// may run on any thread, and could not reach the per-thread one there.
pub(crate) fn for_any_thread(stream: &Stream) -> Result<Stream> {
    match Handle(stream.as_raw()) {
        Handle::PER_THREAD_STREAM => stream.device().legacy_stream(),
        _ => Ok(stream.clone()),
    }
}

impl Tensor {
    /// The stream that another library's tensor was imported on, if any.
    ///
    /// Work queued there is in order with the producer's.
    ///
    /// Any other stream may use it too. The producer's stream is then made to wait for that work
    /// when the tensor's last view is dropped.
    pub fn producer_stream(&self) -> Option<&Stream> {
        match &self.view.memory.owner {
            Owner::Foreign(foreign) => foreign.stream(),
            _ => None,
        }
    }

    /// Blocks until the device work on it is done.
    ///
    /// That includes what its producer and its consumers have queued on the streams that were named
    /// for them.
    pub fn synchronize(&self) -> Result<()> {
        match (self.view.memory.allocation(), self.producer_stream()) {
            _ if self.is_empty() => Ok(()),
            (Some(allocation), _) => allocation.synchronize(self.range_in(allocation)),
            (None, stream) => stream.map_or(Ok(()), Stream::synchronize),
        }
    }

    /// The bytes that it spans, as offsets into `allocation`. The tensor must not be empty.
    pub(crate) fn range_in(&self, allocation: &Allocation) -> Range<usize> {
        let (span, start) = (self.span(), allocation.ptr().address() as usize);
        span.start - start..span.end - start
    }

    /// Notes that whoever had one of our exports may have queued work on `stream`.
    pub(crate) fn note_borrower(&self, stream: &Stream) -> Result<()> {
        if !self.is_empty()
            && let Some(allocation) = self.view.memory.allocation_for(stream.device())?
        {
            allocation.note_use(&for_any_thread(stream)?, self.range_in(allocation), self.access());
        }
        Ok(())
    }

    /// Whether all of its uses are on `stream`, so that an exchange on that stream needs no wait.
    #[inline]
    pub(crate) fn is_only_used_on(&self, stream: &Stream) -> bool {
        // No fence of a per-thread default stream covers another library's work.
        matches!(&self.view.memory.owner, Owner::Allocation(it) if it.is_only_used_on(stream))
            && Handle(stream.as_raw()) != Handle::PER_THREAD_STREAM
    }

    #[inline]
    pub(crate) fn access(&self) -> Access {
        if self.is_read_only { Access::Read } else { Access::Write }
    }

    fn may_be_viewed_by_host(&self) -> bool {
        self.location() == Location::Pinned && !self.is_shared()
    }

    pub(crate) fn declare<'a>(
        &'a self,
        submission: &mut Submission<'a>,
        access: Access,
    ) -> Result<DevicePtr> {
        if submission.is_capturing() && self.may_be_viewed_by_host() {
            fail!(
                Capturing,
                "a graph cannot use {self:?}, which the host may view during a replay"
            );
        }
        if !self.is_empty() {
            let Some(allocation) = self.view.memory.allocation_for(submission.stream().device())?
            else {
                fail!(WrongDevice, "a device cannot use {self:?}; copy it with `to_device`");
            };
            allocation.declare(submission, self.range_in(allocation), access)?;
        }
        Ok(self.ptr())
    }
}

// SAFETY: its allocation orders the uses of its whole span, and keeps the memory until they end.
unsafe impl DeviceMemory for Tensor {
    fn resident_on(&self) -> Option<Device> {
        match self.location() {
            Location::Device(device) if !self.is_empty() => Some(device),
            _ => None,
        }
    }

    /// From its first element to its highest byte.
    fn span_in_bytes(&self) -> usize {
        self.span().end - self.view.address
    }

    #[inline]
    fn needs_current_device(&self) -> bool {
        false
    }

    fn declare_read<'a>(&'a self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
        self.declare(submission, Access::Read)
    }
}

// SAFETY: its allocation orders the write, and a read-only or overlapping tensor is refused.
unsafe impl DeviceMemoryMut for Tensor {
    fn declare_write<'a>(&'a mut self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
        self.check_writable()?;
        // Otherwise the host could read it through another view while the device writes.
        if self.may_be_viewed_by_host() {
            self.check_unique()?;
        }
        self.declare(submission, Access::Write)
    }
}
