//! The disk tier's SQL.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gpu_core::{Result, fail};
use rusqlite::{Connection, OptionalExtension, Params, Transaction, TransactionBehavior, params};

use super::open::{BUSY_WAIT, Database, from_sqlite};
use super::{Disk, now};
use crate::digest::Digest;
use crate::headers::Stamps;
use crate::store::seal::{damaged, header};
use crate::store::{Entry, Kind, MAX_VARIANTS};

const MAX_COMPILERS: i64 = 64;
/// The first page of each table and index, and room to spare.
const EMPTY_SIZE: u64 = 64 << 10;
const ROWS: &str = "SELECT id, used, stamps, sealed, NULL FROM entries";
/// Also fetches code that is small, since a second transaction costs more than reading it in vain.
const VARIANTS: &str = "SELECT id, used, stamps, sealed,
    (SELECT sealed FROM code WHERE code.id = entries.code AND length(sealed) < 32768)
    FROM entries WHERE key = ?";

pub(crate) struct Row {
    pub id: Digest,
    /// Microseconds since 1970.
    pub used: i64,
    pub stamps: Stamps,
    pub sealed: Vec<u8>,
    /// Its code's envelope, if that was read with it.
    pub code: Option<Vec<u8>>,
}

/// Makes `change`, and records `uses`, in one transaction.
pub(super) fn write<T>(
    database: &Database,
    uses: &HashMap<Digest, i64>,
    change: impl Fn(&Connection) -> rusqlite::Result<T>,
) -> Result<T> {
    let attempt = || {
        let transaction =
            Transaction::new_unchecked(&database.connection, TransactionBehavior::Immediate)?;
        for (id, time) in uses {
            transaction
                .prepare_cached("UPDATE entries SET used = max(used, ?) WHERE id = ?")?
                .execute((time, id.0))?;
        }
        let result = change(&transaction)?;
        transaction.commit().map(|()| result)
    };
    attempt().map_err(from_sqlite)
}

/// Deletes the entries that `condition` picks, and the code that no other entry shares.
fn delete(
    connection: &Connection,
    condition: &str,
    parameters: impl Params,
) -> rusqlite::Result<usize> {
    let mut statement = connection
        .prepare_cached(&format!("DELETE FROM entries WHERE {condition} RETURNING code"))?;
    let orphans = statement
        .query_map(parameters, |row| row.get(0))?
        .collect::<Result<Vec<rusqlite::types::Value>, _>>()?;
    let unshared =
        "DELETE FROM code WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM entries WHERE code = ?1)";
    orphans
        .iter()
        .try_for_each(|code| connection.prepare_cached(unshared)?.execute([code]).map(drop))?;
    Ok(orphans.len())
}

fn bytes_in_use(connection: &Connection) -> rusqlite::Result<u64> {
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    Ok(((pragma("page_count")? - pragma("freelist_count")?) * pragma("page_size")?) as u64)
}

/// Deletes the least recently used entries until at most `bytes` are in use. It spares the entries
/// of the code `kept`, which were just stored: another machine's clock may make them look old.
fn evict(connection: &Connection, bytes: u64, kept: &[u8]) -> rusqlite::Result<usize> {
    let mut count = 0;
    while bytes_in_use(connection)? > bytes {
        match delete(
            connection,
            "rowid = (SELECT rowid FROM entries WHERE code != ? ORDER BY used LIMIT 1)",
            [kept],
        )? {
            0 => break,
            deleted => count += deleted,
        }
    }
    Ok(count)
}

/// Moves the log into the database, which is when both files shrink. It waits for no one.
fn shrink_files(database: &Database) -> Result<()> {
    let wait = |time| database.connection.busy_timeout(time).map_err(from_sqlite);
    wait(Duration::ZERO)?;
    database.run("PRAGMA wal_checkpoint(TRUNCATE)").and(wait(BUSY_WAIT))
}

impl Disk {
    fn rows(&self, query: &str, parameters: impl Params + Copy) -> Result<Vec<Row>> {
        let read = |row: &rusqlite::Row<'_>| {
            let stamps = Stamps::from_bytes(row.get_ref(2)?.as_blob().unwrap_or_default());
            let sealed = row.get_ref(3)?.as_blob().unwrap_or_default().into();
            let code = row.get_ref(4)?.as_blob().ok().map(Vec::from);
            Ok(Row { id: Digest(row.get(0)?), used: row.get(1)?, stamps, sealed, code })
        };
        let mut rows: Vec<Row> = self.with(|database| {
            let rows = database
                .connection
                .prepare_cached(query)
                .and_then(|mut it| it.query_map(parameters, read)?.collect());
            rows.map_err(from_sqlite)
        })?;
        rows.sort_by_key(|row| std::cmp::Reverse(row.used));
        Ok(rows)
    }

    /// The entries for a key, the most recently used first.
    pub fn variants(&self, key: Digest) -> Vec<Row> {
        self.tolerate(self.rows(VARIANTS, [key.0])).unwrap_or_default()
    }

    /// The entries for the same request, or of the same name.
    pub fn relatives(&self, request: Digest, name: &str) -> Result<Vec<Row>> {
        let query = format!(
            "{ROWS} WHERE request = ?1 OR name = ?2 ORDER BY request = ?1 DESC, used DESC LIMIT 256"
        );
        self.rows(&query, (request.0, name))
    }

    pub fn all(&self) -> Result<Vec<Row>> {
        self.refresh();
        self.write_if_free(|_| Ok(()));
        self.rows(ROWS, ())
    }

    /// How many entries and modules there are.
    pub fn counts(&self) -> Result<(usize, usize)> {
        self.refresh();
        let query = "SELECT (SELECT count(*) FROM entries), (SELECT count(*) FROM code)";
        let read = |row: &rusqlite::Row<'_>| {
            Ok((row.get::<_, i64>(0)? as usize, row.get::<_, i64>(1)? as usize))
        };
        self.with(|database| database.connection.query_row(query, [], read).map_err(from_sqlite))
    }

    fn blob(&self, query: &str, id: Digest) -> Result<Option<Vec<u8>>> {
        let read =
            |row: &rusqlite::Row<'_>| Ok(row.get_ref(0)?.as_blob().unwrap_or_default().to_vec());
        self.with(|database| {
            database
                .connection
                .prepare_cached(query)
                .and_then(|mut it| it.query_row([id.0], read).optional())
                .map_err(from_sqlite)
        })
    }

    pub fn code(&self, id: Digest) -> Result<Vec<u8>> {
        self.blob("SELECT sealed FROM code WHERE id = ?", id)?
            .ok_or_else(|| damaged("its code is missing"))
    }

    pub fn compiler(&self, id: Digest) -> Option<Vec<u8>> {
        self.tolerate(self.blob("SELECT sealed FROM compilers WHERE id = ?", id))?
    }

    pub fn put_compiler(&self, id: Digest, sealed: &[u8]) {
        self.tolerate(self.change(|connection| {
            connection.execute("INSERT OR REPLACE INTO compilers VALUES (?, ?)", (id.0, sealed))?;
            connection.execute(
                "DELETE FROM compilers WHERE rowid <= last_insert_rowid() - ?",
                [MAX_COMPILERS],
            )
        }));
    }

    pub fn put_stamps(&self, id: Digest, stamps: &Stamps) {
        let row = (stamps.to_bytes(), id.0);
        self.write_if_free(|it| {
            it.execute("UPDATE entries SET stamps = ? WHERE id = ?", (&row.0, row.1)).map(drop)
        });
    }

    /// Stores entries, each with its envelope, and the code and stamps that they share. Gives
    /// each one's id, and how many were new.
    pub fn put(
        &self,
        entries: &[(&Entry, &[u8])],
        sealed_code: &[u8],
        stamps: &Stamps,
    ) -> Result<(Vec<Digest>, usize)> {
        let size = entries.iter().map(|it| it.1.len()).sum::<usize>() + sealed_code.len();
        if size as u64 + EMPTY_SIZE > self.max_size {
            fail!(
                OutOfMemory,
                "an entry of {size} bytes passes the cache's cap of {}",
                self.max_size
            );
        }
        let ids = entries
            .iter()
            .map(|it| Ok(header(Kind::Entry, it.1)?.1))
            .collect::<Result<Vec<_>>>()?;
        let code = header(Kind::Code, sealed_code)?.1;
        let new = self.change(|connection| {
            let mut new = 0;
            connection.prepare_cached("INSERT OR REPLACE INTO code VALUES (?, ?)")?.execute((code.0, sealed_code))?;
            for ((entry, sealed), id) in entries.iter().zip(&ids) {
                new += usize::from(!connection.prepare_cached("SELECT 1 FROM entries WHERE id = ?")?.exists([id.0])?);
                let row = params![id.0, entry.key.0, entry.request.0, entry.name, code.0, now(), stamps.to_bytes(), sealed];
                connection.prepare_cached("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute(row)?;
                let oldest = "rowid IN (SELECT rowid FROM entries WHERE key = ? ORDER BY used DESC LIMIT -1 OFFSET ?)";
                delete(connection, oldest, (entry.key.0, MAX_VARIANTS as i64))?;
            }
            evict(connection, self.max_size, &code.0).map(|_| new)
        })?;
        if self.bytes() > self.max_size {
            self.with(shrink_files)?;
        }
        Ok((ids, new))
    }

    pub fn remove(&self, id: Digest) -> Result<()> {
        self.change(|connection| delete(connection, "id = ?", [id.0])).map(drop)
    }

    /// Evicts down to `bytes`, and gives how many entries went.
    pub fn prune(&self, bytes: u64) -> Result<usize> {
        let count = self.change(|connection| evict(connection, bytes, &[]))?;
        self.with(shrink_files).map(|()| count)
    }

    /// Has SQLite check the whole file, and tells whether it was sound. If not, it is now empty.
    pub fn check_integrity(&self) -> Result<bool> {
        let was_sound = std::cell::Cell::new(!self.was_reset.swap(false, Ordering::Relaxed));
        self.with(|database| {
            let verdict = database.pragma::<String>("integrity_check").and_then(|verdict| {
                match verdict.as_str() {
                    "ok" => Ok(()),
                    _ => fail!(InvalidData, "{verdict}"),
                }
            });
            verdict.inspect_err(|_| was_sound.set(false))
        })?;
        Ok(was_sound.get())
    }
}
