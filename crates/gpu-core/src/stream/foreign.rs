//! Other libraries' streams and captures, for code that must not keep a handle.

use super::is_being_captured;
use crate::driver::api;
use crate::driver::types::Handle;
use crate::error::report;
use crate::event::is_ready;
use crate::guard::RelaxedCapture;
use crate::order::Fence;
use crate::{Device, DeviceGuard, Event, Result};

/// The end of the work queued so far on `stream`, or on the whole device if no event can mark that.
///
/// # Safety
/// `stream` is a live stream of `device`.
pub unsafe fn fence_of_raw(device: &Device, stream: Handle) -> Fence {
    let record = || -> Result<_> {
        let _current = DeviceGuard::unless_current(device)?;
        // SAFETY: the caller keeps the stream alive, and its device is current.
        unsafe {
            let is_captured = is_being_captured(stream)?;
            (!is_captured).then(|| Event::record(*device, stream, false, None)).transpose()
        }
    };
    report("fencing a stream", record()).flatten().map_or(Fence::whole(*device), Fence::Event)
}

/// Whether `stream` has no work left, and is not being captured.
///
/// # Safety
/// `stream` is a live stream of `device`.
pub unsafe fn is_raw_idle(device: &Device, stream: Handle) -> Result<bool> {
    let _relaxed = RelaxedCapture::enter(device)?;
    // SAFETY: the caller keeps the stream alive, and its device is current.
    unsafe { Ok(!is_being_captured(stream)? && is_ready(api::cuStreamQuery(stream))?) }
}

/// Notes that another library is capturing on a device. While this lives, no call of ours
/// synchronises that device, which would ruin the capture.
#[derive(Debug)]
pub struct ForeignCapture(Device);

impl ForeignCapture {
    /// Notes the capture, and blocks until the synchronisations in progress have ended.
    pub fn begin(device: &Device) -> Self {
        device.0.sync.capture_begins();
        Self(*device)
    }
}

impl Drop for ForeignCapture {
    fn drop(&mut self) {
        self.0.0.sync.capture_ended();
    }
}
