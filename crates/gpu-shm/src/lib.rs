//! CUDA and system memory shared between processes, in the form that Triton's protocol takes.

mod region;
mod system;

pub use gpu_core::{Error, ErrorKind, Result};
pub use region::{Handle, Region};
pub use system::SystemRegion;
