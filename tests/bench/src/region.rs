//! Writing and reading a CUDA region, beside tritonclient.

use anyhow::{Result, ensure};
use gpu_core::internal::driver::api;
use gpu_core::{Device, DeviceGuard, Error};
use gpu_shm::Region;
use ndarray::Array1;

use super::table::{Table, speed_up};
use super::{number, python, race};

const SIZE: usize = 256 << 20;

pub fn run(device: &Device) -> Result<()> {
    let (region, mut random) =
        (Region::create(device, "bench", SIZE)?, fastrand::Rng::with_seed(4));
    let values = Array1::from_shape_simple_fn(SIZE / 4, || random.f32());
    let [write, read] = race([&mut || Ok(region.write(0, &[&values]).map(drop)?), &mut || {
        Ok(region.read::<f32, _>(0, values.len()).map(drop)?)
    }])?;
    ensure!(region.read::<f32, _>(0, values.len())? == values, "the values did not come back");

    let (_current, address, mut host) =
        (DeviceGuard::new(device)?, region.slice::<u8>(0, 4096)?.ptr(), [0u8; 4096]);
    let [read_small, bare] =
        race([&mut || Ok(region.read::<f32, _>(0, 1024).map(drop)?), &mut || {
            // SAFETY: both sides have that many bytes.
            Ok(unsafe { api::cuMemcpyDtoH(host.as_mut_ptr().cast(), address.address(), 4096) }
                .map_err(Error::from)?)
        }])?;

    let in_python = python("tritonclient_region.py", &[SIZE.to_string().as_ref()])?;
    let theirs = &in_python["tritonclient"];
    let mut table = Table::new(["", "ours", "peer", "ours over peer"]);
    for (name, ours, peer) in [
        ("write 256 MiB, tritonclient", write, number(&theirs["write"])?),
        ("read 256 MiB into a new array, tritonclient", read, number(&theirs["read"])?),
        ("read 4 KiB, tritonclient", read_small, number(&theirs["read_small"])?),
        ("read 4 KiB, bare cuMemcpyDtoH", read_small, bare),
    ] {
        table.row([
            name.into(),
            format!("{:.1}", ours * 1e6),
            format!("{:.1}", peer * 1e6),
            speed_up(ours, peer),
        ]);
    }
    table.print("A CUDA region of 256 MiB, microseconds");

    let mut table = Table::new(["", "gpu_mem.triton", "times our Rust call", "over tritonclient"]);
    for (name, key, rust) in [
        ("write 256 MiB", "write", write),
        ("read 256 MiB into a new array", "read", read),
        ("read 4 KiB", "read_small", read_small),
    ] {
        let ours = number(&in_python["ours"][key])?;
        table.row([
            name.into(),
            format!("{:.1}", ours * 1e6),
            format!("{:.2}", ours / rust),
            speed_up(ours, number(&theirs[key])?),
        ]);
    }
    table.print("The same from Python, microseconds");
    Ok(())
}
