//! Running NVRTC in a worker process, since within one process its threads parse one at a time.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use gpu_core::{Error, fail};

use super::api::{Job, Outcome};

/// Both ends must be the same release, since the messages are not a stable format.
const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Has `gpu-jit worker` run the job. If it cannot, the caller runs it itself.
pub(super) fn run(command: &Path, job: &Job) -> Option<Outcome> {
    let attempt = || {
        let mut worker = Command::new(command);
        worker
            .args(["worker", RELEASE])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let request = postcard::to_stdvec(job).map_err(Error::other)?;
        let mut child = worker.spawn()?;
        // A worker reads all before it writes. If it has ended, its status says more than this error.
        let _ = child.stdin.take().map(|mut input| input.write_all(&request));
        let output = child.wait_with_output()?;
        if !output.status.success() {
            fail!(Io, "{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
        }
        postcard::from_bytes(&output.stdout).map_err(Error::other)
    };
    let warn = |error: &Error| {
        tracing::warn!(
            "compiling in this process, since the worker {} failed: {error}",
            command.display()
        )
    };
    attempt().inspect_err(warn).ok()
}

/// The worker's side: one job from standard input, and its outcome to standard output.
#[cfg(feature = "cli")]
pub(crate) fn serve(release: &str) -> gpu_core::Result<()> {
    if release != RELEASE {
        fail!(Unsupported, "this is gpu-jit {RELEASE}, and the caller has {release}");
    }
    let mut request = Vec::new();
    std::io::Read::read_to_end(&mut std::io::stdin(), &mut request)?;
    let job: Job = postcard::from_bytes(&request).map_err(Error::other)?;
    let mut output = std::io::stdout();
    output.write_all(&postcard::to_stdvec(&job.run()?).map_err(Error::other)?)?;
    Ok(output.flush()?)
}
