#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod artifact;
mod batch;
#[cfg(feature = "build")]
mod build;
mod cache;
#[cfg(feature = "cli")]
mod cli;
mod compiler;
mod digest;
mod environment;
mod file_system;
mod fork;
#[cfg(any(doc, doctest))]
pub mod guide;
mod headers;
mod host_helper;
mod parallel;
mod program;
mod standard;
mod store;
mod toolkit;
mod unit;

pub use artifact::{Artifact, Loaded, Origin};
pub use batch::{Batch, Operation};
#[cfg(feature = "build")]
#[cfg_attr(docsrs, doc(cfg(feature = "build")))]
pub use build::Build;
pub use cache::{Cache, CacheBuilder, EntryInfo, Imported, Progress, Stats, Verification};
pub use compiler::CompileError;
pub use gpu_core::{self, Arch, Error, ErrorKind, Result};
pub use host_helper::HostHelper;
pub use program::{Backend, Output, Program};
pub use store::Bundle;
#[cfg(feature = "redis")]
#[cfg_attr(docsrs, doc(cfg(feature = "redis")))]
pub use store::remote::Remote;
pub use toolkit::Toolkit;

/// What this package's own binary needs of the library. Not public API: it may change in any release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal {
    /// The `gpu-jit` command.
    pub mod command {
        pub use crate::cli::main;
    }
}

/// Property tests are the same on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
