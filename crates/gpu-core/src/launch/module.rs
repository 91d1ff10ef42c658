//! Device code, loaded on one device.

use std::ffi::{CStr, CString, c_void};
use std::fmt;
use std::sync::Arc;

use super::image;
use crate::driver::api;
use crate::driver::types::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, Handle};
use crate::error::report;
use crate::guard::RelaxedCapture;
use crate::idle::retry_with_idle_memory;
use crate::order::{Access, Fence, SubmissionExt, Tracker};
use crate::{Device, Error, ErrorKind, Result, Submission};

/// Device code that is loaded on one device, from a cubin, a fatbin or PTX.
///
/// To start from CUDA C++ source, use the crate gpu-jit.
///
/// ```
/// use gpu_core::{ErrorKind, Module};
///
/// let ptx = "
///     .version 7.0
///     .target sm_50
///     .address_size 64
///     .visible .entry nothing() { ret; }";
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// let module = Module::load(&device, ptx)?;
/// assert_eq!(module.kernel("nothing")?.name(), "nothing");
/// assert_eq!(module.kernel("other").unwrap_err().kind(), ErrorKind::NotFound);
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// Its clones, kernels and globals keep it loaded, as do graphs that launch its kernels. Dropping
/// the last of them blocks until its launches are done, and the driver may wait for the whole
/// device. So keep a module for as long as you may need it.
#[derive(Clone)]
pub struct Module(Arc<Inner>);

struct Inner {
    device: Device,
    handle: Handle,
    /// Orders uses of its globals: a launch counts as a read, and an access through `Global` as a
    /// write.
    tracker: Tracker,
}

impl Module {
    /// Loads a cubin, a fatbin, or PTX text, which the driver compiles.
    /// The driver may block until the device is idle.
    ///
    /// The image is trusted, as an executable is: only its outer headers are checked.
    ///
    /// # Errors
    /// [`InvalidData`](ErrorKind::InvalidData) for a truncated image; the driver's error, with its
    /// log, for wrong PTX or a cubin of another architecture.
    pub fn load(device: &Device, image: impl AsRef<[u8]>) -> Result<Self> {
        let image = image::checked_copy(image.as_ref())?;
        retry_with_idle_memory(device, None, 0, || Self::load_checked(device, &image))
    }

    fn load_checked(device: &Device, image: &[u64]) -> Result<Self> {
        let _relaxed = RelaxedCapture::enter(device)?;
        let mut log = [0u8; 8192];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void];
        let (mut handle, image) = (Handle::NULL, image.as_ptr().cast());
        // SAFETY: the image is whole and ends in NUL; the log is as large as the driver is told.
        unsafe {
            api::cuModuleLoadDataEx(
                &mut handle,
                image,
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        }
        .map_err(|failure| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            let log = if log.is_empty() { String::new() } else { format!(" ({})", log.trim()) };
            failure.context(format!("loading a module on {device}, {}{log}", device.arch()))
        })?;
        Ok(Self(Arc::new(Inner { device: *device, handle, tracker: Tracker::new() })))
    }

    /// The device that it is loaded on.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The `CUmodule`, valid while this module lives. Do not unload it.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle.0
    }

    pub(super) fn handle(&self) -> Handle {
        self.0.handle
    }

    #[inline]
    pub(super) fn declare<'a>(
        &'a self,
        submission: &mut Submission<'a>,
        access: Access,
    ) -> Result<()> {
        submission.declare(&self.0.tracker, || None, 0..1, access)
    }
}

pub(super) fn symbol_name(name: &str) -> Result<CString> {
    CString::new(name)
        .map_err(|_| Error::new(ErrorKind::InvalidInput, format!("{name:?} contains a NUL")))
}

impl Drop for Inner {
    fn drop(&mut self) {
        let (device, handle) = (self.device, self.handle);
        std::mem::take(&mut self.tracker).retire(move |launches| {
            let unloaded = RelaxedCapture::enter(&device).and_then(|_relaxed| {
                launches.iter().try_for_each(Fence::synchronize)?;
                // SAFETY: no kernel, graph or queued work refers to the module any more.
                Ok(unsafe { api::cuModuleUnload(handle) }?)
            });
            report("unloading a module", unloaded);
        });
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").field("device", &self.device()).finish_non_exhaustive()
    }
}
