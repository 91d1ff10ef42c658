//! Loading device code and launching its kernels.

mod args;
mod global;
mod grid;
mod image;
mod kernel;
mod module;

pub use args::{ByValue, KernelArgs, ParamBytes};
pub use global::Global;
pub use grid::{Dim3, Grid};
pub use kernel::Kernel;
pub use module::Module;
