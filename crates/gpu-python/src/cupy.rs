//! CuPy's allocator. CuPy's own hook for C functions passes no stream, and ignores a failure.

use std::ffi::c_int;

use pyo3::intern;
use pyo3::prelude::*;

use crate::c_abi::{gpu_mem_framework_try_malloc, gpu_mem_free, gpu_mem_malloc, last_error};

#[pyclass(frozen, module = "gpu_mem._native")]
#[derive(Debug)]
pub struct CupyAllocator {
    current_device: Py<PyAny>,
    current_stream: Py<PyAny>,
    unowned_memory: Py<PyAny>,
    memory_pointer: Py<PyAny>,
}

#[pymethods]
impl CupyAllocator {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let cuda = py.import("cupy.cuda")?;
        Ok(Self {
            current_device: cuda.getattr("runtime")?.getattr("getDevice")?.unbind(),
            current_stream: cuda.getattr("get_current_stream")?.unbind(),
            unowned_memory: cuda.getattr("UnownedMemory")?.unbind(),
            memory_pointer: cuda.getattr("MemoryPointer")?.unbind(),
        })
    }

    fn allocate<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyAny>> {
        let device: c_int = self.current_device.bind(py).call0()?.extract()?;
        let current = self.current_stream.bind(py).call1((device,))?;
        let stream: usize = current.getattr(intern!(py, "ptr"))?.extract()?;
        // SAFETY: `current` keeps the stream alive.
        let address = match unsafe { gpu_mem_framework_try_malloc(size, device, stream) } {
            // A miss may wait for the device, and so for a host function that needs the interpreter.
            // SAFETY: `current` keeps the stream alive.
            0 => py.detach(|| unsafe { gpu_mem_malloc(size, device, stream) }),
            address => address,
        };
        if address == 0 && size > 0 {
            return Err(last_error());
        }
        let owner = Block { address, device, stream };
        let memory = self.unowned_memory.bind(py).call1((address, size, owner, device))?;
        self.memory_pointer.bind(py).call1((memory, 0))
    }
}

/// Its end frees an array's memory.
#[pyclass(frozen, module = "gpu_mem._native")]
struct Block {
    address: usize,
    device: c_int,
    stream: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it is freed once, with the handle that it was allocated with, which may be dead.
        unsafe { gpu_mem_free(self.address, 0, self.device, self.stream) }
    }
}
