//! Stricter alignment.

use gpu_core::{Result, Stream, fail};

use crate::{ALIGNMENT, Allocation, Resource};

/// Aligns allocations beyond 256 bytes, by asking its upstream for that much more.
#[derive(Clone, Debug)]
#[doc(alias = "aligned_resource_adaptor")]
pub struct Aligned<R> {
    upstream: R,
    alignment: usize,
    threshold: usize,
}

impl<R: Resource> Aligned<R> {
    /// Aligns every allocation to `alignment`, a power of two.
    ///
    /// # Errors
    /// `InvalidInput` for any other alignment.
    pub fn new(upstream: R, alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() {
            fail!(InvalidInput, "an alignment of {alignment} is not a power of two");
        }
        Ok(Self { upstream, alignment: alignment.max(ALIGNMENT), threshold: 0 })
    }

    /// Leaves allocations of fewer than `bytes` bytes as the upstream gives them.
    #[must_use]
    pub fn threshold(self, bytes: usize) -> Self {
        Self { threshold: bytes, ..self }
    }

    #[track_caller]
    fn wrap_allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        let alignment = if bytes < self.threshold { ALIGNMENT } else { self.alignment };
        let Some(padded) = bytes.checked_add(alignment - ALIGNMENT) else {
            fail!(Overflow, "{bytes} bytes with an alignment of {alignment} overflow");
        };
        let mut allocation = self.upstream.allocate(padded, stream)?;
        let padding = (allocation.ptr().address() as usize).wrapping_neg() % alignment;
        allocation.narrow(padding, bytes)?;
        Ok(allocation)
    }
}

super::adaptor!(Aligned);
