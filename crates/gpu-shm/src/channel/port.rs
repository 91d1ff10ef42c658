//! What both ends have: the slots, a queue in and one out, and a way to sleep.
//!
//! The socket carries only wake-ups. The kernel closes it when a process dies, which ends the sleep.
#![forbid(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpu_core::internal::support::lock;
use gpu_core::{Result, fail};
use gpu_mem::internal::order::AllocationExt;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::control::{Control, Queue};
use super::message::Message;
use crate::link::disconnected;
use crate::view::Memory;
use crate::{FdRegion, Link, RegionView, os_error};

/// Waking a sleeping process takes tens of microseconds, as long as handing over a whole tensor.
const SPIN_FOR: Duration = Duration::from_micros(500);

#[derive(Debug)]
pub(super) struct Port {
    pub control: Control,
    pub data: FdRegion,
    /// For each slot, whether the receiver has it or is about to.
    pub is_lent: Mutex<Vec<bool>>,
    stride: usize,
    outbox: Queue,
    pushed: Mutex<u64>,
    is_closed: AtomicBool,
    /// The last wait came to nothing, so the next does not spin.
    is_idle: AtomicBool,
    link: Link,
    /// The process that last used this copy of the end. A forked child shares its socket.
    process: AtomicU32,
    /// Wakes this end from within its own process.
    bell: OwnedFd,
    /// Readable when the socket or the bell is.
    either: OwnedFd,
}

impl Port {
    pub(super) fn new(
        link: Link,
        control: Control,
        data: FdRegion,
        outbox: Queue,
    ) -> Result<Arc<Self>> {
        let stride = gpu_mem::align_size(control.slot_size)?;
        if stride.checked_mul(control.slots) != Some(data.size_in_bytes()) {
            fail!(InvalidData, "the other end's slots do not fit its region");
        }
        if let Memory::Device(allocation) = &data.backing.memory {
            allocation.tracker().set_handed_over();
        }
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(os_error)?;
        let either = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(os_error)?;
        for source in [link.socket(), bell.as_fd()] {
            epoll::add(&either, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
                .map_err(os_error)?;
        }
        let is_lent = Mutex::new(vec![false; control.slots]);
        Ok(Arc::new(Self {
            control,
            data,
            is_lent,
            stride,
            outbox,
            pushed: Mutex::new(0),
            is_closed: false.into(),
            is_idle: false.into(),
            link,
            process: crate::process::id().into(),
            bell,
            either,
        }))
    }

    pub(super) fn range_of(&self, slot: usize, size: usize) -> Range<usize> {
        slot * self.stride..slot * self.stride + size
    }

    pub(super) fn view(
        &self,
        slot: usize,
        size: usize,
        anchor: Arc<dyn Any + Send + Sync>,
    ) -> RegionView {
        RegionView {
            anchor: Some(anchor),
            backing: self.data.backing.clone(),
            range: self.range_of(slot, size),
        }
    }

    /// Notes that the slot which the peer names has changed hands, unless it could not have.
    pub(super) fn hand_over(&self, slot: u64, is_lent: bool) -> Result<usize> {
        match lock(&self.is_lent).get_mut(slot as usize) {
            Some(state) if *state != is_lent => *state = is_lent,
            _ => fail!(InvalidData, "the other end named slot {slot}, which is not its to give"),
        }
        Ok(slot as usize)
    }

    pub(super) fn post(&self, message: &Message) -> Result<()> {
        if self.is_closed.load(Ordering::Relaxed) {
            fail!(Disconnected, "this end of the channel has been dropped");
        }
        let mut pushed = lock(&self.pushed);
        let must_wake = self.control.ring(self.outbox).push(*pushed, message);
        *pushed += 1;
        match must_wake
            .then(|| send(self.link.socket(), &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL))
        {
            // A full socket wakes the peer just as well.
            None | Some(Ok(_) | Err(Errno::AGAIN)) => Ok(()),
            Some(Err(Errno::PIPE | Errno::CONNRESET)) => Err(disconnected()),
            Some(Err(errno)) => Err(os_error(errno)),
        }
    }

    pub(super) fn inbox(&self) -> Queue {
        if self.outbox == Queue::Sent { Queue::Released } else { Queue::Sent }
    }

    pub(super) fn ring_own_bell(&self) {
        // It fails only if it has been rung 2^64 times.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Makes this process the end's user, so that a forked child which uses it also closes it.
    pub(super) fn adopt(&self) {
        self.process.store(crate::process::id(), Ordering::Relaxed);
    }

    /// Tells the peer that this end is gone, though slots may keep the port alive.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        if self.process.load(Ordering::Relaxed) == crate::process::id() {
            let _ = rustix::net::shutdown(self.link.socket(), rustix::net::Shutdown::Both);
        }
    }

    /// Clears the wake-ups so far. It is an error if the peer is gone.
    pub(super) fn drain(&self) -> Result<()> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        // Twice, to see an end that follows the last wake-up.
        for _ in 0..2 {
            match recv(self.link.socket(), &mut [0; 256], RecvFlags::DONTWAIT) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return Err(disconnected()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(os_error(errno)),
            }
        }
        Ok(())
    }

    /// Calls `attempt` until it gives something or `timeout` is over. After `None`, the descriptor
    /// becomes readable when another attempt is worth it.
    pub(super) fn wait_for<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let start = Instant::now();
        let spin_for =
            if self.is_idle.swap(false, Ordering::Relaxed) { Duration::ZERO } else { SPIN_FOR };
        while start.elapsed() < timeout.min(spin_for) {
            for _ in 0..64 {
                if let Some(found) = attempt()? {
                    return Ok(Some(found));
                }
                std::hint::spin_loop();
            }
            std::thread::yield_now();
        }
        loop {
            // What the peer posted before it went is still delivered.
            let peer = self.drain();
            self.control.ring(self.inbox()).ask_to_be_woken();
            if let Some(found) = attempt()? {
                return Ok(Some(found));
            }
            peer?;
            let Some(left) = timeout.checked_sub(start.elapsed()).filter(|left| !left.is_zero())
            else {
                self.is_idle.store(true, Ordering::Relaxed);
                return Ok(None);
            };
            let limit = Timespec::try_from(left.min(Duration::from_secs(3600))).ok();
            match poll(&mut [PollFd::new(&self.either, PollFlags::IN)], limit.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(os_error(errno)),
            }
        }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.either.as_fd()
    }
}
