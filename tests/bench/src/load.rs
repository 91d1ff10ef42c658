//! The first load of a checkpoint in a new process, beside other loaders.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use gpu_core::Device;
use gpu_dlpack::safetensors::Checkpoint;
use gpu_mem::{Buffer, PinnedBuffer, Pool};
use rustix::fs::{Advice, fadvise, statfs, statvfs};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::process::Run;
use super::table::{Table, speed_up};
use super::{median, number, python, race};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// Matrices of bf16, all of one shape.
#[derive(Clone, Copy)]
struct Model {
    tensors: usize,
    shape: [usize; 2],
}

const LARGE: Model = Model { tensors: 90, shape: [4096, 6000] };
const SMALL: Model = Model { tensors: 10_000, shape: [128, 256] };

/// A checkpoint in a temporary file.
struct Saved {
    file: NamedTempFile,
    bytes: usize,
    /// The wrapping sum of its data as 64-bit words, which each load has to match.
    sum: i64,
}

impl Model {
    fn tensor_bytes(self) -> usize {
        2 * self.shape[0] * self.shape[1]
    }

    fn save(self, folder: &Path) -> Result<Saved> {
        let size = self.tensor_bytes();
        let entry = |index: usize| {
            let offsets = [index * size, (index + 1) * size];
            let info = json!({"dtype": "BF16", "shape": self.shape, "data_offsets": offsets});
            (format!("layers.{index}.weight"), info)
        };
        let mut header = Value::from_iter((0..self.tensors).map(entry)).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');

        let file = NamedTempFile::with_suffix_in(".safetensors", folder)?;
        let mut out = BufWriter::new(file.as_file());
        out.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
        let (mut words, mut random, mut sum) = (vec![0; size / 8], fastrand::Rng::with_seed(5), 0);
        for _ in 0..self.tensors {
            words.fill_with(|| random.i64(..));
            sum = add(sum, &words);
            out.write_all(bytemuck::cast_slice(&words))?;
        }
        out.into_inner().map_err(|it| it.into_error())?.sync_all()?;
        Ok(Saved { file, bytes: self.tensors * size, sum })
    }
}

fn add(sum: i64, words: &[i64]) -> i64 {
    words.iter().fold(sum, |sum, word| sum.wrapping_add(*word))
}

/// One load, in a process that has its context and nothing else.
pub fn task(device: &Device, path: &Path) -> Result<()> {
    let stream = device.new_stream()?;
    let start = Instant::now();
    let tensors = Checkpoint::open(path)?.load_all(&stream)?;
    let seconds = start.elapsed().as_secs_f64();
    let (peak, mut sum) = (gpu_mem::default_pool(device)?.peak_pool_size(), 0);
    for tensor in tensors.values() {
        let mut words = Buffer::<i64>::zeroed(tensor.size_in_bytes() / 8, &stream)?;
        tensor.copy_to(words.cast_mut::<u8>()?, &stream)?;
        sum = add(sum, &words.to_host(&stream)?);
    }
    println!("{}", json!({"seconds": seconds, "peak": peak, "sum": sum}));
    Ok(())
}

/// A load from a cold disk takes seconds, which evens out the noise that a short one has.
fn rounds(is_cold: bool) -> usize {
    if is_cold { 1 } else { 3 }
}

/// Our median seconds, and the pool's peak.
fn ours(saved: &Saved, is_cold: bool) -> Result<(f64, f64)> {
    let (mut times, mut peak) = (Vec::new(), 0.0);
    for _ in 0..rounds(is_cold) {
        if is_cold {
            fadvise(&saved.file, 0, None, Advice::DontNeed)?;
        } else {
            std::io::copy(&mut File::open(&saved.file)?, &mut std::io::sink())?;
        }
        let mut child = Command::new(std::env::current_exe()?);
        let output = child.args(["load", "--load-task"]).arg(saved.file.path()).read()?;
        let outcome: Value = serde_json::from_str(&output)?;
        ensure!(outcome["sum"] == saved.sum, "the loaded bytes are wrong");
        times.push(number(&outcome["seconds"])?);
        peak = number(&outcome["peak"])?;
    }
    Ok((median(times), peak))
}

/// Bytes a second.
fn pinned_speed(device: &Device) -> Result<f64> {
    const SIZE: usize = 1 << 30;
    let stream = device.new_stream()?;
    let mut target = Buffer::<u8>::zeroed(SIZE, &stream)?;
    let mut spare = vec![PinnedBuffer::zeroed(SIZE, device)?];
    let [seconds] = race([&mut || {
        let host = target.copy_from_pinned(spare.remove(0), &stream)?.wait()?;
        spare.push(host);
        Ok(())
    }])?;
    drop(spare);
    Pool::pinned(device)?.trim()?;
    Ok(SIZE as f64 / seconds)
}

fn compare(what: &str, saved: &Saved, is_cold: bool, pinned: f64) -> Result<()> {
    let (ours, peak) = ours(saved, is_cold)?;
    let task = json!({"sum": saved.sum, "is_cold": is_cold, "rounds": rounds(is_cold)}).to_string();
    let peers = python("loaders.py", &[saved.file.path().as_ref(), task.as_ref()])?;

    let mut table = Table::new(["loader", "GB/s", "of pinned", "ours over it"]);
    let row = |name: &str, seconds: f64| {
        let speed = saved.bytes as f64 / seconds;
        let (rate, share) =
            (format!("{:.2}", speed / 1e9), format!("{:.0}%", 100.0 * speed / pinned));
        [name.to_owned(), rate, share, speed_up(ours, seconds)]
    };
    table.row(row("ours", ours));
    for (name, outcome) in peers.as_object().into_iter().flatten() {
        match outcome.as_str() {
            Some(failure) => table.row([name, failure, "", ""].map(str::to_owned)),
            None => table.row(row(name, number(outcome)?)),
        }
    }
    table.print(&format!("Loading {:.2} GB in {what}", saved.bytes as f64 / 1e9));
    println!("\nOur pool peaked at {:.3} times the tensors' bytes.", peak / saved.bytes as f64);
    Ok(())
}

pub fn run(device: &Device) -> Result<()> {
    let pinned = pinned_speed(device)?;
    println!("\nPinned memory uploads at {:.2} GB/s.", pinned / 1e9);
    let (disk, memory) = (std::env::temp_dir(), Path::new("/dev/shm"));
    ensure!(statfs(&disk)?.f_type != TMPFS_MAGIC, "{disk:?} is a tmpfs; set TMPDIR to a disk");

    let large = LARGE.save(&disk)?;
    compare("90 tensors from the page cache", &large, false, pinned)?;
    compare("90 tensors from a cold disk", &large, true, pinned)?;
    let needed = large.file.as_file().metadata()?.len();
    drop(large);
    compare("10,000 tensors from the page cache", &SMALL.save(&disk)?, false, pinned)?;

    let room = statvfs(memory)?;
    ensure!(room.f_bavail * room.f_frsize > needed, "{memory:?} has no room for {needed} bytes");
    compare("90 tensors from tmpfs", &LARGE.save(memory)?, false, pinned)
}
