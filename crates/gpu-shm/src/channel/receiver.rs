//! The end that reads the slots and gives them back.
#![forbid(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use gpu_core::internal::support::report;
use gpu_core::{DType, Device, Error, ErrorKind, Result, fail};

use super::control::{Control, Queue};
use super::message::{self, WORDS};
use super::port::Port;
use crate::{FdRegion, Link, RegionView, drop_waits};

/// The receiving end of a channel. What was sent before the sender went is still received, whole.
///
/// Dropping it, and its tensors, blocks until this process's work on the slots is done.
///
/// ```
/// # use gpu_shm::channel::{Receiver, Sender};
/// # use gpu_shm::{Link, Listener, gpu_core::DType};
/// # let name = format!("receiver-{}", std::process::id());
/// # let listener = Listener::bind(&name)?;
/// # let mut sender = Sender::on_host(Link::connect(&name)?, 1, 4096)?;
/// let mut receiver = Receiver::new(listener.accept()?)?;
/// // The other end sends one tensor, and goes.
/// sender.acquire()?.send(DType::F32, &[2, 3])?;
/// drop(sender);
///
/// let tensor = receiver.receive()?;
/// assert_eq!((tensor.dtype(), tensor.shape()), (DType::F32, &[2, 3][..]));
/// assert_eq!(receiver.receive().unwrap_err().kind(), gpu_shm::ErrorKind::Disconnected);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct Receiver {
    port: Arc<Port>,
    received: u64,
}

/// A tensor that has been received, read-only and still in its slot. [`Receiver`] has an example.
///
/// Dropping it blocks until this process's work on it is done, and gives the slot back.
#[derive(Debug)]
pub struct Received {
    view: RegionView,
    held: Arc<SlotBeingRead>,
    dtype: DType,
    shape: Vec<usize>,
}

crate::derefs_to_view!(Received);

#[derive(Debug)]
struct SlotBeingRead {
    port: Arc<Port>,
    slot: Option<usize>,
    /// The process that received it. A forked child must not give back what that one still reads.
    process: u32,
}

impl Receiver {
    /// Blocks until the other end has made its [`Sender`](super::Sender), and maps the slots.
    ///
    /// # Errors
    /// As for [`FdRegion::receive`]; `TimedOut` after the link's timeout.
    pub fn new(mut link: Link) -> Result<Self> {
        let control = Control::open(FdRegion::receive(&mut link)?)?;
        let data = FdRegion::receive(&mut link)?;
        Ok(Self { port: Port::new(link, control, data, Queue::Released)?, received: 0 })
    }

    /// The device that holds the slots, or `None` for host memory.
    pub fn device(&self) -> Option<Device> {
        self.port.data.device()
    }

    /// Blocks until a tensor has come, and gives it.
    ///
    /// # Errors
    /// `Disconnected` once the other end is gone.
    pub fn receive(&mut self) -> Result<Received> {
        loop {
            if let Some(tensor) = self.receive_timeout(Duration::MAX)? {
                return Ok(tensor);
            }
        }
    }

    /// The next tensor, if it has come. Does not block.
    ///
    /// # Errors
    /// As for [`receive`](Self::receive).
    pub fn try_receive(&mut self) -> Result<Option<Received>> {
        self.receive_timeout(Duration::ZERO)
    }

    /// Blocks until a tensor has come, or for `timeout` at most.
    ///
    /// # Errors
    /// As for [`receive`](Self::receive).
    pub fn receive_timeout(&mut self, timeout: Duration) -> Result<Option<Received>> {
        let port = &self.port;
        port.adopt();
        let Some(message) =
            port.wait_for(timeout, || port.control.ring(Queue::Sent).peek(self.received))?
        else {
            return Ok(None);
        };
        let (dtype, shape) = message::decode(&message)?;
        let size =
            message::checked_size(dtype, &shape, port.control.slot_size).map_err(|error| {
                Error::new(ErrorKind::InvalidData, error).context("the other end's tensor")
            })?;
        let slot = port.hand_over(message[0], true)?;
        self.received += 1;
        let held = Arc::new(SlotBeingRead {
            port: port.clone(),
            slot: Some(slot),
            process: crate::process::id(),
        });
        Ok(Some(Received { view: port.view(slot, size, held.clone()), held, dtype, shape }))
    }
}

impl AsFd for Receiver {
    /// After [`try_receive`](Self::try_receive) has given `None`, it becomes readable when a tensor
    /// has come or the sender is gone.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.port.descriptor()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.port.close();
    }
}

impl Received {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its shape. The elements are in C order.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Gives the slot back as a drop does, and returns any failure of the work on it.
    ///
    /// # Errors
    /// `Busy` if a tensor still views the slot, which then goes back with that.
    pub fn release(self) -> Result<()> {
        drop(self.view);
        match Arc::into_inner(self.held) {
            Some(mut held) => held.release(),
            None => fail!(Busy, "a tensor still views the slot"),
        }
    }
}

impl SlotBeingRead {
    fn release(&mut self) -> Result<()> {
        let Some(slot) = self.slot.take().filter(|_| self.process == crate::process::id()) else {
            return Ok(());
        };
        let port = &self.port;
        // A slot that may still be read is never given back, and the sender must not wait for it.
        port.data
            .backing
            .synchronize(port.range_of(slot, port.control.slot_size))
            .inspect_err(|_| port.close())?;
        port.hand_over(slot as u64, false)?;
        let mut message = [0; WORDS];
        message[0] = slot as u64;
        match port.post(&message) {
            Err(error) if error.kind() == ErrorKind::Disconnected => Ok(()),
            posted => posted,
        }
    }
}

impl Drop for SlotBeingRead {
    fn drop(&mut self) {
        let may_wait = self.port.data.device().is_some();
        let mut release = || _ = report("releasing a channel's slot", self.release());
        if may_wait { drop_waits::run(release) } else { release() }
    }
}
