//! Opening the database, creating it, and replacing a damaged one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpu_core::{Error, ErrorKind, Result, fail};
use rusqlite::{Connection, ErrorCode, OpenFlags};
use rustix::fs::{Access, Mode, OFlags, access};

use crate::file_system::is_local;
use crate::store::folder;
use crate::store::locks::FileLock;

pub(super) const FILE: &str = "cache.sqlite";
/// `GJIT`.
const APPLICATION_ID: i32 = 0x474a_4954;
const VERSION: i32 = 1;
/// Transactions are short, so a longer wait means a stopped process.
pub(super) const BUSY_WAIT: Duration = Duration::from_secs(10);

const SCHEMA: &str = "
    CREATE TABLE entries (
        id BLOB NOT NULL UNIQUE, key BLOB NOT NULL, request BLOB NOT NULL, name TEXT NOT NULL,
        code BLOB NOT NULL, used INTEGER NOT NULL, stamps BLOB NOT NULL, sealed BLOB NOT NULL);
    CREATE INDEX entries_by_key ON entries (key);
    CREATE INDEX entries_by_code ON entries (code);
    CREATE INDEX entries_by_use ON entries (used);
    CREATE TABLE code (id BLOB NOT NULL UNIQUE, sealed BLOB NOT NULL);
    CREATE TABLE compilers (id BLOB NOT NULL UNIQUE, sealed BLOB NOT NULL);";

/// The database and the files that SQLite keeps beside it.
pub(super) fn files(folder: &Path) -> [PathBuf; 4] {
    ["-wal", "-shm", "-journal", ""].map(|suffix| folder.join(format!("{FILE}{suffix}")))
}

pub(super) fn inode(folder: &Path) -> Option<u64> {
    fs::metadata(folder.join(FILE)).ok().map(|file| file.ino())
}

/// `InvalidData` means that the database is damaged.
pub(super) fn from_sqlite(error: rusqlite::Error) -> Error {
    let kind = match error.sqlite_error_code() {
        // A missing table or column is "unknown", and a value of the wrong type has no code.
        Some(
            ErrorCode::DatabaseCorrupt
            | ErrorCode::NotADatabase
            | ErrorCode::Unknown
            | ErrorCode::ConstraintViolation,
        )
        | None => ErrorKind::InvalidData,
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => ErrorKind::Busy,
        Some(ErrorCode::ReadOnly) => ErrorKind::PermissionDenied,
        Some(_) => ErrorKind::Io,
    };
    Error::new(kind, error.to_string())
}

/// One wrong bit in its header makes a database read-only.
pub(super) fn is_damage(error: &Error, folder: &Path) -> bool {
    let is_writable = |path: &Path| !path.exists() || access(path, Access::WRITE_OK).is_ok();
    match error.kind() {
        ErrorKind::PermissionDenied => {
            is_writable(folder) && files(folder).iter().all(|it| is_writable(it))
        }
        kind => kind == ErrorKind::InvalidData,
    }
}

pub(super) struct Database {
    pub connection: Connection,
    /// Tells when the file has been deleted or replaced.
    pub inode: Option<u64>,
    /// It was created to replace a damaged database.
    pub is_replacement: bool,
}

impl Database {
    pub fn open(folder: &Path, trusts_shared: bool) -> Result<Self> {
        folder::create(folder)?;
        if !trusts_shared {
            folder::check_private(folder)?;
            files(folder).iter().try_for_each(|file| folder::check_private(file))?;
        }
        // A write-ahead log needs memory that all users of the database share.
        let may_log = is_local(folder) == Some(true);
        // While the file is open, a replacement cannot get its inode number. Closing an `O_PATH`
        // descriptor drops no lock.
        let held =
            rustix::fs::open(folder.join(FILE), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let before = held.as_ref().ok().and_then(|file| Some(rustix::fs::fstat(file).ok()?.st_ino));
        match Self::connect(folder, may_log) {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                discard(folder, before, &error)?;
                Ok(Self { is_replacement: true, ..Self::connect(folder, may_log)? })
            }
            opened => opened,
        }
    }

    fn connect(folder: &Path, may_log: bool) -> Result<Self> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE
            | OpenFlags::SQLITE_OPEN_CREATE
            | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection =
            Connection::open_with_flags_and_vfs(folder.join(FILE), flags, super::vfs::name())
                .map_err(from_sqlite)?;
        let database = Self { connection, inode: inode(folder), is_replacement: false };
        database.connection.busy_timeout(BUSY_WAIT).map_err(from_sqlite)?;
        let journal = if may_log { "wal" } else { "delete" };
        if !database.has_schema()? || database.pragma::<String>("journal_mode")? != journal {
            // SQLite does not wait for others when it changes the journal's mode.
            let _lock = FileLock::database(folder);
            if !database.has_schema()? {
                folder::match_folder(&folder.join(FILE));
                database.run(&format!(
                    "PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL; BEGIN IMMEDIATE; {SCHEMA}
                     PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; COMMIT;"
                ))?;
            }
            database.run(&format!("PRAGMA journal_mode = {journal}"))?;
        }
        // No flush: a killed process loses nothing, and what a power cut damages is detected.
        database.run("PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 1048576")?;
        Ok(database)
    }

    fn has_schema(&self) -> Result<bool> {
        let snapshot = self.connection.unchecked_transaction().map_err(from_sqlite)?;
        let marks = (self.pragma("application_id")?, self.pragma("user_version")?);
        drop(snapshot);
        match marks {
            (APPLICATION_ID, VERSION) => Ok(true),
            (APPLICATION_ID, newer) if newer > VERSION => fail!(
                Unsupported,
                "{FILE} has version {newer}, from a newer gpu-jit, and is left untouched"
            ),
            (0, 0)
                if self.pragma::<i32>("page_count")? <= 1
                    || self.pragma::<i32>("application_id")? != 0 =>
            {
                Ok(false)
            }
            _ if self.connection.table_exists(None, "compilers").map_err(from_sqlite)? => {
                fail!(InvalidData, "its header is wrong")
            }
            _ => fail!(Unsupported, "{FILE} is another program's database, and is left untouched"),
        }
    }

    pub fn pragma<T: rusqlite::types::FromSql>(&self, name: &str) -> Result<T> {
        self.connection.pragma_query_value(None, name, |row| row.get(0)).map_err(from_sqlite)
    }

    pub fn run(&self, statements: &str) -> Result<()> {
        self.connection.execute_batch(statements).map_err(from_sqlite)
    }
}

/// Deletes the damaged database `damaged`, unless another process has replaced it already.
pub(super) fn discard(folder: &Path, damaged: Option<u64>, reason: &Error) -> Result<()> {
    let _lock = FileLock::database(folder);
    if inode(folder) == damaged {
        tracing::warn!(
            "starting the cache in {} afresh, since it is damaged: {reason}",
            folder.display()
        );
        for file in files(folder).iter().filter(|file| file.exists()) {
            fs::remove_file(file)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_file_system_gets_no_write_ahead_log() {
        let folder = tempfile::tempdir().unwrap();
        let mode = |may_log| {
            Database::connect(folder.path(), may_log)
                .unwrap()
                .pragma::<String>("journal_mode")
                .unwrap()
        };
        assert_eq!([mode(false), mode(true), mode(false)], ["delete", "wal", "delete"]);
    }
}
