//! Telling a forked child from its parent, with no system call.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// This process's id, or 0 until that has been asked for.
static ID: AtomicU32 = AtomicU32::new(0);

/// As [`std::process::id`], which in a sandbox takes longer than handing over a tensor.
#[inline]
pub(crate) fn id() -> u32 {
    match ID.load(Ordering::Acquire) {
        0 => look_up(),
        id => id,
    }
}

#[cold]
fn look_up() -> u32 {
    extern "C" fn forget_in_child() {
        ID.store(0, Ordering::Release);
    }
    // A `Once` could stay locked in a child. Threads that race here only add the handler twice.
    static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
    let id = std::process::id();
    // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
    let add_handler = || unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) } == 0;
    if HAS_HANDLER.load(Ordering::Acquire) || add_handler() {
        HAS_HANDLER.store(true, Ordering::Release);
        ID.store(id, Ordering::Release);
    }
    id
}
