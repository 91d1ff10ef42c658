//! Replaces `shared.rs` when the feature `redis` is off.

use super::Inner;
use super::serve::{Scope, Wanted};
use crate::fork::Inherit;
use crate::store::{Code, Entry};

pub(super) struct Shared;

impl Shared {
    pub fn open() -> Self {
        if crate::environment::text("GPU_JIT_REMOTE").is_some() {
            tracing::warn!(
                "ignoring GPU_JIT_REMOTE: gpu-jit was built without its feature `redis`"
            );
        }
        Self
    }

    pub fn publish(&self, _: &[(&Entry, &[u8])], _: &[u8], _: &Code) {}
}

impl Inherit for Shared {
    fn for_child(&self) -> Self {
        Self
    }
}

impl Inner {
    pub(super) fn find_remotely(&self, _: Scope<'_>, _: &mut [Wanted]) -> Option<()> {
        None
    }
}
