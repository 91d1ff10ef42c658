//! `cargo xtask replay`: an RMM log through the pool.

mod picture;
pub mod trace;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use gpu_core::{Device, Stream};
use gpu_mem::{Allocation, Pool, Resource};
use test_kit::sim;
use trace::{Step, Trace};

use crate::process::{prepend, restart_with};
use crate::workspace;

#[derive(clap::Args)]
pub struct Options {
    /// A log in RMM's CSV format, plain or packed with xz
    #[arg(value_name = "TRACE.csv")]
    trace: PathBuf,
    /// Also draw live and reserved bytes over time, and the blocks at the peak
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// Bytes after one step.
#[derive(Clone, Copy, Default)]
pub struct Level {
    pub live: usize,
    pub reserved: usize,
}

pub struct Replay {
    pub pool: Pool,
    streams: Vec<Stream>,
    slots: Vec<Option<Allocation>>,
}

impl Replay {
    /// A pool with default settings, and a stream for each of the trace's.
    pub fn new(device: &Device, trace: &Trace) -> Result<Self> {
        let streams = (0..trace.streams).map(|_| device.new_stream()).collect::<Result<_, _>>()?;
        Ok(Self {
            pool: Pool::new(device)?,
            streams,
            slots: (0..trace.slots).map(|_| None).collect(),
        })
    }

    fn step(&mut self, &Step { slot, size, stream, line }: &Step) -> Result<()> {
        let allocation = (size > 0).then(|| self.pool.allocate(size, &self.streams[stream]));
        self.slots[slot] = allocation.transpose().with_context(|| format!("line {line}"))?;
        Ok(())
    }

    pub fn levels(&mut self, steps: &[Step]) -> Result<Vec<Level>> {
        let mut live = 0;
        let level_after = |step: &Step| {
            live -= self.slots[step.slot].as_ref().map_or(0, Allocation::size_in_bytes);
            self.step(step)?;
            live += step.size;
            Ok(Level { live, reserved: self.pool.pool_size() })
        };
        steps.iter().map(level_after).collect()
    }
}

/// The most live and the most reserved bytes.
pub fn peak(levels: &[Level]) -> Level {
    let higher = |a: Level, b: &Level| Level {
        live: a.live.max(b.live),
        reserved: a.reserved.max(b.reserved),
    };
    levels.iter().fold(Level::default(), higher)
}

pub fn mebibytes(bytes: usize) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn run(options: Options) -> Result<()> {
    if sim::is_loaded() {
        // A log may come from a GPU of any size.
        sim::set("memory", 1 << 40);
    } else if workspace::gpus().is_err() {
        restart_with("LD_LIBRARY_PATH", prepend("LD_LIBRARY_PATH", &workspace::simulator()?)?)?;
    }
    let (device, trace) = (Device::new(0)?, Trace::read(&options.trace)?);
    let mut replay = Replay::new(&device, &trace)?;
    let levels = replay.levels(&trace.steps)?;
    let Level { live, reserved } = peak(&levels);

    println!("{}: {} operations on {} stream(s)", device.name(), trace.steps.len(), trace.streams);
    for (reason, count, first) in &trace.oddities {
        println!("note: {count} {reason}, the first on line {first}");
    }
    if !sim::is_loaded() {
        replay.slots.fill_with(|| None);
        let start = Instant::now();
        trace.steps.iter().try_for_each(|step| replay.step(step))?;
        println!(
            "warm, {:.0} ns per operation",
            start.elapsed().as_nanos() as f64 / trace.steps.len() as f64
        );
    }
    drop(replay);
    if let Some(path) = &options.html {
        let at_peak = levels.iter().position(|level| level.live == live).unwrap_or(0);
        let mut replay = Replay::new(&device, &trace)?;
        replay.levels(&trace.steps[..=at_peak])?;
        let title = options.trace.file_name().unwrap_or_default().to_string_lossy();
        std::fs::write(path, picture::html(&title, &levels, at_peak, &replay.pool.snapshot()?))
            .with_context(|| format!("writing {}", path.display()))?;
    }
    println!("peak live {}, reserved {}", mebibytes(live), mebibytes(reserved));
    println!("reserved/live {:.3}", reserved as f64 / live as f64);
    Ok(())
}
