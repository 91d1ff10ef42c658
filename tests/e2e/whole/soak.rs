//! Everything at once, in two processes. `gpu-test --soak SECONDS` says for how long.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use gpu_core::{DType, Device, ErrorKind, Grid, Result, Stream};
use gpu_dlpack::Tensor;
use gpu_dlpack::safetensors::{Checkpoint, Loader};
use gpu_jit::{Cache, Program};
use gpu_mem::{Buffer, GrowableBuffer, PinnedBuffer, Pool, to_device};
use gpu_shm::channel::{Receiver, Sender};
use gpu_shm::published::{Draft, Publisher, Reader};
use gpu_shm::{Link, Listener, Region};
use ndarray::{Array, s};
use test_kit::dlpack::Theirs;
use test_kit::peer::{Peer, role, unique};
use test_kit::support::{MIB, assert_all, filled, hold_for};
use test_kit::{TestResult, sim, tests};

tests! {
    [Driver, Toolkit, WholeGpu, NoSanitizer] => [every_value_is_right_and_nothing_grows],
}

const THREADS: usize = 8;
const ROUNDS: u32 = 10;
/// Measuring starts after these, which fill the caches of the driver and of `malloc`.
const WARM_ROUNDS: u32 = 2;
const SLOT_WORDS: usize = 1 << 16;

struct Soak {
    device: Device,
    /// Small enough to run out.
    capped: Pool,
    cache: Cache,
    channel: Mutex<(Sender, Receiver, u32)>,
    steps: AtomicU64,
    times_out_of_memory: AtomicU64,
}

type Step = fn(&Soak, &mut Rng, &[Stream; 3]) -> Result<()>;
const STEPS: [Step; 8] = [
    allocate,
    transfer,
    transfer_pinned,
    share,
    exchange,
    run_kernel,
    replay_while_growing,
    load_and_publish,
];

fn len_up_to(most: usize, random: &mut Rng) -> usize {
    (most as f64).powf(random.f64()).ceil() as usize
}

/// Buffers that are dropped while other streams still read them, until the pool runs out.
fn allocate(soak: &Soak, random: &mut Rng, streams: &[Stream; 3]) -> Result<()> {
    let (mut kept, mut copies) = (Vec::new(), Vec::new());
    for turn in 0..20 {
        let (value, [from, to]) = (random.u32(..), [turn, turn + 1].map(|it| &streams[it % 3]));
        match filled(&soak.capped, 4 * len_up_to(10 * MIB, random), value, from) {
            Ok(buffer) => {
                hold_for(to, random.u64(..50))?;
                copies.push((
                    buffer.slice(buffer.len().saturating_sub(4096)..)?.to_buffer(to)?,
                    value,
                ));
                kept.extend(random.bool().then_some(buffer));
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                soak.times_out_of_memory.fetch_add(1, Relaxed);
                kept.clear();
            }
            Err(error) => return Err(error),
        }
    }
    copies.iter().for_each(|(copy, value)| assert_all(copy, *value, &streams[0]));
    Ok(())
}

fn matrix(most: usize, random: &mut Rng) -> Array<u32, ndarray::Ix2> {
    let (first, shape) = (random.u32(..), (len_up_to(most, random), len_up_to(most, random)));
    Array::from_shape_fn(shape, |(row, column)| first ^ (row * most + column) as u32)
}

fn transfer(_: &Soak, random: &mut Rng, [up, down, _]: &[Stream; 3]) -> Result<()> {
    let array = matrix(2000, random);
    let view = if random.bool() { array.t() } else { array.view() };
    assert!(to_device(&view, up)?.to_host(down)? == view);
    Ok(())
}

fn transfer_pinned(soak: &Soak, random: &mut Rng, [up, down, _]: &[Stream; 3]) -> Result<()> {
    let values = Vec::from_iter(matrix(500, random));
    let mut buffer = Buffer::zeroed(values.len(), down)?;
    drop(buffer.copy_from_pinned(PinnedBuffer::from_slice(&values, &soak.device)?, up)?);
    let back = buffer.copy_to_pinned(PinnedBuffer::zeroed(values.len(), &soak.device)?, down)?;
    assert!(*back.wait()? == values);
    Ok(())
}

fn share(soak: &Soak, random: &mut Rng, _: &[Stream; 3]) -> Result<()> {
    let array = matrix(300, random);
    let region = Region::create(&soak.device, &format!("soak{}", random.u64(..)), 4 * array.len())?;
    region.write(0, &[&array])?;
    let tensor = Tensor::from_region(&region, 0, DType::U32, array.shape())?;
    drop(region);
    assert!(tensor.to_host_array::<u32>()? == array.into_dyn());
    Ok(())
}

fn exchange(_: &Soak, random: &mut Rng, [theirs, ours, _]: &[Stream; 3]) -> Result<()> {
    let array = matrix(500, random);
    let buffer = to_device(&array, theirs)?.into_buffer();
    let (imported, deletions) = Theirs::of_buffer(&buffer).import(Some(theirs));
    // The simulator does not run the kernel that a strided copy needs.
    let part = s![..;if sim::is_loaded() { 1 } else { -2 }, ..];
    let copy = imported?.reshape(array.shape())?.slice(part)?.to_device_tensor(ours)?;
    // SAFETY: it is a new export.
    let copy =
        unsafe { Tensor::from_dlpack(copy.into_dlpack(Some(theirs))?.into_raw(), Some(theirs)) }?;
    assert!(copy.to_host_array::<u32>()? == array.slice(part).into_dyn());
    while deletions() == 0 {
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

fn adder(addend: u32) -> Program {
    let source =
        "extern \"C\" __global__ void add(unsigned *values) { values[threadIdx.x] += ADDEND; }";
    Program::new(source).define("ADDEND", addend)
}

fn run_kernel(soak: &Soak, random: &mut Rng, [first, second, _]: &[Stream; 3]) -> Result<()> {
    let addend = random.u32(..4);
    let artifact = soak.cache.compile(&adder(addend), soak.device.arch())?;
    assert!(artifact.is_hit());
    if !sim::is_loaded() {
        let (add, mut values) =
            (artifact.load(&soak.device)?.kernel("add")?, Buffer::filled(64, 5, first)?);
        // SAFETY: each thread has an element.
        unsafe { add.launch(second, Grid::new(1, 64), &mut values) }?;
        assert_all(&values, 5 + addend, first);
    }
    Ok(())
}

/// A graph with a temporary reads the start of a buffer that grows between its replays.
fn replay_while_growing(soak: &Soak, random: &mut Rng, streams: &[Stream; 3]) -> Result<()> {
    let ([captured, other, _], len) = (streams, len_up_to(MIB / 4, random));
    let pool = gpu_mem::default_pool(&soak.device)?;
    let mut growing = GrowableBuffer::with_capacity_in(4 * MIB, pool, other)?;
    growing.resize(len, 0, other)?;
    let (graph, copy) =
        captured.capture(|| growing.slice(..len)?.to_buffer(captured)?.to_buffer(captured))?;
    for stream in streams {
        let (value, more) = (random.u32(..), len_up_to(MIB, random));
        growing.resize(growing.len() + more, 0, other)?;
        growing.fill(value, other)?;
        graph.launch(stream)?;
        assert_all(&copy, value, other);
    }
    Ok(())
}

fn load_and_publish(soak: &Soak, random: &mut Rng, [stream, ..]: &[Stream; 3]) -> Result<()> {
    let (array, file) = (matrix(1000, random), tempfile::NamedTempFile::new()?);
    let data: &[u8] = bytemuck::cast_slice(array.as_slice().unwrap());
    let (shape, offsets) = (array.shape(), [0, data.len()]);
    let header =
        format!(r#"{{"w":{{"dtype":"U32","shape":{shape:?},"data_offsets":{offsets:?}}}}}"#);
    std::fs::write(&file, [&header.len().to_le_bytes(), header.as_bytes(), data].concat())?;

    let (checkpoint, name) = (Checkpoint::open(&file)?, unique(random.u64(..)));
    let draft = Draft::on_device(&soak.device, [("w", DType::U32, shape)])?;
    let target = draft.tensor("w")?.slice_mut::<u8>(0, data.len())?;
    Loader::new(stream).load_into([(checkpoint.entry("w")?, target)])?;
    let mut publisher = Publisher::bind(&name)?;
    publisher.publish(draft)?;
    let weights = Reader::connect(&name)?.receive()?;
    drop(publisher);
    assert!(weights.tensor("w")?.read::<u32, _>(0, array.dim())? == array);
    Ok(())
}

impl Soak {
    /// Sends a numbered tensor to the other process and checks the one that it sends. Says whether
    /// both want to go on.
    fn trade(&self, goes_on: bool, stream: &Stream) -> Result<bool> {
        let (sender, receiver, number) = &mut *self.channel.lock().unwrap();
        *number += 1;
        let slot = sender.acquire()?;
        slot.slice_mut(0, SLOT_WORDS)?.fill(*number, stream)?;
        slot.send(DType::U32, &[SLOT_WORDS - usize::from(!goes_on)])?;
        let tensor = Tensor::try_from(&receiver.receive()?)?;
        assert_all(&tensor.to_device_array(stream)?.into_buffer(), *number, stream);
        Ok(goes_on && tensor.len() == SLOT_WORDS)
    }

    fn round(&self, seed: u64, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        let work = |thread: u64| {
            let mut random = Rng::with_seed(seed * 100 + thread);
            let streams = [
                self.device.new_stream()?,
                self.device.new_stream()?,
                self.device.shared_stream()?,
            ];
            loop {
                for step in STEPS {
                    step(self, &mut random, &streams)?;
                    self.steps.fetch_add(1, Relaxed);
                }
                let goes_on = Instant::now() < end;
                if !(if thread == 0 { self.trade(goes_on, &streams[0])? } else { goes_on }) {
                    return Result::Ok(());
                }
            }
        };
        std::thread::scope(|scope| {
            let threads =
                Vec::from_iter((0..THREADS as u64).map(|it| scope.spawn(move || work(it))));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    }

    /// Resident bytes, the device's taken bytes, and open files, while both processes rest.
    fn footprint(&self) -> Result<[usize; 3]> {
        let stream = self.device.shared_stream()?;
        for pool in
            [&self.capped, gpu_mem::default_pool(&self.device)?, Pool::pinned(&self.device)?]
        {
            pool.trim()?;
            assert_eq!(pool.pool_size(), 0);
        }
        // SAFETY: it only gives back free pages.
        unsafe { libc::malloc_trim(0) };
        self.trade(false, &stream)?;
        let pages = std::fs::read_to_string("/proc/self/statm")?;
        let resident =
            pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size();
        let (memory, files) =
            (self.device.memory_info()?, std::fs::read_dir("/proc/self/fd")?.count());
        self.trade(false, &stream)?;
        Ok([resident, memory.total - memory.free, files])
    }
}

fn every_value_is_right_and_nothing_grows() -> TestResult {
    // With huge pages, resident memory moves by 2 MiB for a byte.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    // Left to adapt, `malloc` keeps up to 64 MiB of free memory for each thread.
    // SAFETY: no other thread runs yet.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
    let (device, name) = (Device::new(0)?, role().unwrap_or_else(|| unique("soak")));
    let (peer, [there, back]) = if role().is_some() {
        let (first, second) = (Link::connect(&name)?, Link::connect(&name)?);
        (None, [second, first])
    } else {
        let (listener, peer) = (Listener::bind(&name)?, Peer::again(&name)?);
        (Some(peer), [listener.accept()?, listener.accept()?])
    };
    let channel = (Sender::on_device(there, &device, 2, 4 * SLOT_WORDS)?, Receiver::new(back)?, 0);
    let (capped, cache) =
        (Pool::builder(&device).max_size(64 * MIB).build()?, Cache::open_default()?);
    (0..4).try_for_each(|addend| cache.compile(&adder(addend), device.arch()).map(drop))?;
    let soak = Soak {
        device,
        capped,
        cache,
        channel: Mutex::new(channel),
        steps: 0.into(),
        times_out_of_memory: 0.into(),
    };
    // This makes the staging ring, which is kept.
    to_device(&vec![0u8; 64 * MIB], &device.shared_stream()?)?;

    let seconds = std::env::var(test_kit::variables::SOAK).map_or(Ok(3), |it| it.parse())?;
    let mut footprints = Vec::new();
    for round in 0..ROUNDS {
        soak.round(
            2 * u64::from(round) + u64::from(peer.is_some()),
            Duration::from_secs(seconds) / ROUNDS,
        )?;
        footprints.push(soak.footprint()?);
    }
    let summary = format!(
        "{:?} steps, {:?} out of memory: {footprints:?}",
        soak.steps, soak.times_out_of_memory
    );
    // In one write, since both processes have this file.
    std::io::stderr().write_all(format!("note: {summary}\n").as_bytes())?;
    let (first, last) = (footprints[WARM_ROUNDS as usize - 1], footprints[ROUNDS as usize - 1]);
    assert!(
        last[0] < first[0] + 16 * MIB && last[1] <= first[1] + 8 * MIB && last[2] == first[2],
        "{summary}"
    );
    assert!(soak.times_out_of_memory.into_inner() > 0);
    peer.into_iter().for_each(Peer::succeeds);
    Ok(())
}
