//! The disk tier: one SQLite database. Its failures are only warnings, and a damaged one is
//! replaced.

mod locked_file;
mod open;
mod queries;
mod vfs;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use gpu_core::internal::support::lock;
use gpu_core::{ErrorKind, Result};
use rusqlite::Connection;

use crate::digest::Digest;
use crate::fork::{Inherit, Section};
use open::Database;
pub(crate) use queries::Row;

/// A hit only notes its time, which is written with the next write, or when the cache closes.
/// It is written at once if the stored time would otherwise be wrong by more than this.
const LARGEST_LAG: Duration = Duration::from_secs(600);

/// After a write has timed out waiting for a lock, writes do not wait at all for this long.
const REST: Duration = Duration::from_secs(300);

static SQLITE: Section = Section::new("SQLite");

pub(crate) struct Disk {
    folder: PathBuf,
    max_size: u64,
    trusts_shared: bool,
    database: Mutex<Option<Database>>,
    uses: Mutex<Uses>,
    has_warned: AtomicBool,
    /// It was found damaged when it was opened, and nobody has been told.
    was_reset: AtomicBool,
    /// When a write last waited in vain.
    stalled: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Uses {
    unwritten: HashMap<Digest, i64>,
    /// When the oldest of those was noted.
    since: Option<i64>,
}

/// Microseconds since 1970.
fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as i64)
}

impl Disk {
    pub fn open(folder: &Path, max_size: u64, trusts_shared: bool) -> Result<Self> {
        let (folder, _inside) = (std::path::absolute(folder)?, SQLITE.enter()?);
        let database = Database::open(&folder, trusts_shared)
            .map_err(|it| it.context(format!("opening the cache in {}", folder.display())))?;
        Ok(Self::new(folder, max_size, trusts_shared, Some(database)))
    }

    fn new(
        folder: PathBuf,
        max_size: u64,
        trusts_shared: bool,
        database: Option<Database>,
    ) -> Self {
        Self {
            folder,
            max_size,
            trusts_shared,
            was_reset: database.as_ref().is_some_and(|it| it.is_replacement).into(),
            database: Mutex::new(database),
            uses: Mutex::default(),
            has_warned: false.into(),
            stalled: Mutex::default(),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn max_size(&self) -> u64 {
        self.max_size
    }

    /// The size of its files in bytes.
    pub fn bytes(&self) -> u64 {
        open::files(&self.folder).iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum()
    }

    /// Moves to the new database if this one has been deleted or replaced.
    pub fn refresh(&self) {
        let _inside = SQLITE.enter();
        lock(&self.database).take_if(|database| database.inode != open::inode(&self.folder));
    }

    /// Runs `work`. If the database turns out to be damaged, it runs again on a new one.
    fn with<T>(&self, work: impl Fn(&Database) -> Result<T>) -> Result<T> {
        let _inside = SQLITE.enter()?;
        let mut kept = lock(&self.database);
        let mut may_heal = true;
        loop {
            let database =
                kept.take().map_or_else(|| Database::open(&self.folder, self.trusts_shared), Ok)?;
            match work(&database) {
                Err(error)
                    if open::is_damage(&error, &self.folder) && std::mem::take(&mut may_heal) =>
                {
                    open::discard(&self.folder, database.inode, &error)?;
                }
                result => {
                    *kept = Some(database);
                    return result;
                }
            }
        }
    }

    /// Turns a failure into a warning, the first time.
    pub fn tolerate<T>(&self, result: Result<T>) -> Option<T> {
        let warn = |error: &_| match self.has_warned.swap(true, Ordering::Relaxed) {
            false => tracing::warn!(
                "the cache in {} failed, and work goes on without it: {error}",
                self.folder.display()
            ),
            true => tracing::debug!("the cache in {} failed again: {error}", self.folder.display()),
        };
        result.inspect_err(warn).ok()
    }

    /// Notes a use of an entry. `stored` is the time that the database has for it, if known.
    /// `is_return` says that another build of the program was used more recently. That use is
    /// written at once, since an export takes the build that was used last.
    pub fn touch(&self, id: Digest, stored: Option<i64>, is_return: bool) {
        let (now, mut uses) = (now(), lock(&self.uses));
        uses.unwritten.insert(id, now);
        let oldest = (*uses.since.get_or_insert(now)).min(stored.unwrap_or(now));
        drop(uses);
        if is_return {
            self.tolerate(self.change(|_| Ok(())));
        } else if now.saturating_sub(oldest) > LARGEST_LAG.as_micros() as i64 {
            self.write_if_free(|_| Ok(()));
        }
    }

    fn take_uses(&self) -> HashMap<Digest, i64> {
        std::mem::take(&mut *lock(&self.uses)).unwritten
    }

    fn write<T>(
        &self,
        wait: Duration,
        change: impl Fn(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let uses = self.take_uses();
        let written = self.with(|database| {
            let wait_for = |time| database.connection.busy_timeout(time).map_err(open::from_sqlite);
            wait_for(wait)?;
            let written = queries::write(database, &uses, &change);
            wait_for(open::BUSY_WAIT).and(written)
        });
        written.inspect_err(|_| lock(&self.uses).unwritten.extend(uses))
    }

    fn change<T>(&self, change: impl Fn(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.refresh();
        let is_resting = lock(&self.stalled).is_some_and(|since| since.elapsed() < REST);
        let written = self.write(if is_resting { Duration::ZERO } else { open::BUSY_WAIT }, change);
        match &written {
            Err(error) if error.kind() == ErrorKind::Busy && is_resting => {}
            Err(error) if error.kind() == ErrorKind::Busy => {
                *lock(&self.stalled) = Some(Instant::now())
            }
            _ => *lock(&self.stalled) = None,
        }
        written
    }

    /// Makes a write only if the database is not locked, so that a hit never waits for it.
    fn write_if_free(&self, change: impl Fn(&Connection) -> rusqlite::Result<()>) {
        let _ = self.write(Duration::ZERO, change);
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if !lock(&self.uses).unwritten.is_empty() {
            self.write_if_free(|_| Ok(()));
        }
        let _inside = SQLITE.enter();
        *lock(&self.database) = None;
    }
}

impl Inherit for Disk {
    fn for_child(&self) -> Self {
        Self::new(self.folder.clone(), self.max_size, self.trusts_shared, None)
    }
}
