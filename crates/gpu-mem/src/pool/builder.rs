//! A pool's settings.

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use gpu_core::internal::idle;
use gpu_core::{Capability, Device, ErrorKind, Result, fail};

use super::arena::ArenaTable;
use super::backing::{Backing, Chunks, Pages};
use super::central::Central;
use super::class::Class;
use super::heap::UNIT;
use super::{Handles, Pool, Shared};
use crate::resource::Plain;
use crate::{MemoryKind, Resource, align_size};

/// Just under 1 TiB, which keeps the number of blocks within a `u32`.
pub(super) const LARGEST_POOL: usize = (1 << 40) - (1 << 30);

/// The settings for a new [`Pool`], from [`Pool::builder`].
///
/// ```
/// use gpu_mem::Pool;
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// let pool = Pool::builder(&device).initial_size(8 << 20).max_size(1 << 30).build()?;
/// assert_eq!((pool.pool_size(), pool.max_size()), (8 << 20, Some(1 << 30)));
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[must_use]
pub struct PoolBuilder {
    device: Device,
    initial_size: usize,
    max_size: Option<usize>,
    wait_threshold: Option<usize>,
    upstream: Option<Box<dyn Resource>>,
    gives_back: bool,
}

impl Pool {
    /// Starts setting up a pool. By default it begins empty, and grows until the device is full.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder {
            device: *device,
            initial_size: 0,
            max_size: None,
            wait_threshold: None,
            upstream: None,
            gives_back: true,
        }
    }
}

impl PoolBuilder {
    /// Sets how many bytes the pool takes at least when it is built. It keeps them even when the
    /// device is full.
    ///
    /// [`Pool::trim`] can take it below that size. So can dropping a
    /// [`GrowableBuffer`](crate::GrowableBuffer) or a [`GraphMemory`](crate::GraphMemory)'s graph,
    /// since their pages replace free ones of the pool.
    #[doc(alias = "initial_pool_size", alias = "init_pool_size")]
    pub fn initial_size(self, bytes: usize) -> Self {
        Self { initial_size: bytes, ..self }
    }

    /// Keeps [`Pool::pool_size`] within this many bytes.
    ///
    /// The driver maps whole pages, so the pool may take up to one page (2 MiB) more of the device.
    /// No pool grows past 1023 GiB.
    #[doc(alias = "maximum_pool_size", alias = "max_pool_size")]
    pub fn max_size(self, bytes: usize) -> Self {
        Self { max_size: Some(bytes), ..self }
    }

    /// Sets the size past which the pool makes streams wait for each other's memory rather than
    /// grow.
    ///
    /// Past it, a stream takes memory that was freed on another stream and is still in use there,
    /// and waits on the device for that work.
    ///
    /// Without it, independent streams each get memory of their own, and run at the same time,
    /// until the pool cannot grow. With 0, the pool grows only when no freed memory would do.
    ///
    /// ```
    /// use gpu_mem::{Buffer, Pool};
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// let pool = Pool::builder(&device).wait_threshold(0).build()?;
    /// let _scope = gpu_mem::override_resource(&device, pool.clone())?;
    /// for stream in [device.new_stream()?, device.new_stream()?] {
    ///     drop(Buffer::<u8>::zeroed(16 << 20, &stream)?);
    /// }
    /// assert_eq!(pool.pool_size(), 16 << 20);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    pub fn wait_threshold(self, bytes: usize) -> Self {
        Self { wait_threshold: Some(bytes), ..self }
    }

    /// For a pool whose freed blocks a graph may still use: nothing goes back before it is dropped.
    #[cfg(feature = "capi")]
    pub(crate) fn never_gives_back(self) -> Self {
        Self { gives_back: false, ..self }
    }

    /// Makes the pool take its memory in chunks from `upstream`, such as pinned or managed memory.
    ///
    /// By default it maps the device's pages itself. With an upstream, growing blocks until the
    /// chunk is ready, and no block spans two chunks.
    ///
    /// `upstream` is called under the pool's lock, so it must not use a pool that may call this
    /// one. Put [`Retrying`](crate::resource::Retrying) around the pool, not here.
    ///
    /// ```
    /// use gpu_mem::resource::Managed;
    /// use gpu_mem::{MemoryKind, Pool, Resource};
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let pool = Pool::builder(&device).upstream(Managed::new()).build()?;
    /// assert_eq!(pool.allocate(1024, &stream)?.kind(), MemoryKind::Managed);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    pub fn upstream(self, upstream: impl Resource + 'static) -> Self {
        Self { upstream: Some(Box::new(upstream)), ..self }
    }

    /// Makes the pool.
    ///
    /// # Errors
    /// `InvalidInput` if the initial size passes the maximum, or `OutOfMemory`.
    pub fn build(self) -> Result<Pool> {
        let Self { device, initial_size, max_size, wait_threshold, upstream, gives_back } = self;
        let initial = align_size(initial_size)?;
        if let Some(max_size) = max_size.filter(|max_size| initial > *max_size) {
            fail!(
                InvalidInput,
                "the initial size, {initial} bytes, passes the maximum, {max_size}"
            );
        }
        let kind = upstream.as_ref().map_or(MemoryKind::Device, |upstream| upstream.kind());
        let capacity = if kind == MemoryKind::Device { device.total_memory() } else { usize::MAX };
        let limit = max_size.unwrap_or(usize::MAX).min(capacity).min(LARGEST_POOL) as u64;
        let is_capped = max_size.is_some_and(|max_size| max_size as u64 == limit);
        let limit = limit / UNIT * UNIT;
        let backing: Box<dyn Backing> = match upstream {
            None if device.supports(Capability::VirtualMemory)? => {
                Box::new(Pages::new(device, limit)?)
            }
            upstream => Box::new(Chunks::new(device, upstream.unwrap_or(Box::new(Plain::new())))?),
        };
        let shared = Arc::new(Shared {
            arenas: ArenaTable::new(),
            offers: Arc::default(),
            central: Mutex::new(Central::new(backing)),
            holder: Default::default(),
            device,
            kind,
            initial_size: 0.into(),
            max_size,
            limit,
            is_capped,
            outside: Default::default(),
            wait_threshold: wait_threshold.map_or(u64::MAX, |bytes| bytes as u64),
            gives_back,
            reserved: 0.into(),
            peak_reserved: 0.into(),
            charges: Default::default(),
        });
        if initial > 0 {
            let fill = || {
                let mut locked = shared.lock()?;
                locked.grow(Class::Large, None, initial as u64, 0).map_err(|error| {
                    match error.kind() {
                        ErrorKind::OutOfMemory => locked.out_of_memory(initial, error),
                        _ => error,
                    }
                })
            };
            fill().or_else(|error| {
                shared.ask_other_pools(None, initial as u64, error).and_then(|()| fill())
            })?;
            shared.initial_size.store(shared.reserved_bytes(), Ordering::Relaxed);
        }
        if gives_back && kind != MemoryKind::Pinned {
            idle::register(&device, Arc::<Shared>::downgrade(&shared));
        }
        Ok(Pool { _handles: Arc::new(Handles(shared.clone())), shared })
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("device", &self.device)
            .field("initial_size", &self.initial_size)
            .field("max_size", &self.max_size)
            .field("wait_threshold", &self.wait_threshold)
            .finish_non_exhaustive()
    }
}
