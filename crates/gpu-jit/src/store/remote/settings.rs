//! How to reach the shared tier.

use std::fmt;
use std::time::Duration;

use gpu_core::{Result, fail};

use crate::environment;

/// Settings for a Redis or Valkey server, through which machines share their compiled code.
///
/// A setting that you leave out comes from `GPU_JIT_REMOTE_SECRET`, `_READ_ONLY`, `_TIMEOUT` or
/// `_LEASE`. The guide [Shipping compiled kernels](crate::guide::shipping#sharing-through-a-server)
/// says what happens when the server fails, and whom it has to trust.
///
/// ```
/// use gpu_jit::{Cache, ErrorKind, Remote};
///
/// # let secret = [7; 32];
/// let remote = Remote::new("rediss://:password@cache.example:6379").secret(secret);
/// let builder = Cache::builder().remote(remote);
///
/// // Opening checks the URL, and does not connect yet.
/// let wrong = Cache::builder().memory_only(true).remote(Remote::new("no URL")).open();
/// assert_eq!(wrong.unwrap_err().kind(), ErrorKind::InvalidInput);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Remote {
    pub(super) url: String,
    /// Derived from the secret.
    pub(super) signing_key: Option<[u8; 32]>,
    pub(super) is_read_only: Option<bool>,
    timeout: Option<Duration>,
    lease: Option<Duration>,
}

impl Remote {
    /// The server at `redis://[user:password@]host[:port][/db]`, or `rediss://…` for TLS, which
    /// trusts the system's certificates or those in `SSL_CERT_FILE`. TLS makes ring the process's
    /// rustls provider, unless the program has installed one by then.
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), signing_key: None, is_read_only: None, timeout: None, lease: None }
    }

    /// Signs entries with this secret, and ignores entries that were not signed with it.
    ///
    /// Make it long and random. An empty secret counts as none. Without a secret, programs with
    /// host source do not use the server.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        let secret = Some(secret.as_ref()).filter(|secret| !secret.is_empty());
        Self {
            signing_key: secret
                .map(|it| blake3::derive_key("gpu-jit remote entries, version 1", it)),
            ..self
        }
    }

    /// If true, nothing is written to the server. It still waits for another machine's compile.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { is_read_only: Some(read_only), ..self }
    }

    /// Sets how long one look-up or store may take, 2 seconds by default. Large entries get a
    /// second more for each 10 MB.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets how soon another machine takes over a compile whose machine has died, 10 seconds by
    /// default.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    pub(super) fn time_limit(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(2))
    }

    pub(super) fn lease_time(&self) -> Duration {
        self.lease.unwrap_or(Duration::from_secs(10))
    }

    /// With the variables' settings wherever it has none.
    pub(crate) fn or_environment(self) -> Result<Self> {
        let seconds = |set: Option<Duration>, variable| match environment::text(variable)
            .filter(|_| set.is_none())
            .map(|it| it.trim().parse())
        {
            None => Ok(set),
            Some(Ok(seconds @ 0.001..=86_400.0)) => Ok(Some(Duration::from_secs_f64(seconds))),
            Some(_) => {
                fail!(InvalidInput, "{variable} is not a number of seconds, such as 2 or 0.5")
            }
        };
        let read_only = self
            .is_read_only
            .map_or_else(|| environment::switch("GPU_JIT_REMOTE_READ_ONLY"), Ok)?;
        let filled = Self {
            timeout: seconds(self.timeout, "GPU_JIT_REMOTE_TIMEOUT")?,
            lease: seconds(self.lease, "GPU_JIT_REMOTE_LEASE")?,
            ..self.read_only(read_only)
        };
        Ok(match std::env::var_os("GPU_JIT_REMOTE_SECRET") {
            Some(secret) if filled.signing_key.is_none() => {
                filled.secret(secret.as_encoded_bytes())
            }
            _ => filled,
        })
    }
}

/// Shows neither the URL, which may hold a password, nor the secret.
impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("has_secret", &self.signing_key.is_some())
            .field("read_only", &self.is_read_only)
            .field("timeout", &self.timeout)
            .field("lease", &self.lease)
            .finish_non_exhaustive()
    }
}
