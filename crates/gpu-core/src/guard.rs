//! Scoped changes to a thread's CUDA state.

use std::marker::PhantomData;

use crate::driver::types::{
    CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_CONTEXT, CUstreamCaptureMode, Handle,
};
use crate::driver::{Failure, api};
use crate::error::report;
use crate::{Device, Result};

/// Makes a device current on this thread until it is dropped.
///
/// Dropping it restores the context that was current before, or the lack of one. You need a guard
/// only around calls into other CUDA libraries; this library's calls do not depend on the current
/// device.
///
/// ```
/// use gpu_core::{Device, DeviceGuard};
///
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// let before = Device::current()?;
/// {
///     let _guard = DeviceGuard::new(&device)?;
///     assert_eq!(Device::current()?, Some(device));
/// }
/// assert_eq!(Device::current()?, before);
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// Drop nested guards in reverse order, as scopes do. A guard cannot move to another thread:
///
/// ```compile_fail,E0277
/// # fn f(device: gpu_core::Device) -> gpu_core::Result<()> {
/// let guard = gpu_core::DeviceGuard::new(&device)?;
/// std::thread::spawn(move || drop(guard));
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "the previous device is restored when the guard is dropped"]
#[doc(alias = "cudaSetDevice", alias = "cuda_set_device_raii")]
pub struct DeviceGuard {
    previous: Handle,
    _not_send: PhantomData<*const ()>,
}

impl DeviceGuard {
    /// Makes `device`'s primary context current.
    pub fn new(device: &Device) -> Result<Self> {
        let (context, previous) = (device.context()?, current_context()?);
        if previous == context {
            return Ok(Self { previous, _not_send: PhantomData });
        }
        Self::switch(previous, context)
    }

    /// Makes `device` current, or gives `None` if it is already. Then nothing is restored, so the
    /// code that follows must not change the context.
    #[inline]
    pub(crate) fn unless_current(device: &Device) -> Result<Option<Self>> {
        let (context, previous) = (device.context()?, current_context()?);
        (previous != context).then(|| Self::switch(previous, context)).transpose()
    }

    /// As [`unless_current`](Self::unless_current), but it also does nothing on a thread with no
    /// context. It is for calls that name `stream` and go through [`or_with_context`].
    #[inline]
    pub(crate) fn unless_implied(device: &Device, stream: Handle) -> Result<Option<Self>> {
        let (context, previous) = (device.context()?, current_context()?);
        // A default stream's handle means the current device's.
        let is_default = [Handle::LEGACY_STREAM, Handle::PER_THREAD_STREAM].contains(&stream);
        let is_implied = previous == context || (previous == Handle::NULL && !is_default);
        (!is_implied).then(|| Self::switch(previous, context)).transpose()
    }

    fn switch(previous: Handle, primary: Handle) -> Result<Self> {
        // SAFETY: it is a primary context, which we never release.
        unsafe { api::cuCtxSetCurrent(primary) }?;
        Ok(Self { previous, _not_send: PhantomData })
    }
}

/// Makes a driver call that names a stream of `device`. If the driver refuses it for lack of a
/// current context, makes `device` current and calls again.
///
/// The current context must be that device's, or none. Recent drivers take the context from the
/// stream, which spares us making one current: that is slow when many threads do it at once.
#[inline]
pub fn or_with_context<T>(
    device: &Device,
    mut call: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    call().or_else(|failure| call_again(device, failure, &mut call))
}

#[cold]
fn call_again<T>(
    device: &Device,
    failure: Failure,
    call: &mut dyn FnMut() -> Result<T, Failure>,
) -> Result<T> {
    if !failure.is(CUDA_ERROR_INVALID_CONTEXT) {
        return Err(failure.into());
    }
    let _current = DeviceGuard::new(device)?;
    Ok(call()?)
}

#[inline]
fn current_context() -> Result<Handle> {
    let mut current = Handle::NULL;
    // SAFETY: the pointer is to a local.
    unsafe { api::cuCtxGetCurrent(&mut current) }?;
    Ok(current)
}

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        // Restore it even if we changed nothing, since code under the guard may have.
        // SAFETY: the context was current on this thread, or is null.
        report("restoring the current context", unsafe { api::cuCtxSetCurrent(self.previous) });
    }
}

/// Makes a device current, and lets this thread allocate and poll without ruining a graph capture
/// that any thread has begun in a stricter mode.
#[derive(Debug)]
pub struct RelaxedCapture {
    _mode: RelaxedMode,
    _current: Option<DeviceGuard>,
}

impl RelaxedCapture {
    /// Makes `device` current and relaxes this thread's capture mode, until the result is dropped.
    pub fn enter(device: &Device) -> Result<Self> {
        let current = DeviceGuard::unless_current(device)?;
        Ok(Self { _mode: RelaxedMode::enter()?, _current: current })
    }
}

/// Relaxes this thread's capture mode as [`RelaxedCapture`] does, and leaves the context alone.
#[derive(Debug)]
pub(crate) struct RelaxedMode {
    previous_mode: CUstreamCaptureMode,
}

impl RelaxedMode {
    pub(crate) fn enter() -> Result<Self> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        Ok(Self { previous_mode: mode })
    }
}

impl Drop for RelaxedMode {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a mode that the driver gave us.
        let restored = unsafe { api::cuThreadExchangeStreamCaptureMode(&mut self.previous_mode) };
        report("restoring the capture mode", restored);
    }
}
