//! Our errors as Python's exceptions.

use gpu_core::{Error, ErrorKind};
use pyo3::exceptions::{
    PyConnectionError, PyFileExistsError, PyFileNotFoundError, PyOSError, PyPermissionError,
    PyTimeoutError,
};
use pyo3::prelude::*;

/// The exception that gpu-dlpack gives, except that failures of files and sockets are `OSError`s.
/// An exception that a callback or a signal handler raised comes back as it was.
pub fn to_exception(py: Python<'_>, error: Error) -> PyErr {
    if let Some(raised) = error.details::<PyErr>() {
        return raised.clone_ref(py);
    }
    let new = match error.kind() {
        ErrorKind::NotFound => PyFileNotFoundError::new_err,
        ErrorKind::AlreadyExists => PyFileExistsError::new_err,
        ErrorKind::PermissionDenied => PyPermissionError::new_err,
        ErrorKind::Disconnected => PyConnectionError::new_err,
        ErrorKind::TimedOut => PyTimeoutError::new_err,
        ErrorKind::Io => PyOSError::new_err,
        _ => return gpu_dlpack::pyo3::Error::from(error).into(),
    };
    new(error.to_string())
}
