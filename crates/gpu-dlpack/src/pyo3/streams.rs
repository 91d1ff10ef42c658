//! Turning the integers by which Python names streams into `Stream`s.

use std::panic::AssertUnwindSafe;

use gpu_core::internal::streams::borrow_shared;
use gpu_core::{Device, RawStream, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::Result;
use super::owner::Attached;

pub(super) const NO_SYNC: i64 = -1;
const LEGACY: i64 = 1;
const PER_THREAD: i64 = 2;
/// No handle lies in the first page.
const LEAST_HANDLE: i64 = 4096;

/// The `cupy` module, if the program has imported it.
pub(super) fn cupy(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let module = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "cupy"))?;
    Ok(module.filter(|module| !module.is_none()))
}

/// CuPy's current stream, and its handle.
pub(super) fn cupy_stream<'py>(
    cupy: &Bound<'py, PyAny>,
    device: &Device,
) -> PyResult<(Bound<'py, PyAny>, i64)> {
    let py = cupy.py();
    let cuda = cupy.getattr(intern!(py, "cuda"))?;
    let stream = cuda.call_method1(intern!(py, "get_current_stream"), (device.ordinal(),))?;
    let handle = stream.getattr(intern!(py, "ptr"))?.extract()?;
    Ok((stream, handle))
}

/// The stream of a `CUstream`, where 0 is the legacy default one.
pub(super) fn from_handle(py: Python<'_>, device: &Device, handle: i64) -> Result<Stream> {
    if matches!(handle, 0 | LEGACY | PER_THREAD) {
        // CUDA orders the per-thread default streams with this one.
        return Ok(device.legacy_stream()?);
    }
    if handle < LEAST_HANDLE {
        return Err(not_a_stream(handle));
    }
    // CuPy destroys a stream with its last reference, and its arrays hold none.
    let owner = || {
        let (stream, current) = cupy_stream(&cupy(py).ok()??, device).ok()?;
        (current == handle).then(|| Attached::new(py, stream.unbind()).ok())
    };
    // SAFETY: the Python code that names a stream keeps it alive while tensors use it, as the
    // `pyo3` module's docs require.
    Ok(unsafe {
        borrow_shared(device, handle as RawStream, || Box::new(AssertUnwindSafe(owner())))
    }?)
}

/// The stream that `__dlpack__`'s argument names, or none if it asks for no ordering.
pub(super) fn from_argument(
    py: Python<'_>,
    device: &Device,
    stream: Option<i64>,
) -> Result<Option<Stream>> {
    match stream.unwrap_or(LEGACY) {
        NO_SYNC => Ok(None),
        0 => Err(not_a_stream(0)),
        handle => from_handle(py, device, handle).map(Some),
    }
}

fn not_a_stream(number: i64) -> super::Error {
    PyValueError::new_err(format!(
        "`stream` is {number}; pass None or 1 for the legacy default stream, 2 for the \
         per-thread one, -1 for no ordering, or a handle"
    ))
    .into()
}
