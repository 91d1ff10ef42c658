//! A callback on running out of memory.

use std::fmt;
use std::sync::Arc;

use gpu_core::{ErrorKind, Result, Stream};

use crate::{Allocation, Resource};

/// Calls back when its upstream is out of memory, and tries again for as long as that says to.
#[derive(Clone)]
#[doc(alias = "failure_callback_resource_adaptor")]
pub struct Retrying<R> {
    upstream: R,
    on_failure: Arc<dyn Fn(usize) -> bool + Send + Sync>,
}

impl<R: Resource> Retrying<R> {
    /// `on_failure` gets the bytes that were asked for. It returns `true` if it has freed
    /// something, and `false` to let the error through.
    pub fn new(upstream: R, on_failure: impl Fn(usize) -> bool + Send + Sync + 'static) -> Self {
        Self { upstream, on_failure: Arc::new(on_failure) }
    }

    #[track_caller]
    fn wrap_allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        loop {
            match self.upstream.allocate(bytes, stream) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory && (self.on_failure)(bytes) => {}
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
