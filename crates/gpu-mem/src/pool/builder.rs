//! A pool's settings.

use std::fmt;
use std::sync::{Arc, Mutex};

use gpu_core::{Capability, Device, ErrorKind, Result, fail};

use super::arena::ArenaTable;
use super::backing::{Backing, Chunks, Pages};
use super::central::Central;
use super::heap::UNIT;
use super::{Handles, Pool, Shared};
use crate::resource::Plain;
use crate::{MemoryKind, Resource, align_size};

/// Just under 1 TiB, which keeps the number of blocks within a `u32`.
const LARGEST_POOL: usize = (1 << 40) - (1 << 30);

/// Sets up a [`Pool`].
#[must_use]
pub struct PoolBuilder {
    device: Device,
    initial_size: usize,
    max_size: Option<usize>,
    upstream: Option<Box<dyn Resource>>,
}

impl Pool {
    /// Starts from the defaults: empty, and free to grow until the device is full.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder { device: *device, initial_size: 0, max_size: None, upstream: None }
    }
}

impl PoolBuilder {
    /// Reserves at least this many bytes at once.
    #[doc(alias = "initial_pool_size", alias = "init_pool_size")]
    pub fn initial_size(self, bytes: usize) -> Self {
        Self { initial_size: bytes, ..self }
    }

    /// Keeps [`Pool::pool_size`] within this many bytes. The driver maps whole pages, so it may
    /// take up to one page (2 MiB) more. No pool passes 1023 GiB.
    #[doc(alias = "maximum_pool_size", alias = "max_pool_size")]
    pub fn max_size(self, bytes: usize) -> Self {
        Self { max_size: Some(bytes), ..self }
    }

    /// Grows by chunks from `upstream`, such as pinned or managed memory, instead of mapping
    /// pages. Growing blocks until the chunk is ready, and no block spans two chunks.
    ///
    /// It is called under the pool's lock, so it must not use a pool that may call this one. Put
    /// [`Retrying`](crate::resource::Retrying) around the pool, not here.
    pub fn upstream(self, upstream: impl Resource + 'static) -> Self {
        Self { upstream: Some(Box::new(upstream)), ..self }
    }

    /// Makes the pool.
    ///
    /// # Errors
    /// `InvalidInput` if the initial size passes the maximum, or `OutOfMemory`.
    pub fn build(self) -> Result<Pool> {
        let Self { device, initial_size, max_size, upstream } = self;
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
        let limit = limit / UNIT * UNIT;
        let backing: Box<dyn Backing> = match upstream {
            None if device.supports(Capability::VirtualMemory)? => {
                Box::new(Pages::new(device, limit)?)
            }
            upstream => Box::new(Chunks::new(device, upstream.unwrap_or(Box::new(Plain::new())))?),
        };
        let shared = Arc::new(Shared {
            arenas: ArenaTable::new(),
            central: Mutex::new(Central {
                spare: Default::default(),
                backing,
                members: Default::default(),
                peak_live: 0,
                credit: super::compact::Credit::new(),
                peers: Vec::new(),
            }),
            holder: Mutex::new(None),
            device,
            kind,
            max_size,
            limit,
            reserved: 0.into(),
            peak_reserved: 0.into(),
        });
        if initial > 0 {
            let mut locked = shared.lock()?;
            locked.grow(None, initial as u64).map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => locked.out_of_memory(initial, error),
                _ => error,
            })?;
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
            .finish_non_exhaustive()
    }
}
