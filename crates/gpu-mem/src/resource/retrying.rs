//! A callback on running out of memory.

use std::fmt;
use std::sync::Arc;

use gpu_core::{Device, ErrorKind, Result, Stream};

use crate::{Allocation, Resource};

/// Calls back when its upstream is out of memory, and tries again for as long as that says to.
#[derive(Clone)]
#[doc(alias = "failure_callback_resource_adaptor")]
pub struct Retrying<R> {
    upstream: R,
    on_failure: Arc<dyn Fn(&FailedRequest) -> bool + Send + Sync>,
}

/// What [`Retrying`] tells its callback.
#[derive(Debug)]
#[non_exhaustive]
pub struct FailedRequest {
    /// The bytes that were asked for.
    pub size: usize,
    /// Where.
    pub device: Device,
    /// How often this request has failed, from 1.
    pub attempt: usize,
}

impl<R: Resource> Retrying<R> {
    /// `on_failure` returns `true` if it has freed something,
    /// and `false` to let the error through.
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
