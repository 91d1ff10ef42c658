//! The thread that answers a publisher's readers.
//!
//! It never waits for one reader and makes no CUDA call. A reader that speaks out of turn, or whose
//! socket is full, is cut off.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpu_core::internal::support::{lock, report};
use gpu_core::{ErrorKind, Result, fail};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{Shutdown, shutdown};

use super::signal::Signal;
use crate::fd_region::Parcel;
use crate::{Link, Listener, os_error};

/// The keys of events. Each reader has a higher one.
const STOP: u64 = 0;
const LISTENER: u64 = 1;
/// With no descriptor to spare the listener stays readable, so it is left alone for this long.
const PAUSE: Duration = Duration::from_millis(50);

/// A version's table and its tensors.
pub(super) type Offer = [Parcel; 2];

#[derive(Debug)]
pub(super) struct Server {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

#[derive(Debug)]
struct Shared {
    listener: Listener,
    events: OwnedFd,
    stop: OwnedFd,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    offer: Option<Offer>,
    readers: HashMap<u64, Subscriber>,
    accepted: u64,
}

#[derive(Debug)]
struct Subscriber {
    link: Link,
    /// It has been sent `Newer`, so the turn is its own.
    is_told: bool,
}

impl Server {
    pub(super) fn start(listener: Listener) -> Result<Self> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(os_error)?;
        let stop = eventfd(0, EventfdFlags::CLOEXEC).map_err(os_error)?;
        epoll::add(&events, &stop, EventData::new_u64(STOP), EventFlags::IN).map_err(os_error)?;
        epoll::add(&events, &listener, EventData::new_u64(LISTENER), EventFlags::IN)
            .map_err(os_error)?;
        let shared = Arc::new(Shared { listener, events, stop, state: Mutex::default() });
        let served = shared.clone();
        let thread =
            std::thread::Builder::new().name("gpu-shm-publish".into()).spawn(move || {
                report("serving published tensors", served.run());
                served.close();
            })?;
        Ok(Self { shared, thread: Some(thread), process: crate::process::id() })
    }

    /// A forked child has the sockets but not the thread.
    fn is_inherited(&self) -> bool {
        self.process != crate::process::id()
    }

    /// Replaces the version on offer. Every reader has been told when this returns.
    pub(super) fn offer(&self, offer: Offer) -> Result<()> {
        if self.is_inherited() {
            fail!(Unsupported, "a forked child cannot use its parent's publisher");
        }
        let mut state = lock(&self.shared.state);
        let old = state.offer.replace(offer);
        state.readers.retain(|_, reader| self.shared.keeps(reader.tell(), reader));
        drop(state);
        // That may free the memory, which readers should not wait for.
        drop(old);
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_inherited() {
            std::mem::forget(thread);
            return;
        }
        let stopped = rustix::io::write(&self.shared.stop, &1u64.to_ne_bytes()).map_err(os_error);
        if report("stopping a publisher", stopped).is_some() {
            thread.map(JoinHandle::join);
        }
    }
}

impl Shared {
    fn run(&self) -> Result<()> {
        let (mut ready, mut paused_at) = (Vec::with_capacity(64), None::<Instant>);
        loop {
            if paused_at.take_if(|it| it.elapsed() >= PAUSE).is_some() {
                self.listen_for(EventFlags::IN)?;
            }
            let timeout = paused_at.and_then(|_| Timespec::try_from(PAUSE).ok());
            match epoll::wait(&self.events, spare_capacity(&mut ready), timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(os_error(errno)),
            }
            for event in ready.drain(..) {
                match event.data.u64() {
                    STOP => return Ok(()),
                    LISTENER => {
                        if report("accepting a reader", self.accept()).is_none() {
                            self.listen_for(EventFlags::empty())?;
                            paused_at = Some(Instant::now());
                        }
                    }
                    key => self.serve(key),
                }
            }
        }
    }

    fn listen_for(&self, flags: EventFlags) -> Result<()> {
        epoll::modify(&self.events, &self.listener, EventData::new_u64(LISTENER), flags)
            .map_err(os_error)
    }

    fn accept(&self) -> Result<()> {
        // One at a time, so that refused processes cannot keep this thread from its readers.
        let Some(link) = self.listener.try_accept_among(1)? else { return Ok(()) };
        ioctl_fionbio(link.socket(), true).map_err(os_error)?;
        let mut state = lock(&self.state);
        state.accepted += 1;
        let key = LISTENER + state.accepted;
        epoll::add(&self.events, link.socket(), EventData::new_u64(key), EventFlags::IN)
            .map_err(os_error)?;
        let mut reader = Subscriber { link, is_told: false };
        let greeted = match state.offer {
            Some(_) => reader.tell(),
            None => Signal::Empty.send(&reader.link),
        };
        if self.keeps(greeted, &reader) {
            state.readers.insert(key, reader);
        }
        Ok(())
    }

    fn serve(&self, key: u64) {
        let State { offer, readers, .. } = &mut *lock(&self.state);
        if let Some(reader) = readers.get_mut(&key)
            && !self.keeps(reader.answer(offer.as_ref()), reader)
        {
            readers.remove(&key);
        }
    }

    /// Cuts the reader off if its exchange has failed, and says whether it stays.
    fn keeps(&self, exchange: Result<()>, reader: &Subscriber) -> bool {
        let Err(error) = exchange else { return true };
        if error.kind() != ErrorKind::Disconnected {
            report::<()>("serving a reader, which is cut off", Err(error));
        }
        // Closing does neither of these while a forked child has the socket.
        let _ = epoll::delete(&self.events, reader.link.socket());
        let _ = shutdown(reader.link.socket(), Shutdown::Both);
        false
    }

    /// Tells all readers that nobody serves them, though a forked child may keep the sockets open.
    fn close(&self) {
        let _ = shutdown(&self.listener, Shutdown::Both);
        let waiting = std::iter::from_fn(|| self.listener.try_accept().ok().flatten());
        for link in lock(&self.state).readers.drain().map(|(_, it)| it.link).chain(waiting) {
            let _ = shutdown(link.socket(), Shutdown::Both);
        }
    }
}

impl Subscriber {
    fn tell(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.is_told, true) {
            true => Ok(()),
            false => Signal::Newer.send(&self.link),
        }
    }

    fn answer(&mut self, offer: Option<&Offer>) -> Result<()> {
        match (Signal::try_receive(&self.link)?, offer) {
            (None, _) => Ok(()),
            (Some(Signal::Request), Some(offer)) if self.is_told => {
                self.is_told = false;
                offer.iter().try_for_each(|parcel| parcel.send(&mut self.link))
            }
            _ => fail!(InvalidData, "the reader spoke out of turn"),
        }
    }
}
