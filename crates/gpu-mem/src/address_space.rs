//! Reserved addresses where a growable buffer or a graph maps pages of its own, which a pool
//! counts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpu_core::internal::idle::retry_with_idle_memory;
use gpu_core::internal::support::{lock, report};
use gpu_core::{Capability, Device, DevicePtr, Result, Stream, fail};

use crate::align::Bytes;
use crate::allocation::AllocationExt;
use crate::pool::Charge;
use crate::virtual_memory::{Page, PageSource, Reservation};
use crate::{Allocation, MemoryKind, Pool, Resource};

/// Before this many bytes of pages are made, the device is asked what it has free.
const WORTH_ASKING: u64 = 64 << 20;

/// Reserved addresses on a pool's device. Dropping it unmaps them.
pub(crate) struct AddressSpace {
    pool: Pool,
    /// The size of the smallest page.
    pub granularity: u64,
    state: Mutex<State>,
}

struct State {
    source: PageSource,
    /// By start.
    reservations: BTreeMap<u64, Reservation>,
    peers: Vec<Device>,
}

/// A page that counts as a pool's live memory.
pub(crate) struct ChargedPage {
    page: Page,
    _charge: Charge,
}

/// Fails unless `pool` can count pages that are mapped outside it. `user` is for the message.
pub(crate) fn check_pool(pool: &Pool, user: &str) -> Result<()> {
    if pool.kind() != MemoryKind::Device {
        fail!(InvalidInput, "{user} needs a pool of device memory, not {:?}", pool.kind());
    }
    if !pool.device().supports(Capability::VirtualMemory)? {
        fail!(Unsupported, "{user} needs virtual memory management, which {} lacks", pool.device());
    }
    Ok(())
}

impl AddressSpace {
    /// An empty space for use on `stream`. The pool must have passed [`check_pool`].
    pub(crate) fn new(pool: &Pool, stream: &Stream) -> Result<Arc<Self>> {
        let device = pool.device();
        if stream.device() != device {
            fail!(WrongDevice, "the pool is of {device} and the stream of {}", stream.device());
        }
        let source = PageSource::new(device)?;
        let granularity = source.granularity();
        let state = Mutex::new(State { source, reservations: BTreeMap::new(), peers: Vec::new() });
        Ok(Arc::new(Self { pool: pool.clone(), granularity, state }))
    }

    /// Reserves `size` more addresses, a multiple of the granularity, and gives the first.
    pub(crate) fn reserve(&self, size: u64) -> Result<u64> {
        let reservation = Reservation::new(self.pool.device(), size)?;
        let start = reservation.range().start;
        lock(&self.state).reservations.insert(start, reservation);
        Ok(start)
    }

    /// Fails at once if pages of `bytes` in all could not be made. Making them one by one would
    /// take all the device's free memory before it failed.
    pub(crate) fn make_room(&self, bytes: u64, stream: &Stream) -> Result<()> {
        self.pool.make_room(bytes)?;
        // A request that seems too large is still tried, as one page, since idle memory may come
        // back, and a device that shares the host's memory can have more than it reports.
        if bytes >= WORTH_ASKING && bytes > self.pool.device().memory_info()?.free as u64 {
            self.create_uncharged(bytes, stream)?;
        }
        Ok(())
    }

    /// Makes a page that is to be mapped at `range`.
    pub(crate) fn create(&self, range: Range<u64>, stream: &Stream) -> Result<ChargedPage> {
        let size = range.end - range.start;
        let _charge = self.pool.charge(range)?;
        Ok(ChargedPage { page: self.create_uncharged(size, stream)?, _charge })
    }

    fn create_uncharged(&self, size: u64, stream: &Stream) -> Result<Page> {
        let create = || lock(&self.state).source.create(size);
        retry_with_idle_memory(&self.pool.device(), Some(stream), size as usize, create)
            .map_err(|error| error.context(format!("making {} of pages", Bytes(size as usize))))
    }

    /// Makes `page` usable at `start`. After an error, nothing is mapped there.
    pub(crate) fn map(&self, start: u64, ChargedPage { page, .. }: &ChargedPage) -> Result<()> {
        let state = &mut *lock(&self.state);
        state.reservation_at(start).map(start, page)?;
        state.source.open(&(start..start + page.size())).inspect_err(|_| {
            report("undoing a mapping", state.reservation_at(start).unmap(start));
        })
    }

    /// Unmaps the page at `start`, if there is one. No work may use it through these addresses.
    pub(crate) fn unmap(&self, start: u64) -> Result<()> {
        lock(&self.state).reservation_at(start).unmap(start)
    }

    /// An allocation of `size` bytes at `start`. It keeps `pages` until the work on it is done, and
    /// blocks for that when it is released.
    ///
    /// # Safety
    /// `start` is aligned. `pages` keeps those bytes mapped, and any other use of them is ordered
    /// with the allocation's.
    pub(crate) unsafe fn allocation(
        self: &Arc<Self>,
        start: u64,
        size: usize,
        pages: impl Send + Sync + 'static,
        stream: &Stream,
    ) -> Allocation {
        let release = move |pending: crate::PendingWork| {
            if report("waiting for the work on mapped pages", pending.synchronize()).is_none() {
                // Work may still be using them, so they have to stay.
                std::mem::forget(pages);
            }
        };
        let (start, space) = (DevicePtr::new(start), self.clone());
        // SAFETY: the caller promises that `pages` keeps the bytes mapped and that other uses are
        // ordered. `release` keeps `pages` until the work is done.
        unsafe { Allocation::from_raw_parts(start, size, MemoryKind::Device, stream, release) }
            .with_grant(Box::new(move |peer| space.grant(peer)))
    }

    fn grant(&self, peer: &Device) -> Result<()> {
        let State { source, reservations, peers } = &mut *lock(&self.state);
        if !peers.contains(peer) {
            source.grant(peer, reservations.values())?;
            peers.push(*peer);
        }
        Ok(())
    }
}

impl State {
    fn reservation_at(&mut self, address: u64) -> &mut Reservation {
        self.reservations.range_mut(..=address).next_back().expect("the address is reserved").1
    }
}
