//! A cache's settings.

use std::path::PathBuf;
use std::sync::Arc;

use gpu_core::Result;

use super::shared::Shared;
use super::{Cache, Inner};
use crate::compiler::{Machine, Permits, PrecompiledHeaders};
use crate::environment::{self, parse_size};
use crate::fork::PerProcess;
use crate::store::{Bundle, Disk, KeyLocks, Memory, default_folder};
use crate::toolkit::Toolkit;

const DEFAULT_MAX_SIZE: u64 = 4 << 30;
const DEFAULT_MAX_MEMORY: u64 = 256 << 20;

/// Settings for a [`Cache`], from [`Cache::builder`].
///
/// A setting that you leave out comes from the environment variable that its method names, if that
/// is set.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// let cache = gpu_jit::Cache::builder().folder(folder.path()).max_size(500 << 20).open()?;
/// assert_eq!(cache.folder(), Some(folder.path()));
/// assert_eq!(cache.stats()?.max_size, 500 << 20);
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CacheBuilder {
    folder: Option<PathBuf>,
    is_memory_only: bool,
    max_size: Option<u64>,
    max_memory: Option<u64>,
    trusts_shared: Option<bool>,
    toolkit: Option<Toolkit>,
    max_parallel: Option<usize>,
    worker: Option<PathBuf>,
    bundles: Vec<Bundle>,
    is_bundles_only: Option<bool>,
    #[cfg(feature = "redis")]
    remote: Option<crate::Remote>,
}

impl CacheBuilder {
    /// Sets the folder of the disk tier (`GPU_JIT_CACHE_DIR`). The default is `gpu-jit` in the
    /// user's cache folder. If it is missing, it is created for this user alone.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// If true, the cache uses no folder. Bundles and the shared server are still used.
    pub fn memory_only(self, memory_only: bool) -> Self {
        Self { is_memory_only: memory_only, ..self }
    }

    /// Limits the size of the disk tier (`GPU_JIT_MAX_SIZE`, such as `500M`), by default to 4 GiB.
    /// Beyond that the least recently used entries are removed, and the file shrinks.
    pub fn max_size(self, bytes: u64) -> Self {
        Self { max_size: Some(bytes), ..self }
    }

    /// Limits the size of the memory tier, by default to 256 MiB. Code that it evicts is unloaded
    /// from the device once you hold no artifact or kernel of it.
    pub fn max_memory(self, bytes: usize) -> Self {
        Self { max_memory: Some(bytes as u64), ..self }
    }

    /// If true, a folder that other users can write is used all the same (`GPU_JIT_TRUST_SHARED`).
    /// Any of them can then make this process run their code.
    pub fn trust_shared(self, trust: bool) -> Self {
        Self { trusts_shared: Some(trust), ..self }
    }

    /// Sets the toolkit to compile with. By default the first compile calls [`Toolkit::find`].
    pub fn toolkit(self, toolkit: Toolkit) -> Self {
        Self { toolkit: Some(toolkit), ..self }
    }

    /// Limits how many compilers this cache runs at once, by default to one for each core. Fewer
    /// run if memory is short.
    pub fn max_parallel(self, compilers: usize) -> Self {
        Self { max_parallel: Some(compilers.max(1)), ..self }
    }

    /// Runs each NVRTC compile in a process of its own, by the `gpu-jit` command at this path
    /// (`GPU_JIT_WORKER`).
    ///
    /// That speeds up parallel compiles, since within one process NVRTC's threads parse one at a
    /// time. If the worker fails, the compile runs in this process, with a warning.
    pub fn worker(self, command: impl Into<PathBuf>) -> Self {
        Self { worker: Some(command.into()), ..self }
    }

    /// Adds a bundle, which is searched after the disk tier and never written. Bundles are searched
    /// in the order added, and then the files in `GPU_JIT_BUNDLES`, a list like `PATH`.
    pub fn bundle(mut self, bundle: Bundle) -> Self {
        self.bundles.push(bundle);
        self
    }

    /// If true, the cache never compiles, and takes programs only from its bundles
    /// (`GPU_JIT_BUNDLES_ONLY`).
    ///
    /// They are found by their source, options and architecture alone. No toolkit, header, folder
    /// or server is looked at, so an edited header goes unnoticed. A miss is an error that says
    /// what to precompile. [`Bundle`] has an example.
    pub fn bundles_only(self, bundles_only: bool) -> Self {
        Self { is_bundles_only: Some(bundles_only), ..self }
    }

    /// Shares compiles through a server, the last tier (`GPU_JIT_REMOTE`, a URL, with
    /// `GPU_JIT_REMOTE_SECRET`, `_READ_ONLY`, `_TIMEOUT` and `_LEASE`).
    #[cfg(feature = "redis")]
    #[cfg_attr(docsrs, doc(cfg(feature = "redis")))]
    pub fn remote(self, remote: crate::Remote) -> Self {
        Self { remote: Some(remote), ..self }
    }

    /// Opens the cache. It looks for no toolkit and reaches no server yet.
    ///
    /// A tier that cannot be used is left out with one warning: a folder that cannot be created or
    /// is not trusted, or a bundle or a server that a variable names wrongly.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a malformed size, switch or `Remote`.
    /// With [`bundles_only`](Self::bundles_only), those of [`Bundle::open`].
    pub fn open(mut self) -> Result<Cache> {
        let switch =
            |set: Option<bool>, variable| set.map_or_else(|| environment::switch(variable), Ok);
        let is_bundles_only = switch(self.is_bundles_only, "GPU_JIT_BUNDLES_ONLY")?;
        for path in environment::paths("GPU_JIT_BUNDLES") {
            match Bundle::open(path) {
                Ok(bundle) => self.bundles.push(bundle),
                Err(error) if is_bundles_only => return Err(error),
                Err(error) => tracing::warn!("leaving out one of GPU_JIT_BUNDLES: {error}"),
            }
        }
        let max_size = match (self.max_size, environment::text("GPU_JIT_MAX_SIZE")) {
            (None, Some(text)) => parse_size(&text).map_err(|it| it.context("GPU_JIT_MAX_SIZE"))?,
            (bytes, _) => bytes.unwrap_or(DEFAULT_MAX_SIZE),
        };
        let trusts_shared = switch(self.trusts_shared, "GPU_JIT_TRUST_SHARED")?;
        let open_disk = || {
            let disk = self
                .folder
                .map_or_else(default_folder, Ok)
                .and_then(|it| Disk::open(&it, max_size, trusts_shared));
            disk.inspect_err(|error| tracing::warn!("kernels are cached in memory only: {error}"))
                .ok()
        };
        let disk =
            (!self.is_memory_only && !is_bundles_only).then(open_disk).flatten().map(Arc::new);
        Ok(Cache(Arc::new(PerProcess::new(Inner {
            memory: Memory::new(self.max_memory.unwrap_or(DEFAULT_MAX_MEMORY)),
            machine: Machine::new(self.toolkit, disk.clone()),
            disk,
            bundles: self.bundles,
            is_bundles_only,
            #[cfg(feature = "redis")]
            shared: Shared::open(self.remote)?,
            #[cfg(not(feature = "redis"))]
            shared: Shared::open(),
            precompiled_headers: PrecompiledHeaders::default(),
            locks: KeyLocks::default(),
            permits: Permits::new(self.max_parallel),
            worker: self.worker.or_else(|| environment::path("GPU_JIT_WORKER")),
        }))))
    }
}
