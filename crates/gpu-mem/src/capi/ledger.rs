//! One device's allocations by address, and its callers' streams by id.
//!
//! Locks are taken in this order: the streams, a shard, the pool's.

use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use gpu_core::internal::driver::types::Handle;
use gpu_core::internal::order::{Fence, Timeline};
use gpu_core::internal::streams::{StreamExt, fence_of_raw};
use gpu_core::internal::support::lock;
use gpu_core::{Device, ErrorKind, Result, Stream, fail};
use rustc_hash::FxHashSet;

use super::framework::Framework;
use super::graphs::GraphPools;
use super::shards::{Live, Shards};
use super::streams::{Known, Parked, StreamId, Streams, User, devices_of};
use crate::Pool;
use crate::per_device::PerDevice;
use crate::pool::{PooledBlock, Requester};

pub(super) static LEDGERS: PerDevice<Ledger> = PerDevice::new();

pub(super) struct Ledger {
    pub device: Device,
    pub pool: &'static Pool,
    pub shards: Shards,
    pub framework: Mutex<Framework>,
    legacy: Stream,
    streams: Mutex<Streams>,
    graphs: Mutex<GraphPools>,
    peak_reserved: AtomicUsize,
}

impl Ledger {
    pub(super) fn of(device: Device) -> Result<&'static Self> {
        LEDGERS.get_or_make(&device, || {
            Ok(Self {
                device,
                pool: crate::default_pool(&device)?,
                shards: Shards::default(),
                framework: Mutex::default(),
                legacy: device.legacy_stream()?,
                streams: Mutex::default(),
                graphs: Mutex::default(),
                peak_reserved: AtomicUsize::new(0),
            })
        })
    }

    /// # Safety
    /// `stream` is alive, and `size` is not 0.
    #[inline]
    pub(super) unsafe fn allocate(&self, size: usize, stream: Handle) -> Result<u64> {
        // SAFETY: the caller keeps `stream` alive for this call.
        let id = unsafe { StreamId::of(&self.device, stream) }?;
        match self.try_allocate(size, stream, id) {
            Some(address) => Ok(address),
            // SAFETY: the caller keeps `stream` alive for this call.
            None => unsafe { self.allocate_slowly(size, stream, id) },
        }
    }

    /// A block from the stream's own free memory, which never waits for the device.
    #[inline]
    pub(super) fn try_allocate(&self, size: usize, stream: Handle, id: StreamId) -> Option<u64> {
        let mut shard = self.shards.own();
        let block = self.pool.try_allocate(size, shard.ready_index(id)?)?;
        Some(self.shards.add(shard, block, stream, id))
    }

    /// # Safety
    /// `stream` is alive.
    #[cold]
    unsafe fn allocate_slowly(&self, size: usize, stream: Handle, id: StreamId) -> Result<u64> {
        // SAFETY: the caller keeps `stream` alive, and the borrow ends within this call.
        let block = unsafe {
            let borrowed = Stream::borrow_raw(&self.device, stream.0)?;
            self.refill(size, stream, id, Some(&borrowed))
        }?;
        if crate::peers::exist() {
            block.receipt.open_to_peers();
        }
        Ok(self.shards.add(self.shards.own(), block, stream, id))
    }

    /// A block for a stream that the hot path has none for. `borrowed` is that stream too.
    ///
    /// # Safety
    /// `stream` is alive.
    pub(super) unsafe fn refill(
        &self,
        size: usize,
        stream: Handle,
        id: StreamId,
        borrowed: Option<&Stream>,
    ) -> Result<PooledBlock> {
        let is_capturing = id.is_captured();
        if !is_capturing && lock(&self.streams).are_too_many() {
            self.forget_idle_streams()?;
        }
        let pool = match is_capturing {
            // SAFETY: the caller keeps `stream` alive for this call.
            true => unsafe { lock(&self.graphs).pool_for(&self.device, stream) }?,
            false => self.pool.clone(),
        };
        // SAFETY: the caller keeps `stream` alive for this call.
        let timeline = unsafe { self.meet(id, stream) }?;
        let requester = Requester { timeline: &timeline, stream: borrowed, is_capturing };
        let block = match pool.allocate_block(size, requester) {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory && !is_capturing && self.let_go() =>
            {
                pool.allocate_block(size, requester)
            }
            block => block,
        }?;
        self.peak_reserved.fetch_max(self.reserved_bytes(), Ordering::Relaxed);
        if !is_capturing {
            let streams = lock(&self.streams);
            let known = streams.known.get(&id).filter(|known| known.parked.is_empty());
            self.shards.own().set_ready(id, known.map(|known| known.timeline.clone()));
        }
        Ok(block)
    }

    /// Notes the stream, fences what is parked on it, and gives its timeline.
    ///
    /// # Safety
    /// `stream` is alive, and is this device's.
    unsafe fn meet(&self, id: StreamId, stream: Handle) -> Result<Timeline> {
        let (timeline, parked) = {
            let mut streams = lock(&self.streams);
            let known = match streams.known.entry(id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    // Only the legacy default stream is always there to be fenced.
                    let timeline = match id.is_legacy() {
                        true => self.legacy.timeline().clone(),
                        false => Timeline::detached(self.device)?,
                    };
                    unknown.insert(Known { timeline, parked: Vec::new() })
                }
            };
            (known.timeline.clone(), std::mem::take(&mut known.parked))
        };
        if !parked.is_empty() {
            // SAFETY: the caller keeps `stream` alive for this call.
            let fence = unsafe { fence_of_raw(&self.device, stream) };
            parked.iter().for_each(|parked| parked.wait_for(fence.clone()));
        }
        Ok(timeline)
    }

    /// # Safety
    /// `stream` is alive, or is the handle that `address` was allocated with.
    #[inline]
    pub(super) unsafe fn free(&self, address: u64, stream: Handle) -> Result<()> {
        let live = self.shards.own().remove_quickly(address, stream);
        match live {
            Some(Live { block: PooledBlock { receipt, .. }, .. }) => drop(receipt),
            // SAFETY: the caller keeps `stream` alive for this call.
            None => unsafe { self.free_slowly(address, stream) }?,
        }
        Ok(())
    }

    /// # Safety
    /// As for `free`.
    #[inline(never)]
    unsafe fn free_slowly(&self, address: u64, stream: Handle) -> Result<()> {
        let (live, mut fences) = (self.remove(address)?, Vec::new());
        if !live.is_home(stream) {
            // SAFETY: the caller keeps `stream` alive for this call.
            let devices = unsafe { devices_of(stream, self.device) };
            fences.extend(devices.is_err().then(|| Fence::whole(self.device)));
            for device in devices.into_iter().flatten() {
                // SAFETY: the caller keeps `stream` alive for this call.
                unsafe {
                    let is_home = device == self.device
                        && StreamId::of(&device, stream).is_ok_and(|id| id == live.home);
                    fences.extend((!is_home).then(|| fence_of_raw(&device, stream)));
                }
            }
        }
        self.release(live, fences);
        Ok(())
    }

    pub(super) fn remove(&self, address: u64) -> Result<Live> {
        match self.shards.find(|shard| shard.remove(address)) {
            Some(live) => Ok(live),
            None => fail!(InvalidInput, "{address:#x} is not a live allocation of {}", self.device),
        }
    }

    /// Gives a block back to the pool, for after `fences` and its users' work.
    pub(super) fn release(&self, live: Live, mut fences: Vec<Fence>) {
        let (receipt, users) = (live.block.receipt, live.users);
        if live.home.is_captured() && (users.is_some() || !fences.is_empty()) {
            // A fence from outside says nothing of a replay, so its graph never has it again.
            fences.push(Fence::whole(self.device));
        }
        let Some(users) = users else { return receipt.release_after(fences) };
        let parked = Parked::new(receipt, fences);
        for User { device, id } in *users {
            if id.is_legacy() {
                // SAFETY: that stream is always alive.
                parked.wait_for(unsafe { fence_of_raw(&device, Handle::LEGACY_STREAM) });
            } else if !LEDGERS.get(device.ordinal()).is_some_and(|it| it.park(id, &parked)) {
                parked.wait_for(Fence::whole(device));
            }
        }
    }

    /// Leaves a block with a stream, if that is known, and takes the stream off the hot path.
    fn park(&self, id: StreamId, parked: &Arc<Parked>) -> bool {
        let mut streams = lock(&self.streams);
        let Some(known) = streams.known.get_mut(&id) else { return false };
        known.parked.push(parked.clone());
        self.shards.iter().for_each(|mut shard| shard.set_ready(id, None));
        true
    }

    pub(super) fn has(&self, address: u64) -> bool {
        self.shards.find(|shard| shard.live.get_mut(address).map(drop)).is_some()
    }

    /// # Safety
    /// `stream` is alive.
    pub(super) unsafe fn record_stream(&self, address: u64, stream: Handle) -> Result<()> {
        let add = |user: User| {
            self.shards.find(|shard| {
                let live = shard.live.get_mut(address)?;
                if user.device != self.device || !user.id.is_same_stream(live.home) {
                    let users = live.users.get_or_insert_default();
                    users.extend((!users.contains(&user)).then_some(user));
                }
                Some(())
            });
        };
        let unknown = |device| User { device, id: StreamId::UNKNOWN };
        // SAFETY: the caller keeps `stream` alive for this call.
        let devices = unsafe { devices_of(stream, self.device) };
        for device in devices.inspect_err(|_| add(unknown(self.device)))? {
            // SAFETY: the caller keeps `stream` alive, and it is that device's.
            let met = unsafe {
                StreamId::of(&device, stream)
                    .and_then(|id| Self::of(device)?.meet(id, stream).map(|_| id))
            };
            add(User { device, id: met.inspect_err(|_| add(unknown(device)))? });
        }
        Ok(())
    }

    /// Lets the pool take back, once their users' devices are idle, the blocks that are parked and
    /// what finished graphs had. Says whether there was any.
    fn let_go(&self) -> bool {
        let mut is_any = false;
        for users in LEDGERS.iter() {
            let mut streams = lock(&users.streams);
            let lists = streams.known.values_mut().map(|known| &mut known.parked);
            let ours = lists.flat_map(|list| list.extract_if(.., |it| it.is_of(self.device)));
            let ours = Vec::from_iter(ours);
            drop(streams);
            ours.iter().for_each(|parked| parked.wait_for(Fence::whole(users.device)));
            is_any |= !ours.is_empty();
        }
        let finished = lock(&self.graphs).take_finished();
        is_any || !finished.is_empty()
    }

    /// Forgets the streams that hold nothing, which the dead ones mostly are, and trims.
    fn forget_idle_streams(&self) -> Result<()> {
        let (mut streams, mut homes) = (lock(&self.streams), FxHashSet::default());
        self.shards.iter().for_each(|shard| homes.extend(shard.live.values().map(|it| it.home)));
        let idle = streams.known.extract_if(|id, it| !homes.contains(id) && it.parked.is_empty());
        let idle = Vec::from_iter(idle);
        streams.kept = streams.known.len();
        for mut shard in self.shards.iter() {
            idle.iter().for_each(|(id, _)| shard.set_ready(*id, None));
        }
        drop(streams);
        for (id, known) in idle {
            lock(&self.framework).forget(id);
            known.timeline.abandon();
        }
        self.trim()
    }

    pub(super) fn trim(&self) -> Result<()> {
        self.let_go();
        self.pool.trim().map(drop)
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        self.pool.pool_size() + lock(&self.graphs).reserved_bytes()
    }

    pub(super) fn statistic(&self, which: i32) -> Result<usize> {
        Ok(match which {
            0 => self.shards.tally().0,
            1 => self.shards.tally().1,
            2 => self.reserved_bytes(),
            3 => self.peak_reserved.load(Ordering::Relaxed).max(self.pool.peak_pool_size()),
            4 => self.shards.iter().map(|shard| shard.live_allocations).sum(),
            _ => fail!(InvalidInput, "there is no statistic {which}"),
        })
    }
}
