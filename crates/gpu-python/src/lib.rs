//! `gpu_mem._native`, the compiled part of the Python package. `_native.pyi` documents it.

mod blocking;
mod c_abi;
mod checkpoint;
mod cupy;
mod errors;
mod sharing;

#[pyo3::pymodule]
mod _native {
    use std::ffi::c_int;

    use pyo3::prelude::*;

    use crate::c_abi;
    #[pymodule_export]
    use crate::checkpoint::Checkpoint;
    #[pymodule_export]
    use crate::cupy::CupyAllocator;
    #[pymodule_export]
    use crate::sharing::native_sharing;

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        gpu_shm::internal::wrap_drop_waits(crate::blocking::detach_if_attached);
        Ok(())
    }

    #[pyfunction]
    fn require_driver(py: Python<'_>) -> PyResult<()> {
        gpu_core::driver_version().map(drop).map_err(|it| crate::errors::to_exception(py, it))
    }

    #[pyfunction]
    fn statistic(py: Python<'_>, device: c_int, which: c_int) -> usize {
        py.detach(|| c_abi::gpu_mem_statistic(device, which))
    }

    #[pyfunction]
    fn trim(py: Python<'_>, device: c_int) {
        py.detach(|| c_abi::gpu_mem_trim(device));
    }
}
