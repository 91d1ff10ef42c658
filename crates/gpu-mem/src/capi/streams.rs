//! What a ledger knows of its callers' streams.
//!
//! A caller may destroy a stream at any time, and a new one may get its handle. So a stream is known
//! by the driver's id for it, and its handle is touched only in the call that passes it.

use std::sync::{Arc, Mutex};

use gpu_core::internal::driver::types::Handle;
use gpu_core::internal::driver::{api, is_being_captured};
use gpu_core::internal::order::{Fence, Timeline};
use gpu_core::internal::support::lock;
use gpu_core::{Device, DeviceGuard, Result};
use rustc_hash::FxHashMap;

use crate::pool::Receipt;

/// No call says that a stream is gone. Each time this many more are known, the idle are forgotten.
const MAX_STREAMS: usize = 4096;

/// The driver's id of a stream, and flags above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct StreamId(u64);

impl StreamId {
    /// It stands for the legacy default stream's, to save asking.
    pub(super) const LEGACY: Self = Self(1 << 60);
    /// That of a user which is never met, so that its blocks wait for a device synchronisation.
    pub(super) const UNKNOWN: Self = Self(1 << 61);
    const OF_FRAMEWORK: u64 = 1 << 62;
    const CAPTURED: u64 = 1 << 63;

    /// # Safety
    /// `stream` is alive. If it is the per-thread default stream, `device`'s is meant.
    #[inline]
    pub(super) unsafe fn of(device: &Device, stream: Handle) -> Result<Self> {
        if stream == Handle::NULL || stream == Handle::LEGACY_STREAM {
            return Ok(Self::LEGACY);
        }
        if stream != Handle::PER_THREAD_STREAM
            // SAFETY: the caller keeps `stream` alive for this call.
            && let Ok(id) = unsafe { Self::ask_driver(stream) }
        {
            return Ok(id);
        }
        // SAFETY: the caller keeps `stream` alive for this call.
        unsafe { Self::ask_in_context(device, stream) }
    }

    /// # Safety
    /// `stream` is alive.
    #[cold]
    unsafe fn ask_in_context(device: &Device, stream: Handle) -> Result<Self> {
        let _current = DeviceGuard::new(device)?;
        // SAFETY: the caller keeps `stream` alive for this call.
        unsafe { Self::ask_driver(stream) }
    }

    /// # Safety
    /// `stream` is alive.
    #[inline]
    unsafe fn ask_driver(stream: Handle) -> Result<Self> {
        let mut id = 0;
        // SAFETY: the stream is the caller's promise, and the pointer is to a local.
        unsafe {
            // Asking a captured stream for its id ruins the capture, so its handle stands in.
            if is_being_captured(stream)? {
                return Ok(Self(Self::CAPTURED | stream.0 as u64));
            }
            api::cuStreamGetId(stream, &mut id)?;
        }
        Ok(Self(id))
    }

    /// The same stream, with memory of its own that only a framework allocates and frees.
    pub(super) fn of_framework(self) -> Self {
        Self(self.0 | Self::OF_FRAMEWORK)
    }

    pub(super) fn is_same_stream(self, other: Self) -> bool {
        self.of_framework() == other.of_framework()
    }

    pub(super) fn is_legacy(self) -> bool {
        self.is_same_stream(Self::LEGACY)
    }

    #[inline]
    pub(super) fn is_captured(self) -> bool {
        self.0 & Self::CAPTURED != 0
    }
}

/// A stream that uses a block which was allocated on another.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct User {
    pub device: Device,
    pub id: StreamId,
}

/// The devices whose stream a caller may mean, when it speaks of memory of `holder`. The handle
/// of a default stream may mean the holder's or the current device's.
///
/// # Safety
/// `stream` is alive.
pub(super) unsafe fn devices_of(stream: Handle, holder: Device) -> Result<Vec<Device>> {
    if [Handle::NULL, Handle::LEGACY_STREAM, Handle::PER_THREAD_STREAM].contains(&stream) {
        let current = Device::current()?.filter(|current| *current != holder);
        return Ok([holder].into_iter().chain(current).collect());
    }
    let (_restore, mut context) = (DeviceGuard::new(&holder)?, Handle::NULL);
    // SAFETY: the stream is the caller's promise and keeps its context; the pointer is to a local.
    unsafe {
        api::cuStreamGetCtx(stream, &mut context)?;
        api::cuCtxSetCurrent(context)?;
    }
    Ok(Vec::from_iter(Device::current()?))
}

#[derive(Default)]
pub(super) struct Streams {
    pub known: FxHashMap<StreamId, Known>,
    /// How many were left when the idle ones were last forgotten.
    pub kept: usize,
}

impl Streams {
    pub(super) fn are_too_many(&self) -> bool {
        self.known.len() > self.kept + MAX_STREAMS
    }
}

pub(super) struct Known {
    pub timeline: Timeline,
    /// Freed blocks, of any device, that this stream was using. The next call that passes it
    /// fences them.
    pub parked: Vec<Arc<Parked>>,
}

/// Goes back to the pool once each of its streams has added a fence.
pub(super) struct Parked {
    receipt: Option<Receipt>,
    fences: Mutex<Vec<Fence>>,
}

impl Parked {
    pub(super) fn new(receipt: Receipt, fences: Vec<Fence>) -> Arc<Self> {
        Arc::new(Self { receipt: Some(receipt), fences: Mutex::new(fences) })
    }

    pub(super) fn is_of(&self, device: Device) -> bool {
        self.receipt.as_ref().is_some_and(|receipt| receipt.device() == device)
    }

    pub(super) fn wait_for(&self, fence: Fence) {
        lock(&self.fences).push(fence);
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        if let Some(receipt) = self.receipt.take() {
            receipt.release_after(std::mem::take(&mut lock(&self.fences)));
        }
    }
}
