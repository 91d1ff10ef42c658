//! How much a pool holds, and of what kind.

use gpu_core::internal::driver::api;
use gpu_core::internal::driver::types::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
use gpu_core::{Capability, DeviceGuard, Stream};
use gpu_mem::internal::slices::assume_writable;
use gpu_mem::resource::{Pinned, Plain};
use gpu_mem::{Allocation, BlockState, Buffer, Pool, Resource, Slice};
use test_kit::support::{MIB, assert_all, filled, hold, streams};
use test_kit::{TestResult, assert_fails, sim, tests};

tests! {
    [Driver] => [
        small_blocks_pin_no_large_ones,
        a_small_block_takes_a_large_hole_rather_than_fail,
        free_pages_serve_both_small_and_large_blocks,
        the_initial_size_serves_both_small_and_large_blocks,
        a_refusal_leaves_the_initial_size,
        equal_chunks_fill_the_maximum,
        rising_chunks_leave_little_behind,
        pooled_memory_is_rdma_capable,
        a_stitched_block_is_ordered_like_any_other,
        trimming_spares_a_live_stitched_block,
    ],
    [Sim] => [addresses_are_reserved_in_proportion, a_view_is_mapped_once, old_views_make_way],
    [Sim] => [a_block_that_keeps_growing_is_seldom_mapped_anew, headroom_gives_way_at_the_cap],
    [Sim] => [a_trimmed_pool_grows_back_in_fewer_pages],
    [Sim, TwoDevices] => [a_peer_reaches_stitched_blocks],
}

fn small_blocks_pin_no_large_ones() -> TestResult {
    let (device, [stream]) = streams()?;
    let (pool, count) = (Pool::new(&device)?, if sim::is_loaded() { 500 } else { 100 });
    let pair = |_| [20 * MIB, 4].map(|size| pool.allocate(size, &stream).unwrap());
    let pairs = Vec::from_iter((0..count).map(pair));
    let _small = Vec::from_iter(pairs.into_iter().map(|[_, small]| small));
    pool.trim()?;
    assert_eq!(pool.pool_size(), 2 * MIB);

    // The smallest large blocks pin only small pages.
    let pair = |_| [20 * MIB, MIB + 4].map(|size| pool.allocate(size, &stream).unwrap());
    let pairs = Vec::from_iter((0..count).map(pair));
    let _least = Vec::from_iter(pairs.into_iter().map(|[_, least]| least));
    pool.trim()?;
    assert!(pool.pool_size() <= 4 * pool.live_bytes(), "{pool:?}");
    Ok(())
}

fn a_trimmed_pool_grows_back_in_fewer_pages() -> TestResult {
    sim::set("memory", 8 << 30);
    let (device, [stream]) = streams()?;
    let pool = Pool::new(&device)?;
    let epoch = || -> gpu_core::Result<_> {
        let before = sim::calls("cuMemCreate");
        drop(Vec::from_iter((0..50).map(|_| pool.allocate(40 * MIB, &stream).unwrap())));
        pool.trim()?;
        Ok((sim::calls("cuMemCreate") - before, pool.peak_pool_size()))
    };
    let ((first_pages, first_peak), asked) = (epoch()?, sim::calls("cuMemGetInfo_v2"));
    let (pages, peak) = epoch()?;
    assert!((1..=8).contains(&(sim::calls("cuMemGetInfo_v2") - asked)));
    assert!(3 * pages < 2 * first_pages, "{pages} pages after {first_pages}");
    assert_eq!((peak, pool.pool_size()), (first_peak, 0));

    // Near a full device, large pages would pin memory that others need.
    let _others = Plain::new().allocate(5 << 30, &stream)?;
    let asked = sim::calls("cuMemGetInfo_v2");
    assert_eq!(epoch()?.0, first_pages);
    assert!((1..=8).contains(&(sim::calls("cuMemGetInfo_v2") - asked)));
    Ok(())
}

fn a_small_block_takes_a_large_hole_rather_than_fail() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::builder(&device).max_size(4 * MIB).build()?;
    let large = filled(&pool, 3 * MIB + 4096, 1, &stream)?;
    assert_all(&filled(&pool, MIB - 4096, 2, &stream)?, 2, &stream);
    assert_all(&large, 1, &stream);
    Ok(())
}

fn free_pages_serve_both_small_and_large_blocks() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::new(&device)?;
    for size in [64 << 10, 16 * MIB, 64 << 10, 128 * MIB] {
        drop(Vec::from_iter((0..128 * MIB / size).map(|_| pool.allocate(size, &stream).unwrap())));
    }
    assert!(pool.peak_pool_size() <= 144 * MIB, "{}", pool.peak_pool_size());
    Ok(())
}

fn the_initial_size_serves_both_small_and_large_blocks() -> TestResult {
    let (device, [stream]) = streams()?;
    for builder in [Pool::builder(&device), Pool::builder(&device).upstream(Pinned::new())] {
        let pool = builder.initial_size(64 * MIB).build()?;
        let _held =
            [4, 30 * MIB, MIB, MIB, 20 * MIB].map(|size| pool.allocate(size, &stream).unwrap());
        assert_eq!(pool.peak_pool_size(), 64 * MIB);
    }
    Ok(())
}

fn a_refusal_leaves_the_initial_size() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::builder(&device).initial_size(8 * MIB).max_size(8 * MIB).build()?;
    let [_first, second, _third] = [(); 3].map(|()| pool.allocate(3 * MIB / 2, &stream).unwrap());
    drop(second);
    assert_fails!(pool.allocate(5 * MIB, &stream), OutOfMemory);
    assert_eq!(pool.pool_size(), 8 * MIB);
    Ok(())
}

fn equal_chunks_fill_the_maximum() -> TestResult {
    let (device, [stream]) = streams()?;
    for (size, count) in [(8 * MIB, 8), (3 * MIB, 21), (MIB, 64), (3 * MIB / 4, 85)] {
        let pool = Pool::builder(&device).upstream(Pinned::new()).max_size(64 * MIB).build()?;
        let blocks = Vec::from_iter(std::iter::from_fn(|| pool.allocate(size, &stream).ok()));
        assert_eq!(blocks.len(), count);
    }
    Ok(())
}

fn rising_chunks_leave_little_behind() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::builder(&device).upstream(Pinned::new()).build()?;
    (1..=128).try_for_each(|size| pool.allocate(size * MIB, &stream).map(drop))?;
    assert!(pool.peak_pool_size() <= 256 * MIB, "{}", pool.peak_pool_size());
    Ok(())
}

/// Leaves `pool` with four holes of 16 MiB between the blocks that it gives.
fn with_holes(pool: &Pool, stream: &Stream) -> [Buffer<u32>; 4] {
    let blocks = [1, 2, 3, 4, 5, 6, 7, 8].map(|tag| filled(pool, 16 * MIB, tag, stream).unwrap());
    let [_, b, _, d, _, f, _, h] = blocks;
    [b, d, f, h]
}

fn pooled_memory_is_rdma_capable() -> TestResult {
    let (device, [stream]) = streams()?;
    let (pool, _current) = (Pool::new(&device)?, DeviceGuard::new(&device)?);
    let _kept = with_holes(&pool, &stream);
    for size in [64 * MIB, 4 * MIB, 4] {
        let (block, mut value) = (pool.allocate(size, &stream)?, 0);
        // SAFETY: the pointer is to a local, which is as large as this attribute.
        unsafe {
            api::cuPointerGetAttribute(
                &mut value,
                CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
                block.ptr().address(),
            )
        }
        .map_err(gpu_core::Error::from)?;
        assert_eq!(value != 0, device.supports(Capability::GpuDirectRdma)?);
    }
    Ok(())
}

fn a_stitched_block_is_ordered_like_any_other() -> TestResult {
    let (device, [home, other]) = streams()?;
    let pool = Pool::builder(&device).max_size(128 * MIB).build()?;
    let kept = with_holes(&pool, &home);
    let stitched = filled(&pool, 63 * MIB, 9, &home)?;
    let blocks = pool.snapshot()?.blocks;
    assert_eq!(blocks.iter().map(|block| block.size).sum::<usize>(), 128 * MIB);
    let shown = blocks.iter().find(|block| block.ptr == stitched.ptr()).unwrap();
    assert_eq!((shown.size, shown.state), (63 * MIB, BlockState::Live));

    hold(&other)?;
    let copy = stitched.to_buffer(&other)?;
    drop(stitched);
    // These are the same pages, at their first addresses.
    let next = [10, 11, 12, 13].map(|tag| filled(&pool, 16 * MIB, tag, &home).unwrap());
    (10..).zip(&next).for_each(|(tag, block)| assert_all(block, tag, &home));
    assert_all(&copy, 9, &other);
    (1..).zip(&kept).for_each(|(index, block)| assert_all(block, 2 * index, &home));
    Ok(())
}

fn trimming_spares_a_live_stitched_block() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::new(&device)?;
    let _kept = with_holes(&pool, &stream);
    drop(pool.allocate(64 * MIB, &stream)?);
    // It takes the start of the same view, whose end then goes back.
    let shorter = filled(&pool, 40 * MIB, 9, &stream)?;
    assert_eq!(pool.trim()?, 24 * MIB);
    assert!(!sim::is_loaded() || sim::live("bytes") == 104 * MIB as u64);
    assert_all(&shorter, 9, &stream);
    drop(shorter);
    assert_all(&filled(&pool, 64 * MIB, 10, &stream)?, 10, &stream);
    assert_eq!(pool.pool_size(), 128 * MIB);
    Ok(())
}

fn addresses_are_reserved_in_proportion() -> TestResult {
    let (device, [stream]) = streams()?;
    let pools = Vec::from_iter((0..1000).map(|_| Pool::new(&device).unwrap()));
    let held: Vec<Allocation> =
        pools.iter().map(|it| it.allocate(1024, &stream).unwrap()).collect();
    assert!(sim::live("addresses") <= 100 * sim::live("bytes"), "{}", sim::live("addresses"));
    drop(held);
    pools.iter().try_for_each(|pool| pool.trim().map(drop))?;
    assert_eq!(sim::live("addresses"), 0);
    Ok(())
}

fn a_view_is_mapped_once() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::new(&device)?;
    let _kept = with_holes(&pool, &stream);
    let first = pool.allocate(64 * MIB, &stream)?.ptr();
    let before = sim::calls("cuMem");
    for size in [64, 20, 50] {
        assert_eq!(pool.allocate(size * MIB, &stream)?.ptr(), first);
    }
    assert_eq!((sim::calls("cuMem"), pool.pool_size()), (before, 128 * MIB));
    Ok(())
}

fn old_views_make_way() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::builder(&device).max_size(128 * MIB).build()?;
    let mut blocks = Vec::from_iter((0..64).map(|_| pool.allocate(2 * MIB, &stream).unwrap()));
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..1200 {
        random.shuffle(&mut blocks);
        blocks.truncate(60);
        // The simulator aborts if a view is unmapped under this fill.
        let block = pool.allocate(8 * MIB, &stream)?;
        // SAFETY: it is new, and filling reads none of it.
        unsafe { assume_writable(Slice::from_allocation(&block, 0, 1)?) }.fill(round, &stream)?;
        drop(block);
        blocks.extend((0..4).map(|_| pool.allocate(2 * MIB, &stream).unwrap()));
        if round % 100 == 0 {
            stream.synchronize()?;
        }
    }
    assert!(sim::calls("cuMemAddressReserve") > 1000 && sim::live("reservations") < 800);
    Ok(())
}

/// Replaces a block by one that is 1 MiB larger, up to 1 GiB, as `torch.cat` does.
fn regrow(pool: &Pool, stream: &Stream) -> gpu_mem::Result<Allocation> {
    (2..=1024).try_fold(pool.allocate(MIB, stream)?, |_old, step| pool.allocate(step * MIB, stream))
}

fn a_block_that_keeps_growing_is_seldom_mapped_anew() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::new(&device)?;
    regrow(&pool, &stream)?;
    // A new view at each step would map 250,000 pages.
    assert!(sim::calls("cuMemMap") < 25_000, "{}", sim::calls("cuMemMap"));
    assert!(pool.peak_pool_size() <= 2048 * MIB * 115 / 100, "{}", pool.peak_pool_size());
    Ok(())
}

fn headroom_gives_way_at_the_cap() -> TestResult {
    let (device, [stream]) = streams()?;
    regrow(&Pool::builder(&device).max_size(2080 * MIB).build()?, &stream)?;
    Ok(())
}

fn a_peer_reaches_stitched_blocks() -> TestResult {
    let (device, [stream]) = streams()?;
    let (pool, peer) = (Pool::new(&device)?, gpu_core::Device::new(1)?);
    let (_kept, there) = (with_holes(&pool, &stream), peer.new_stream()?);
    let mut before_the_grant = filled(&pool, 30 * MIB, 1, &stream)?;
    peer.enable_peer_access(&device)?;
    before_the_grant.fill(2, &there)?;
    let mut after = filled(&pool, 30 * MIB, 1, &stream)?;
    after.fill(3, &there)?;
    assert_all(&before_the_grant, 2, &stream);
    assert_all(&after, 3, &stream);
    assert_eq!(pool.pool_size(), 128 * MIB);
    Ok(())
}
