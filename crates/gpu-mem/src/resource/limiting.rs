//! A cap on live bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::{Result, Stream, fail};

use crate::{Allocation, Resource, align_size};

/// Gives `OutOfMemory` once the live bytes, each allocation rounded up to 256, would pass a limit.
#[derive(Clone, Debug)]
#[doc(alias = "limiting_resource_adaptor")]
pub struct Limiting<R> {
    upstream: R,
    limit: usize,
    live: Arc<AtomicUsize>,
}

/// Bytes that count as live until this is dropped.
struct Charge(Arc<AtomicUsize>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl<R: Resource> Limiting<R> {
    /// Allows `limit` live bytes.
    pub fn new(upstream: R, limit: usize) -> Self {
        Self { upstream, limit, live: Arc::default() }
    }

    /// The limit.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The bytes that count toward it now.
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
        let charge = Charge(self.live.clone(), size);
        Ok(self.upstream.allocate(bytes, stream)?.on_free(move || drop(charge)))
    }
}

super::adaptor!(Limiting);
