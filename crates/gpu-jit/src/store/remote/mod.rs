//! The shared tier, on Redis or Valkey. Nothing here fails: trouble is one warning, and a miss.
#![forbid(unsafe_code)]

mod lease;
mod settings;
mod transport;

use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gpu_core::internal::support::lock;
use gpu_core::{ErrorKind, Result};
use redis::{FromRedisValue, Pipeline};

use super::seal::{damaged, header};
use super::{Code, Entry, Kind};
use crate::digest::Digest;
pub use settings::Remote;
use transport::Transport;

/// How many sets of headers the server keeps for one key.
const MAX_VARIANTS: isize = 16;
/// What nobody has used for this long expires.
const LIFETIME_SECONDS: i64 = 30 * 24 * 3600;
/// After a failure the server is left alone for this long.
const REST: Duration = Duration::from_secs(300);
/// Failures closer together than this share one warning.
const SAME_TROUBLE: Duration = Duration::from_secs(3600);
/// The slowest transfer that is not yet a failure.
const BYTES_PER_SECOND: f64 = 10e6;
/// The limit on an entry's unpacked size. A CUTLASS GEMM's is under 0.1 MiB, and decoding one can
/// take 24 times its size in memory.
const MAX_ENTRY_SIZE: u64 = 4 << 20;
const SIGNATURE_BYTES: usize = 32;

/// The names hold the format's version, so that releases can share a server.
fn name(kind: &str, id: impl Display) -> String {
    format!("gpu-jit:1:{kind}:{id}")
}

pub(crate) struct Server {
    settings: Remote,
    transport: Transport,
    health: Mutex<Health>,
    /// Held during a call, so that waiting for the connection is not taken for a slow server.
    turn: Mutex<()>,
}

#[derive(Default)]
struct Health {
    failed: Option<Instant>,
    /// A server that is full, or a replica, still serves reads.
    refused_write: Option<Instant>,
    last_trouble: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
    /// Renewing or releasing a lease. It is tried even after a write was refused, since other
    /// machines are waiting. If it is refused, plain writes are still tried.
    Lease,
}

/// Calls that share one timeout.
pub(crate) struct Visit<'a> {
    server: &'a Server,
    time_left: Duration,
}

impl Server {
    pub fn new(settings: Remote) -> Result<Self> {
        Ok(Self {
            transport: Transport::new(&settings.url)?,
            settings,
            health: Mutex::default(),
            turn: Mutex::default(),
        })
    }

    /// The same server, with a connection of its own.
    pub fn again(&self) -> Result<Self> {
        Self::new(self.settings.clone())
    }

    /// Host libraries run with this process's rights, so only signed ones are shared.
    pub fn shares(&self, has_host_source: bool) -> bool {
        !has_host_source || self.settings.signing_key.is_some()
    }

    pub fn complain(&self, trouble: impl Display) {
        let address = &self.transport.address;
        let last = lock(&self.health).last_trouble.replace(Instant::now());
        match last.is_some_and(|last| last.elapsed() < SAME_TROUBLE) {
            false => tracing::warn!(
                "working locally, since the remote cache at {address} failed: {trouble}"
            ),
            true => tracing::debug!("the remote cache at {address} failed again: {trouble}"),
        }
    }

    /// The signature of an entry, or zeros with no secret. It covers the code too, since the entry
    /// holds the code's digest.
    fn signature(&self, sealed: &[u8]) -> blake3::Hash {
        self.settings
            .signing_key
            .map_or([0; SIGNATURE_BYTES].into(), |key| blake3::keyed_hash(&key, sealed))
    }

    pub(super) fn open_entry(&self, key: Digest, value: &[u8]) -> Result<Entry> {
        let (signature, sealed) =
            value.split_first_chunk().ok_or_else(|| damaged("it is cut short"))?;
        // This comparison takes constant time.
        if self.settings.signing_key.is_some() && self.signature(sealed) != *signature {
            gpu_core::fail!(PermissionDenied, "an entry is not signed with this secret");
        }
        if header(Kind::Entry, sealed)?.0 > MAX_ENTRY_SIZE {
            return Err(damaged("its size passes the limit"));
        }
        Some(Entry::unseal(sealed)?.0)
            .filter(|entry| entry.key == key)
            .ok_or_else(|| damaged("it has another key"))
    }

    /// Stores entries, each with its envelope, and the code that they share.
    pub fn put(&self, entries: &[(&Entry, &[u8])], sealed_code: &[u8]) {
        let Some((first, _)) = entries.first() else { return };
        let (mut visit, mut store) = (Visit::new(self), redis::pipe());
        // The code goes first, so that no reader finds an entry without it.
        store.set_ex(name("code", first.code), sealed_code, LIFETIME_SECONDS as u64);
        for (entry, sealed) in entries {
            let (list, value) =
                (name("entries", entry.key), [self.signature(sealed).as_bytes(), *sealed].concat());
            store
                .lrem(&list, 0, &value)
                .lpush(&list, &value)
                .ltrim(&list, 0, MAX_VARIANTS - 1)
                .expire(&list, LIFETIME_SECONDS);
            visit.allow_for(value.len() as u64 * 2);
        }
        visit.allow_for(sealed_code.len() as u64);
        visit.call::<()>(Access::Write, &store);
    }
}

impl<'a> Visit<'a> {
    pub fn new(server: &'a Server) -> Self {
        Self { server, time_left: server.settings.time_limit() }
    }

    fn allow_for(&mut self, bytes: u64) {
        let bytes = bytes.min(Kind::Code.limit());
        self.time_left =
            self.time_left.saturating_add(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND));
    }

    fn try_call<T: FromRedisValue>(
        &mut self,
        access: Access,
        commands: &Pipeline,
    ) -> Option<Result<T>> {
        let _turn = lock(&self.server.turn);
        let (server, start) = (self.server, Instant::now());
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| time.elapsed() < REST);
        let health = lock(&server.health);
        let may_write = server.settings.is_read_only != Some(true)
            && (access == Access::Lease || !is_recent(health.refused_write));
        if is_recent(health.failed) || (access != Access::Read && !may_write) {
            return None;
        }
        drop(health);
        let answer = server.transport.call(commands, self.time_left);
        self.time_left = self.time_left.saturating_sub(start.elapsed());
        if let Err(error) = &answer {
            match error.kind() {
                ErrorKind::InvalidData => {}
                ErrorKind::PermissionDenied if access == Access::Lease => {}
                ErrorKind::PermissionDenied if access != Access::Read => {
                    lock(&server.health).refused_write = Some(start)
                }
                _ => lock(&server.health).failed = Some(Instant::now()),
            }
            server.complain(error);
        }
        Some(answer)
    }

    fn call<T: FromRedisValue>(&mut self, access: Access, commands: &Pipeline) -> Option<T> {
        self.try_call(access, commands)?.ok()
    }

    /// The entries for each key, the newest first.
    pub fn variants(
        &mut self,
        keys: &[Digest],
    ) -> Vec<impl Iterator<Item = Result<Entry>> + use<'a>> {
        let (mut fetch, lists) = (redis::pipe(), keys.iter().map(|key| name("entries", key)));
        lists.clone().for_each(|list| _ = fetch.lrange(list, 0, MAX_VARIANTS - 1));
        let values: Vec<Vec<Vec<u8>>> = match self.try_call(Access::Read, &fetch) {
            Some(Ok(values)) => values,
            // A value of another type would refuse every store.
            Some(Err(error)) if error.kind() == ErrorKind::InvalidData => {
                self.call::<()>(Access::Write, redis::pipe().del(lists.collect::<Vec<_>>()));
                Vec::new()
            }
            _ => Vec::new(),
        };
        let server = self.server;
        let open = |(&key, values): (&Digest, Vec<Vec<u8>>)| {
            values.into_iter().map(move |it| server.open_entry(key, &it))
        };
        keys.iter().zip(values).map(open).collect()
    }

    /// An entry's code, and its envelope.
    pub fn code(&mut self, entry: &Entry) -> Option<(Code, Vec<u8>)> {
        // Fetch no more bytes than code of that size can take when compressed.
        let (value, most) =
            (name("code", entry.code), entry.code_size.min(Kind::Code.limit()) / 128 * 129 + 1024);
        self.allow_for(entry.code_size);
        let (sealed,): (Vec<u8>,) =
            self.call(Access::Read, redis::pipe().cmd("GETRANGE").arg(&value).arg(0).arg(most))?;
        let code = match entry.unseal_code(&sealed) {
            _ if sealed.is_empty() => Err(damaged("its code was evicted")),
            Ok(code) if !self.server.shares(code.host_library.is_some()) => {
                Err(damaged("it has a host library, and no secret is set"))
            }
            code => code,
        };
        let code = code.inspect_err(|error| self.server.complain(error)).ok()?;
        self.call::<()>(
            Access::Write,
            redis::pipe()
                .expire(value, LIFETIME_SECONDS)
                .expire(name("entries", entry.key), LIFETIME_SECONDS),
        );
        Some((code, sealed))
    }
}
