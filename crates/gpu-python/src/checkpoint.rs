//! Reading a checkpoint into memory that Python has allocated.
//!
//! PyTorch's allocator, whichever that is, then counts the tensors and reuses their memory.

use std::path::PathBuf;

use gpu_core::{Device, DevicePtr, Error, Stream};
use gpu_dlpack::safetensors::{self, Loader};
use gpu_mem::internal::slices::{assume_writable, unaligned_slice};
use gpu_mem::{Allocation, MemoryKind};
use pyo3::prelude::*;

use crate::blocking::detached;

#[pyclass(frozen, module = "gpu_mem._native")]
#[derive(Debug)]
pub struct Checkpoint(safetensors::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        detached(py, || safetensors::Checkpoint::open(path).map(Self))
    }

    fn entries(&self) -> Vec<(&str, &str, &[usize])> {
        self.0.entries().iter().map(|it| (it.name(), it.dtype().name(), it.shape())).collect()
    }

    /// # Safety
    /// Each target is an address and a size of `device`'s memory, which `stream` may write and
    /// nothing else uses. They and the stream outlive the call.
    unsafe fn load(
        &self,
        py: Python<'_>,
        targets: Vec<(u64, usize)>,
        device: usize,
        stream: usize,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let load = || {
            // SAFETY: the caller keeps the stream alive.
            let stream = unsafe { Stream::borrow_raw(&Device::new(device)?, stream as *mut _) }?;
            // SAFETY: the caller lends that memory, and the load's work is done when it returns.
            let lent = Vec::from_iter(targets.iter().map(|&(address, size)| unsafe {
                let ptr = DevicePtr::new(address);
                Allocation::from_raw_parts(ptr, size, MemoryKind::Device, &stream, drop)
            }));
            // SAFETY: the caller lets it be written, and a load reads none of it.
            let slices = lent.iter().map(|it| unsafe {
                unaligned_slice::<u8>(it, 0, it.size_in_bytes()).map(|it| assume_writable(it))
            });
            let slices = slices.collect::<gpu_core::Result<Vec<_>>>()?;
            loader(&stream, progress.as_ref()).load_into(self.0.entries().iter().zip(slices))
        };
        detached(py, load)
    }
}

/// A loader that answers Ctrl-C, and calls `progress` with the bytes read and the bytes in all.
pub fn loader<'a>(stream: &'a Stream, progress: Option<&'a Py<PyAny>>) -> Loader<'a> {
    Loader::new(stream).on_progress(move |done, total| {
        Python::attach(|py| {
            py.check_signals()?;
            progress.map_or(Ok(()), |it| it.call1(py, (done, total)).map(drop))
        })
        .map_err(Error::other)
    })
}
