//! Counting bytes and allocations.

use std::sync::{Arc, Mutex};

use gpu_core::internal::support::lock;
use gpu_core::{Result, Stream};

use crate::{Allocation, Resource};

/// The current, peak and total count of bytes or of allocations, from [`Statistics`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counter {
    /// The amount that is live now.
    pub current: usize,
    /// The most that was live at once.
    pub peak: usize,
    /// All that was ever allocated.
    pub total: usize,
}

impl Counter {
    fn add(&mut self, amount: usize) {
        self.current += amount;
        self.peak = self.peak.max(self.current);
        self.total = self.total.saturating_add(amount);
    }
}

#[derive(Debug, Default)]
struct Counters {
    bytes: Counter,
    allocations: Counter,
}

/// An adaptor that counts the allocations and the bytes that they ask for.
///
/// ```
/// use gpu_mem::resource::Statistics;
/// use gpu_mem::{Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let counted = Statistics::new(Pool::new(&device)?);
/// drop(counted.allocate(300, &stream)?);
/// let _block = counted.allocate(100, &stream)?;
/// let bytes = counted.bytes();
/// assert_eq!((bytes.current, bytes.peak, bytes.total), (100, 300, 400));
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "statistics_resource_adaptor")]
pub struct Statistics<R> {
    upstream: R,
    counters: Arc<Mutex<Counters>>,
}

impl<R: Resource> Statistics<R> {
    /// Wraps `upstream`, with all counts at zero.
    pub fn new(upstream: R) -> Self {
        Self { upstream, counters: Arc::default() }
    }

    /// The counts of bytes, as they were asked for and not rounded up.
    pub fn bytes(&self) -> Counter {
        lock(&self.counters).bytes
    }

    /// The counts of allocations. Empty ones are left out.
    pub fn allocations(&self) -> Counter {
        lock(&self.counters).allocations
    }

    /// Sets both peaks to what is live now.
    pub fn reset_peaks(&self) {
        let Counters { bytes, allocations } = &mut *lock(&self.counters);
        (bytes.peak, allocations.peak) = (bytes.current, allocations.current);
    }

    #[track_caller]
    fn wrap_allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        let allocation = self.upstream.allocate(bytes, stream)?;
        {
            let mut counters = lock(&self.counters);
            counters.bytes.add(bytes);
            counters.allocations.add(1);
        }
        let counters = self.counters.clone();
        Ok(allocation.on_free(move || {
            let mut counters = lock(&counters);
            counters.bytes.current -= bytes;
            counters.allocations.current -= 1;
        }))
    }
}

super::adaptor!(Statistics);
