//! Side branches of a stream's work, which run directly or go into a graph.

use super::{Stream, StreamExt};
use crate::order::{Fence, SubmissionExt};
use crate::{Result, fail};

impl Stream {
    /// Makes the work queued on `side` from now on wait for the work queued on this stream so far.
    /// Does not block.
    ///
    /// Under [`capture`](Self::capture), this brings `side` into the capture until that ends, and
    /// its work becomes a parallel branch of the graph. Memory is kept in order between branches as
    /// it is between streams, and the capture's end joins them all.
    ///
    /// ```
    /// # use gpu_core::Device;
    /// # use gpu_mem::Buffer;
    /// # let Ok(device) = Device::new(0) else { return Ok(()) };
    /// let (main, side) = (device.new_stream()?, device.new_stream()?);
    /// let (mut left, mut right) = (Buffer::zeroed(4, &main)?, Buffer::zeroed(4, &main)?);
    /// let (graph, ()) = main.capture(|| {
    ///     main.fork(&side)?;
    ///     left.fill(1u32, &main)?;
    ///     right.fill(2u32, &side)?;
    ///     main.join(&side)
    /// })?;
    /// graph.launch(&main)?;
    /// assert_eq!((left.to_host(&main)?, right.to_host(&main)?), (vec![1; 4], vec![2; 4]));
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Capturing` if `side` is part of a capture that this stream is not. Under capture,
    /// `WrongDevice` if `side` is another device's, and the errors that
    /// [`capture`](Self::capture) would give for `side`.
    pub fn fork(&self, side: &Stream) -> Result<()> {
        let is_captured = self.submit(|submission| {
            let Some(capture) = submission.capture() else { return Ok(false) };
            if side.device() != self.device() {
                fail!(
                    WrongDevice,
                    "a capture on {} cannot fork to {}",
                    self.device(),
                    side.device()
                );
            }
            side.check_can_be_captured()?;
            capture.fork(self, side).map(|()| true)
        })?;
        if is_captured {
            return Ok(());
        }
        let end = self.record()?;
        side.submit(|submission| {
            if submission.is_capturing() {
                fail!(
                    Capturing,
                    "a stream that is being captured cannot fork from one that is not"
                );
            }
            submission.wait(&Fence::Event(end))
        })
    }

    /// Makes the work queued on this stream from now on wait for the work queued on `side` so far.
    /// Does not block. [`fork`](Self::fork) has an example.
    ///
    /// # Errors
    /// `Capturing` if one of the two is part of a capture and the other is not.
    pub fn join(&self, side: &Stream) -> Result<()> {
        let is_captured = self.submit(|submission| match submission.capture() {
            Some(capture) if capture.has(side) => capture.fork(side, self).map(|()| true),
            None if !side.timeline().is_capturing() => Ok(false),
            _ => fail!(Capturing, "a capture can join only its own streams, to each other"),
        })?;
        if is_captured { Ok(()) } else { side.fork(self) }
    }

    pub(crate) fn check_can_be_captured(&self) -> Result<()> {
        if !self.origin().is_private() {
            fail!(
                InvalidInput,
                "a stream that other code may use cannot be captured; make one with `Device::new_stream`"
            );
        }
        Ok(())
    }
}
