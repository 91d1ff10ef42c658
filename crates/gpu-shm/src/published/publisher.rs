//! The owner of a name, which makes drafts into versions.
#![forbid(unsafe_code)]

use std::sync::Arc;

use gpu_core::{Error, ErrorKind, Result, fail};
use rustix::time::{ClockId, clock_gettime};

use super::server::Server;
use super::table::Version;
use super::{Draft, TensorSet};
use crate::{FdRegion, Listener, Peers};

/// Offers the newest version of a set of tensors to any number of [`Reader`](super::Reader)s.
///
/// A thread of its own answers them, and waits for none. It holds only the newest version.
/// Dropping it frees the name, as the death of its process does, and then any holder of a version
/// can take over:
///
/// ```
/// use gpu_shm::gpu_core::DType;
/// use gpu_shm::published::{Draft, Publisher, Reader};
///
/// let name = format!("takeover-{}", std::process::id());
/// let draft = || Draft::on_host([("bias", DType::F32, [3])]);
/// let mut first = Publisher::bind(&name)?;
/// first.publish(draft()?)?;
/// let weights = Reader::connect(&name)?.receive()?;
/// drop(first);
///
/// let mut second = Publisher::bind(&name)?;
/// second.republish(&weights)?;
/// assert_eq!(Reader::connect(&name)?.receive()?.version(), 1);
/// assert_eq!(second.publish(draft()?)?.version(), 2);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
///
/// A child that was forked with no `exec` keeps the name taken, and that moment's version alive.
#[derive(Debug)]
pub struct Publisher {
    server: Server,
    newest: Version,
}

impl Publisher {
    /// Takes a name, as [`Listener::bind`] does, for this user's readers. They can connect at once,
    /// and wait for the first version.
    ///
    /// # Errors
    /// `AlreadyExists` if the name is taken; `InvalidInput` if it has over 107 bytes.
    pub fn bind(name: &str) -> Result<Self> {
        Self::bind_for(name, Peers::SameUser)
    }

    /// Takes a name as [`bind`](Self::bind) does, for the users in `peers`. They are trusted
    /// [not to write](super#what-read-only-means).
    pub fn bind_for(name: &str, peers: Peers) -> Result<Self> {
        Ok(Self {
            server: Server::start(Listener::bind_for(name, peers)?)?,
            newest: Version::default(),
        })
    }

    /// Makes `draft` the next version, and gives this process's read-only view of it, which is at
    /// another address. Blocks until this process's work on the draft is done, and never for a reader.
    ///
    /// # Errors
    /// `Busy` if a tensor or a graph still has the draft's memory; `Unsupported` in a forked child.
    pub fn publish(&mut self, mut draft: Draft) -> Result<TensorSet, PublishError> {
        let published = draft.finish().and_then(|contents| {
            let now = clock_gettime(ClockId::Monotonic);
            let now = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
            let version = Version {
                number: self.newest.number.saturating_add(1),
                time: now.max(self.newest.time.saturating_add(1)),
            };
            let set = TensorSet { version, contents: Arc::new(contents) };
            self.republish(&set).map(|()| set)
        });
        published.map_err(|error| PublishError { error, draft: Box::new(draft) })
    }

    /// Offers a version that was published before, with no copy. It keeps its number, and the next
    /// draft gets the one after. Readers that have it, or a newer one, do not receive it again.
    ///
    /// # Errors
    /// `InvalidInput` if this publisher offers a newer version; `Unsupported` in a forked child.
    pub fn republish(&mut self, set: &TensorSet) -> Result<()> {
        if set.version.time < self.newest.time {
            fail!(
                InvalidInput,
                "version {} is older than version {}, which is on offer",
                set.version(),
                self.newest.number
            );
        }
        let encoded = set.contents.table.encode(set.version);
        let table = FdRegion::on_host(encoded.len())?;
        table.write(0, &[&encoded])?;
        self.server.offer([table.to_parcel()?, set.contents.region.to_parcel()?])?;
        self.newest = set.version;
        Ok(())
    }
}

/// The error of [`Publisher::publish`], which gives the draft back. `?` makes it an [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct PublishError {
    error: Error,
    draft: Box<Draft>,
}

impl PublishError {
    /// The kind of the error.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Gives the error, and the unchanged draft.
    pub fn into_parts(self) -> (Error, Draft) {
        (self.error, *self.draft)
    }
}

impl From<PublishError> for Error {
    fn from(unpublished: PublishError) -> Self {
        unpublished.error
    }
}
