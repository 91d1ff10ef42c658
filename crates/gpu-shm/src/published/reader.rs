//! Following the versions under a name.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_core::{Error, ErrorKind, Result, fail};
use rustix::event::PollFlags;

use super::TensorSet;
use super::set::Contents;
use super::signal::Signal;
use super::table::{self, Table};
use crate::fd_region::Parcel;
use crate::{Link, Peers};

/// Even a call with no timeout to spend waits this long for an answer that the publisher owes.
const GRACE: Duration = Duration::from_secs(1);
/// How long the second half of an answer may take.
const PATIENCE: Duration = Duration::from_secs(10);

/// Receives the versions that are published under a name, each newer than the one before.
///
/// It gets the newest whenever it asks, and skips those in between. It holds no version itself, and
/// it follows the name from one publisher to the next.
///
/// ```
/// use gpu_shm::gpu_core::DType;
/// use gpu_shm::published::{Draft, Publisher, Reader};
///
/// let name = format!("updates-{}", std::process::id());
/// let mut publisher = Publisher::bind(&name)?;
/// let mut reader = Reader::connect(&name)?;
/// for _ in 0..3 {
///     publisher.publish(Draft::on_host([("bias", DType::F32, [3])])?)?;
/// }
/// assert_eq!(reader.receive()?.version(), 3);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct Reader {
    name: String,
    peers: Peers,
    connection: Option<Connection>,
    /// When the last version that it gave was first published.
    newest: Option<u64>,
}

#[derive(Debug)]
struct Connection {
    link: Link,
    /// A forked child must not take what is sent to its parent.
    process: u32,
    /// Since when the publisher has owed a greeting or a version.
    owed_since: Option<Instant>,
    has_asked: bool,
}

impl Reader {
    /// Connects to this user's [`Publisher`](super::Publisher) of that name.
    ///
    /// # Errors
    /// `NotFound` if nobody has the name yet; `PermissionDenied` if another user has; `TimedOut`
    /// if the publisher has stalled and its queue of connections stays full for a second.
    pub fn connect(name: &str) -> Result<Self> {
        Self::connect_for(name, Peers::SameUser)
    }

    /// Connects as [`connect`](Self::connect) does, to a publisher of any user in `peers`.
    pub fn connect_for(name: &str, peers: Peers) -> Result<Self> {
        let connection = Some(Connection::open(name, peers.clone())?);
        Ok(Self { name: name.into(), peers, connection, newest: None })
    }

    /// Blocks until there is a newer version than it last gave, and maps that. At first any will do.
    ///
    /// # Errors
    /// `Disconnected` if the publisher is gone and no other serves the name; `NoDevice` if this
    /// process does not see the version's device; `InvalidData` or `Unsupported` for what this
    /// release cannot read; `TimedOut` if the publisher stops for 10 s in the middle of an answer.
    /// After any error, the next call connects again.
    pub fn receive(&mut self) -> Result<TensorSet> {
        loop {
            if let Some(set) = self.receive_timeout(Duration::MAX)? {
                return Ok(set);
            }
        }
    }

    /// Maps a newer version, if there is one now. It blocks only to fetch that, and gives `None` if the
    /// publisher takes over a second to answer.
    ///
    /// # Errors
    /// As for [`receive`](Self::receive).
    pub fn try_receive(&mut self) -> Result<Option<TensorSet>> {
        self.receive_timeout(Duration::ZERO)
    }

    /// Waits up to `timeout` for a newer version, and maps it as [`try_receive`](Self::try_receive) does.
    ///
    /// # Errors
    /// As for [`receive`](Self::receive).
    pub fn receive_timeout(&mut self, timeout: Duration) -> Result<Option<TensorSet>> {
        let deadline = Instant::now().checked_add(timeout);
        let kept = self.connection.take().filter(|it| it.process == crate::process::id());
        let received = match kept.map(|it| self.receive_on(it, deadline)) {
            Some(Err(error)) if error.kind() == ErrorKind::Disconnected => self.retry(deadline),
            Some(received) => received,
            None => self.retry(deadline),
        };
        received.map_err(|error| error.context(format!("reading the tensors {:?}", self.name)))
    }

    /// Connects again, since another publisher may have taken the name.
    fn retry(&mut self, deadline: Option<Instant>) -> Result<Option<TensorSet>> {
        let connection = loop {
            match Connection::open(&self.name, self.peers.clone()) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    if deadline.is_some_and(|it| it <= Instant::now()) {
                        return Ok(None);
                    }
                }
                opened => break opened,
            }
        };
        connection.and_then(|it| self.receive_on(it, deadline)).map_err(|error| {
            match error.kind() {
                ErrorKind::NotFound | ErrorKind::Disconnected => Error::new(
                    ErrorKind::Disconnected,
                    "the publisher is gone, or does not serve this user",
                ),
                _ => error,
            }
        })
    }

    /// It keeps the connection unless that fails.
    fn receive_on(
        &mut self,
        mut connection: Connection,
        deadline: Option<Instant>,
    ) -> Result<Option<TensorSet>> {
        let mut received = None;
        while received.is_none()
            && let Some([table, tensors]) = connection.fetch(deadline)?
        {
            received = self.open_if_newer(table, tensors)?;
        }
        self.connection = Some(connection);
        Ok(received)
    }

    fn open_if_newer(&mut self, table: Parcel, tensors: Parcel) -> Result<Option<TensorSet>> {
        let table = table.open()?;
        if table.size_in_bytes() > table::MAX_LEN {
            fail!(InvalidData, "{} bytes are too many for a table", table.size_in_bytes());
        }
        // A copy, so that nobody can change it once it is checked.
        let (table, version) = Table::decode(&table.read_vec(0, table.size_in_bytes())?)?;
        if Some(version.time) <= self.newest {
            return Ok(None);
        }
        let region = tensors.open()?;
        if region.size_in_bytes() != table.region_size() || !region.is_read_only() {
            fail!(InvalidData, "the tensors' region does not fit their table, or is writable");
        }
        self.newest = Some(version.time);
        Ok(Some(TensorSet { version, contents: Arc::new(Contents::new(Arc::new(table), region)) }))
    }
}

impl Connection {
    fn open(name: &str, peers: Peers) -> Result<Self> {
        let mut link = Link::connect_within(name, peers, GRACE)?;
        link.set_timeout(Some(PATIENCE))?;
        let (process, owed_since) = (crate::process::id(), Some(Instant::now()));
        Ok(Self { link, process, owed_since, has_asked: false })
    }

    /// The next version that the publisher sends. After `None` it goes on where it stopped.
    fn fetch(&mut self, deadline: Option<Instant>) -> Result<Option<[Parcel; 2]>> {
        loop {
            let limit =
                deadline.map(|it| self.owed_since.map_or(it, |since| it.max(since + GRACE)));
            if !self.link.wait_until(PollFlags::IN, limit)? {
                return Ok(None);
            }
            self.owed_since = None;
            if std::mem::take(&mut self.has_asked) {
                let table = Parcel::receive(&mut self.link)?;
                return Ok(Some([table, Parcel::receive(&mut self.link)?]));
            }
            match Signal::try_receive(&self.link)? {
                None | Some(Signal::Empty) => {}
                Some(Signal::Newer) => {
                    Signal::Request.send(&self.link)?;
                    (self.has_asked, self.owed_since) = (true, Some(Instant::now()));
                }
                Some(Signal::Request) => fail!(InvalidData, "the publisher spoke out of turn"),
            }
        }
    }
}
