//! The settings of the pinned ring, and the choice between it and the driver's own copy.

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use gpu_core::internal::driver::api;
use gpu_core::internal::driver::types::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
use gpu_core::internal::host_copy::refuse_capture;
use gpu_core::internal::order::{Access, SubmissionExt};
use gpu_core::internal::support::lock;
use gpu_core::{
    Capability, Device, DeviceCopy, DeviceGuard, DevicePtr, Result, Stream, Submission, fail,
};

use super::ring::Ring;
use super::stores::OVERFLOWS_A_CORE;
use crate::Slice;
use crate::per_device::PerDevice;

const DEFAULT_MEMORY: usize = 64 << 20;
const DEFAULT_THREADS: usize = 16;
// Smaller chunks would never be filled through the cache.
const _: () = assert!(DEFAULT_MEMORY / (2 * DEFAULT_THREADS) >= OVERFLOWS_A_CORE);
const MAX_THREADS: usize = 64;
/// The bus idles for some microseconds between chunks, which at this size no longer matters.
pub(super) const LARGEST_CHUNK: usize = 4 << 20;
const SMALLEST_CHUNK: usize = 64 << 10;
/// Below this, waking threads costs more than they save.
const SMALLEST_STAGED_COPY: usize = 4 << 20;
/// The same for bytes that have to be gathered or read first, which the driver cannot do.
pub(super) const SMALLEST_FILLED_COPY: usize = 1 << 20;

/// How large copies of pageable memory and of files are staged on one device.
///
/// They pass through a ring of pinned chunks, two for each thread. The ring and its threads are
/// made by the first such copy and then kept. Copies that run at once share it chunk by chunk, so a
/// short one does not wait for the end of a long one. It does wait for a chunk, and so for a file
/// system that has stalled.
///
/// ```
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// gpu_mem::Staging::new().threads(4).max_memory(8 << 20).install(&device)?;
/// // A copy may be much larger than the ring.
/// let large = vec![7u8; 20 << 20];
/// assert!(gpu_mem::to_device(&large, &stream)?.to_host(&stream)? == large);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Staging {
    threads: usize,
    max_memory: usize,
}

struct Installed {
    settings: Staging,
    ring: Option<Arc<Ring>>,
}

impl Installed {
    fn lacks_ring(&self) -> bool {
        self.ring.is_none() && self.settings.threads > 0
    }
}

static INSTALLED: PerDevice<Mutex<Installed>> = PerDevice::new();

fn installed_on(device: &Device) -> Result<&'static Mutex<Installed>> {
    INSTALLED
        .get_or_make(device, || Ok(Mutex::new(Installed { settings: Staging::new(), ring: None })))
}

impl Staging {
    /// The defaults: a thread per core up to 16, and at most 64 MiB.
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { threads: cores.min(DEFAULT_THREADS), max_memory: DEFAULT_MEMORY }
    }

    /// The most threads that one copy uses, the caller's included, up to 64.
    /// With 0 there is no ring, and the driver copies from pageable memory.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The most pinned bytes that the ring takes. It needs 128 KiB for each thread, and has no use
    /// for more than 8 MiB.
    pub fn max_memory(self, bytes: usize) -> Self {
        Self { max_memory: bytes, ..self }
    }

    /// Applies them to `device`, and frees its ring if it has one, which may block.
    ///
    /// # Errors
    /// `InvalidInput` for more than 64 threads, or too little memory for one.
    pub fn install(self, device: &Device) -> Result<()> {
        let Self { threads, max_memory } = self;
        if threads > MAX_THREADS {
            fail!(InvalidInput, "staging takes at most {MAX_THREADS} threads, not {threads}");
        }
        if threads > 0 && max_memory < 2 * SMALLEST_CHUNK {
            fail!(
                InvalidInput,
                "staging needs {} bytes or more, not {max_memory}",
                2 * SMALLEST_CHUNK
            );
        }
        let _old = std::mem::replace(
            &mut *lock(installed_on(device)?),
            Installed { settings: self, ring: None },
        );
        Ok(())
    }
}

impl Default for Staging {
    fn default() -> Self {
        Self::new()
    }
}

/// The ring for elements of `element_size` bytes, unless staging is off or they do not fit a chunk.
pub(super) fn ring(device: &Device, element_size: usize) -> Result<Option<Arc<Ring>>> {
    let mut installed = lock(installed_on(device)?);
    if installed.lacks_ring() {
        let Staging { threads, max_memory } = installed.settings;
        let threads = threads.min(max_memory / (2 * SMALLEST_CHUNK));
        let chunk = max_memory / (2 * threads) / SMALLEST_CHUNK * SMALLEST_CHUNK;
        let ring = Ring::new(device, threads, chunk.min(LARGEST_CHUNK))?;
        installed.ring = Some(Arc::new(ring));
    }
    Ok(installed.ring.clone().filter(|_| element_size <= SMALLEST_CHUNK))
}

/// A thread that makes the ring while its caller allocates. Dropping this waits for the thread.
#[derive(Debug)]
pub struct RingStart(Option<JoinHandle<()>>);

impl RingStart {
    /// It has a thread only if a read of `bytes` would otherwise have to make the ring.
    pub fn for_read_of(bytes: usize, device: Device) -> Result<Self> {
        let is_needed = bytes >= SMALLEST_FILLED_COPY && lock(installed_on(&device)?).lacks_ring();
        // After a failure here the read tries again, and reports what fails then.
        let start = || thread::Builder::new().spawn(move || drop(ring(&device, 1)));
        Ok(Self(is_needed.then(start).transpose()?))
    }
}

impl Drop for RingStart {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

/// The ring, if it beats the driver at copying these contiguous bytes.
#[inline]
pub(super) fn ring_for_plain_copy(
    device: &Device,
    host: *const u8,
    len: usize,
) -> Result<Option<Arc<Ring>>> {
    if len < SMALLEST_STAGED_COPY { Ok(None) } else { ring_for_large_copy(device, host) }
}

fn ring_for_large_copy(device: &Device, host: *const u8) -> Result<Option<Arc<Ring>>> {
    if device.supports(Capability::CoherentHostMemory)? {
        return Ok(None);
    }
    let _current = DeviceGuard::new(device)?;
    // SAFETY: the answer is a `u32`, and the driver only looks the address up.
    let is_pinned = unsafe {
        api::cuPointerGetAttribute(&mut 0, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, host as u64)
    }
    .is_ok();
    if is_pinned { Ok(None) } else { ring(device, 1) }
}

/// Declares `memory`, waits for the earlier work on it, and calls `copy` while no other work can be
/// queued on it. The stream's device is current there.
pub(super) fn with_idle_memory<'a, T: DeviceCopy>(
    memory: &[Slice<'a, T>],
    access: Access,
    stream: &'a Stream,
    copy: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let declare_all = |submission: &mut Submission<'a>| {
        memory.iter().try_for_each(|slice| declare(*slice, access, submission).map(drop))
    };
    // The long wait comes first, so that it holds up no other thread's use of the memory.
    stream.submit(declare_all)?;
    stream.synchronize()?;
    stream.submit(|submission| {
        declare_all(submission)?;
        stream.synchronize()?;
        copy()?;
        // The stream is idle. This tells later uses on other streams that the copy is over.
        submission.close_and_synchronize()
    })
}

/// Declares the device's side of a copy to or from the host.
pub(super) fn declare<'a, T: DeviceCopy>(
    memory: Slice<'a, T>,
    access: Access,
    submission: &mut Submission<'a>,
) -> Result<DevicePtr> {
    refuse_capture(submission)?;
    submission.check_reach(&memory)?;
    memory.declare(submission, access)
}
