//! The end that owns the slots and fills them.
#![forbid(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpu_core::internal::support::lock;
use gpu_core::{DType, Device, Error, ErrorKind, Result, fail};

use super::control::{Control, Queue};
use super::port::Port;
use super::{MAX_SLOTS, message};
use crate::{FdRegion, Link, Permission, RegionView};

/// While slots are free nothing would show a dead receiver, so the socket is asked this often.
const CHECK_PEER_EVERY: Duration = Duration::from_millis(100);

/// The sending end of a channel.
///
/// Dropping it, and its slots, blocks until this process's work on them is done.
///
/// ```
/// # use gpu_shm::channel::{Receiver, Sender};
/// # use gpu_shm::{Link, Listener, gpu_core::DType};
/// # let name = format!("sender-{}", std::process::id());
/// # let listener = Listener::bind(&name)?;
/// let mut sender = Sender::on_host(Link::connect(&name)?, 1, 4096)?;
/// # let mut receiver = Receiver::new(listener.accept()?)?;
/// let slot = sender.acquire()?;
/// slot.write(0, &[&[1u8, 2, 3]])?;
/// slot.send(DType::U8, &[3])?;
///
/// // The only slot is taken until the other end has dropped its tensor.
/// assert!(sender.try_acquire()?.is_none());
/// drop(receiver.receive()?);
/// assert!(sender.try_acquire()?.is_some());
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct Sender {
    port: Arc<Port>,
    free: Arc<Mutex<Vec<usize>>>,
    released: u64,
    peer_seen: Instant,
}

/// A free slot of a channel, to fill and [send](Self::send). [`Sender`] has an example.
///
/// It still has the bytes that were last sent in it. Dropping it gives it back unsent.
#[derive(Debug)]
pub struct Outgoing {
    view: RegionView,
    held: Arc<SlotBeingWritten>,
}

crate::derefs_to_view!(Outgoing);

#[derive(Debug)]
struct SlotBeingWritten {
    port: Arc<Port>,
    free: Arc<Mutex<Vec<usize>>>,
    slot: usize,
    is_sent: AtomicBool,
}

impl Sender {
    /// Makes `slots` slots of `slot_size` bytes on `device`, and offers them to the other end,
    /// which calls [`Receiver::new`](super::Receiver::new). It blocks until they are zeroed, and
    /// does not wait for the other end.
    ///
    /// # Errors
    /// `InvalidInput` for a count or size past the limits; `OutOfMemory`; `Disconnected`.
    pub fn on_device(link: Link, device: &Device, slots: usize, slot_size: usize) -> Result<Self> {
        Self::new(link, slots, slot_size, |size| FdRegion::on_device(device, size))
    }

    /// Makes a channel as [`on_device`](Self::on_device) does, with its slots in host memory.
    pub fn on_host(link: Link, slots: usize, slot_size: usize) -> Result<Self> {
        Self::new(link, slots, slot_size, FdRegion::on_host)
    }

    fn new(
        mut link: Link,
        slots: usize,
        slot_size: usize,
        create: impl FnOnce(usize) -> Result<FdRegion>,
    ) -> Result<Self> {
        if !(1..=MAX_SLOTS).contains(&slots) {
            fail!(InvalidInput, "a channel has from 1 to {MAX_SLOTS} slots, not {slots}");
        }
        let data = create(gpu_mem::align_size(slot_size)?.saturating_mul(slots))?;
        let control = Control::create(slots, slot_size)?;
        control.region.send(&mut link, Permission::ReadWrite)?;
        data.send(&mut link, Permission::ReadOnly)?;
        let (port, free) =
            (Port::new(link, control, data, Queue::Sent)?, (0..slots).rev().collect());
        Ok(Self { port, free: Arc::new(Mutex::new(free)), released: 0, peer_seen: Instant::now() })
    }

    /// Blocks until a slot is free, and takes it.
    ///
    /// # Errors
    /// `Disconnected` once the other end is gone.
    pub fn acquire(&mut self) -> Result<Outgoing> {
        loop {
            if let Some(slot) = self.acquire_timeout(Duration::MAX)? {
                return Ok(slot);
            }
        }
    }

    /// Takes a free slot, if there is one now. Does not block.
    ///
    /// # Errors
    /// `Disconnected` once the other end is gone.
    pub fn try_acquire(&mut self) -> Result<Option<Outgoing>> {
        self.acquire_timeout(Duration::ZERO)
    }

    /// Blocks until a slot is free, or for `timeout` at most.
    ///
    /// # Errors
    /// `Disconnected` once the other end is gone.
    pub fn acquire_timeout(&mut self, timeout: Duration) -> Result<Option<Outgoing>> {
        let Self { port, free, released, peer_seen } = self;
        port.adopt();
        if peer_seen.elapsed() > CHECK_PEER_EVERY {
            port.drain()?;
            *peer_seen = Instant::now();
        }
        let slot = port.wait_for(timeout, || {
            while let Some(message) = port.control.ring(Queue::Released).peek(*released)? {
                let slot = port.hand_over(message[0], false)?;
                lock(free).push(slot);
                *released += 1;
            }
            Ok(lock(free).pop())
        })?;
        Ok(slot.map(|slot| {
            let held = Arc::new(SlotBeingWritten {
                port: port.clone(),
                free: free.clone(),
                slot,
                is_sent: false.into(),
            });
            Outgoing { view: port.view(slot, port.control.slot_size, held.clone()), held }
        }))
    }
}

impl AsFd for Sender {
    /// After [`try_acquire`](Self::try_acquire) has given `None`, it becomes readable when a slot
    /// is free or the receiver is gone.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.port.descriptor()
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.port.close();
    }
}

impl Outgoing {
    /// Sends the slot's first bytes as a C-order tensor. Blocks until this process's work on the
    /// slot is done, and never for the receiver.
    ///
    /// Success does not say that the receiver is still alive.
    ///
    /// # Errors
    /// `OutOfBounds` if the tensor is larger than the slot; `Busy` if a tensor still views the
    /// slot; `Disconnected`.
    pub fn send(mut self, dtype: DType, shape: &[usize]) -> Result<(), SendError> {
        if let Err(error) = self.check_ready(dtype, shape) {
            return Err(SendError { error, slot: Some(Box::new(self)) });
        }
        let SlotBeingWritten { port, slot, is_sent, .. } = &*self.held;
        is_sent.store(true, Ordering::Relaxed);
        (port
            .hand_over(*slot as u64, true)
            .and_then(|_| port.post(&message::encode(*slot, dtype, shape))))
        .map_err(|error| SendError { error, slot: None })
    }

    fn check_ready(&mut self, dtype: DType, shape: &[usize]) -> Result<()> {
        message::checked_size(dtype, shape, self.size_in_bytes())?;
        self.view.anchor = None;
        let is_viewed = Arc::get_mut(&mut self.held).is_none();
        self.view.anchor = Some(self.held.clone());
        if is_viewed {
            fail!(Busy, "a tensor still views the slot that is to be sent");
        }
        self.synchronize()
    }
}

/// The error of [`Outgoing::send`], which gives the slot back. `?` makes it an [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct SendError {
    error: Error,
    slot: Option<Box<Outgoing>>,
}

impl SendError {
    /// The kind of the error.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Gives the error, and the unsent slot unless the channel is broken.
    pub fn into_parts(self) -> (Error, Option<Outgoing>) {
        (self.error, self.slot.map(|slot| *slot))
    }
}

impl From<SendError> for Error {
    fn from(unsent: SendError) -> Self {
        unsent.error
    }
}

impl Drop for SlotBeingWritten {
    fn drop(&mut self) {
        if !*self.is_sent.get_mut() {
            lock(&self.free).push(self.slot);
            self.port.ring_own_bell();
        }
    }
}
