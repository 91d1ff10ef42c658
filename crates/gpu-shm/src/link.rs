//! A connection to another process, over which descriptors can pass.
#![forbid(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use gpu_core::internal::support::report;
use gpu_core::{Error, ErrorKind, Result, fail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::Timeout;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg,
    socket_with, sockopt,
};

use crate::os_error;

/// How many connections Linux lets wait by default. `try_accept` reaches all that were waiting when
/// it was called, since an edge-triggered poller is not told of those again.
const LONGEST_QUEUE: usize = 4097;
/// A listener's full queue gives no event when it has room again, so it is tried this often.
const CONNECT_EVERY: Duration = Duration::from_millis(5);

/// Which users' processes may be at the other end of a [`Link`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Peers {
    /// Only processes of this process's effective user.
    #[default]
    SameUser,
    /// Processes of this process's effective user, and of the user with this id.
    AlsoUser(u32),
    /// Processes of any user.
    Anyone,
}

/// A Unix socket to one other process, whose user has been checked.
///
/// The other end counts as alive while any process has it open, a child forked with no `exec` too.
///
/// ```
/// use std::time::Duration;
///
/// use gpu_shm::{ErrorKind, FdRegion, Link, Listener};
///
/// let name = format!("silent-{}", std::process::id());
/// let _listener = Listener::bind(&name)?;
/// let mut link = Link::connect(&name)?;
/// link.set_timeout(Some(Duration::from_millis(10)))?;
/// assert_eq!(FdRegion::receive(&mut link).unwrap_err().kind(), ErrorKind::TimedOut);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct Link(UnixStream);

/// Accepts [`Link`]s from other processes under a name.
///
/// The name is an abstract Unix socket's: it is in no file system, so nothing is ever left behind.
/// Processes in one network namespace share such names.
///
/// ```
/// use gpu_shm::{Link, Listener};
///
/// let name = format!("workers-{}", std::process::id());
/// let listener = Listener::bind(&name)?;
/// assert!(listener.try_accept()?.is_none());
/// let _worker = Link::connect(&name)?;
/// assert!(listener.try_accept()?.is_some());
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    peers: Peers,
}

fn at_address<T>(name: &str, open: impl FnOnce(&SocketAddr) -> io::Result<T>) -> Result<T> {
    let Ok(address) = SocketAddr::from_abstract_name(name) else {
        fail!(InvalidInput, "a name has at most 107 bytes, and {name:?} has {}", name.len());
    };
    open(&address).map_err(|error| {
        let error = match error.kind() {
            io::ErrorKind::ConnectionRefused => {
                Error::new(ErrorKind::NotFound, "no process has this name yet")
            }
            io::ErrorKind::InvalidInput => Error::new(ErrorKind::InvalidInput, error),
            io::ErrorKind::TimedOut => Error::new(ErrorKind::TimedOut, error),
            _ => error.into(),
        };
        error.context(format!("the socket {name:?}"))
    })
}

impl Listener {
    /// Listens for this user's processes under a name of up to 107 bytes.
    ///
    /// # Errors
    /// `AlreadyExists` if the name is taken.
    pub fn bind(name: &str) -> Result<Self> {
        Self::bind_for(name, Peers::SameUser)
    }

    /// Listens as [`bind`](Self::bind) does, for the users in `peers`.
    pub fn bind_for(name: &str, peers: Peers) -> Result<Self> {
        let socket = at_address(name, UnixListener::bind_addr)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, peers })
    }

    /// Blocks until a permitted process connects, and gives its link. Others are turned away.
    pub fn accept(&self) -> Result<Link> {
        loop {
            if let Some(link) = self.try_accept()? {
                return Ok(link);
            }
            retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::IN)], None))
                .map_err(os_error)?;
        }
    }

    /// Accepts a process that may connect, if one is waiting. Does not block, even while others
    /// keep connecting and being turned away.
    pub fn try_accept(&self) -> Result<Option<Link>> {
        self.try_accept_among(LONGEST_QUEUE)
    }

    /// As [`try_accept`](Self::try_accept), but it looks at no more than `limit` connections.
    pub(crate) fn try_accept_among(&self, limit: usize) -> Result<Option<Link>> {
        for _ in 0..limit {
            let socket = match self.socket.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                accepted => accepted?.0,
            };
            if let Some(link) =
                report("accepting a link", Link::from_socket(socket, self.peers.clone()))
            {
                return Ok(Some(link));
            }
        }
        Ok(None)
    }
}

impl AsFd for Listener {
    /// It is readable when a process is waiting to connect.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Link {
    /// Connects to this user's [`Listener`] of that name.
    ///
    /// # Errors
    /// `NotFound` if nobody listens yet; `PermissionDenied` if another user does.
    pub fn connect(name: &str) -> Result<Self> {
        Self::connect_for(name, Peers::SameUser)
    }

    /// Connects as [`connect`](Self::connect) does, to a listener of any user in `peers`.
    pub fn connect_for(name: &str, peers: Peers) -> Result<Self> {
        Self::from_socket(at_address(name, UnixStream::connect_addr)?, peers)
    }

    /// As [`connect_for`](Self::connect_for), but `TimedOut` if the listener's queue stays full.
    pub(crate) fn connect_within(name: &str, peers: Peers, timeout: Duration) -> Result<Self> {
        let connect = |_: &SocketAddr| {
            let (address, start) =
                (SocketAddrUnix::new_abstract_name(name.as_bytes())?, Instant::now());
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            loop {
                match rustix::net::connect(&socket, &address) {
                    Ok(()) => return Ok(UnixStream::from(socket)),
                    Err(Errno::AGAIN) if start.elapsed() < timeout => {
                        std::thread::sleep(CONNECT_EVERY)
                    }
                    Err(Errno::AGAIN) => {
                        let why = "its listener has stopped accepting connections";
                        return Err(io::Error::new(io::ErrorKind::TimedOut, why));
                    }
                    Err(errno) => return Err(errno.into()),
                }
            }
        };
        Self::from_socket(at_address(name, connect)?, peers)
    }

    /// Makes a link of a connected socket, such as one with a path that two containers share.
    ///
    /// # Errors
    /// `PermissionDenied` if the other end's user is not among `peers`.
    pub fn from_socket(socket: UnixStream, peers: Peers) -> Result<Self> {
        let user = sockopt::socket_peercred(&socket).map_err(os_error)?.uid;
        if user != rustix::process::geteuid()
            && peers != Peers::Anyone
            && peers != Peers::AlsoUser(user.as_raw())
        {
            fail!(PermissionDenied, "the other end is user {}'s", user.as_raw());
        }
        socket.set_nonblocking(false)?;
        Ok(Self(socket))
    }

    /// Makes waiting for a region, or for a channel's first words, fail with `TimedOut` after this long.
    ///
    /// # Errors
    /// `InvalidInput` for a timeout of zero.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) -> Result<()> {
        if timeout.is_some_and(|timeout| timeout.is_zero()) {
            fail!(InvalidInput, "a link's timeout cannot be zero");
        }
        Ok(self.0.set_read_timeout(timeout).and_then(|()| self.0.set_write_timeout(timeout))?)
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Sends a short message whole, with a descriptor.
    pub(crate) fn send(&mut self, message: &[u8], descriptor: BorrowedFd<'_>) -> Result<()> {
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor]);
        let mut extra = SendAncillaryBuffer::new(&mut space);
        extra.push(SendAncillaryMessage::ScmRights(&descriptors));
        let send = || sendmsg(&self.0, &[IoSlice::new(message)], &mut extra, SendFlags::NOSIGNAL);
        match self.despite_signals(Timeout::Send, send)? {
            sent if sent == message.len() => Ok(()),
            _ => fail!(Io, "the socket took only part of a message"),
        }
    }

    /// Blocks until a message of `N` bytes has come, with its descriptor.
    pub(crate) fn receive<const N: usize>(&mut self) -> Result<([u8; N], OwnedFd)> {
        let (mut message, mut space) =
            ([0; N], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut message)],
                &mut extra,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        let len = self.despite_signals(Timeout::Recv, receive)?.bytes;
        let descriptor = extra.drain().find_map(|extra| match extra {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        match descriptor {
            _ if len == 0 => Err(disconnected()),
            Some(descriptor) if len == N => Ok((message, descriptor)),
            _ => fail!(
                InvalidData,
                "the other end sent no region, or this process has too many open files"
            ),
        }
    }

    /// Repeats a call that a signal interrupts. The kernel would start the timeout anew each time.
    fn despite_signals<T>(
        &self,
        direction: Timeout,
        mut call: impl FnMut() -> rustix::io::Result<T>,
    ) -> Result<T> {
        let start = Instant::now();
        loop {
            match call() {
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                done => return done.map_err(os_error),
            }
            let timeout = sockopt::socket_timeout(&self.0, direction).map_err(os_error)?;
            let ready = if direction == Timeout::Send { PollFlags::OUT } else { PollFlags::IN };
            if !self.wait_until(ready, timeout.and_then(|it| start.checked_add(it)))? {
                break;
            }
        }
        fail!(TimedOut, "the link's timeout has passed")
    }

    /// Blocks until the socket is ready or closed, and says whether that came before `deadline`.
    pub(crate) fn wait_until(&self, ready: PollFlags, deadline: Option<Instant>) -> Result<bool> {
        let wait = || {
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            let left = left.and_then(|it| Timespec::try_from(it).ok());
            poll(&mut [PollFd::new(&self.0, ready)], left.as_ref())
        };
        Ok(retry_on_intr(wait).map_err(os_error)? > 0)
    }
}

pub(crate) fn disconnected() -> Error {
    Error::new(ErrorKind::Disconnected, "the other process has closed its end, or died")
}
