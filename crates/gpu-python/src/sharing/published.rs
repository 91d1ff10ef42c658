//! Published tensors.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpu_core::Device;
use gpu_dlpack::Tensor;
use gpu_dlpack::safetensors::Checkpoint;
use gpu_shm::published::{self, Draft};
use pyo3::prelude::*;

use super::{plain_dtype, take_unless_interrupted};
use crate::blocking::{check_signals, detached};
use crate::checkpoint::loader;
use crate::errors::to_exception;

/// Each check waits for the GIL, so it is not made for every tensor.
const CHECK_SIGNALS_EVERY: Duration = Duration::from_millis(100);

#[pyclass(module = "gpu_mem._sharing")]
#[derive(Debug)]
pub struct Publisher(published::Publisher);

#[pymethods]
impl Publisher {
    #[new]
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        detached(py, || published::Publisher::bind(name).map(Self))
    }

    fn publish(
        &mut self,
        py: Python<'_>,
        tensors: Vec<(String, Tensor)>,
        device: Option<usize>,
    ) -> PyResult<TensorSet> {
        detached(py, || {
            let layouts = tensors.iter().map(|(name, it)| Ok((name, plain_dtype(it)?, it.shape())));
            let layouts = layouts.collect::<gpu_core::Result<Vec<_>>>()?;
            let draft = match device {
                Some(device) => Draft::on_device(&Device::new(device)?, layouts)?,
                None => Draft::on_host(layouts)?,
            };
            let mut checked = Instant::now();
            for (target, (_, source)) in draft.tensors().iter().zip(&tensors) {
                if checked.elapsed() > CHECK_SIGNALS_EVERY {
                    check_signals()?;
                    checked = Instant::now();
                }
                target.write(0, &[source])?;
            }
            check_signals()?;
            Ok(TensorSet(self.0.publish(draft)?))
        })
    }

    fn publish_safetensors(
        &mut self,
        py: Python<'_>,
        path: PathBuf,
        device: usize,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<TensorSet> {
        detached(py, || {
            let (checkpoint, device) = (Checkpoint::open(path)?, Device::new(device)?);
            let entries = checkpoint.entries();
            let layouts = entries.iter().map(|it| (it.name(), it.dtype(), it.shape()));
            let (draft, stream) = (Draft::on_device(&device, layouts)?, device.new_stream()?);
            let targets =
                draft.tensors().iter().map(|it| it.slice_mut::<u8>(0, it.size_in_bytes()));
            let targets = targets.collect::<gpu_core::Result<Vec<_>>>()?;
            loader(&stream, progress.as_ref()).load_into(entries.iter().zip(targets))?;
            Ok(TensorSet(self.0.publish(draft)?))
        })
    }

    fn republish(&mut self, py: Python<'_>, set: &TensorSet) -> PyResult<()> {
        detached(py, || self.0.republish(&set.0))
    }
}

#[pyclass(module = "gpu_mem._sharing")]
#[derive(Debug)]
pub struct Reader {
    inner: published::Reader,
    arrived: Option<published::TensorSet>,
}

#[pymethods]
impl Reader {
    #[new]
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        Ok(Self { inner: detached(py, || published::Reader::connect(name))?, arrived: None })
    }

    fn receive(&mut self, py: Python<'_>, milliseconds: u64) -> PyResult<Option<TensorSet>> {
        let timeout = Duration::from_millis(milliseconds);
        self.arrived = detached(py, || match self.arrived.take() {
            // It stays valid if the publisher has gone since, which the next call reports.
            Some(kept) => Ok(self.inner.try_receive().ok().flatten().or(Some(kept))),
            None => self.inner.receive_timeout(timeout),
        })?;
        Ok(take_unless_interrupted(py, &mut self.arrived)?.map(TensorSet))
    }
}

#[pyclass(frozen, module = "gpu_mem._sharing")]
#[derive(Debug)]
pub struct TensorSet(published::TensorSet);

#[pymethods]
impl TensorSet {
    #[getter]
    fn version(&self) -> u64 {
        self.0.version()
    }

    fn tensors(&self, py: Python<'_>) -> PyResult<Vec<(&str, Tensor)>> {
        let tensors = self.0.tensors().iter().map(|it| {
            Tensor::from_region(it, 0, it.dtype(), it.shape()).map(|tensor| (it.name(), tensor))
        });
        tensors.collect::<gpu_core::Result<_>>().map_err(|it| to_exception(py, it))
    }
}
