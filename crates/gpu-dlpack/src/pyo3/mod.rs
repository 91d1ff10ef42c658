//! Tensors as arguments and results of [pyo3](https://docs.rs/pyo3/0.30) 0.30 functions (feature `pyo3`).
//!
//! A [`Tensor`] argument takes any object with `__dlpack__`, or a DLPack capsule. A returned one
//! becomes an object that `torch.from_dlpack`, or any library's `from_dlpack`, accepts. For a
//! device's tensor neither step blocks, and only the cases under [Results](#results) copy. The
//! [guide](crate::guide::exchange) shows a whole module.
//!
//! ```no_run
//! use gpu_dlpack::Tensor;
//!
//! #[pyo3::pyfunction]
//! fn contiguous(tensor: Tensor) -> gpu_dlpack::pyo3::Result<Tensor> {
//!     let stream = gpu_dlpack::pyo3::work_stream(&tensor)?;
//!     Ok(tensor.to_device_tensor(&stream)?)
//! }
//! ```
//!
//! # Arguments
//! PyTorch's and CuPy's tensors are imported on their library's current stream, and all others on
//! the legacy default stream. PyTorch's come through DLPack's C exchange API. A PyTorch tensor that
//! requires a gradient, or has a lazy conjugation or negation, is refused.
//!
//! A tensor may be dropped on any thread, and that never waits for the interpreter: if the thread
//! is not attached to it, the Python object is released later, by the main thread or by the next
//! call into the extension.
//!
//! # Results
//! `__dlpack__(stream, max_version, dl_device, copy)` follows the array API standard. The result is
//! read-only if Rust still has another view of memory that we own. A consumer that cannot take the
//! tensor itself gets a copy, or an error if `copy` is `False`. That happens when it asks for
//! another device, when the tensor is read-only and the consumer is from before DLPack 1.0, and
//! when PyTorch would get negative strides.
//!
//! PyTorch and CuPy ignore the read-only flag. PyTorch therefore gets a copy of host memory that
//! safe Rust may be reading; nothing stops their users from writing any other memory.
//!
//! PyTorch names no stream for a pinned tensor. After `.cuda(non_blocking=True)` on a stream other
//! than its default one, keep the tensor until the copy is done.
//!
//! A stream must outlive the tensors that were exchanged on it. PyTorch's and JAX's own always do,
//! and CuPy's are kept alive. Work on tensors is refused while their stream is being captured into
//! a graph.

mod capsule;
mod export;
mod import;
mod owner;
mod streams;

use gpu_core::{ErrorKind, Stream, fail};
use pyo3::PyErr;
use pyo3::exceptions::{PyBufferError, PyIndexError, PyMemoryError, PyRuntimeError, PyValueError};

use crate::Tensor;

/// The result type for a `#[pyfunction]`, in which `?` works on both our errors and pyo3's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error that pyo3 raises as a Python exception, whose class follows from the [`ErrorKind`].
///
/// | Kind | Exception |
/// |---|---|
/// | `OutOfMemory` | `MemoryError` |
/// | `OutOfBounds` | `IndexError` |
/// | `InvalidInput`, `InvalidData`, `Overflow`, `WrongDevice` | `ValueError` |
/// | `Unsupported`, `PermissionDenied`, `Busy` | `BufferError` |
/// | Any other | `RuntimeError` |
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(PyErr);

impl From<gpu_core::Error> for Error {
    fn from(error: gpu_core::Error) -> Self {
        use ErrorKind::*;
        let message = error.to_string();
        Self(match error.kind() {
            OutOfMemory => PyMemoryError::new_err(message),
            OutOfBounds => PyIndexError::new_err(message),
            InvalidInput | InvalidData | Overflow | WrongDevice => PyValueError::new_err(message),
            Unsupported | PermissionDenied | Busy => PyBufferError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}

/// The stream to queue work on, so that it is in order with the Python code that passed `tensor`.
///
/// That is its [producer's stream](Tensor::producer_stream), or else its device's legacy default
/// stream.
///
/// # Errors
/// `WrongDevice` for a host tensor.
pub fn work_stream(tensor: &Tensor) -> gpu_core::Result<Stream> {
    match (tensor.producer_stream(), tensor.device()) {
        (Some(stream), _) => Ok(stream.clone()),
        (None, Some(device)) => device.legacy_stream(),
        (None, None) => fail!(WrongDevice, "{tensor:?} is not on a device"),
    }
}
