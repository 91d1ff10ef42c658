//! Blocking copies of pageable memory.

use anyhow::{Result, ensure};
use gpu_core::internal::driver::api;
use gpu_core::internal::driver::types::Handle;
use gpu_core::{Device, DeviceGuard, Stream};
use gpu_mem::{Buffer, PinnedBuffer, Pool};
use ndarray::Array2;

use super::table::{Table, speed_up};
use super::{number, python, race};

/// The driver's own copy and the wait for it, with the device current already.
///
/// # Safety
/// Both ranges are valid, and nothing else uses them.
unsafe fn driver_copy(to: u64, from: u64, size: usize, stream: &Stream) -> Result<()> {
    let stream = Handle(stream.as_raw());
    // SAFETY: the caller keeps both ranges valid and to itself, and we wait for the copy.
    let copied = unsafe {
        api::cuMemcpyAsync(to, from, size, stream).and_then(|()| api::cuStreamSynchronize(stream))
    };
    Ok(copied.map_err(gpu_core::Error::from)?)
}

fn row(size: usize, [ours, driver, pinned]: [f64; 3]) -> [String; 6] {
    let name =
        if size < 1 << 20 { format!("{} KiB", size >> 10) } else { format!("{} MiB", size >> 20) };
    let rate = |seconds: f64| format!("{:.2}", size as f64 / seconds / 1e9);
    [
        name,
        rate(ours),
        rate(driver),
        speed_up(ours, driver),
        rate(pinned),
        format!("{:.0}%", 100.0 * pinned / ours),
    ]
}

pub fn run(device: &Device) -> Result<()> {
    const LARGEST: usize = 1 << 30;
    let (stream, _current) = (device.new_stream()?, DeviceGuard::new(device)?);
    let mut source = vec![0u8; LARGEST];
    fastrand::Rng::with_seed(3).fill(&mut source);
    let (mut ours_back, mut theirs_back) = (vec![1u8; LARGEST], vec![1u8; LARGEST]);
    let mut pinned = PinnedBuffer::from_slice(&source, device)?;
    let (mut ours, theirs) =
        (Buffer::<u8>::zeroed(LARGEST, &stream)?, Buffer::<u8>::zeroed(LARGEST, &stream)?);
    let (there, locked) = (theirs.ptr().address(), pinned.as_mut_ptr() as u64);
    // SAFETY: each use below is between `theirs` and a host buffer, all of the largest size.
    let copy = |to, from, size| unsafe { driver_copy(to, from, size, &stream) };

    let header = ["size", "ours", "driver", "ours over driver", "pinned", "ours of pinned"];
    let (mut up, mut down) = (Table::new(header), Table::new(header));
    for size in [12, 14, 16, 18, 20, 21, 22, 23, 24, 26, 28, 30].map(|bits| 1usize << bits) {
        let mut part = ours.slice_mut(..size)?;
        let times = race([
            &mut || Ok(part.copy_from_host(&source[..size], &stream)?),
            &mut || copy(there, source.as_ptr() as u64, size),
            &mut || copy(there, locked, size),
        ])?;
        up.row(row(size, times));
        let times = race([
            &mut || Ok(part.copy_to_host(&mut ours_back[..size], &stream)?),
            &mut || copy(theirs_back.as_mut_ptr() as u64, there, size),
            &mut || copy(locked, there, size),
        ])?;
        down.row(row(size, times));
        ensure!(ours_back[..size] == source[..size], "{size} bytes did not come back");
    }
    up.print("Uploads of pageable memory, GB/s");
    down.print("Downloads to pageable memory, GB/s");
    drop(pinned);
    Pool::pinned(device)?.trim()?;
    transposed(&stream)
}

fn transposed(stream: &Stream) -> Result<()> {
    const SIDE: usize = 8192;
    let array = Array2::from_shape_fn((SIDE, SIDE), |(row, column)| (row * 31 + column) as f32);
    let [ours] = race([&mut || Ok(gpu_mem::to_device(&array.t(), stream).map(drop)?)])?;
    ensure!(
        gpu_mem::to_device(&array.t(), stream)?.to_host(stream)? == array.t(),
        "the transpose is wrong"
    );
    let cupy = python("cupy_transposed.py", &[SIDE.to_string().as_ref()])?;

    let mut table = Table::new(["CuPy's way", "ours", "CuPy", "ours over CuPy"]);
    let rate = |seconds: f64| format!("{:.2}", (SIDE * SIDE * 4) as f64 / seconds / 1e9);
    for (way, seconds) in cupy.as_object().into_iter().flatten() {
        let seconds = number(seconds)?;
        table.row([way.clone(), rate(ours), rate(seconds), speed_up(ours, seconds)]);
    }
    table.print("Uploading a transposed 256 MiB array into C order, GB/s");
    Ok(())
}
