//! Stricter alignment.

use gpu_core::{Result, Stream, fail};

use crate::{ALIGNMENT, Allocation, Resource};

/// An adaptor that aligns allocations to more than 256 bytes.
///
/// It asks its upstream for enough extra bytes to find an aligned start.
///
/// ```
/// use gpu_mem::resource::Aligned;
/// use gpu_mem::{Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let aligned = Aligned::new(Pool::new(&device)?, 4096)?;
/// let blocks = [aligned.allocate(100, &stream)?, aligned.allocate(100, &stream)?];
/// assert!(blocks.iter().all(|block| block.ptr().address() % 4096 == 0));
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "aligned_resource_adaptor")]
pub struct Aligned<R> {
    upstream: R,
    alignment: usize,
    threshold: usize,
}

impl<R: Resource> Aligned<R> {
    /// Wraps `upstream`, and aligns every allocation to `alignment` bytes.
    ///
    /// # Errors
    /// `InvalidInput` unless `alignment` is a power of two.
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
