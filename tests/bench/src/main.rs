//! `cargo xtask bench`: ours beside the peers, in one run. `docs/benchmarks.md` has the methods.

mod alloc;
mod alloc_peers;
mod alloc_tails;
mod awaiting;
mod dlpack;
mod footprint;
mod gpt2;
mod graph;
mod graph_memory;
mod growable;
mod handover;
mod jit;
mod launch;
mod load;
mod process;
mod publish;
mod queueing;
mod region;
mod supplied;
mod table;
mod training;
mod transfer;
mod workloads;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use gpu_core::Device;
use gpu_jit::Toolkit;
use test_kit::{Need, sim};

use crate::process::Run;

/// Measure ours beside the peers
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Which to run; without a name, all
    #[arg(value_name = "NAME")]
    names: Vec<Name>,
    /// Be the second process of `handover`, given a name and a descriptor
    #[arg(long, hide = true, num_args = 2)]
    reader: Vec<String>,
    /// Be a reading process of `publish`, given a name
    #[arg(long, hide = true)]
    attach: Option<String>,
    /// Be a new process of `jit-cutlass`, given a task and a back end
    #[arg(long, hide = true, num_args = 2)]
    jit_task: Vec<String>,
    /// Be a new process of `jit-sweep`, given a sweep
    #[arg(long, hide = true)]
    sweep: Option<String>,
    /// Be a new process of `load`, given a checkpoint
    #[arg(long, hide = true)]
    load_task: Option<PathBuf>,
    /// Be a new process of `gpt2`, given a model's folder
    #[arg(long, hide = true)]
    gpt2_task: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    /// Launching a kernel, beside the raw call and cudarc; and awaiting an event
    Launch,
    /// Replaying a graph, beside the raw calls
    Graph,
    /// The memory that graphs of temporaries reserve, beside PyTorch
    GraphMemory,
    /// Growing a buffer in place, beside copying it and beside PyTorch
    Growable,
    /// Allocating and freeing, beside cudaMallocAsync, PyTorch and RMM
    Alloc,
    /// Reserved over live bytes, also in long runs beside PyTorch
    Footprint,
    /// Copies of pageable memory, beside the driver and CuPy
    Transfer,
    /// Loading a checkpoint, beside safetensors, InstantTensor, fastsafetensors and Run:ai's streamer
    Load,
    /// The GPT-2 example, beside transformers and beside raw launches of its graph
    Gpt2,
    /// The same, beside transformers with a static cache, which it takes a while to compile
    Gpt2Compiled,
    /// A PyTorch training job on the pool, beside its own allocator
    Training,
    /// `torch.empty`, `cupy.empty` and four PyTorch jobs on the pool, beside their own allocators
    Python,
    /// The smallest memory cap under which those jobs finish, beside PyTorch
    PythonCaps,
    /// Writing and reading a CUDA region, beside tritonclient
    Region,
    /// The channel, beside raw driver calls and torch.multiprocessing
    Handover,
    /// Many processes attaching to one published checkpoint, beside torch.multiprocessing
    Publish,
    /// Exchanging a tensor, beside a heap allocation and CuPy
    Dlpack,
    /// A small kernel from the disk cache, beside CuPy and cuda.core, and its miss
    JitHit,
    /// CUTLASS GEMMs from the disk cache, and their misses beside the bare compilers
    JitCutlass,
    /// 16 kernels compiled at once, beside one by one
    JitParallel,
    /// A CUTLASS GEMM from a Redis server, beside compiling it
    JitRemote,
    /// 16 variants over CUB and CuTe, beside bare NVRTC. It needs no GPU
    JitSweep,
}

impl Name {
    /// What xtask builds or fetches for it, beyond a toolkit and Python's modules.
    fn needs(self) -> &'static [Need] {
        match self {
            Self::Alloc => &[Need::Capi, Need::Rmm],
            Self::Load | Self::Training | Self::Python | Self::PythonCaps => &[Need::Capi],
            Self::Region | Self::Handover | Self::Publish => &[Need::Capi],
            Self::Dlpack => &[Need::Python("probe")],
            Self::JitCutlass | Self::JitSweep => &[Need::Cutlass],
            Self::JitParallel => &[Need::JitCommand],
            Self::JitRemote => &[Need::JitCommand, Need::Cutlass, Need::Redis],
            _ => &[],
        }
    }
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<()> {
    let Options { names, reader, attach, jit_task, sweep, load_task, gpt2_task } = options;
    let names = if names.is_empty() { Name::value_variants() } else { &names };
    let only_compiles = sweep.is_some() || matches!(names, [Name::JitSweep]);
    let on_a_gpu = [Need::Toolkit, Need::Gpu, Need::Python("numpy")];
    let common = if only_compiles { &on_a_gpu[..1] } else { &on_a_gpu };
    test_runner::declare_needs(names.iter().flat_map(|name| name.needs()).chain(common));
    ensure!(!cfg!(debug_assertions), "benchmarks are measured only in the release profile");
    if only_compiles {
        return sweep
            .map_or_else(|| jit::sweep::run(&Toolkit::find()?), |it| jit::sweep::task(&it));
    }
    let device = sim::real_gpus().context("benchmarks need a GPU")?[0];
    let toolkit = Toolkit::find()?;
    if let [name, descriptor] = &reader[..] {
        return handover::read(&device, name, descriptor);
    }
    if let Some(name) = attach {
        return publish::read(&device, &name);
    }
    if let [task, backend] = &jit_task[..] {
        return jit::cutlass::task(&device, task, backend);
    }
    if let Some(path) = load_task {
        return load::task(&device, &path);
    }
    if let Some(folder) = gpt2_task {
        return gpt2::task(&device, &folder);
    }
    let ((major, minor), cores) =
        (gpu_core::driver_version()?, std::thread::available_parallelism()?);
    println!("{}, driver for CUDA {major}.{minor}, {cores} cores", device.name());
    let mut failed = Vec::new();
    for name in names {
        let outcome = match name {
            Name::Launch => launch::run(&device),
            Name::Graph => graph::run(&device),
            Name::GraphMemory => graph_memory::run(&device),
            Name::Growable => growable::run(&device),
            Name::Alloc => alloc::run(&device, &toolkit),
            Name::Footprint => footprint::run(&device, &toolkit),
            Name::Transfer => transfer::run(&device),
            Name::Load => load::run(&device),
            Name::Gpt2 => gpt2::run(&device, "eager"),
            Name::Gpt2Compiled => gpt2::run(&device, "compiled"),
            Name::Training => training::run(),
            Name::Python => compare_torch_allocators("speed"),
            Name::PythonCaps => compare_torch_allocators("caps"),
            Name::Region => region::run(&device),
            Name::Handover => handover::run(&device),
            Name::Publish => publish::run(&device),
            Name::Dlpack => dlpack::run(&device),
            Name::JitHit => jit::hit::run(&device, &toolkit),
            Name::JitCutlass => jit::cutlass::run(&device, &toolkit),
            Name::JitParallel => jit::parallel::run(&device),
            Name::JitRemote => jit::remote::run(),
            Name::JitSweep => jit::sweep::run(&toolkit),
        };
        if let Err(error) = outcome.and_then(|()| release_memory(&device)) {
            eprintln!("{name:?}: {error:#}");
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "{failed:?} did not finish");
    Ok(())
}

fn compare_torch_allocators(what: &str) -> Result<()> {
    Command::new("python3").arg(supplied::peer("torch_allocators.py")).arg(what).run()
}

fn release_memory(device: &Device) -> Result<()> {
    Ok(gpu_mem::default_pool(device)?.trim().map(drop)?)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median seconds of each contender. They take turns, so that drift hits all alike, and the
/// first two swap places each round, since one warms the caches for the next.
fn race<const N: usize>(mut contenders: [&mut dyn FnMut() -> Result<()>; N]) -> Result<[f64; N]> {
    const LEAST_ROUNDS: usize = 5;
    const LEAST_TIME: Duration = Duration::from_millis(250);
    contenders.iter_mut().try_for_each(|warm_up| warm_up())?;
    let (mut times, begin) = ([const { Vec::new() }; N], Instant::now());
    while times[0].len() < LEAST_ROUNDS || begin.elapsed() < LEAST_TIME {
        let swaps = usize::from(N > 1 && times[0].len() % 2 == 1);
        for at in (0..N).map(|turn| if turn < 2 { turn ^ swaps } else { turn }) {
            let start = Instant::now();
            contenders[at]()?;
            times[at].push(start.elapsed().as_secs_f64());
        }
    }
    Ok(times.map(median))
}

/// Runs a script of `tests/bench/peers`, whose last line of output is JSON.
fn python(script: &str, arguments: &[&std::ffi::OsStr]) -> Result<serde_json::Value> {
    let output = Command::new("python3").arg(supplied::peer(script)).args(arguments).read()?;
    Ok(serde_json::from_str(output.lines().last().unwrap_or(""))?)
}

fn number(value: &serde_json::Value) -> Result<f64> {
    value.as_f64().with_context(|| format!("{value} is not a number"))
}
