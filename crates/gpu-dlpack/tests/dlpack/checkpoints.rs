//! Loading safetensors checkpoints.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;

use gpu_core::internal::driver::types::{CUDA_ERROR_UNKNOWN, CUDA_SUCCESS};
use gpu_core::{DType, Error};
use gpu_dlpack::Tensor;
use gpu_dlpack::safetensors::{Checkpoint, Loader};
use gpu_mem::resource::Limiting;
use gpu_mem::{Buffer, DeviceArray, Staging, default_pool, override_resource, to_device};
use serde_json::json;
use test_kit::dlpack::Theirs;
use test_kit::support::{MIB, assert_all, hold, streams};
use test_kit::{TestResult, assert_fails, sim, tests};

tests! {
    [NoDriver] => [listing_needs_no_driver],
    [Driver] => [
        every_type_arrives,
        a_large_checkpoint_arrives_with_progress,
        chosen_entries_and_rows_arrive_in_the_order_asked,
        existing_memory_is_filled_after_its_earlier_work,
        many_parts_of_one_region_are_filled_and_their_gaps_kept,
        an_unfit_target_is_refused_before_anything_is_written,
        the_callback_may_copy_and_may_stop_the_load,
        a_file_that_shrinks_is_named_and_leaks_nothing,
        a_replaced_file_is_read_as_it_was,
        a_full_device_is_an_error_and_leaks_nothing,
    ],
    [Sim] => [
        small_tensors_share_copies_and_nothing_is_staged_on_the_device,
        a_callbacks_error_or_panic_stops_the_other_threads,
        any_driver_call_may_fail,
    ],
}

/// A name, a type as the format calls it, a shape, and the bytes.
pub type Stored<'a> = (&'a str, &'a str, &'a [usize], &'a [u8]);

pub fn file_with(header: impl ToString, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// Unlike the usual writer, it neither sorts nor aligns the tensors.
pub fn file_of(tensors: &[Stored<'_>]) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        data.extend_from_slice(bytes);
    }
    file_with(header, &data)
}

fn saved(tensors: &[Stored<'_>]) -> gpu_core::Result<(tempfile::NamedTempFile, Checkpoint)> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, file_of(tensors))?;
    Checkpoint::open(&file).map(|checkpoint| (file, checkpoint))
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

pub fn bytes_of(tensor: &Tensor) -> gpu_core::Result<Vec<u8>> {
    let stream = tensor.device().expect("it is on a device").new_stream()?;
    let mut bytes = Buffer::zeroed(tensor.size_in_bytes(), &stream)?;
    tensor.copy_to(&mut bytes, &stream)?;
    bytes.to_host(&stream)
}

fn listing_needs_no_driver() -> TestResult {
    let (_file, checkpoint) =
        saved(&[("z", "BF16", &[2, 3], &[0; 12]), ("a", "I64", &[], &[0; 8])])?;
    let listed = checkpoint.entries().iter();
    let listed =
        Vec::from_iter(listed.map(|it| (it.name(), it.dtype(), it.shape(), it.size_in_bytes())));
    assert_eq!(listed, [("z", DType::BF16, &[2, 3][..], 12), ("a", DType::I64, &[], 8)]);
    assert_eq!(json!(checkpoint.metadata()), json!({"format": "pt"}));
    assert!(assert_fails!(checkpoint.entry("b"), NotFound).ends_with("has no tensor \"b\""));
    Ok(())
}

fn every_type_arrives() -> TestResult {
    use DType::*;
    let (_, [stream]) = streams()?;
    #[rustfmt::skip]
    let types = [
        ("F6_E2M3", F6E2M3FN), ("F64", F64), ("F6_E3M2", F6E3M2FN), ("F4", F4E2M1FN), ("BOOL", Bool),
        ("U8", U8), ("U16", U16), ("U32", U32), ("U64", U64), ("I8", I8), ("I16", I16), ("I32", I32),
        ("I64", I64), ("F16", F16), ("BF16", BF16), ("F32", F32), ("C64", Complex64),
        ("F8_E4M3", F8E4M3FN), ("F8_E5M2", F8E5M2), ("F8_E8M0", F8E8M0FNU),
        ("F8_E4M3FNUZ", F8E4M3FNUZ), ("F8_E5M2FNUZ", F8E5M2FNUZ),
    ];
    let data = noise(200);
    let stored = |index: usize| {
        let (name, dtype) = types[index];
        (name, name, &[3, 4][..], &data[index..][..12 * dtype.size_in_bits().unwrap() / 8])
    };
    let mut tensors = Vec::from_iter((0..types.len()).map(stored));
    let half = 0.5f32.to_le_bytes();
    tensors.extend([("empty", "F32", &[5, 0][..], &[][..]), ("scalar", "F32", &[], &half)]);
    let loaded = saved(&tensors)?.1.load_all(&stream)?;
    for (name, _, shape, bytes) in tensors {
        assert_eq!((loaded[name].shape(), &bytes_of(&loaded[name])?[..]), (shape, bytes), "{name}");
    }
    assert_eq!(types.map(|(name, _)| (name, loaded[name].dtype())), types);
    assert_eq!(loaded["scalar"].to_host_array::<f32>()?.sum(), 0.5);
    assert!(saved(&[])?.1.load_all(&stream)?.is_empty());
    Ok(())
}

fn a_large_checkpoint_arrives_with_progress() -> TestResult {
    let (device, [stream]) = streams()?;
    let (a, b, c) = (noise(9 * MIB + 1), noise(6), noise(4 * MIB));
    let (_file, checkpoint) =
        saved(&[("a", "U8", &[a.len()], &a), ("b", "F16", &[3], &b), ("c", "F32", &[MIB], &c)])?;
    let (total, caller) = (a.len() + b.len() + c.len(), std::thread::current().id());
    for threads in [0, 1, 4] {
        Staging::new().threads(threads).max_memory(MIB).install(&device)?;
        let mut reports = Vec::new();
        let loader = Loader::new(&stream).on_progress(|done, all| {
            assert_eq!((all, std::thread::current().id()), (total, caller));
            reports.push(done);
            Ok(())
        });
        for (tensor, bytes) in loader.load(checkpoint.entries())?.iter().zip([&a, &b, &c]) {
            assert!(bytes_of(tensor)? == *bytes, "{tensor:?} with {threads} threads");
        }
        assert_eq!(reports.pop(), Some(total));
        assert!(reports.is_sorted() && reports.iter().all(|done| *done < total), "{reports:?}");
        // Other threads may do all the rest during the caller's first turn.
        assert!(threads > 1 || reports.len() > 2, "{reports:?}");
    }
    Ok(())
}

fn chosen_entries_and_rows_arrive_in_the_order_asked() -> TestResult {
    let (_, [stream]) = streams()?;
    let data = noise(40);
    let (_file, checkpoint) = saved(&[
        ("matrix", "I16", &[5, 4], &data),
        ("nibbles", "F4", &[4, 3], &data[..6]),
        ("scalar", "U8", &[], &[9]),
    ])?;
    let [matrix, nibbles, scalar] = checkpoint.entries() else { panic!("{checkpoint:?}") };
    let (middle, none) = (matrix.rows(1..=3)?, matrix.rows(5..)?);
    let chosen = [scalar, &nibbles.rows(2..)?, &middle.rows(1..2)?, &none, &middle];
    let expected: [(&[usize], &[u8]); 5] = [
        (&[], &[9]),
        (&[2, 3], &data[3..6]),
        (&[1, 4], &data[16..24]),
        (&[0, 4], &[]),
        (&[3, 4], &data[8..32]),
    ];
    for (tensor, expected) in Loader::new(&stream).load(chosen)?.iter().zip(expected) {
        assert_eq!((tensor.shape(), &bytes_of(tensor)?[..]), expected);
    }
    assert_fails!(matrix.rows(..6), OutOfBounds);
    assert_fails!(matrix.rows(..=usize::MAX), OutOfBounds);
    assert_fails!(middle.rows(4..), OutOfBounds);
    assert_fails!(scalar.rows(..), InvalidInput);
    assert_fails!(nibbles.rows(1..), InvalidInput);
    assert_fails!(nibbles.rows(..1), InvalidInput);
    Ok(())
}

fn existing_memory_is_filled_after_its_earlier_work() -> TestResult {
    let (_, [busy, loading]) = streams()?;
    let (_file, checkpoint) = saved(&[("w", "U32", &[2], bytemuck::bytes_of(&[1u32, 2]))])?;
    let entry = checkpoint.entry("w")?;
    let mut buffer = Buffer::<u32>::zeroed(4, &busy)?;
    hold(&busy)?;
    buffer.fill(7, &busy)?;
    Loader::new(&loading).load_into([(entry, buffer.slice_mut(1..3)?.cast_mut::<u8>()?)])?;
    assert_eq!(buffer.to_host(&busy)?, [7, 1, 2, 7]);

    // Another library has queued that work, on the stream of its export.
    hold(&busy)?;
    buffer.fill(8, &busy)?;
    let theirs = Theirs::of_buffer(&buffer).import(Some(&busy)).0?;
    let mut tail = theirs.slice(ndarray::s![2..])?;
    Loader::new(&loading).load_into_tensors([(entry, &mut tail)])?;
    assert_eq!(buffer.to_host(&busy)?, [8, 8, 1, 2]);
    Ok(())
}

/// They are more than a load claims one by one.
fn many_parts_of_one_region_are_filled_and_their_gaps_kept() -> TestResult {
    const PARTS: usize = 40_000;
    let (device, [busy, loading]) = streams()?;
    let data = noise(2 * PARTS);
    let (_file, checkpoint) = saved(&[("w", "U8", &[PARTS, 2], &data)])?;
    let rows = (0..PARTS).map(|row| checkpoint.entry("w")?.rows(row..=row));
    let rows = rows.collect::<Result<Vec<_>, _>>()?;
    let region = gpu_dlpack::gpu_shm::FdRegion::on_device(&device, 3 * PARTS)?;
    // Only the last part has earlier work, so the claims have to reach that far.
    hold(&busy)?;
    region.slice_mut::<u8>(3 * PARTS - 3, 2)?.fill(7, &busy)?;
    let parts = (0..PARTS).map(|row| region.slice_mut::<u8>(3 * row, 2));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    Loader::new(&loading).load_into(rows.iter().zip(parts).rev())?;
    let expected = Vec::from_iter(data.chunks(2).flat_map(|row| [row[0], row[1], 0]));
    assert!(region.slice::<u8>(0, 3 * PARTS)?.to_host(&busy)? == expected);
    Ok(())
}

fn an_unfit_target_is_refused_before_anything_is_written() -> TestResult {
    let (_, [stream]) = streams()?;
    let (_file, checkpoint) = saved(&[("w", "U32", &[2, 2], &[1; 16])])?;
    let (entry, loader) = (checkpoint.entry("w")?, || Loader::new(&stream));
    let (mut fit, mut short) = (Buffer::<u32>::zeroed(4, &stream)?, Buffer::zeroed(15, &stream)?);
    let targets = [(entry, fit.cast_mut::<u8>()?), (entry, short.as_slice_mut())];
    let message = assert_fails!(loader().load_into(targets), InvalidInput);
    assert!(message.contains("\"w\"") && message.ends_with("16 bytes, and its target 15"));
    assert_all(&fit, 0, &stream);

    let square = || DeviceArray::<u32, _>::zeroed((2, 2), &stream).map(Tensor::from);
    let into = |mut tensor: Tensor| loader().load_into_tensors([(entry, &mut tensor)]);
    assert_fails!(into(square()?.permute(&[1, 0])?), InvalidInput);
    assert_fails!(into(Tensor::from(fit)), InvalidInput);
    assert_fails!(into(DeviceArray::<f32, _>::zeroed((2, 2), &stream)?.into()), InvalidInput);
    assert_fails!(into(ndarray::Array2::<u32>::zeros((2, 2)).into()), WrongDevice);
    let read_only = crate::round_trip(square()?.to_dlpack(Some(&stream))?, Some(&stream))?;
    assert_fails!(into(read_only), PermissionDenied);
    let mut tied = square()?;
    let mut twin = tied.clone();
    let both = [(entry, &mut tied), (entry, &mut twin)];
    assert!(assert_fails!(loader().load_into_tensors(both), InvalidInput).contains("overlap"));
    assert_fails!(stream.capture(|| checkpoint.load_all(&stream)), Capturing);
    Ok(into(square()?)?)
}

fn the_callback_may_copy_and_may_stop_the_load() -> TestResult {
    let (device, [stream]) = streams()?;
    // The callback's own copy needs the only lane.
    Staging::new().threads(1).max_memory(MIB).install(&device)?;
    let (_file, checkpoint) = saved(&[("w", "U8", &[8 * MIB], &noise(8 * MIB))])?;
    let mut calls = 0;
    let loader = Loader::new(&stream).on_progress(|_, _| {
        assert_all(&to_device(&vec![5; MIB], &stream)?, 5, &stream);
        calls += 1;
        if calls == 2 { Err(Error::other("enough")) } else { Ok(()) }
    });
    assert_eq!(assert_fails!(loader.load(checkpoint.entries()), Other), "enough");
    assert_eq!((calls, default_pool(&device)?.live_bytes()), (2, 0));

    let panicking = || Loader::new(&stream).on_progress(|_, _| panic!()).load(checkpoint.entries());
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
    assert!(bytes_of(&checkpoint.load_all(&stream)?["w"])? == noise(8 * MIB));
    assert_eq!(default_pool(&device)?.live_bytes(), 0);
    Ok(())
}

fn a_file_that_shrinks_is_named_and_leaks_nothing() -> TestResult {
    let (device, [stream]) = streams()?;
    let open_files = || Path::new("/proc/self/fd").read_dir().map(Iterator::count);
    let data = noise(8 * MIB);
    for threads in [0, 1, 4] {
        Staging::new().threads(threads).max_memory(MIB).install(&device)?;
        // The driver opens files of its own on first use.
        to_device(&data, &stream)?;
        let before = open_files()?;
        let (file, checkpoint) =
            saved(&[("a", "U8", &[4], &[0; 4]), ("b", "U8", &[8 * MIB], &data)])?;
        let shrink = || Ok(file.as_file().set_len(7 * MIB as u64)?);
        // Several threads may have read it all before the first report.
        if threads > 1 {
            shrink()?;
        }
        let loaded = Loader::new(&stream).on_progress(|_, _| shrink()).load(checkpoint.entries());
        let message = assert_fails!(loaded, InvalidData);
        let cause = format!("{}: the file has shrunk", file.path().display());
        assert!(message.starts_with(&cause), "{message}");
        drop((file, checkpoint));
        assert_eq!((default_pool(&device)?.live_bytes(), open_files()?), (0, before));
    }
    Ok(())
}

fn a_replaced_file_is_read_as_it_was() -> TestResult {
    let (_, [stream]) = streams()?;
    let (file, checkpoint) = saved(&[("w", "U8", &[2], &[1, 2])])?;
    let entry = checkpoint.entry("w")?.clone();
    drop(checkpoint);
    saved(&[("w", "U8", &[2], &[3, 4])])?.0.persist(&file)?;
    assert_eq!(bytes_of(&Loader::new(&stream).load([&entry])?[0])?, [1, 2]);
    Ok(())
}

fn a_full_device_is_an_error_and_leaks_nothing() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = default_pool(&device)?;
    let _limited = override_resource(&device, Limiting::new(pool, 1500))?;
    let (_file, checkpoint) =
        saved(&[("a", "U8", &[1000], &[0; 1000]), ("b", "I8", &[1000], &[0; 1000])])?;
    let message = assert_fails!(checkpoint.load_all(&stream), OutOfMemory);
    assert!(message.starts_with("loading Entry(\"b\""), "{message}");
    assert_eq!(pool.live_bytes(), 0);
    Ok(())
}

fn small_tensors_share_copies_and_nothing_is_staged_on_the_device() -> TestResult {
    let (device, [stream]) = streams()?;
    Staging::new().threads(2).install(&device)?;
    let (names, data) = (Vec::from_iter((0..10_000).map(|it| it.to_string())), noise(10_000 << 10));
    let stored = names.iter().zip(data.chunks(1024));
    let stored = Vec::from_iter(stored.map(|(name, bytes)| (&name[..], "F32", &[256][..], bytes)));
    let mut tensors = saved(&stored)?.1.load_all(&stream)?;
    assert!(sim::calls("cuMemcpy") < 100, "{} copies", sim::calls("cuMemcpy"));
    let pool = default_pool(&device)?;
    assert_eq!(pool.peak_pool_size(), data.len().next_multiple_of(2 * MIB));

    let kept = tensors.remove("7777").unwrap();
    drop(tensors);
    assert_eq!(pool.live_bytes(), 1024);
    assert_eq!(bytes_of(&kept)?, stored[7777].3);
    Ok(())
}

fn a_callbacks_error_or_panic_stops_the_other_threads() -> TestResult {
    let (device, [stream]) = streams()?;
    // So many chunks that half of them outlast a thread's turn on a shared core.
    Staging::new().threads(2).max_memory(MIB / 4).install(&device)?;
    let (_file, checkpoint) = saved(&[("w", "U8", &[256 * MIB], &vec![0; 256 * MIB])])?;
    let copies = || sim::calls("cuMemcpy");
    checkpoint.load_all(&stream)?;
    let whole = copies();
    for panics in [false, true] {
        let stops_early = |_| {
            let start = copies();
            let loader = Loader::new(&stream).on_progress(|_, _| {
                // A thread that has not begun would not go on in any case.
                let alone = copies();
                while copies() == alone && alone - start < whole {
                    std::thread::yield_now();
                }
                // Unlike `panic!`, this takes no time to print.
                if panics { resume_unwind(Box::new("enough")) } else { Err(Error::other("enough")) }
            });
            match catch_unwind(AssertUnwindSafe(|| loader.load(checkpoint.entries()))) {
                Ok(loaded) => assert!(loaded.is_err() && !panics),
                Err(payload) => assert_eq!(payload.downcast_ref(), Some(&"enough")),
            }
            copies() - start < whole / 2
        };
        // The other thread may run far ahead while this one has no core.
        assert!(
            (0..20).any(stops_early),
            "it read on after {}",
            ["an error", "a panic"][usize::from(panics)]
        );
    }
    Ok(())
}

fn any_driver_call_may_fail() -> TestResult {
    let (device, [stream]) = streams()?;
    let data = noise(MIB);
    let (a, b) = data.split_at(1024);
    let (_file, checkpoint) = saved(&[("a", "U8", &[a.len()], a), ("b", "U8", &[b.len()], b)])?;
    for threads in [0, 2] {
        Staging::new().threads(threads).max_memory(MIB).install(&device)?;
        checkpoint.load_all(&stream)?;
        let before = sim::calls("");
        checkpoint.load_all(&stream)?;
        let (calls, mut errors) = (sim::calls("") - before, 0);
        for skip in 0..calls {
            // The load gets this memory, and must not find the right bytes there already.
            drop([Buffer::<u8>::zeroed(a.len(), &stream)?, Buffer::zeroed(b.len(), &stream)?]);
            sim::fail("cu", skip, CUDA_ERROR_UNKNOWN.raw());
            let outcome = checkpoint.load_all(&stream);
            sim::fail("", 0, CUDA_SUCCESS.raw());
            errors += u64::from(outcome.is_err());
            if let Ok(tensors) = outcome {
                assert!([bytes_of(&tensors["a"])?, bytes_of(&tensors["b"])?] == [a, b]);
            }
            assert_eq!(default_pool(&device)?.live_bytes(), 0, "call {skip}");
        }
        assert!(errors > calls / 4, "{errors} of {calls}");
    }
    Ok(())
}
