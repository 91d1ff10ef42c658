//! Each device's current resource, which buffers come from unless the caller names another.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use arc_swap::ArcSwapOption;
use gpu_core::internal::streams::StreamExt;
use gpu_core::internal::support::{get_or_make, lock};
use gpu_core::{Device, Result, Stream};

use crate::per_device::{MAX_DEVICES, entry_of};
use crate::pool::{FirstWrite, allocate_in_capture};
use crate::resource::Tracking;
use crate::{Allocation, MemoryKind, Pool, Resource};

/// The default of CUTLASS's `create_memory_pool`.
const TRACKED_POOL_MAX_SIZE: usize = 16 << 30;

/// One device's default pool, and the resources that replace it.
struct DeviceResources {
    /// Lets the default pool's path skip `current`, which costs atomic operations to read.
    is_replaced: AtomicBool,
    default_pool: OnceLock<Pool>,
    current: ArcSwapOption<Arc<dyn Resource>>,
    choices: Mutex<Choices>,
}

struct Choices {
    base: Option<Choice>,
    /// Oldest first.
    overrides: Vec<Choice>,
    next_id: u64,
    diversions: usize,
}

/// A resource that has been made current.
#[derive(Clone)]
pub(crate) struct Choice {
    /// Tells a device's choices apart. The default pool's is 0.
    pub id: u64,
    pub resource: Arc<dyn Resource>,
    /// The pool, if the resource passes on its blocks as they are.
    pub pool: Option<Pool>,
}

impl Choice {
    pub(crate) fn new(id: u64, resource: impl Resource + 'static) -> Self {
        let any: &dyn Any = &resource;
        let pool = (any.downcast_ref::<Pool>())
            .or_else(|| any.downcast_ref::<&Pool>().copied())
            .or_else(|| any.downcast_ref::<Arc<Pool>>().map(Arc::as_ref))
            .or_else(|| any.downcast_ref::<Tracking<Pool>>().map(Tracking::upstream));
        Self { id, pool: pool.cloned(), resource: Arc::new(resource) }
    }
}

impl Choices {
    fn number(&mut self, resource: impl Resource + 'static) -> Choice {
        self.next_id += 1;
        Choice::new(self.next_id, resource)
    }

    fn newest(&self) -> Option<&Choice> {
        self.overrides.last().or(self.base.as_ref())
    }
}

static DEVICES: [DeviceResources; MAX_DEVICES] = [const {
    DeviceResources {
        is_replaced: AtomicBool::new(false),
        default_pool: OnceLock::new(),
        current: ArcSwapOption::const_empty(),
        choices: Mutex::new(Choices {
            base: None,
            overrides: Vec::new(),
            next_id: 0,
            diversions: 0,
        }),
    }
}; _];

impl DeviceResources {
    /// Applies `change`. What it returns is dropped outside the lock, since that may block.
    fn change<T>(&self, change: impl FnOnce(&mut Choices) -> T) -> T {
        let mut choices = lock(&self.choices);
        let result = change(&mut choices);
        let mut current = choices.newest().map(|choice| choice.resource.clone());
        if choices.diversions > 0 {
            current = Some(Arc::new(Diverting(current)));
        }
        let is_replaced = current.is_some();
        let _previous = self.current.swap(current.map(Arc::new));
        self.is_replaced.store(is_replaced, Ordering::Release);
        drop(choices);
        result
    }
}

/// While this lives, each request to the device's current resource is first offered to a
/// `GraphMemory`'s capture. So no allocation pays for that check at other times.
pub(crate) struct Diversion(&'static DeviceResources);

/// The current resource during a [`Diversion`]. It wraps the real one, or `None` for the default
/// pool.
struct Diverting(Option<Arc<dyn Resource>>);

impl Diversion {
    pub(crate) fn begin(device: &Device) -> Result<Self> {
        let resources = entry_of(&DEVICES, device)?;
        resources.change(|choices| choices.diversions += 1);
        Ok(Self(resources))
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        self.0.change(|choices| choices.diversions -= 1);
    }
}

// SAFETY: a capture gives a block of that size and of the current resource's kind, which is checked.
unsafe impl Resource for Diverting {
    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        let diverted = allocate_in_capture(bytes, FirstWrite::Unknown, stream).transpose()?;
        match (diverted, &self.0) {
            (Some(block), _) if block.kind() == self.kind() => Ok(block),
            (_, Some(resource)) => resource.allocate(bytes, stream),
            (_, None) => default_pool(&stream.device())?.allocate(bytes, stream),
        }
    }

    fn kind(&self) -> MemoryKind {
        self.0.as_ref().map_or(MemoryKind::Device, Resource::kind)
    }
}

/// The current resource that the user chose, whether or not a [`Diversion`] wraps it.
pub(crate) fn current_choice(device: &Device) -> Result<Choice> {
    let chosen = lock(&entry_of(&DEVICES, device)?.choices).newest().cloned();
    chosen.map_or_else(|| Ok(Choice::new(0, default_pool(device)?)), Ok)
}

/// The pool that a device's buffers come from until another resource is set.
///
/// It is made on first use, with the default settings, and is never dropped.
///
/// ```
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let _buffer = gpu_mem::Buffer::<u8>::zeroed(4096, &stream)?;
/// assert_eq!(gpu_mem::default_pool(&device)?.live_bytes(), 4096);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[inline]
pub fn default_pool(device: &Device) -> Result<&'static Pool> {
    get_or_make(&entry_of(&DEVICES, device)?.default_pool, || Pool::new(device))
}

/// The resource that new buffers on `device` come from.
///
/// That is the newest live [override](override_resource), or else the resource that was last
/// [set](set_current_resource), or else the [default pool](default_pool).
#[doc(alias = "get_current_device_resource", alias = "get_memory_pool")]
pub fn current_resource(device: &Device) -> Result<Arc<dyn Resource>> {
    match entry_of(&DEVICES, device)?.current.load_full() {
        Some(resource) => Ok(Arc::clone(&resource)),
        None => Ok(Arc::new(default_pool(device)?.clone())),
    }
}

/// Makes new buffers on `device` come from `resource`, on every thread.
///
/// A live [override](override_resource) still comes first. Existing buffers are freed to the
/// resource that they came from.
///
/// ```
/// use gpu_mem::{Buffer, Pool};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let pool = Pool::builder(&device).max_size(1 << 30).build()?;
/// gpu_mem::set_current_resource(&device, pool.clone())?;
/// let _buffer = Buffer::<u8>::zeroed(4096, &stream)?;
/// assert_eq!(pool.live_bytes(), 4096);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[doc(alias = "set_current_device_resource", alias = "set_per_device_resource")]
pub fn set_current_resource(device: &Device, resource: impl Resource + 'static) -> Result<()> {
    entry_of(&DEVICES, device)?.change(|choices| {
        let choice = choices.number(resource);
        choices.base.replace(choice)
    });
    Ok(())
}

/// Makes buffers on `device` come from `resource`, on every thread, until the guard is dropped.
///
/// The newest override that is still alive applies, so guards may be dropped in any order.
///
/// ```
/// use gpu_mem::{Buffer, Pool};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let pool = Pool::new(&device)?;
/// let guard = gpu_mem::override_resource(&device, pool.clone())?;
/// let _inside = Buffer::<u8>::zeroed(1024, &stream)?;
/// drop(guard);
/// let _outside = Buffer::<u8>::zeroed(4096, &stream)?;
/// assert_eq!(pool.live_bytes(), 1024);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
pub fn override_resource(
    device: &Device,
    resource: impl Resource + 'static,
) -> Result<ResourceOverride> {
    let id = entry_of(&DEVICES, device)?.change(|choices| {
        let choice = choices.number(resource);
        choices.overrides.push(choice);
        choices.next_id
    });
    Ok(ResourceOverride { device: *device, id })
}

/// The guard from [`override_resource`], which ends the override when it is dropped.
#[derive(Debug)]
#[must_use = "the previous resource is restored when this is dropped"]
pub struct ResourceOverride {
    device: Device,
    id: u64,
}

impl Drop for ResourceOverride {
    fn drop(&mut self) {
        if let Ok(resources) = entry_of(&DEVICES, &self.device) {
            resources
                .change(|choices| choices.overrides.extract_if(.., |it| it.id == self.id).next());
        }
    }
}

/// Makes a new pool with [`Tracking`] the current resource of `device`. It starts empty, and may
/// grow to 16 GiB.
///
/// For other sizes, see [`PoolBuilder::install_tracked`](crate::PoolBuilder::install_tracked).
///
/// ```
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let tracked = gpu_mem::install_tracked_pool(&device)?;
/// let buffer = gpu_mem::Buffer::<f32>::zeroed(10, &stream)?;
/// assert_eq!(tracked.live_bytes(), 40);
/// drop(buffer);
/// assert_eq!(tracked.leak_report(), None);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[doc(alias = "create_memory_pool", alias = "PoolMemoryManager")]
pub fn install_tracked_pool(device: &Device) -> Result<Tracking<Pool>> {
    Pool::builder(device).max_size(TRACKED_POOL_MAX_SIZE).install_tracked()
}

impl crate::PoolBuilder {
    /// Makes the pool, wraps it in [`Tracking`], and sets that as its device's current resource.
    pub fn install_tracked(self) -> Result<Tracking<Pool>> {
        let tracked = Tracking::new(self.build()?);
        set_current_resource(&tracked.upstream().device(), tracked.clone())?;
        Ok(tracked)
    }
}

/// Allocates untyped bytes from the [current resource](current_resource) of `stream`'s device.
///
/// [`Allocation`] has an example.
///
/// # Errors
/// `OutOfMemory`; `Overflow` if the aligned size does not fit.
#[inline]
#[track_caller]
#[doc(alias = "device_mem_alloc")]
pub fn allocate(bytes: usize, stream: &Stream) -> Result<Allocation> {
    let device = stream.device();
    if let Some(resources) = DEVICES.get(device.ordinal())
        && !resources.is_replaced.load(Ordering::Acquire)
        && let Some(pool) = resources.default_pool.get()
        && let Some(block) = pool.try_allocate(bytes, stream.index())
    {
        return Ok(Allocation::pooled(block));
    }
    let mut allocation = None;
    allocate_elsewhere(bytes, stream, &mut allocation)?;
    Ok(allocation.unwrap_or_else(|| Allocation::empty(&device)))
}

/// Its result goes through `out` so that the path above keeps its own in registers.
#[inline(never)]
#[track_caller]
fn allocate_elsewhere(bytes: usize, stream: &Stream, out: &mut Option<Allocation>) -> Result<()> {
    let device = stream.device();
    *out = match &*entry_of(&DEVICES, &device)?.current.load() {
        _ if bytes == 0 => None,
        Some(resource) => Some(resource.allocate(bytes, stream)?),
        None => Some(default_pool(&device)?.allocate(bytes, stream)?),
    };
    Ok(())
}
