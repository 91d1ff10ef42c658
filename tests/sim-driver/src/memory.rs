//! Allocation.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::address_space::{Mapping, Origin, Pages};
use crate::constants::*;
use crate::device::{context_of, current};
use crate::stream::Work;
use crate::structs::{AccessDescription, PoolProperties};
use crate::{Sim, Status, give, misuse};

impl Sim {
    pub fn device_pages(&mut self, device: u32, len: u64) -> Status<Arc<Pages>> {
        self.check_allowed_during_capture()?;
        match len
            > self.control.setting("memory").saturating_sub(self.memory.used_bytes(Some(device)))
        {
            true => Err(CUDA_ERROR_OUT_OF_MEMORY),
            false => Pages::new(len, Some(device)),
        }
    }

    pub fn add_mapping(&mut self, out: &mut u64, pages: Arc<Pages>, origin: Origin) -> Status {
        let device = pages.device.map_or_else(current, Ok)?;
        *out = match origin {
            Origin::Pinned | Origin::Managed => pages.start,
            _ => self.memory.new_addresses(pages.len, 256),
        };
        self.memory.mappings.insert(*out, Mapping { pages, origin, device, access: 0 });
        Ok(())
    }

    pub fn release(&mut self, address: u64, origins: &[Origin]) -> Status {
        self.check_allowed_during_capture()?;
        match self.memory.mappings.get(&address) {
            Some(it) if origins.contains(&it.origin) => {
                self.check_unused(address..address + it.pages.len)
            }
            _ => misuse(format!("{address:#x} is not the start of a live {origins:?} range")),
        }
        self.memory.remove(address);
        Ok(())
    }

    fn allocate_from_pool(
        &mut self,
        out: &mut u64,
        len: u64,
        pool: usize,
        stream: usize,
    ) -> Status {
        if self.stream(stream)?.capture.is_some() {
            misuse("the driver's graph allocator is not simulated");
        }
        let pages = self.device_pages(self.memory.pools[&pool].0, len)?;
        self.add_mapping(out, pages, Origin::FromPool(pool))
    }
}

entry_points!(
    fn cuMemGetInfo_v2(sim: &mut Sim, free: &mut u64, total: &mut u64) -> Status {
        *total = sim.control.setting("memory");
        give(free, total.saturating_sub(sim.memory.used_bytes(Some(current()?))))
    }

    fn cuMemAlloc_v2(sim: &mut Sim, out: &mut u64, len: u64) -> Status {
        let pages = sim.device_pages(current()?, len)?;
        sim.add_mapping(out, pages, Origin::Allocated)
    }

    fn cuMemAllocManaged(sim: &mut Sim, out: &mut u64, len: u64, _flags: u32) -> Status {
        let pages = sim.device_pages(current()?, len)?;
        sim.add_mapping(out, pages, Origin::Managed)
    }

    fn cuMemFree_v2(sim: &mut Sim, address: u64) -> Status {
        sim.release(address, &[Origin::Allocated, Origin::Managed])
    }

    fn cuMemHostAlloc(sim: &mut Sim, out: &mut u64, len: u64, _flags: u32) -> Status {
        sim.check_allowed_during_capture()?;
        sim.add_mapping(out, Pages::new(len, None)?, Origin::Pinned)
    }

    fn cuMemFreeHost(sim: &mut Sim, address: usize) -> Status {
        sim.release(address as u64, &[Origin::Pinned])
    }

    fn cuMemHostRegister_v2(sim: &mut Sim, address: usize, len: u64, _flags: u32) -> Status {
        sim.check_allowed_during_capture()?;
        if sim.memory.find(address as u64).is_some() {
            misuse("the range is pinned already");
        }
        sim.add_mapping(&mut 0, Pages::borrowed(address as u64, len), Origin::Pinned)
    }

    fn cuMemHostUnregister(sim: &mut Sim, address: usize) -> Status {
        if !sim.memory.pinned(address as u64).is_some_and(|pages| pages.is_borrowed) {
            misuse("the range is not registered");
        }
        sim.release(address as u64, &[Origin::Pinned])
    }

    fn cuPointerGetAttribute(
        sim: &mut Sim,
        value: &mut u32,
        attribute: CUpointer_attribute,
        address: u64,
    ) -> Status {
        let (_, mapping) = sim.memory.find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let has_flag = mapping.pages.is_rdma_capable.load(Ordering::Relaxed);
        *value = match (attribute, mapping.origin) {
            (CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, origin) => {
                (has_flag || origin == Origin::Allocated).into()
            }
            (_, Origin::Pinned) => CU_MEMORYTYPE_HOST.raw(),
            _ => CU_MEMORYTYPE_DEVICE.raw(),
        };
        Ok(())
    }

    fn cuMemGetAddressRange_v2(
        sim: &mut Sim,
        base: &mut u64,
        len: &mut u64,
        address: u64,
    ) -> Status {
        let (start, mapping) = sim.memory.find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        *base = start;
        give(len, mapping.pages.len)
    }

    fn cuMemPoolCreate(sim: &mut Sim, pool: &mut usize, properties: &PoolProperties) -> Status {
        let device = properties.location.id as u32;
        *pool = sim.new_handle();
        sim.memory.pools.insert(*pool, (device, 1 << device));
        Ok(())
    }

    fn cuMemPoolDestroy(sim: &mut Sim, pool: usize) -> Status {
        sim.memory.pools.remove(&pool).map(drop).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    fn cuMemPoolSetAttribute(
        sim: &mut Sim,
        pool: usize,
        _attribute: CUmemPool_attribute,
        _value: usize,
    ) -> Status {
        sim.memory.pools.get(&pool).map(drop).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    fn cuMemPoolTrimTo(sim: &mut Sim, pool: usize, _bytes_to_keep: u64) -> Status {
        sim.memory.pools.get(&pool).map(drop).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    fn cuMemPoolGetAttribute(
        sim: &mut Sim,
        pool: usize,
        _attribute: CUmemPool_attribute,
        reserved: &mut u64,
    ) -> Status {
        let own = sim.memory.mappings.values().filter(|it| it.origin == Origin::FromPool(pool));
        give(reserved, own.map(|mapping| mapping.pages.len).sum())
    }

    fn cuMemPoolSetAccess(
        sim: &mut Sim,
        pool: usize,
        access: &AccessDescription,
        _count: usize,
    ) -> Status {
        sim.memory.pools.get_mut(&pool).ok_or(CUDA_ERROR_INVALID_VALUE)?.1 |=
            1 << access.location.id;
        Ok(())
    }

    fn cuMemAllocFromPoolAsync(
        sim: &mut Sim,
        out: &mut u64,
        len: u64,
        pool: usize,
        stream: usize,
    ) -> Status {
        sim.allocate_from_pool(out, len, pool, stream)
    }

    fn cuMemAllocAsync(sim: &mut Sim, out: &mut u64, len: u64, stream: usize) -> Status {
        // A device's default pool goes by the handle of its context.
        let device = sim.stream(stream)?.device;
        sim.memory.pools.entry(context_of(device)).or_insert((device, 1 << device));
        sim.allocate_from_pool(out, len, context_of(device), stream)
    }

    fn cuMemFreeAsync(sim: &mut Sim, address: u64, stream: usize) -> Status {
        sim.enqueue(stream, Work::Free(address))
    }
);
