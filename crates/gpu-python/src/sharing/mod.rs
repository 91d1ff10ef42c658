//! gpu-shm for `gpu_mem.sharing` and `gpu_mem.triton`. `_sharing.pyi` documents it.
//!
//! Waits here are short, and Python repeats them, which is how it answers Ctrl-C.

mod channel;
mod published;
mod regions;

use gpu_core::{DType, fail};
use gpu_dlpack::Tensor;
use pyo3::prelude::*;

#[pymodule(submodule, name = "sharing")]
pub mod native_sharing {
    #[pymodule_export]
    use super::channel::{Receiver, Sender};
    #[pymodule_export]
    use super::published::{Publisher, Reader, TensorSet};
    #[pymodule_export]
    use super::regions::{Key, View, create_cuda_region, create_system_region};
}

/// Gives what has just arrived, unless a signal handler raises. It then stays for the next call,
/// whereas Python would drop a result that it had no time to assign.
fn take_unless_interrupted<T>(py: Python<'_>, arrived: &mut Option<T>) -> PyResult<Option<T>> {
    py.check_signals()?;
    Ok(arrived.take())
}

/// The other process is told only a type and a shape, so those must say it all.
fn plain_dtype(tensor: &Tensor) -> gpu_core::Result<DType> {
    if tensor.lanes() != 1 || tensor.is_padded() {
        fail!(InvalidInput, "{tensor:?} has vector or padded elements; view it as uint8");
    }
    Ok(tensor.dtype())
}
