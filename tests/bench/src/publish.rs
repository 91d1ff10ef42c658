//! Many processes attaching to one published checkpoint, beside torch.multiprocessing.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gpu_core::Device;
use gpu_dlpack::safetensors::{Checkpoint, Loader};
use gpu_shm::published::{Draft, Publisher, Reader, TensorSet};
use ndarray::Array1;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::table::{Table, speed_up};
use super::{median, number, python};

const READERS: usize = 8;
const TENSORS: usize = 1000;
/// Of each tensor, whose type is int32. Every element holds the tensor's name as a number.
const SHAPE: [usize; 2] = [1024, 1024];
const ELEMENTS: usize = SHAPE[0] * SHAPE[1];

fn save_checkpoint() -> Result<NamedTempFile> {
    let entry = |index: usize| {
        let offsets = [index, index + 1].map(|it| 4 * ELEMENTS * it);
        (index.to_string(), json!({"dtype": "I32", "shape": SHAPE, "data_offsets": offsets}))
    };
    let header = Value::from_iter((0..TENSORS).map(entry)).to_string();
    let file = NamedTempFile::with_suffix(".safetensors")?;
    let (mut out, mut elements) = (BufWriter::new(file.as_file()), vec![0; ELEMENTS]);
    out.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
    for index in 0..TENSORS {
        elements.fill(index as i32);
        out.write_all(bytemuck::cast_slice(&elements))?;
    }
    out.into_inner().map_err(|it| it.into_error())?;
    Ok(file)
}

fn publish(publisher: &mut Publisher, device: &Device, file: &NamedTempFile) -> Result<TensorSet> {
    let (checkpoint, stream) = (Checkpoint::open(file.path())?, device.new_stream()?);
    let entries = checkpoint.entries();
    let draft =
        Draft::on_device(device, entries.iter().map(|it| (it.name(), it.dtype(), it.shape())))?;
    let targets = draft.tensors().iter().map(|it| it.slice_mut::<u8>(0, it.size_in_bytes()));
    let targets = targets.collect::<gpu_core::Result<Vec<_>>>()?;
    Loader::new(&stream).load_into(entries.iter().zip(targets))?;
    Ok(publisher.publish(draft)?)
}

/// A process that runs [`read`]. It takes each step when it is told to, and answers with a line.
struct ReaderProcess(Child, BufReader<ChildStdout>);

impl ReaderProcess {
    fn start(name: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["publish", "--attach", name]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self(child, answers))
    }

    fn take_step(&mut self) -> Result<()> {
        Ok(writeln!(self.0.stdin.as_ref().context("no pipe")?)?)
    }

    fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.1.read_line(&mut line)? > 0, "a reader ended with {}", self.0.wait()?);
        Ok(line.trim().into())
    }
}

impl Drop for ReaderProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// One reading process.
pub fn read(device: &Device, name: &str) -> Result<()> {
    let answer = |line: &str| {
        println!("{line}");
        std::io::stdin().read_line(&mut String::new())
    };
    let _stream = device.new_stream()?;
    answer("has its context")?;

    let start = Instant::now();
    let set = Reader::connect(name)?.receive()?;
    answer(&start.elapsed().as_secs_f64().to_string())?;

    ensure!(set.tensors().len() == TENSORS, "{set:?} is not the checkpoint");
    let mut elements = Array1::<i32>::zeros(ELEMENTS);
    for tensor in set.tensors() {
        tensor.read_into(0, &mut elements)?;
        let expected: i32 = tensor.name().parse()?;
        let wrong = elements.fold(0, |wrong, it| wrong + u32::from(*it != expected));
        ensure!(wrong == 0, "{wrong} elements of {tensor:?} are wrong");
    }
    answer("has read every byte")?;
    Ok(())
}

pub fn run(device: &Device) -> Result<()> {
    let name = format!("gpu-bench-published-{}", std::process::id());
    let mut publisher = Publisher::bind(&name)?;
    let mut readers =
        (0..READERS).map(|_| ReaderProcess::start(&name)).collect::<Result<Vec<_>>>()?;
    let file = save_checkpoint()?;
    let _stream = device.new_stream()?;
    readers.iter_mut().try_for_each(|it| it.answer().map(drop))?;
    let free_with_contexts = device.memory_info()?.free as f64;

    let start = Instant::now();
    let _set = publish(&mut publisher, device, &file)?;
    let publishing = start.elapsed().as_secs_f64();
    drop(file);
    let attach = |it: &mut ReaderProcess| Ok(it.take_step().and_then(|()| it.answer())?.parse()?);
    let from_rust = readers.iter_mut().map(attach).collect::<Result<Vec<f64>>>()?;
    readers.iter_mut().try_for_each(ReaderProcess::take_step)?;
    readers.iter_mut().try_for_each(|it| it.answer().map(drop))?;
    let held = free_with_contexts - device.memory_info()?.free as f64;
    drop(readers);

    let bytes = (4 * ELEMENTS * TENSORS) as f64;
    println!(
        "\nLoading and publishing {:.2} GB took {publishing:.2} s. Once {READERS} processes had read \
         all of it, the device held {:.2} GB beyond their contexts: {:.3} times the checkpoint.",
        bytes / 1e9,
        held / 1e9,
        held / bytes
    );

    let in_python = python("torch_attach.py", &[name.as_ref()])?;
    let times_of = |way: &str| -> Result<Vec<f64>> {
        in_python[way].as_array().context("a way is missing")?.iter().map(number).collect()
    };
    let (separate, views) = (times_of("separate")?, times_of("views")?);
    let peer = median(separate.clone()).min(median(views.clone()));
    let mut table = Table::new(["", "median", "slowest", "over torch's better way"]);
    for (way, times) in [
        ("ours, from Rust", from_rust),
        ("ours, `to_torch()`", times_of("to_torch")?),
        ("ours, `torch.from_dlpack` of each", times_of("from_dlpack")?),
        ("torch.multiprocessing, separate tensors", separate),
        ("torch.multiprocessing, views of one tensor", views),
    ] {
        let (slowest, median) = (times.iter().copied().fold(0.0, f64::max), median(times));
        let cell = |seconds: f64| format!("{:.1}", seconds * 1e3);
        table.row([way.into(), cell(median), cell(slowest), speed_up(median, peer)]);
    }
    table.print(&format!("A new process with a context gets {TENSORS} tensors: milliseconds"));
    Ok(())
}
