//! The waits for device work that dropping a view can make.
//!
//! A language binding cannot wrap those itself, since another library's deleter may do the drop.
#![forbid(unsafe_code)]

use std::sync::OnceLock;

/// Calls its argument once, on the same thread.
pub type WaitWrapper = fn(&mut (dyn FnMut() + Send));

static WRAPPER: OnceLock<WaitWrapper> = OnceLock::new();

/// Has each such wait run inside `wrapper`, which may release an interpreter's lock meanwhile.
/// Only the first call has an effect.
pub fn wrap_drop_waits(wrapper: WaitWrapper) {
    WRAPPER.get_or_init(|| wrapper);
}

/// Runs `wait` inside the wrapper, if there is one. The caller must hold no lock.
pub(crate) fn run(mut wait: impl FnMut() + Send) {
    match WRAPPER.get() {
        Some(wrapper) => wrapper(&mut wait),
        None => wait(),
    }
}
