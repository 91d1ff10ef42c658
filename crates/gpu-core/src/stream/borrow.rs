//! Wrapping other libraries' streams as `Stream`s.

use std::sync::{Arc, Mutex, Weak};

use super::{Inner, Origin, RawStream, Stream, StreamOwner};
use crate::driver::api;
use crate::driver::types::Handle;
use crate::error::lock;
use crate::{Device, DeviceGuard, Result, fail};

impl Stream {
    /// Wraps another library's `CUstream`, without owning it. Null means the legacy default stream.
    ///
    /// Keep the result, and do not borrow for each call: gpu-mem's pool caches memory for each
    /// borrow separately. When its last clone is dropped, an event marks the end of the work queued
    /// so far, and the handle is never touched again. Buffers may outlive both the borrow and the
    /// stream.
    ///
    /// ```
    /// # use gpu_core::Stream;
    /// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
    /// # let owner = device.new_stream()?;
    /// # let raw = owner.as_raw();
    /// // SAFETY: the library that owns `raw` keeps it alive, and does not capture it.
    /// let stream = unsafe { Stream::borrow_raw(&device, raw) }?;
    /// assert_eq!(stream.as_raw(), raw);
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    ///
    /// # Safety
    /// - `raw` is a stream, and is not destroyed while the result or a clone of it lives.
    /// - If its owner captures it, the memory and kernels that you use on it meanwhile outlive that
    ///   graph's launches, and you order those launches with their other uses.
    /// - The same holds for whatever its owner queues during a [`capture`](Self::capture) of yours.
    ///
    /// # Errors
    /// [`WrongDevice`](crate::ErrorKind::WrongDevice) unless it is of `device`'s primary context.
    pub unsafe fn borrow_raw(device: &Device, raw: RawStream) -> Result<Self> {
        // SAFETY: the caller keeps `raw` alive as long as the result, and answers for captures of
        // it.
        unsafe { Self::borrow(device, Handle(raw), Origin::Borrowed { _owner: None }) }
    }

    /// # Safety
    /// As for [`borrow_raw`](Self::borrow_raw).
    pub(crate) unsafe fn borrow(device: &Device, handle: Handle, origin: Origin) -> Result<Self> {
        if handle == Handle::NULL || handle == Handle::LEGACY_STREAM {
            return device.legacy_stream();
        }
        if handle == Handle::PER_THREAD_STREAM {
            return Ok(Stream::clone(&*device.per_thread_stream()?));
        }
        let _current = DeviceGuard::new(device)?;
        let mut context = Handle::NULL;
        // SAFETY: the caller keeps the stream alive, and the pointer is to a local.
        unsafe { api::cuStreamGetCtx(handle, &mut context) }?;
        if context != device.context()? {
            fail!(WrongDevice, "stream {:?} is not of {device}'s primary context", handle.0);
        }
        Self::wrap(*device, handle, origin)
    }
}

/// As [`Stream::borrow_raw`], but it returns an earlier borrow of `raw` if one is still alive. It
/// is for code that meets the same handles again and again. While the stream's owner captures it,
/// using our memory on it is an error.
///
/// # Safety
/// `raw` is a stream, and is not destroyed while the result or a clone of it lives.
pub unsafe fn borrow_shared(
    device: &Device,
    raw: RawStream,
    owner: impl FnOnce() -> StreamOwner,
) -> Result<Stream> {
    static BORROWS: Mutex<Vec<(usize, Weak<Inner>)>> = Mutex::new(Vec::new());
    let alive = {
        let mut borrows = lock(&BORROWS);
        borrows.retain(|(_, borrow)| borrow.strong_count() > 0);
        borrows.iter().filter(|(handle, _)| *handle == raw as usize).find_map(|it| it.1.upgrade())
    };
    if let Some(inner) = alive.filter(|inner| inner.device == *device) {
        return Ok(Stream(inner));
    }
    let origin = Origin::Borrowed { _owner: Some(owner()) };
    // SAFETY: the caller keeps `raw` alive as long as the result. An origin with an owner refuses
    // use under capture, so the conditions about captures do not arise.
    let stream = unsafe { Stream::borrow(device, Handle(raw), origin) }?;
    if matches!(stream.origin(), Origin::Borrowed { .. }) {
        lock(&BORROWS).push((raw as usize, Arc::downgrade(&stream.0)));
    }
    Ok(stream)
}
