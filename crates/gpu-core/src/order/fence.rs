//! What has to finish before memory can be used again.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::progress::{EpochEnd, Progress};
use crate::driver::api;
use crate::error::lock;
use crate::guard::RelaxedCapture;
use crate::{Device, Event, Result, fail};

/// The end of some device work, which the host or a stream can wait for.
#[derive(Clone, Debug)]
pub enum Fence {
    /// The work is done.
    Done,
    /// The work ends at this event.
    Event(Event),
    /// No event could be recorded. The work is known to be done once a later synchronisation of the
    /// device has returned.
    Device {
        /// Where the work runs.
        device: Device,
        /// How many synchronisations had begun before.
        begun: u64,
    },
}

impl Fence {
    /// The end of all work queued on `device` so far.
    pub fn whole(device: Device) -> Self {
        Self::Device { device, begun: device.0.sync.begun.load(Ordering::SeqCst) }
    }

    /// Whether it is known to have ended, without a driver call.
    pub fn seen_done(&self) -> bool {
        match self {
            Self::Done => true,
            Self::Event(event) => event.seen_done(),
            Self::Device { device, begun } => device.0.sync.ended.load(Ordering::SeqCst) > *begun,
        }
    }

    /// Whether it has ended. Does not block.
    pub fn is_done(&self) -> Result<bool> {
        match self {
            Self::Event(event) => event.is_done(),
            _ => Ok(self.seen_done()),
        }
    }

    /// Whether a stream can wait for it without blocking the host.
    pub fn is_awaitable(&self) -> bool {
        matches!(self, Self::Event(_)) || self.seen_done()
    }

    /// Blocks until it has ended.
    pub fn synchronize(&self) -> Result<()> {
        match self {
            Self::Event(event) => event.synchronize(),
            Self::Device { device, .. } if !self.seen_done() => device.synchronize(),
            _ => Ok(()),
        }
    }
}

/// Numbers a device's synchronisations, and keeps them apart from its captures.
#[derive(Debug, Default)]
pub(crate) struct DeviceSync {
    begun: AtomicU64,
    ended: AtomicU64,
    running: Mutex<Running>,
    timelines: Mutex<Vec<Weak<Progress>>>,
}

#[derive(Debug, Default)]
struct Running {
    captures: usize,
    synchronisations: usize,
}

impl DeviceSync {
    pub(crate) fn synchronize(&self, device: &Device) -> Result<()> {
        let _relaxed = RelaxedCapture::enter(device)?;
        {
            let mut running = lock(&self.running);
            if running.captures > 0 {
                fail!(Capturing, "cannot synchronise {device} while a stream is being captured");
            }
            running.synchronisations += 1;
        }
        let number = self.begun.fetch_add(1, Ordering::SeqCst) + 1;
        let timelines = self.live_timelines();
        let ends: Vec<_> = timelines.iter().map(Progress::end_epoch).collect();
        // SAFETY: the device is current.
        let result = unsafe { api::cuCtxSynchronize() };
        lock(&self.running).synchronisations -= 1;
        result?;
        self.ended.fetch_max(number, Ordering::SeqCst);
        ends.iter().for_each(EpochEnd::reached);
        Ok(())
    }

    /// Has each synchronisation tell a timeline that its work is finished.
    pub(super) fn report_to(&self, progress: &Arc<Progress>) {
        let mut timelines = lock(&self.timelines);
        if timelines.len() == timelines.capacity() {
            timelines.retain(|it| it.strong_count() > 0);
            // Room for as many again, so that the next sweep is not soon.
            let live = timelines.len();
            timelines.reserve(live);
        }
        timelines.push(Arc::downgrade(progress));
    }

    fn live_timelines(&self) -> Vec<Arc<Progress>> {
        let mut timelines = lock(&self.timelines);
        timelines.retain(|it| it.strong_count() > 0);
        timelines.iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn is_capturing(&self) -> bool {
        lock(&self.running).captures > 0
    }

    /// Notes a capture, and waits for the synchronisations in progress, which would ruin it.
    pub(crate) fn capture_begins(&self) {
        lock(&self.running).captures += 1;
        while lock(&self.running).synchronisations > 0 {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }

    /// Advances the count that a [`Fence::Device`] reads, and gives the new one.
    #[cfg(test)]
    pub(super) fn tick(&self) -> u64 {
        self.begun.fetch_add(1, Ordering::SeqCst) + 1
    }

    pub(crate) fn capture_ended(&self) {
        lock(&self.running).captures -= 1;
    }
}
