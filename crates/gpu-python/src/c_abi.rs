//! The functions of `gpu_mem.h`.
//!
//! This library holds a copy of them, but calls them through the dynamic linker. So a process that
//! has loaded `libgpu_mem.so` first uses that one, and has one pool.

use std::ffi::{CStr, c_char, c_int};

use gpu_mem as _;
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};

unsafe extern "C" {
    pub fn gpu_mem_malloc(size: usize, device: c_int, stream: usize) -> usize;
    pub fn gpu_mem_framework_try_malloc(size: usize, device: c_int, stream: usize) -> usize;
    pub fn gpu_mem_free(ptr: usize, size: usize, device: c_int, stream: usize);
    pub safe fn gpu_mem_trim(device: c_int);
    pub safe fn gpu_mem_statistic(device: c_int, which: c_int) -> usize;
    safe fn gpu_mem_last_error() -> *const c_char;
    safe fn gpu_mem_last_error_is_out_of_memory() -> c_int;
}

/// Why this thread's last call failed.
pub fn last_error() -> PyErr {
    // SAFETY: it is a C string until this thread's next failure.
    let message = unsafe { CStr::from_ptr(gpu_mem_last_error()) }.to_string_lossy().into_owned();
    match gpu_mem_last_error_is_out_of_memory() {
        0 => PyRuntimeError::new_err(message),
        _ => PyMemoryError::new_err(message),
    }
}
