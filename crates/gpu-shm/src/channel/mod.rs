//! A bounded, zero-copy channel of tensors from one process to another.
//!
//! A slot is sent only once the work that writes it is done, and is reused only once the work
//! that reads it is. Each process waits on the host for its own work. No stream ever waits for the
//! other process, so its death cannot hang the GPU, and is only a [`Disconnected`](crate::ErrorKind::Disconnected) error.
//!
//! ```
//! use gpu_shm::channel::{Receiver, Sender};
//! use gpu_shm::gpu_core::DType;
//! use gpu_shm::{Link, Listener};
//!
//! let name = format!("frames-{}", std::process::id());
//! let listener = Listener::bind(&name)?;
//! // Here both ends are in one process, and on the host; `Sender::on_device` works alike.
//! let mut sender = Sender::on_host(Link::connect(&name)?, 4, 1 << 20)?;
//! let mut receiver = Receiver::new(listener.accept()?)?;
//!
//! let slot = sender.acquire()?;
//! slot.write(0, &[&[1.0f32, 2.0, 3.0]])?;
//! slot.send(DType::F32, &[3])?;
//!
//! let tensor = receiver.receive()?;
//! assert_eq!(tensor.read::<f32, _>(0, tensor.shape())?[2], 3.0);
//! # Ok::<(), gpu_shm::Error>(())
//! ```
//!
//! A slot cannot be used under graph capture. A forked child may drop its copies of the ends and
//! their tensors, and the parent's channel goes on. An end that the child has used closes with it.
//!
//! # With an async runtime
//! Call `try_acquire` or `try_receive`, and after `None` wait until the end's descriptor is
//! readable. Await your stream's event before sending or releasing, and those do not block either.

mod control;
mod message;
mod port;
mod receiver;
mod ring;
mod sender;

pub use receiver::{Received, Receiver};
pub use sender::{Outgoing, SendError, Sender};

/// The most slots that a channel has.
pub const MAX_SLOTS: usize = 4096;
/// The most axes that a tensor in a channel has.
pub const MAX_AXES: usize = 16;
