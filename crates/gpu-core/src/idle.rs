//! Getting back device memory that this process holds and does not use.
//!
//! Whoever keeps freed memory for later registers as a [`Holder`]. A call that can fail for lack of
//! device memory goes through [`retry_with_idle_memory`].

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};

use crate::error::{lock, report};
use crate::stream::is_being_captured;
use crate::{Device, DeviceGuard, Error, ErrorKind, Result, Stream};

/// Something that keeps freed device memory.
pub trait Holder: Send + Sync {
    /// An upper bound on the bytes that `give_back` would free. It must not block, since the caller
    /// may hold any lock.
    fn idle_bytes(&self) -> usize;

    /// Gives its idle memory to the driver. It may block until the work on that memory is done.
    fn give_back(&self) -> Result<()>;
}

/// The registered holders, oldest first.
static HOLDERS: Mutex<Vec<(Device, Weak<dyn Holder>)>> = Mutex::new(Vec::new());

thread_local!(static IS_FORBIDDEN: Cell<bool> = const { Cell::new(false) });

/// Lets calls that run out of `device`'s memory ask `holder`, for as long as it lives.
pub fn register(device: &Device, holder: Weak<dyn Holder>) {
    let mut holders = lock(&HOLDERS);
    // Only when the list would have to grow, so that registering takes constant time on average.
    if holders.len() == holders.capacity() {
        holders.retain(|(_, holder)| holder.strong_count() > 0);
    }
    holders.push((*device, holder));
}

/// While this lives, no call of this thread asks a [`Holder`] to give back. Keep one beside any
/// lock that `give_back` might need.
#[derive(Debug)]
pub struct NoGiveBack {
    was_forbidden: bool,
    _not_send: PhantomData<*const ()>,
}

impl NoGiveBack {
    /// Forbids giving back on this thread until the result is dropped.
    pub fn enter() -> Self {
        Self { was_forbidden: IS_FORBIDDEN.replace(true), _not_send: PhantomData }
    }
}

impl Drop for NoGiveBack {
    fn drop(&mut self) {
        IS_FORBIDDEN.set(self.was_forbidden);
    }
}

/// Runs `attempt`. If it runs out of memory, has the device's holders give back their idle memory,
/// which may block, and runs it once more.
///
/// `needed` is how many bytes the attempt wants, or 0 if that is unknown. There is no second
/// attempt if the idle memory could not cover that.
///
/// Nothing is given back while `stream` or one of the device's streams is being captured, or under
/// [`NoGiveBack`]. Then the error names the idle bytes.
#[inline]
pub fn retry_with_idle_memory<T>(
    device: &Device,
    stream: Option<&Stream>,
    needed: usize,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    attempt().or_else(|error| make_room(device, stream, needed, error).and_then(|()| attempt()))
}

/// The step between the two attempts of [`retry_with_idle_memory`]. It has idle memory given back,
/// or returns `error` if a second attempt could not succeed.
#[cold]
pub fn make_room(
    device: &Device,
    stream: Option<&Stream>,
    needed: usize,
    error: Error,
) -> Result<()> {
    if error.kind() != ErrorKind::OutOfMemory {
        return Err(error);
    }
    // Newest first, since a holder may have its memory from an older one.
    let holders: Vec<Arc<dyn Holder>> = (lock(&HOLDERS).iter().rev())
        .filter(|(of, _)| of == device)
        .filter_map(|(_, holder)| holder.upgrade())
        .collect();
    let idle: usize = holders.iter().map(|holder| holder.idle_bytes()).sum();
    if idle == 0 {
        return Err(error);
    }
    let obstacle = if device.memory_info().is_ok_and(|info| needed > info.free + idle) {
        "are too few"
    } else if device.0.sync.is_capturing() || stream.is_some_and(is_captured) {
        "cannot be given back during a capture"
    } else if IS_FORBIDDEN.get() {
        "cannot be given back from inside this call"
    } else {
        for holder in holders.iter().filter(|holder| holder.idle_bytes() > 0) {
            report("giving back idle memory", holder.give_back());
        }
        return Ok(());
    };
    let mebibytes = idle as f64 / f64::from(1 << 20);
    Err(error.context(format!("the {mebibytes:.1} MiB that lie idle on {device} {obstacle}")))
}

/// Whether `stream` is being captured. If the driver cannot tell, it is taken to be.
fn is_captured(stream: &Stream) -> bool {
    let captured = DeviceGuard::new(&stream.device()).and_then(|_current| {
        // SAFETY: the stream is borrowed, so it is alive, and its device is current.
        unsafe { is_being_captured(stream.handle()) }
    });
    captured.unwrap_or(true)
}
