//! The GPT-2 example, beside transformers and beside raw launches of its own graph.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use ::gpt2::{Gpt2, Weights};
use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys;
use gpu_core::{Device, DeviceGuard, Stream};
use serde_json::json;
use test_kit::Need;

use super::process::Run;
use super::queueing::check;
use super::table::{Table, speed_up};
use super::{median, number, python, race};

const PROMPT_LEN: u32 = 128;
/// The tokens after the first.
const STEPS: usize = 128;
const NEW_PROCESSES: usize = 3;
const ROUNDS: usize = 11;

fn prompt() -> Vec<u32> {
    (1..=PROMPT_LEN).map(|index| index * 389).collect()
}

/// From the folder to the first token, in a process that has its context and nothing else.
pub fn task(device: &Device, folder: &Path) -> Result<()> {
    let stream = device.new_stream()?;
    let start = Instant::now();
    let weights = Weights::load(folder, &stream)?;
    let loading = start.elapsed().as_secs_f64();
    let mut model = Gpt2::new(weights, &stream)?;
    model.start(&prompt())?;
    println!("{}", json!([loading, start.elapsed().as_secs_f64()]));
    Ok(())
}

/// The median seconds until the weights are loaded, and until the first token.
fn in_new_processes(folder: &Path) -> Result<[f64; 2]> {
    let mut times = Vec::<[f64; 2]>::new();
    for _ in 0..NEW_PROCESSES {
        let mut child = Command::new(std::env::current_exe()?);
        times.push(serde_json::from_str(&child.args(["gpt2", "--gpt2-task"]).arg(folder).read()?)?);
    }
    Ok([0, 1].map(|column| median(times.iter().map(|row| row[column]).collect())))
}

/// A step with none of our code. The cache has room from an earlier sequence as long.
fn raw_step(model: &Gpt2, stream: &Stream) -> Result<u32> {
    let (graph, source) = model.raw_step().context("the graph has not been captured")?;
    let (stream, mut token) = (stream.as_raw().cast(), 0u32);
    // SAFETY: all of the model's work is on this stream, and the copy ends before `token` does.
    unsafe {
        check(sys::cuGraphLaunch(graph.as_raw().cast(), stream))?;
        check(sys::cuMemcpyDtoHAsync_v2((&raw mut token).cast(), source.address(), 4, stream))?;
        check(sys::cuStreamSynchronize(stream))?;
    }
    Ok(token)
}

/// The tokens after the prompt, and the seconds that those after the first took.
fn decode(
    model: &mut Gpt2,
    mut step: impl FnMut(&mut Gpt2) -> Result<u32>,
) -> Result<(Vec<u32>, f64)> {
    let mut tokens = vec![model.start(&prompt())?];
    let start = Instant::now();
    for _ in 0..STEPS {
        tokens.push(step(model)?);
    }
    Ok((tokens, start.elapsed().as_secs_f64()))
}

/// `mode` is that of transformers: `eager` or `compiled`.
pub fn run(device: &Device, mode: &str) -> Result<()> {
    if let Some(missing) = Need::Library("libcublas.so").unmet() {
        bail!("{missing}");
    }
    let folder = tempfile::tempdir()?;
    let task = json!({"prompt": prompt(), "steps": STEPS, "mode": mode}).to_string();
    let peer = python("transformers_gpt2.py", &[folder.path().as_ref(), task.as_ref()])?;

    // Raw calls need the context, which cudarc would otherwise leave current for later benchmarks.
    let (_current, stream) = (DeviceGuard::new(device)?, device.new_stream()?);
    let mut model = Gpt2::new(Weights::load(folder.path(), &stream)?, &stream)?;
    let (tokens, first_sequence) = decode(&mut model, Gpt2::step)?;
    let (mut ours, mut raw) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        for (times, (again, seconds)) in [
            (&mut ours, decode(&mut model, Gpt2::step)?),
            (&mut raw, decode(&mut model, |model| raw_step(model, &stream))?),
        ] {
            ensure!(again == tokens, "the same prompt gave other tokens");
            times.push(seconds);
        }
    }
    let (ours, raw) = (median(ours), median(raw));
    let [prefill] = race([&mut || model.start(&prompt()).map(drop)])?;
    let [loading, cold] = in_new_processes(folder.path())?;

    let theirs: Vec<u32> = serde_json::from_value(peer["tokens"].clone())?;
    let agreeing = tokens.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
    // Later ones may part at a near tie, which random weights have.
    ensure!(agreeing > 0, "our first token is {}, and transformers gave {theirs:?}", tokens[0]);

    let name = format!("transformers, {mode}");
    let mut table = Table::new(["decoding", "tokens a second", "ours over it"]);
    for (what, seconds) in [
        ("ours", ours),
        ("ours, first sequence: it captures, and grows the cache", first_sequence),
        ("our graph, by raw driver calls", raw),
        (&name, number(&peer["decoding"])?),
    ] {
        let (rate, ratio) = (STEPS as f64 / seconds, seconds / ours);
        table.row([what.to_owned(), format!("{rate:.0}"), format!("{ratio:.3}x")]);
    }
    table.print(&format!(
        "GPT-2 small in F32: {STEPS} tokens after a prompt of {PROMPT_LEN}, each read by the host"
    ));

    let mut table = Table::new(["ms", "ours", &name, "ours over it"]);
    for (what, ours, key) in [
        ("a new process, until the weights are loaded", loading, "loading"),
        ("a new process, until the first token", cold, "cold"),
        ("a loaded model, until the first token", prefill, "prefill"),
    ] {
        let theirs = number(&peer[key])?;
        let times = [ours, theirs].map(|seconds| format!("{:.1}", seconds * 1e3));
        table.row([what.to_owned()].into_iter().chain(times).chain([speed_up(ours, theirs)]));
    }
    table.print(
        "Time to the first token. A new process has its context, and our kernels are cached",
    );
    println!("\nThe first {agreeing} of {} tokens are those of transformers.", tokens.len());
    Ok(())
}
