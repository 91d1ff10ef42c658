//! `cargo xtask test`: every test that needs no GPU.

use anyhow::Result;

use crate::process::{Run, prepend};
use crate::{suite, toolkit, workspace};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the suite's tests whose names contain this
    filter: Option<String>,
}

pub fn run(Options { filter }: Options) -> Result<()> {
    toolkit::require()?;
    let mut runner = suite::runner(suite::binary(&["--workspace"])?)?;
    runner
        .environment
        .push(("LD_LIBRARY_PATH", prepend("LD_LIBRARY_PATH", &workspace::simulator()?)?));
    if filter.is_none() {
        workspace::cargo().args(["test", "--workspace", "--quiet", "--lib", "--bins"]).run()?;
        workspace::cargo().args(["test", "--workspace", "--quiet", "--doc"]).run()?;
    }
    let lanes = vec![None; std::thread::available_parallelism()?.get().min(8)];
    suite::summarize(&suite::run(&runner, &suite::select(&runner, filter.as_deref())?, &lanes))
}
