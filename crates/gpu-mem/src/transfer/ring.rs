//! A ring of pinned chunks, which several threads fill or empty while the bus moves the others.
//!
//! A copy is cut into *steps* of at most a chunk. A thread borrows a lane for a *turn*, and takes
//! steps until none is left or another thread waits for a lane. So a copy that is alone keeps its
//! lanes to the end, and one that comes later waits for a few steps, not for the whole copy.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::internal::driver::RelaxedCapture;
use gpu_core::internal::support::lock;
use gpu_core::{Device, DevicePtr, Error, Result};

use super::crew::Crew;
use super::demote::demote_emptied;
use super::joined::Joined;
use super::lane::{Fill, Lane, Steps};
use super::ring_memory::{self, PAGE};
use super::turns::Turns;
use crate::Allocation;

/// Each further thread needs this much work to pay for waking it.
const BYTES_PER_THREAD: usize = 512 << 10;
const SMALLEST_STEP: usize = 256 << 10;
/// The steps of a turn that others wait for. With fewer, the two chunks would never overlap.
const SHORTEST_TURN: usize = 2;
/// The steps that the calling thread takes between two reports of progress.
const STEPS_PER_REPORT: usize = 4;

/// Hears on the calling thread how many bytes have been taken from the source. An error stops
/// the copy.
pub type Progress<'a> = Option<&'a mut dyn FnMut(usize) -> Result<()>>;

pub(super) struct Ring {
    device: Device,
    /// One for each thread. Between turns none has work.
    lanes: Turns<Lane>,
    threads: usize,
    crew: Crew,
    chunk_size: usize,
    _memory: Allocation,
}

/// Hands out the steps of one copy.
struct Plan {
    next: AtomicUsize,
    largest_step: usize,
    element_size: usize,
    len: usize,
    failure: Mutex<Option<Error>>,
}

impl Plan {
    fn take(&self) -> Option<Range<usize>> {
        let advance = |start| (start < self.len).then(|| self.end_of_step(start));
        let start = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok()?;
        Some(start..self.end_of_step(start))
    }

    /// The first steps are short, so that the bus does not idle while every thread fills a chunk.
    fn end_of_step(&self, start: usize) -> usize {
        let step = (SMALLEST_STEP + start / 8).next_multiple_of(PAGE).min(self.largest_step);
        self.len.min(start + step / self.element_size * self.element_size)
    }

    fn has_steps(&self) -> bool {
        self.next.load(Ordering::Relaxed) < self.len
    }

    fn stop(&self, error: Error) {
        self.next.fetch_max(self.len, Ordering::Relaxed);
        lock(&self.failure).get_or_insert(error);
    }
}

impl Ring {
    pub(super) fn new(device: &Device, threads: usize, chunk_size: usize) -> Result<Self> {
        let streams = (0..threads).map(|_| device.new_stream()).collect::<Result<Vec<_>>>()?;
        let crew = Crew::new(threads - 1, demote_emptied)?;
        let memory = ring_memory::pin(2 * threads * chunk_size, &streams[0], &crew, threads - 1)?;
        let chunk = |index: usize| memory.ptr().address() + (index * chunk_size) as u64;
        let lane =
            |(index, stream)| Lane { stream, chunks: [chunk(2 * index), chunk(2 * index + 1)] };
        let lanes = Turns::new(streams.into_iter().enumerate().map(lane).collect());
        Ok(Self { device: *device, lanes, threads, crew, chunk_size, _memory: memory })
    }

    /// Fills the addresses `to`. `fill` is asked for whole elements. Blocks until they have arrived.
    ///
    /// # Safety
    /// No other work uses those bytes. An element fits in a chunk.
    pub(super) unsafe fn upload(
        &self,
        to: &Joined<u64>,
        element_size: usize,
        fill: Fill<'_>,
        progress: Progress<'_>,
    ) -> Result<()> {
        let filled = AtomicUsize::new(0);
        let counted: Fill<'_> = &|offset, chunk| {
            fill(offset, chunk).inspect(|()| _ = filled.fetch_add(chunk.len(), Ordering::Relaxed))
        };
        let report = progress.map(|hear| || hear(filled.load(Ordering::Relaxed)));
        self.run(to.len(), element_size, report, |lane, steps| {
            // SAFETY: the lane is borrowed, the steps are apart, and no other work uses `to`.
            unsafe { lane.upload(to, steps, counted) }
        })
    }

    /// Fills `to`. Blocks until that is done.
    ///
    /// # Safety
    /// `to` can be written. `from` has as many bytes, which no work writes.
    pub(super) unsafe fn download(&self, to: *mut [u8], from: DevicePtr) -> Result<()> {
        let host = to.cast::<u8>() as usize;
        self.run(to.len(), 1, None::<fn() -> _>, |lane, steps| {
            // SAFETY: the lane is borrowed, the steps are apart, and no work writes `from`.
            unsafe { lane.download(host as *mut u8, from, steps) }
        })
    }

    /// Runs `work` on as many threads as pay, until it has had every step or has failed.
    fn run(
        &self,
        len: usize,
        element_size: usize,
        mut report: Option<impl FnMut() -> Result<()>>,
        work: impl Fn(&Lane, Steps<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = (len / BYTES_PER_THREAD).clamp(1, self.threads);
        let largest_step =
            (len / (2 * threads)).next_multiple_of(PAGE).max(SMALLEST_STEP).min(self.chunk_size);
        let (next, failure) = Default::default();
        let plan = Plan { next, largest_step, element_size, len, failure };
        let turn = |longest: usize| {
            if plan.has_steps() {
                let lane = self.lanes.borrow();
                let mut steps = (0..longest)
                    .take_while(|taken| *taken < SHORTEST_TURN || !self.lanes.is_wanted())
                    .map_while(|_| plan.take());
                RelaxedCapture::enter(&self.device)
                    .and_then(|_relaxed| work(&lane, &mut steps))
                    .unwrap_or_else(|error| plan.stop(error));
            }
            plan.has_steps()
        };
        self.crew.run(threads - 1, &|| turn(usize::MAX), || match &mut report {
            // With no lane in hand, so that the caller's code may be slow, or may copy too.
            Some(report) => {
                while turn(STEPS_PER_REPORT) {
                    report().unwrap_or_else(|error| plan.stop(error));
                }
            }
            None => while turn(usize::MAX) {},
        });
        lock(&plan.failure).take().map_or(Ok(()), Err)
    }
}
