//! The cache: what callers ask of it, and the order in which it tries its tiers.

mod builder;
mod bundles_only;
mod explain;
mod link;
mod link_key;
mod local;
mod manage;
mod serve;
#[cfg_attr(not(feature = "redis"), path = "unshared.rs")]
mod shared;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpu_core::{Arch, Result};

use crate::artifact::Artifact;
use crate::batch::Batch;
use crate::compiler::{Machine, Options, Permits, PrecompiledHeaders};
use crate::fork::{Inherit, PerProcess};
use crate::parallel::map_in_parallel;
use crate::program::Program;
use crate::store::{Bundle, Disk, KeyLocks, Memory};
use crate::unit::Unit;
pub use builder::CacheBuilder;
#[cfg(feature = "build")]
pub(crate) use link::relocatable;
pub use manage::{EntryInfo, Imported, Stats, Verification};

/// Compiles CUDA programs, and keeps the results so that each is compiled once.
///
/// It looks for a result in up to four *tiers*, in this order: memory, a folder on disk, bundles,
/// and a shared server. Clones share the cache, and any number of threads and processes may use one
/// folder. See the guide [Compiling and caching a kernel](crate::guide::kernel_cache).
///
/// ```
/// use gpu_jit::{Cache, Origin, Program};
///
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let folder = tempfile::tempdir()?;
/// let (program, arch) = (Program::new("__global__ void nothing() {}"), "sm_80".parse()?);
/// let cache = Cache::builder().folder(folder.path()).open()?;
/// assert_eq!(cache.compile(&program, arch)?.origin(), Origin::Compiler);
/// assert_eq!(cache.compile(&program, arch)?.origin(), Origin::Memory);
///
/// // As in the next run of your program.
/// let cache = Cache::builder().folder(folder.path()).open()?;
/// assert_eq!(cache.compile(&program, arch)?.origin(), Origin::Disk);
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ArtifactManager")]
pub struct Cache(Arc<PerProcess<Inner>>);

struct Inner {
    memory: Memory,
    disk: Option<Arc<Disk>>,
    bundles: Vec<Bundle>,
    is_bundles_only: bool,
    shared: shared::Shared,
    machine: Machine,
    precompiled_headers: PrecompiledHeaders,
    locks: KeyLocks,
    permits: Permits,
    worker: Option<PathBuf>,
}

impl Inherit for Inner {
    fn for_child(&self) -> Self {
        let disk = self.disk.as_ref().map(|disk| Arc::new(disk.for_child()));
        Self {
            memory: self.memory.for_child(),
            machine: Machine::new(self.machine.known_toolkit().cloned(), disk.clone()),
            disk,
            bundles: self.bundles.clone(),
            is_bundles_only: self.is_bundles_only,
            shared: self.shared.for_child(),
            precompiled_headers: PrecompiledHeaders::default(),
            locks: KeyLocks::default(),
            permits: self.permits.for_child(),
            worker: self.worker.clone(),
        }
    }
}

/// What [`Cache::compile_all`] reports each time that a program is done.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// How many programs are done, counting this one.
    pub finished: usize,
    /// How many programs there are in all.
    pub total: usize,
    /// This program's index in the list.
    pub index: usize,
    /// This program's artifact, or its error.
    pub result: &'a Result<Artifact>,
}

impl Cache {
    /// Opens the default cache: `gpu-jit` in the user's cache folder, unless the variables that
    /// [`CacheBuilder`] names say otherwise.
    ///
    /// # Errors
    /// As for [`CacheBuilder::open`].
    pub fn open_default() -> Result<Self> {
        Self::builder().open()
    }

    /// Starts the settings for a cache, to choose its folder, limits, bundles or toolkit.
    pub fn builder() -> CacheBuilder {
        CacheBuilder::default()
    }

    /// The disk tier's folder, or `None` if there is no such tier.
    pub fn folder(&self) -> Option<&Path> {
        self.0.disk.as_deref().map(Disk::folder)
    }

    /// Returns the program's code for `arch`, and compiles it only if the cache does not have it.
    ///
    /// It needs no GPU. To run the code on one, pass [`Device::arch`](gpu_core::Device::arch), and
    /// [`load`](Artifact::load) the result. Every call checks the compiler and each header, so call
    /// this once and keep the kernel. It blocks while it compiles, or while another thread, process
    /// or machine compiles the same program.
    ///
    /// With the flag `-rdc=true`, a cubin that has a kernel is linked if all its symbols resolve,
    /// and is otherwise left relocatable. [`link`](Self::link) makes an unresolved symbol an error.
    ///
    /// # Errors
    /// [`Compile`](crate::ErrorKind::Compile), with a [`CompileError`](crate::CompileError), if the
    /// compiler refuses the source; [`InvalidInput`](crate::ErrorKind::InvalidInput) for a refused
    /// flag or name; [`NotFound`](crate::ErrorKind::NotFound) for a missing toolkit or file, or for
    /// a miss with [`bundles_only`](CacheBuilder::bundles_only). A tier that fails only logs a
    /// warning.
    pub fn compile(&self, program: &Program, arch: Arch) -> Result<Artifact> {
        self.0.serve_one(&Options::new(program, arch)?, Unit::of(program)?)
    }

    /// Compiles a [`Batch`], and returns an artifact for each of its operations, in their order.
    ///
    /// The operations that miss are compiled into one module. An independent batch may get two: one
    /// for those with host source, and one for those without. It blocks as
    /// [`compile`](Self::compile) does.
    ///
    /// # Errors
    /// As for [`compile`](Self::compile); [`InvalidInput`](crate::ErrorKind::InvalidInput) if two
    /// different operations have one name.
    #[doc(alias = "add_module")]
    pub fn compile_batch(&self, batch: &Batch, arch: Arch) -> Result<Vec<Artifact>> {
        let (program, base) = batch.base()?;
        let options = Options::new(&program, arch)?;
        let (operations, places) = batch.distinct()?;
        if !batch.is_independent && !operations.is_empty() {
            return Ok(vec![
                self.0.serve_one(&options, batch.join(&base, &operations)?)?;
                places.len()
            ]);
        }
        let mut groups = [Vec::new(), Vec::new()];
        for (place, operation) in operations.iter().enumerate() {
            let unit = batch.join(&base, &[operation])?;
            groups[usize::from(unit.host_source.is_some())].push((place, unit));
        }
        let mut served = Vec::new();
        for group in groups {
            let (places, units): (Vec<_>, Vec<_>) = group.into_iter().unzip();
            let join = |missing: &[usize]| {
                batch.join(&base, &Vec::from_iter(missing.iter().map(|at| operations[places[*at]])))
            };
            served.extend(places.iter().copied().zip(self.0.serve(&options, &units, &join)?));
        }
        served.sort_by_key(|(place, _)| *place);
        Ok(places.into_iter().map(|place| served[place].1.clone()).collect())
    }

    /// Compiles many programs in parallel, and returns each one's result, in their order.
    ///
    /// It runs as many compilers as cores and memory allow, and blocks until all are done. It calls
    /// `progress` on this thread as each finishes. With NVRTC and large headers, set a
    /// [`worker`](CacheBuilder::worker).
    ///
    /// ```
    /// # use gpu_jit::Program;
    /// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
    /// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
    /// let program = Program::new("__global__ void fill(int* x) { *x = VALUE; }");
    /// let programs = [1, 2].map(|value| program.clone().define("VALUE", value));
    /// let mut finished = 0;
    /// let results = cache.compile_all(&programs, "sm_80".parse()?, |it| finished = it.finished);
    /// assert!(finished == 2 && results.iter().all(Result::is_ok));
    /// # Ok::<(), gpu_jit::Error>(())
    /// ```
    pub fn compile_all(
        &self,
        programs: &[Program],
        arch: Arch,
        mut progress: impl FnMut(Progress<'_>),
    ) -> Vec<Result<Artifact>> {
        let (mut finished, total) = (0, programs.len());
        map_in_parallel(
            programs,
            self.0.permits.limit(),
            |program| self.compile(program, arch),
            |index, result| {
                finished += 1;
                progress(Progress { finished, total, index, result });
            },
        )
    }
}

#[cfg(feature = "build")]
impl Cache {
    /// Calls `work` with the program's plan, which has the roots that its manifest's paths start
    /// at.
    pub(crate) fn with_plan<T>(
        &self,
        program: &Program,
        arch: Arch,
        work: impl FnOnce(&crate::compiler::Plan<'_>) -> T,
    ) -> Result<T> {
        let (options, unit) = (Options::new(program, arch)?, Unit::of(program)?);
        Ok(work(&crate::compiler::Plan::new(&self.0.machine, &options, &unit)?))
    }

    pub(crate) fn linker_files(&self) -> Result<Vec<String>> {
        Ok(self.0.machine.linker()?.files())
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("folder", &self.folder())
            .field("bundles", &self.0.bundles)
            .field("bundles_only", &self.0.is_bundles_only)
            .finish_non_exhaustive()
    }
}
