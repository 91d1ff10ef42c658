//! Filling 1 MiB in one process and reading it in another, until the first has heard back.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpu_core::internal::driver::api;
use gpu_core::internal::driver::types::{Handle, LaunchConfig};
use gpu_core::{DType, Device, DeviceGuard, Grid, Kernel, Module, Stream};
use gpu_jit::{Cache, Program};
use gpu_mem::{Buffer, PinnedBuffer};
use gpu_shm::channel::{Receiver, Sender};
use gpu_shm::{Link, Listener, Region, SystemRegion};

use super::table::{Table, speed_up};
use super::{median, number, python};

const COUNT: usize = 1 << 18;
/// For each way to fill, ours and raw calls take turns this often, with `ROUNDS` each time.
const TURNS: usize = 10;
const ROUNDS: usize = 100;
const FILLS: [&str; 2] = ["kernel", "upload"];
const SOURCE: &str = r#"extern "C" __global__ void copy(unsigned *to, const unsigned *from) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    to[index] = from[index];
}"#;

/// What both processes have.
struct Side {
    stream: Stream,
    kernel: Kernel,
    raw_kernel: Handle,
    /// The kernel's source in the first process, and its target in the second.
    own: Buffer<u32>,
    flags: SystemRegion,
    _current: DeviceGuard,
}

impl Side {
    fn new(device: &Device, name: &str) -> Result<Self> {
        let (stream, _current) = (device.new_stream()?, DeviceGuard::new(device)?);
        let cubin = Cache::open_default()?.compile(&Program::new(SOURCE), device.arch())?;
        let (mut module, mut raw_kernel, none) = (Handle::NULL, Handle::NULL, std::ptr::null_mut());
        // SAFETY: the image is whole, and the pointers are to locals.
        let loaded = unsafe {
            api::cuModuleLoadDataEx(
                &mut module,
                cubin.image().as_ptr().cast(),
                0,
                std::ptr::null_mut(),
                none,
            )
            .and_then(|()| api::cuModuleGetFunction(&mut raw_kernel, module, c"copy".as_ptr()))
        };
        loaded.map_err(gpu_core::Error::from)?;
        let (kernel, own) = (
            Module::load(device, cubin.image())?.kernel("copy")?,
            Buffer::filled(COUNT, 7, &stream)?,
        );
        Ok(Self {
            stream,
            kernel,
            raw_kernel,
            own,
            flags: SystemRegion::create("flags", name, 256)?,
            _current,
        })
    }

    /// Queues the kernel, or with `upload` a copy, and waits, all by raw driver calls.
    fn raw_copy(&self, mut to: u64, mut from: u64, upload: bool) -> gpu_core::Result<()> {
        let (stream, blocks, attributes) =
            (Handle(self.stream.as_raw()), [COUNT as u32 / 256, 1, 1], std::ptr::null());
        let config = LaunchConfig {
            blocks,
            threads: [256, 1, 1],
            shared_bytes: 0,
            stream,
            attributes,
            attribute_count: 0,
        };
        let mut arguments = [(&raw mut to).cast(), (&raw mut from).cast()];
        // SAFETY: both sides have `COUNT` words, and the flags keep the two processes apart.
        unsafe {
            match upload {
                true => api::cuMemcpyAsync(to, from, 4 * COUNT, stream),
                false => api::cuLaunchKernelEx(
                    &config,
                    self.raw_kernel,
                    arguments.as_mut_ptr(),
                    std::ptr::null_mut(),
                ),
            }?;
            Ok(api::cuStreamSynchronize(stream)?)
        }
    }

    /// How many rounds process 0 or 1 has done its part of.
    fn flag(&self, process: usize) -> &AtomicU64 {
        // SAFETY: it is aligned and in the region, and both processes use it only atomically.
        unsafe { &*self.flags.host_ptr().expect("host memory").add(128 * process).cast() }
    }

    fn spin_until(&self, process: usize, rounds: u64) -> Result<()> {
        let start = Instant::now();
        while self.flag(process).load(Ordering::Acquire) < rounds {
            ensure!(start.elapsed() < Duration::from_secs(30), "the other process is gone");
        }
        Ok(())
    }
}

fn microseconds_of(times: &mut Vec<f64>, mut round: impl FnMut() -> Result<()>) -> Result<()> {
    for _ in 0..ROUNDS {
        let start = Instant::now();
        round()?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(())
}

pub fn run(device: &Device) -> Result<()> {
    let name = format!("/gpu-bench-{}", std::process::id());
    let (side, listener) = (Side::new(device, &name)?, Listener::bind(&name)?);
    let region = Region::create(device, "raw", 4 * COUNT)?;
    let mut reader = Command::new(std::env::current_exe()?);
    let mut reader = reader.args(["--reader", &name, &region.descriptor().to_string()]).spawn()?;
    let mut sender = Sender::on_device(listener.accept()?, device, 1, 4 * COUNT)?;
    let (mut slot, mut pinned) =
        (Some(sender.acquire()?), Some(PinnedBuffer::from_slice(&[7u32; COUNT], device)?));
    let (shared, host) = (
        region.slice::<u32>(0, COUNT)?.ptr().address(),
        pinned.as_ref().map_or(0, |it| it.as_ptr() as u64),
    );

    let mut medians = Vec::new();
    for upload in [false, true] {
        let (mut ours, mut raw) = (Vec::new(), Vec::new());
        for _ in 0..TURNS {
            microseconds_of(&mut ours, || {
                let filled = slot.take().expect("a slot");
                let mut target = filled.slice_mut::<u32>(0, COUNT)?;
                let transfer = pinned
                    .take_if(|_| upload)
                    .map(|host| target.copy_from_pinned(host, &side.stream));
                if !upload {
                    // SAFETY: both have `COUNT` words.
                    unsafe {
                        side.kernel.launch(
                            &side.stream,
                            Grid::covering(COUNT),
                            (&mut target, &side.own),
                        )
                    }?;
                }
                filled.send(DType::U32, &[COUNT])?;
                if let Some(transfer) = transfer {
                    pinned = Some(transfer?.wait()?);
                }
                // With one slot, this is hearing back.
                slot = Some(sender.acquire()?);
                Ok(())
            })?;
            microseconds_of(&mut raw, || {
                side.raw_copy(
                    shared,
                    if upload { host } else { side.own.ptr().address() },
                    upload,
                )?;
                side.spin_until(1, side.flag(0).fetch_add(1, Ordering::Release) + 1)
            })?;
        }
        medians.push([median(ours), median(raw)]);
    }
    ensure!(reader.wait()?.success(), "the reading process failed");

    let in_python = python("torch_handover.py", &[])?;
    let time_in_python = |fill, way| number(&in_python[format!("{fill} {way}")]).map(|it| it * 1e6);
    let cell = |time: f64| format!("{time:.1}");
    let mut table = Table::new([
        "filled by",
        "ours",
        "raw calls",
        "ours over raw",
        "torch.multiprocessing",
        "ours over torch",
    ]);
    for (fill, [ours, raw]) in FILLS.into_iter().zip(medians) {
        let torch = time_in_python(fill, "torch")?;
        table.row([
            fill.into(),
            cell(ours),
            cell(raw),
            speed_up(ours, raw),
            cell(torch),
            speed_up(ours, torch),
        ]);
    }
    table.print("Fill 1 MiB, hand it over, read it with a kernel: microseconds");

    let mut table = Table::new([
        "filled by",
        "our answer takes",
        "ours",
        "torch.multiprocessing",
        "ours over torch",
    ]);
    for fill in FILLS {
        for (way, answer) in [("both", "a second channel"), ("ours", "torch's queue")] {
            let (ours, torch) = (time_in_python(fill, way)?, time_in_python(fill, "torch")?);
            table.row([fill.into(), answer.into(), cell(ours), cell(torch), speed_up(ours, torch)]);
        }
    }
    table.print("The same from Python to Python: microseconds");
    Ok(())
}

/// The second process.
pub fn read(device: &Device, name: &str, descriptor: &str) -> Result<()> {
    // First, so that the other process does not wait for ever if a later step fails.
    let mut receiver = Receiver::new(Link::connect(name)?)?;
    let mut side = Side::new(device, name)?;
    // SAFETY: the first process waits for this one.
    let region = unsafe { Region::open("raw", &descriptor.parse()?) }?;
    let (shared, mut raw_rounds) = (region.slice::<u32>(0, COUNT)?.ptr().address(), 0);
    for _ in 0..FILLS.len() * TURNS {
        side.own.fill(0, &side.stream)?;
        for _ in 0..ROUNDS {
            let tensor = receiver.receive()?;
            let arguments = (&mut side.own, &tensor.slice::<u32>(0, COUNT)?);
            // SAFETY: both have `COUNT` words.
            unsafe { side.kernel.launch(&side.stream, Grid::covering(COUNT), arguments) }?;
            tensor.release()?;
        }
        ensure!(
            side.own.slice(COUNT - 1..)?.to_host(&side.stream)? == [7],
            "the tensor did not arrive"
        );
        for _ in 0..ROUNDS {
            raw_rounds += 1;
            side.spin_until(0, raw_rounds)?;
            side.raw_copy(side.own.ptr().address(), shared, false)?;
            side.flag(1).store(raw_rounds, Ordering::Release);
        }
    }
    Ok(())
}
