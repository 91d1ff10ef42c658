//! GPUs and their primary contexts.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, Weak};

use crate::driver::types::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    CUDA_ERROR_NO_DEVICE, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, CUdevice_attribute, Handle,
};
use crate::driver::{self, api};
use crate::order::DeviceSync;
use crate::{
    Arch, Attribute, Capability, DeviceGuard, DriverError, Error, ErrorKind, Result, Stream, Uuid,
    fail, stream,
};

/// A handle to one GPU, which is free to copy.
///
/// Naming a device or reading its properties creates no context. The first call that needs one
/// retains the device's primary context, which then lasts until the process ends.
///
/// ```
/// use gpu_core::{Attribute, Device, ErrorKind};
///
/// # if Device::new(0).is_err() { return Ok(()) }
/// let device = Device::new(0)?;
/// println!("{}: {}, {} bytes", device.name(), device.arch(), device.total_memory());
/// assert_eq!(device.attribute(Attribute::WarpSize)?, 32);
/// assert_eq!(Device::new(Device::count()?).unwrap_err().kind(), ErrorKind::NoDevice);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Device(pub(crate) &'static DeviceState);

#[cfg_attr(test, derive(Default))]
pub(crate) struct DeviceState {
    ordinal: usize,
    raw: i32,
    name: String,
    uuid: Uuid,
    compute_capability: (u32, u32),
    total_memory: usize,
    context: OnceLock<Handle>,
    peer_enabled: Box<[AtomicBool]>,
    pub(crate) shared_stream: OnceLock<Stream>,
    pub(crate) legacy_stream: OnceLock<Stream>,
    /// The streams from `new_stream` by their handles, to recognise one that another library wraps.
    pub(crate) created_streams: Mutex<BTreeMap<usize, Weak<stream::Inner>>>,
    pub(crate) spare_events: Mutex<Vec<Handle>>,
    pub(crate) sync: DeviceSync,
}

/// How much memory a device has and how much is free, from [`Device::memory_info`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The bytes that no process has allocated.
    pub free: usize,
    /// All bytes, allocated or not.
    pub total: usize,
}

static STATES: OnceLock<Box<[DeviceState]>> = OnceLock::new();

#[inline]
fn states() -> Result<&'static [DeviceState]> {
    STATES.get().map_or_else(find_devices, |states| Ok(states))
}

#[cold]
fn find_devices() -> Result<&'static [DeviceState]> {
    driver::initialize()?;
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { api::cuDeviceGetCount(&mut count) }?;
    let count = count as usize;
    let found = (0..count).map(|ordinal| describe(ordinal, count)).collect::<Result<_>>()?;
    Ok(STATES.get_or_init(|| found))
}

#[cold]
fn no_such_device(ordinal: usize, count: usize) -> Error {
    Error::new(ErrorKind::NoDevice, format!("no device {ordinal}: this process sees {count}"))
}

fn describe(ordinal: usize, count: usize) -> Result<DeviceState> {
    let (mut raw, mut name, mut uuid, mut total_memory) = (0, [0u8; 256], [0; 16], 0);
    // SAFETY: the pointers are to locals of the sizes given.
    unsafe {
        api::cuDeviceGet(&mut raw, ordinal as i32)?;
        api::cuDeviceGetName(name.as_mut_ptr().cast(), 255, raw)?;
        api::cuDeviceGetUuid(&mut uuid, raw)?;
        api::cuDeviceTotalMem(&mut total_memory, raw)?;
    }
    Ok(DeviceState {
        ordinal,
        raw,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid: Uuid::from_bytes(uuid),
        compute_capability: (
            raw_attribute(raw, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            raw_attribute(raw, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        total_memory,
        context: OnceLock::new(),
        peer_enabled: (0..count).map(|_| AtomicBool::new(false)).collect(),
        shared_stream: OnceLock::new(),
        legacy_stream: OnceLock::new(),
        created_streams: Mutex::default(),
        spare_events: Mutex::default(),
        sync: DeviceSync::default(),
    })
}

#[cfg(test)]
impl Device {
    /// A device that no driver knows, for tests that make no driver call.
    pub(crate) fn imaginary() -> Self {
        Self(Box::leak(Box::default()))
    }
}

fn raw_attribute(device: i32, attribute: CUdevice_attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { api::cuDeviceGetAttribute(&mut value, attribute, device) }?;
    Ok(value.unsigned_abs())
}

impl Device {
    /// The device with this ordinal among those that the process can see.
    ///
    /// # Errors
    /// `NoDriver`, `DriverTooOld`, or `NoDevice` if the process does not see it.
    #[inline]
    pub fn new(ordinal: usize) -> Result<Self> {
        let states = states()?;
        match states.get(ordinal) {
            Some(state) => Ok(Self(state)),
            None => Err(no_such_device(ordinal, states.len())),
        }
    }

    /// The device with this UUID.
    ///
    /// # Errors
    /// `NoDriver`, `DriverTooOld`, or `NoDevice` if the process does not see it.
    pub fn from_uuid(uuid: Uuid) -> Result<Self> {
        match states()?.iter().find(|state| state.uuid == uuid) {
            Some(state) => Ok(Self(state)),
            None => fail!(NoDevice, "this process does not see {uuid}; check CUDA_VISIBLE_DEVICES"),
        }
    }

    /// How many devices the process can see. A driver with none gives 0; no driver is an error.
    pub fn count() -> Result<usize> {
        match states() {
            Err(error)
                if error.details().map(DriverError::code) == Some(CUDA_ERROR_NO_DEVICE.raw()) =>
            {
                Ok(0)
            }
            states => Ok(states?.len()),
        }
    }

    /// Every device that the process can see.
    pub fn all() -> Result<Vec<Self>> {
        (0..Self::count()?).map(Self::new).collect()
    }

    /// The device of this thread's current context, if it has one.
    pub fn current() -> Result<Option<Self>> {
        let states = states()?;
        let (mut context, mut raw) = (Handle::NULL, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            api::cuCtxGetCurrent(&mut context)?;
            if context == Handle::NULL {
                return Ok(None);
            }
            api::cuCtxGetDevice(&mut raw)?;
        }
        Ok(states.iter().find(|state| state.raw == raw).map(Self))
    }

    /// Its index among the devices that this process can see.
    #[inline]
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// Its product name, such as `NVIDIA H100`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its UUID, which unlike its ordinal is the same in every process.
    pub fn uuid(&self) -> Uuid {
        self.0.uuid
    }

    /// Its compute capability, as `(major, minor)`.
    pub fn compute_capability(&self) -> (u32, u32) {
        self.0.compute_capability
    }

    /// The architecture to compile its kernels for. From compute capability 9.0 on, that is the `a`
    /// variant, such as `sm_90a`.
    pub fn arch(&self) -> Arch {
        let (major, minor) = self.compute_capability();
        Arch::for_compute_capability(major, minor)
    }

    /// The size of its memory, in bytes.
    pub fn total_memory(&self) -> usize {
        self.0.total_memory
    }

    /// Asks the driver how much of its memory is free now. What a pool holds does not count as
    /// free.
    #[doc(alias = "cudaMemGetInfo")]
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let _current = DeviceGuard::new(self)?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { api::cuMemGetInfo(&mut free, &mut total) }?;
        Ok(MemoryInfo { free, total })
    }

    /// Reads one of its numeric properties.
    pub fn attribute(&self, attribute: Attribute) -> Result<u32> {
        raw_attribute(self.0.raw, attribute.constant())
    }

    /// Whether it has a feature.
    pub fn supports(&self, capability: Capability) -> Result<bool> {
        Ok(raw_attribute(self.0.raw, capability.constant())? != 0)
    }

    /// The priorities that its streams can have. A lower number runs first.
    pub fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        let _current = DeviceGuard::new(self)?;
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { api::cuCtxGetStreamPriorityRange(&mut least, &mut greatest) }?;
        Ok(greatest..=least)
    }

    /// Whether the hardware lets its kernels reach `peer`'s memory.
    pub fn can_access_peer(&self, peer: &Device) -> Result<bool> {
        let mut can = 1;
        if self != peer {
            // SAFETY: the pointer is to a local.
            unsafe { api::cuDeviceCanAccessPeer(&mut can, self.0.raw, peer.0.raw) }?;
        }
        Ok(can != 0)
    }

    /// Lets its kernels use `peer`'s memory, pooled memory included, from now on.
    ///
    /// # Errors
    /// `Driver` unless it [can access](Self::can_access_peer) `peer`.
    pub fn enable_peer_access(&self, peer: &Device) -> Result<()> {
        if self.has_peer_access(peer) {
            return Ok(());
        }
        let _current = DeviceGuard::new(self)?;
        // SAFETY: both are primary contexts, which we never release.
        match unsafe { api::cuCtxEnablePeerAccess(peer.context()?, 0) } {
            Err(failure) if !failure.is(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {
                return Err(failure.context(format!("letting {self} access {peer}")));
            }
            _ => self.0.peer_enabled[peer.ordinal()].store(true, Ordering::Release),
        }
        Ok(())
    }

    /// Whether `peer` is this device, or was given to [`enable_peer_access`](Self::enable_peer_access).
    pub fn has_peer_access(&self, peer: &Device) -> bool {
        self == peer || self.0.peer_enabled[peer.ordinal()].load(Ordering::Acquire)
    }

    /// Blocks until all of this process's work on the device is done.
    ///
    /// # Errors
    /// [`Capturing`](crate::ErrorKind::Capturing) during [`Stream::capture`] on any of the
    /// device's streams, since the driver would abandon that capture.
    pub fn synchronize(&self) -> Result<()> {
        self.0.sync.synchronize(self)
    }

    /// Its primary context, a `CUcontext`. Do not destroy or reset it.
    pub fn raw_context(&self) -> Result<*mut std::ffi::c_void> {
        Ok(self.context()?.0)
    }

    #[inline]
    pub(crate) fn context(&self) -> Result<Handle> {
        self.0.context.get().map_or_else(|| self.retain_context(), |context| Ok(*context))
    }

    #[cold]
    fn retain_context(&self) -> Result<Handle> {
        let mut context = Handle::NULL;
        // SAFETY: the pointer is to a local. Racing threads retain the same context twice.
        unsafe { api::cuDevicePrimaryCtxRetain(&mut context, self.0.raw) }
            .map_err(|failure| failure.context(format!("opening {self}")))?;
        Ok(*self.0.context.get_or_init(|| context))
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.ordinal().hash(state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {}", self.ordinal())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.ordinal()).field(&self.name()).finish()
    }
}
