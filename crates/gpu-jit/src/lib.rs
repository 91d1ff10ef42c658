//! Compiles CUDA source with NVRTC, through a cache in SQLite.

mod cache;
mod nvrtc;
mod toolkit;

pub use cache::{Artifact, Cache, Loaded, Program};
pub use gpu_core::{Error, ErrorKind, Result};
pub use toolkit::Toolkit;
