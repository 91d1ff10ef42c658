//! A stream and two host chunks: one thread fills or empties one while the bus moves the other.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use gpu_core::internal::driver::api;
use gpu_core::internal::driver::types::Handle;
use gpu_core::{DevicePtr, Event, Result, Stream};

use super::demote::{demote_until, note_emptied};
use super::joined::Joined;
use super::streaming;

/// Writes all of a chunk, with the bytes of an upload from an offset on.
pub(super) type Fill<'a> = &'a (dyn Fn(usize, &mut [MaybeUninit<u8>]) -> Result<()> + Sync);

/// Byte ranges of one copy, each of which fits in a chunk.
pub(super) type Steps<'a> = &'a mut dyn Iterator<Item = Range<usize>>;

pub(super) struct Lane {
    pub stream: Stream,
    pub chunks: [u64; 2],
}

/// Waits for a lane when a panic ends its thread's turn.
struct WaitOnPanic<'a>(&'a Lane);

impl Drop for WaitOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.0.wait();
        }
    }
}

/// Each copy needs the stream's device to be current, and leaves the lane idle, also after an error.
impl Lane {
    /// Uploads the steps to the addresses `to`.
    ///
    /// # Safety
    /// The chunks are this thread's. The steps lie within `to`, and no other work uses those bytes.
    pub(super) unsafe fn upload(
        &self,
        to: &Joined<u64>,
        steps: Steps<'_>,
        fill: Fill<'_>,
    ) -> Result<()> {
        self.then_wait(|| {
            let mut sent: [Option<Event>; 2] = [None, None];
            let mut last = None;
            for (range, side) in steps.zip([0, 1].into_iter().cycle()) {
                sent[side].as_ref().map(Event::synchronize).transpose()?;
                let chunk = self.chunks[side];
                // SAFETY: the chunk is this thread's, large enough, and its last copy is done.
                fill(range.start, unsafe { from_raw_parts_mut(chunk as *mut _, range.len()) })?;
                for (target, offset, place) in to.cut(range.start, range.len()) {
                    let source = chunk + place.start as u64;
                    // SAFETY: no other work uses the target, and the chunk rests until the event.
                    unsafe { self.copy(target + offset as u64, source, place.len()) }?;
                }
                sent[side] = Some(self.stream.record()?);
                last = sent[side].clone().map(|event| (event, chunk..chunk + range.len() as u64));
            }
            last.map_or(Ok(()), |(event, chunk)| demote_until(&event, chunk))
        })
    }

    /// Downloads the steps of `from` to the same offsets of `to`.
    ///
    /// # Safety
    /// The chunks are this thread's. The steps lie within both, and no work writes `from`.
    pub(super) unsafe fn download(
        &self,
        to: *mut u8,
        from: DevicePtr,
        steps: Steps<'_>,
    ) -> Result<()> {
        let mut request = |side: usize| {
            let Some(range) = steps.next() else { return Ok(None) };
            let source = from.address() + range.start as u64;
            // SAFETY: the chunk has been emptied, and no work writes the source.
            unsafe { self.copy(self.chunks[side], source, range.len()) }?;
            self.stream.record().map(|arrival| Some((arrival, range)))
        };
        self.then_wait(|| {
            let (mut side, mut requested) = (0, request(0)?);
            while let Some((arrival, range)) = requested {
                requested = request(1 - side)?;
                arrival.synchronize()?;
                let chunk = self.chunks[side];
                // SAFETY: the chunk has arrived, and no other step overlaps this part of `to`.
                unsafe { streaming::copy(to.add(range.start), chunk as *const u8, range.len()) };
                note_emptied(chunk..chunk + range.len() as u64);
                side = 1 - side;
            }
            Ok(())
        })
    }

    fn then_wait(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let _on_panic = WaitOnPanic(self);
        let worked = work();
        worked.and(self.wait())
    }

    fn wait(&self) -> Result<()> {
        // If a second wait fails too, the context is dead and copies nothing more.
        self.stream.synchronize().inspect_err(|_| _ = self.stream.synchronize())
    }

    /// # Safety
    /// Both ranges are valid, and untouched by others until the copy is done.
    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller keeps both ranges valid and to itself.
        Ok(unsafe { api::cuMemcpyAsync(to, from, len, Handle(self.stream.as_raw())) }?)
    }
}
