//! A callback on running out of memory.

use std::fmt;
use std::sync::Arc;

use gpu_core::{Device, ErrorKind, Result, Stream};

use crate::{Allocation, Resource};

/// An adaptor that calls your function when its upstream is out of memory, and then may try again.
///
/// ```
/// use std::sync::Mutex;
///
/// use gpu_mem::resource::Retrying;
/// use gpu_mem::{Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let pool = Pool::builder(&device).max_size(4 << 20).build()?;
/// let cache = Mutex::new(vec![pool.allocate(3 << 20, &stream)?]);
///
/// // Evicts one entry for each failure, until the cache is empty.
/// let evicting = Retrying::new(pool.clone(), move |_| cache.lock().unwrap().pop().is_some());
/// let _block = evicting.allocate(2 << 20, &stream)?;
/// assert_eq!(pool.live_bytes(), 2 << 20);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "failure_callback_resource_adaptor")]
pub struct Retrying<R> {
    upstream: R,
    on_failure: Arc<dyn Fn(&FailedRequest) -> bool + Send + Sync>,
}

/// The allocation that ran out of memory, as [`Retrying`] describes it to its callback.
#[derive(Debug)]
#[non_exhaustive]
pub struct FailedRequest {
    /// The bytes that were asked for.
    pub size: usize,
    /// The device that they were asked for on.
    pub device: Device,
    /// How many times this request has failed so far, which is 1 in the first call.
    pub attempt: usize,
}

impl<R: Resource> Retrying<R> {
    /// Wraps `upstream`, and calls `on_failure` each time that it is out of memory.
    ///
    /// Return `true` to try again, after freeing something, or `false` to let the error through.
    pub fn new(
        upstream: R,
        on_failure: impl Fn(&FailedRequest) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { upstream, on_failure: Arc::new(on_failure) }
    }

    #[track_caller]
    fn wrap_allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        let mut request = FailedRequest { size: bytes, device: stream.device(), attempt: 1 };
        loop {
            match self.upstream.allocate(bytes, stream) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory && (self.on_failure)(&request) =>
                {
                    request.attempt += 1
                }
                outcome => return outcome,
            }
        }
    }
}

impl<R: fmt::Debug> fmt::Debug for Retrying<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retrying").field("upstream", &self.upstream).finish_non_exhaustive()
    }
}

super::adaptor!(Retrying);
