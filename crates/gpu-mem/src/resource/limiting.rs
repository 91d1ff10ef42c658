//! A cap on live bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::{Result, Stream, fail};

use crate::{Allocation, Resource, align_size};

/// An adaptor that fails with `OutOfMemory` once the live bytes would pass a limit.
///
/// Each allocation counts as its size rounded up to 256. The free memory that the upstream holds
/// does not count: to cap that too, give a pool a [`max_size`](crate::PoolBuilder::max_size).
///
/// ```
/// use gpu_mem::resource::Limiting;
/// use gpu_mem::{ErrorKind, Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let limited = Limiting::new(Pool::new(&device)?, 1024);
/// let _block = limited.allocate(1000, &stream)?;
/// assert_eq!(limited.live_bytes(), 1024);
/// assert_eq!(limited.allocate(1, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "limiting_resource_adaptor")]
pub struct Limiting<R> {
    upstream: R,
    limit: usize,
    live: Arc<AtomicUsize>,
}

/// Bytes that count as live until this is dropped.
struct Counted(Arc<AtomicUsize>, usize);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl<R: Resource> Limiting<R> {
    /// Wraps `upstream`, and allows at most `limit` live bytes.
    pub fn new(upstream: R, limit: usize) -> Self {
        Self { upstream, limit, live: Arc::default() }
    }

    /// The most live bytes that it allows.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The bytes that count toward the limit now.
    pub fn live_bytes(&self) -> usize {
        self.live.load(Ordering::Relaxed)
    }

    #[track_caller]
    fn wrap_allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        let (size, limit) = (align_size(bytes)?, self.limit);
        let within = |live: usize| live.checked_add(size).filter(|total| *total <= limit);
        if let Err(live) = self.live.fetch_update(Ordering::Relaxed, Ordering::Relaxed, within) {
            fail!(OutOfMemory, "asked for {bytes} bytes with {live} live and a limit of {limit}");
        }
        let counted = Counted(self.live.clone(), size);
        Ok(self.upstream.allocate(bytes, stream)?.on_free(move || drop(counted)))
    }
}

super::adaptor!(Limiting);
