//! The commands of `cargo xtask`, run as users run them.

mod demo;
mod replay;

use std::process::Command;

use test_kit::{TestResult, tests};

pub const MODULES: &[&[test_kit::Test]] = &[TESTS, demo::TESTS, replay::TESTS];

tests! {
    [Xtask, NoDriver] => [gpu_test_fails_with_no_gpu],
    [Xtask, Sim] => [gpu_test_fails_on_the_simulator],
}

fn xtask(command: &str) -> Command {
    let mut xtask = Command::new(std::env::var_os(test_kit::XTASK_VARIABLE).unwrap());
    xtask.arg(command);
    xtask
}

/// Its standard output.
#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fails_with(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && errors.contains(cause), "{command:?}: {errors}");
}

fn gpu_test_fails_with_no_gpu() -> TestResult {
    fails_with(&mut xtask("gpu-test"), "needs a GPU");
    Ok(())
}

fn gpu_test_fails_on_the_simulator() -> TestResult {
    fails_with(&mut xtask("gpu-test"), "is the simulator");
    Ok(())
}
