//! Both ends of the tensor channel.

use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gpu_core::Device;
use gpu_dlpack::Tensor;
use gpu_shm::{Link, Peers, channel};
use pyo3::prelude::*;

use super::{plain_dtype, take_unless_interrupted};
use crate::blocking::{check_signals, detached};

/// How long the rest of a channel's first words may take, during which Ctrl-C goes unanswered.
const PATIENCE: Duration = Duration::from_secs(10);
/// A shorter wait is not worth taking the GIL to look for a signal.
const NOTICEABLE_WAIT: Duration = Duration::from_millis(1);

/// # Safety
/// `descriptor` stays open during the call.
unsafe fn link(descriptor: RawFd) -> gpu_core::Result<Link> {
    // SAFETY: the caller keeps the descriptor open.
    let socket =
        UnixStream::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?);
    let mut link = Link::from_socket(socket, Peers::SameUser)?;
    link.set_timeout(Some(PATIENCE))?;
    Ok(link)
}

#[pyclass(module = "gpu_mem._sharing")]
#[derive(Debug)]
pub struct Sender(channel::Sender);

#[pymethods]
impl Sender {
    /// # Safety
    /// `descriptor` stays open during the call.
    #[staticmethod]
    unsafe fn on_socket(
        py: Python<'_>,
        descriptor: RawFd,
        slots: usize,
        slot_size: usize,
        device: Option<usize>,
    ) -> PyResult<Self> {
        detached(py, || {
            // SAFETY: the caller keeps the descriptor open.
            let link = unsafe { link(descriptor) }?;
            Ok(Self(match device {
                Some(it) => channel::Sender::on_device(link, &Device::new(it)?, slots, slot_size)?,
                None => channel::Sender::on_host(link, slots, slot_size)?,
            }))
        })
    }

    fn send(&mut self, py: Python<'_>, tensor: Tensor, milliseconds: u64) -> PyResult<bool> {
        detached(py, || {
            let (dtype, start) = (plain_dtype(&tensor)?, Instant::now());
            let Some(slot) = self.0.acquire_timeout(Duration::from_millis(milliseconds))? else {
                return Ok(false);
            };
            // A send that Ctrl-C ends while it waits must not have sent anything.
            if start.elapsed() > NOTICEABLE_WAIT {
                check_signals()?;
            }
            slot.write(0, &[&tensor])?;
            slot.send(dtype, tensor.shape())?;
            Ok(true)
        })
    }
}

#[pyclass(module = "gpu_mem._sharing")]
#[derive(Debug)]
pub struct Receiver {
    inner: channel::Receiver,
    arrived: Option<Tensor>,
}

#[pymethods]
impl Receiver {
    /// # Safety
    /// `descriptor` stays open during the call.
    #[staticmethod]
    unsafe fn on_socket(py: Python<'_>, descriptor: RawFd) -> PyResult<Self> {
        // SAFETY: the caller keeps the descriptor open.
        let inner = detached(py, || channel::Receiver::new(unsafe { link(descriptor) }?))?;
        Ok(Self { inner, arrived: None })
    }

    fn receive(&mut self, py: Python<'_>, milliseconds: u64) -> PyResult<Option<Tensor>> {
        let timeout = Duration::from_millis(milliseconds);
        if self.arrived.is_none() {
            self.arrived = detached(py, || {
                self.inner.receive_timeout(timeout)?.as_ref().map(Tensor::try_from).transpose()
            })?;
        }
        take_unless_interrupted(py, &mut self.arrived)
    }
}
