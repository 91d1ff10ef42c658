//! Copies that do not block, to and from pinned host memory.

use std::fmt;
use std::future::{Future, IntoFuture};
use std::ops::RangeBounds;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use gpu_core::internal::driver::api;
use gpu_core::internal::driver::types::Handle;
use gpu_core::internal::host_copy;
use gpu_core::internal::order::{Access, Fence, SubmissionExt};
use gpu_core::{DeviceCopy, Error, EventFuture, Result, Stream};

use crate::{HostData, PinnedBuffer, Slice, SliceMut};

/// A copy in progress, which owns its [`PinnedBuffer`].
///
/// [`wait`](Self::wait) or `.await` gives the buffer back. Dropping the transfer does not block:
/// the copy goes on, and the buffer returns to its pool afterwards. [`PinnedBuffer`] has an example.
pub struct Transfer<T> {
    /// `None` only while it is being given back.
    buffer: Option<PinnedBuffer<T>>,
    end: Fence,
}

/// A copy that could not start. It gives the [`PinnedBuffer`] back, and `?` makes it an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct TransferError<T> {
    error: Error,
    buffer: Box<PinnedBuffer<T>>,
}

impl<T: DeviceCopy> Transfer<T> {
    /// Copies between `on_device` and `range` of `buffer`. `access` is what happens to `on_device`,
    /// which the caller has borrowed accordingly.
    pub(crate) fn start(
        on_device: Slice<'_, T>,
        access: Access,
        buffer: PinnedBuffer<T>,
        range: impl RangeBounds<usize>,
        stream: &Stream,
    ) -> Result<Self, TransferError<T>> {
        let queued = Slice::<T>::whole(&buffer.allocation).part(range).and_then(|host| {
            on_device.check_same_len(host.len())?;
            match host.is_empty() {
                true => Ok(Fence::Done),
                false => queue(on_device, access, host.ptr().address(), stream),
            }
        });
        match queued {
            Ok(end) => Ok(Self { buffer: Some(buffer), end }),
            Err(error) => Err(TransferError { error, buffer: Box::new(buffer) }),
        }
    }

    /// Whether the copy is done. Does not block.
    pub fn is_done(&self) -> Result<bool> {
        self.end.is_done()
    }

    /// Blocks until the copy is done, and gives the buffer back.
    ///
    /// # Errors
    /// `InvalidData` if the bits of an element are not a `T`, as with a `bool` of 2.
    pub fn wait(mut self) -> Result<PinnedBuffer<T>> {
        self.finish()
    }

    fn finish(&mut self) -> Result<PinnedBuffer<T>> {
        self.end.synchronize()?;
        let Some(buffer) = self.buffer.take() else {
            gpu_core::fail!(InvalidInput, "the transfer has given its buffer back already");
        };
        // SAFETY: the copy is done, `Bits` has the layout of `T`, and any bytes are valid `Bits`.
        let bits = unsafe { std::slice::from_raw_parts(buffer.start().cast(), buffer.count()) };
        host_copy::check_bits::<T>(bits).map(|()| buffer)
    }
}

/// Queues an upload of a pinned copy of `host`, which goes back to its pool afterwards.
pub(crate) fn from_host_nonblocking<T: DeviceCopy>(
    to: SliceMut<'_, T>,
    host: &(impl HostData<Element = T> + ?Sized),
    stream: &Stream,
) -> Result<()> {
    to.shared.check_same_len(host.host_view().len())?;
    let copy = PinnedBuffer::from_host(host, &stream.device())?;
    Ok(Transfer::start(to.shared, Access::Write, copy, .., stream).map(drop)?)
}

/// Queues the copy and gives its end. After an error, nothing is queued.
fn queue<T: DeviceCopy>(
    on_device: Slice<'_, T>,
    access: Access,
    host: u64,
    stream: &Stream,
) -> Result<Fence> {
    stream.submit(|submission| {
        let device = super::staging::declare(on_device, access, submission)?.address();
        let (to, from) = if access == Access::Write { (device, host) } else { (host, device) };
        // SAFETY: the device side is declared; the transfer holds the host side until the end.
        unsafe {
            api::cuMemcpyAsync(to, from, on_device.size_in_bytes(), Handle(stream.as_raw()))
        }?;
        Ok(submission
            .close_and_record(false)
            .map_or_else(|_| Fence::whole(stream.device()), Fence::Event))
    })
}

impl<T> Drop for Transfer<T> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            buffer.allocation.release_after(vec![self.end.clone()]);
        }
    }
}

/// Gives a [`Transfer`]'s buffer back once the copy is done, on any executor.
#[must_use = "futures do nothing unless awaited"]
pub struct TransferFuture<T> {
    transfer: Transfer<T>,
    end: Option<EventFuture>,
}

impl<T> Unpin for TransferFuture<T> {}

impl<T: DeviceCopy> IntoFuture for Transfer<T> {
    type Output = Result<PinnedBuffer<T>>;
    type IntoFuture = TransferFuture<T>;

    fn into_future(self) -> TransferFuture<T> {
        let end =
            if let Fence::Event(event) = &self.end { Some(event.into_future()) } else { None };
        TransferFuture { transfer: self, end }
    }
}

impl<T: DeviceCopy> Future for TransferFuture<T> {
    type Output = Result<PinnedBuffer<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(end) = &mut self.end {
            ready!(Pin::new(end).poll(context))?;
        }
        Poll::Ready(self.transfer.finish())
    }
}

impl<T> TransferError<T> {
    /// Why the copy did not start, and the buffer, untouched.
    pub fn into_parts(self) -> (Error, PinnedBuffer<T>) {
        (self.error, *self.buffer)
    }
}

impl<T> From<TransferError<T>> for Error {
    fn from(refused: TransferError<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Debug for TransferError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for TransferFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferFuture").finish_non_exhaustive()
    }
}
