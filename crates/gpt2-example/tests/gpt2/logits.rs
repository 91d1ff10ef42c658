//! The model beside transformers.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use gpt2::{Gpt2, Weights};
use gpu_core::{Device, Stream};
use gpu_dlpack::safetensors::Checkpoint;
use test_kit::peer::{Peer, role};
use test_kit::support::{MIB, project_path};
use test_kit::{TestResult, tests};

tests! {
    [Gpu, Toolkit, Library("libcublas.so"), Python("torch"), Python("transformers")] => [
        they_match_transformers_from_files_and_from_published_weights,
    ],
}

/// The logits' standard deviation is over 1.
const TOLERANCE: f32 = 1e-3;

/// One test, because starting transformers takes most of its time.
fn they_match_transformers_from_files_and_from_published_weights() -> TestResult {
    let stream = Device::new(0)?.new_stream()?;
    if let Some(folder) = role() {
        // The folder's path is also the name of the published set.
        return Ok(compare_all(Weights::attach(&folder)?, "published", folder.as_ref(), &stream)?);
    }
    let folder = tempfile::tempdir()?;
    let (folder, script) = (folder.path(), project_path("tests/python/gpt2_reference.py"));
    assert!(Command::new("python3").arg(script).arg(folder).status()?.success());
    compare_all(Weights::load(&folder.join("prefixed"), &stream)?, "loaded", folder, &stream)?;

    let name = folder.display().to_string();
    let _publisher = Weights::publish(&folder.join("bare"), &name, &stream)?;
    std::fs::remove_dir_all(folder.join("bare"))?;
    Peer::again(name)?.succeeds();
    Ok(())
}

fn compare_all(weights: Weights, source: &str, folder: &Path, stream: &Stream) -> Result<()> {
    let expected = Checkpoint::open(folder.join("expected.safetensors"))?.load_all(stream)?;
    let (mut model, pool) = (Gpt2::new(weights, stream)?, gpu_mem::default_pool(&stream.device())?);
    ensure!(model.step().is_err(), "a step needs a prompt");
    let mut worst = 0.0f32;
    for case in ["usual", "short", "long"] {
        let ids = |what| -> Result<Vec<u32>> {
            let wide = expected[&format!("{case}.{what}")].to_host_array::<i64>()?;
            Ok(wide.iter().map(|id| *id as u32).collect())
        };
        let logits = expected[&format!("{case}.logits")].to_host_array::<f32>()?;
        let mut live_bytes = Vec::new();
        for (step, (theirs, their_token)) in logits.outer_iter().zip(ids("tokens")?).enumerate() {
            let token = if step == 0 { model.start(&ids("prompt")?)? } else { model.step()? };
            let ours = model.logits()?;
            ensure!(ours.len() == theirs.len(), "there are {} logits", ours.len());
            let gaps = ours.iter().zip(&theirs).map(|(ours, theirs)| (ours - theirs).abs());
            let (at, gap) = gaps.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            ensure!(
                gap <= TOLERANCE && token == their_token,
                "{source} weights, {case} prompt, step {step} (0 is the prompt's pass): logit {at} \
                 is {} for their {}, {gap:e} apart; the token is {token} for their {their_token}",
                ours[at],
                theirs[at]
            );
            worst = worst.max(gap);
            live_bytes.push(pool.live_bytes());
        }
        // Step 1 has made the graph, so only the cache can have grown since.
        let growth = live_bytes[live_bytes.len() - 1] - live_bytes[1];
        ensure!(case != "usual" || growth >= 4 * MIB, "the cache grew by {growth} bytes");
    }
    ensure!(model.step().is_err(), "there is no position left");
    eprintln!("note: with {source} weights, the logits are within {worst:.1e} of transformers'");
    Ok(())
}
