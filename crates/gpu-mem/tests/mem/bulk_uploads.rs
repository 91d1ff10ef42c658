//! Uploads from files and of many arrays, and how copies share the ring.

use std::fs::File;
use std::io::{Seek, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use gpu_core::internal::driver::types::CUDA_ERROR_INVALID_VALUE;
use gpu_mem::resource::Plain;
use gpu_mem::{Buffer, Staging, UninitBuffer, to_device, to_device_many};
use ndarray::{Array2, s};
use test_kit::support::{MIB, assert_all, hold, streams};
use test_kit::{TestResult, assert_fails, sim, tests};

tests! {
    [Driver] => [
        any_range_of_a_file_survives_every_staging,
        a_long_file_arrives_from_a_cold_disk,
        a_file_is_read_after_earlier_work_and_only_into_its_slice,
        a_file_that_cannot_give_the_bytes_is_an_error,
        many_arrays_of_any_layout_survive_every_staging,
        neighbours_from_separate_allocations_arrive,
        neither_can_be_captured,
    ],
    [Sim] => [
        small_arrays_share_driver_calls,
        many_arrays_grow_the_pool_in_few_pages,
        the_ring_works_where_memory_cannot_be_registered,
        a_short_upload_does_not_wait_for_the_end_of_a_long_one,
    ],
}

fn file_of(len: usize) -> std::io::Result<(File, Vec<u8>)> {
    let (mut file, mut bytes) = (tempfile::tempfile()?, vec![0; len]);
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    file.write_all(&bytes)?;
    Ok((file, bytes))
}

fn stagings() -> [Staging; 4] {
    let threads = |count| Staging::new().threads(count);
    [threads(0), threads(1), threads(5), threads(3).max_memory(400 << 10)]
}

fn any_range_of_a_file_survives_every_staging() -> TestResult {
    let (device, [stream]) = streams()?;
    let (mut file, bytes) = file_of(13 * MIB)?;
    for staging in stagings() {
        staging.clone().install(&device)?;
        for (offset, len) in [(0, 0), (13 * MIB, 0), (5, 1), (3, MIB / 3), (1, 13 * MIB / 3)] {
            let room = UninitBuffer::<[u8; 3]>::new(len, &stream)?;
            let read = room.copy_from_file(&file, offset as u64, &stream)?.to_host(&stream)?;
            assert!(read.as_flattened() == &bytes[offset..][..3 * len], "{staging:?} {len}");
        }
    }
    assert_eq!(file.stream_position()?, bytes.len() as u64);
    Ok(())
}

fn a_long_file_arrives_from_a_cold_disk() -> TestResult {
    let (_, [stream]) = streams()?;
    let (file, bytes) = file_of(67 * MIB + 5)?;
    file.sync_all()?;
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
    let read =
        UninitBuffer::<u8>::new(bytes.len() - 3, &stream)?.copy_from_file(&file, 3, &stream)?;
    assert!(read.to_host(&stream)? == bytes[3..]);
    Ok(())
}

fn a_file_is_read_after_earlier_work_and_only_into_its_slice() -> TestResult {
    let (_, [busy, reading]) = streams()?;
    let (file, bytes) = file_of(3 * MIB)?;
    for len in [100, 3 * MIB] {
        let mut buffer = Buffer::<u8>::zeroed(len + 2, &busy)?;
        hold(&busy)?;
        buffer.fill(7, &busy)?;
        buffer.slice_mut(1..=len)?.copy_from_file(&file, 0, &reading)?;
        assert!(buffer.to_host(&busy)? == [&[7], &bytes[..len], &[7]].concat());
    }
    Ok(())
}

fn a_file_that_cannot_give_the_bytes_is_an_error() -> TestResult {
    let (_, [stream]) = streams()?;
    let mut buffer = Buffer::filled(MIB, 7u32, &stream)?;
    let (file, _) = file_of(4 * MIB)?;
    let message = assert_fails!(buffer.copy_from_file(&file, 1, &stream), OutOfBounds);
    assert!(message.contains("at offset 1 pass the end of a file of 4194304 bytes"), "{message}");
    assert_fails!(buffer.copy_from_file(&file, u64::MAX, &stream), OutOfBounds);

    let folder = tempfile::tempdir()?;
    let write_only = File::create(folder.path().join("file"))?;
    write_only.set_len(4 * MIB as u64)?;
    let pipe = File::from(std::os::fd::OwnedFd::from(std::io::pipe()?.0));
    for unreadable in [write_only, pipe, File::open(folder.path())?] {
        assert_fails!(buffer.copy_from_file(&unreadable, 0, &stream), Io);
    }
    assert_all(&buffer, 7, &stream);
    Ok(())
}

fn many_arrays_of_any_layout_survive_every_staging() -> TestResult {
    let (device, [stream]) = streams()?;
    // Its elements do not divide a chunk.
    let element = |(row, column): (usize, usize)| [row as u16, column as u16, 9];
    let whole = Array2::from_shape_fn((900, 1000), element);
    let mut views = vec![whole.view(), whole.slice(s![..0, ..]), whole.t()];
    views.extend((0..300).map(|row| whole.slice(s![row..row + row % 3, ..128 * (row % 7)])));
    views.extend([whole.slice(s![..;-1, ..;2]), whole.slice(s![5..6, ..1])]);
    for staging in stagings() {
        staging.install(&device)?;
        for views in [&views[..], &views[3..40], &views[1..2], &[]] {
            let arrays = to_device_many(views, &stream)?;
            assert_eq!(arrays.len(), views.len());
            for (array, view) in arrays.iter().zip(views) {
                assert!(array.to_host(&stream)? == view, "{:?}", view.shape());
            }
        }
    }
    Ok(())
}

fn neighbours_from_separate_allocations_arrive() -> TestResult {
    let (device, [stream]) = streams()?;
    let _plain = gpu_mem::override_resource(&device, Plain::new())?;
    // Steps then straddle the allocations, which the driver tends to put side by side.
    Staging::new().threads(2).max_memory(3 * MIB).install(&device)?;
    let lists = Vec::from_iter((0..6).map(|value| vec![value; MIB / 2]));
    for (buffer, value) in to_device_many(&lists, &stream)?.iter().zip(0..) {
        assert_all(buffer, value, &stream);
    }
    Ok(())
}

fn neither_can_be_captured() -> TestResult {
    let (_, [stream]) = streams()?;
    let (mut buffer, (file, _)) = (Buffer::<u8>::zeroed(4, &stream)?, file_of(4)?);
    assert_fails!(stream.capture(|| buffer.copy_from_file(&file, 0, &stream)), Capturing);
    assert_fails!(stream.capture(|| to_device_many(&[[1], [2]], &stream)), Capturing);
    Ok(())
}

fn small_arrays_share_driver_calls() -> TestResult {
    let (device, [stream]) = streams()?;
    Staging::new().threads(2).install(&device)?;
    let lists = Vec::from_iter((0..10_000).map(|value| vec![value; 256]));
    let mut buffers = to_device_many(&lists, &stream)?;
    let (copies, waits) = (sim::calls("cuMemcpy"), sim::calls("cuStreamSynchronize"));
    assert!(copies < 100 && waits < 20, "{copies} copies and {waits} waits");
    let kept = buffers.swap_remove(7777);
    drop(buffers);
    assert_eq!(gpu_mem::default_pool(&device)?.live_bytes(), 1024);
    assert_all(&kept, 7777, &stream);
    Ok(())
}

fn many_arrays_grow_the_pool_in_few_pages() -> TestResult {
    let (device, [stream]) = streams()?;
    let list = vec![7u32; 3 * MIB / 4];
    let buffers = to_device_many(&vec![&list[..]; 64], &stream)?;
    assert!(sim::calls("cuMemCreate") <= 16, "{} pages", sim::calls("cuMemCreate"));
    assert_eq!(gpu_mem::default_pool(&device)?.peak_pool_size(), 192 * MIB);
    assert_all(&buffers[63], 7, &stream);
    Ok(())
}

fn the_ring_works_where_memory_cannot_be_registered() -> TestResult {
    let (_, [stream]) = streams()?;
    sim::fail("cuMemHostRegister", 0, CUDA_ERROR_INVALID_VALUE.raw());
    assert_all(&to_device(&vec![7u32; 2 * MIB], &stream)?, 7, &stream);
    assert_eq!((sim::calls("cuMemHostRegister"), sim::calls("cuMemHostAlloc")), (1, 1));
    Ok(())
}

/// The long upload's progress is counted in its copies, which are of one chunk each.
fn a_short_upload_does_not_wait_for_the_end_of_a_long_one() -> TestResult {
    const CHUNK: usize = 64 << 10;
    const LONG: usize = 128 * MIB;
    let (device, [long_stream, stream]) = streams()?;
    let (long, short) = (vec![1u32; LONG / 4], vec![2u32; MIB]);
    let (mut long_target, mut target) =
        (to_device(&long, &long_stream)?, to_device(&short, &stream)?);
    for threads in [1, 3] {
        Staging::new().threads(threads).max_memory(2 * threads * CHUNK).install(&device)?;
        let is_over = AtomicBool::new(false);
        let overtakes = std::thread::scope(|scope| {
            let first = sim::calls("cuMemcpy");
            let copies = move || (sim::calls("cuMemcpy") - first) as usize;
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    long_target.copy_from_host(&long, &long_stream).unwrap();
                }
            });
            // Whether a short upload starts and ends between two chunks of one long upload.
            let overtakes = (0..20).any(|shorts| {
                let of_long = |shorts: usize| copies() - shorts * 4 * MIB / CHUNK;
                let before = std::iter::repeat_with(|| of_long(shorts))
                    .find(|count| (1..LONG / CHUNK / 2).contains(&(count % (LONG / CHUNK))));
                target.copy_from_host(&short, &stream).unwrap();
                before.map(|it| it / (LONG / CHUNK)) == Some(of_long(shorts + 1) / (LONG / CHUNK))
            });
            is_over.store(true, SeqCst);
            overtakes
        });
        assert!(overtakes, "with {threads} threads");
    }
    assert_all(&long_target, 1, &stream);
    assert_all(&target, 2, &stream);
    Ok(())
}
