//! Compiled code, and loading it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use gpu_core::{Device, DeviceCopy, Global, Kernel, Module, Result, fail};

use crate::host_helper::HostHelper;
use crate::store::{Bundle, BundleWriter, Entry, Resident};

/// Where an [`Artifact`] came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// This call ran the compiler.
    Compiler,
    /// This cache, or a clone of it, had it in memory.
    Memory,
    /// It was read from the cache's folder.
    Disk,
    /// It was read from a [`Bundle`](crate::Bundle).
    Bundle,
    /// It was fetched from the shared server.
    Remote,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Compiler => "compiler",
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Bundle => "bundle",
            Self::Remote => "remote",
        })
    }
}

/// The compiled code of a program: a cubin or PTX, with its symbols and warnings.
///
/// It comes from [`Cache::compile`](crate::Cache::compile), and belongs to no device until you
/// [`load`](Self::load) it. Clones share it.
///
/// ```
/// use gpu_jit::{Origin, Program};
///
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
/// let program = Program::new("__global__ void fill(int* x) { *x = 1; }").kernel("fill");
/// let artifact = cache.compile(&program, "sm_80".parse()?)?;
/// assert_eq!(artifact.origin(), Origin::Compiler);
/// assert_eq!(artifact.symbol("fill"), Some("_Z4fillPi"));
/// assert!(artifact.image().starts_with(b"\x7fELF")); // a cubin
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[derive(Clone)]
pub struct Artifact {
    pub(crate) entry: Arc<Entry>,
    pub(crate) resident: Arc<Resident>,
    pub(crate) origin: Origin,
    /// The artifacts that it was linked from. There are none if it was not linked.
    pub(crate) parts: Vec<Self>,
}

impl Artifact {
    pub(crate) fn new(entry: Arc<Entry>, resident: Arc<Resident>, origin: Origin) -> Self {
        Self { entry, resident, origin, parts: Vec::new() }
    }

    /// The bytes of the cubin or the PTX. For an operation of a batch, they also hold the
    /// operations that were compiled with it.
    pub fn image(&self) -> &[u8] {
        &self.resident.code.image
    }

    /// The compilers' warnings, or an empty string. They are cached, so a hit has them too.
    pub fn log(&self) -> &str {
        &self.resident.code.log
    }

    /// Whether it came from the cache, with no compiler run.
    pub fn is_hit(&self) -> bool {
        self.origin != Origin::Compiler
    }

    /// Which tier of the cache it came from, or that it was compiled.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// The mangled symbol of a name expression that was given to
    /// [`Program::kernel`](crate::Program::kernel), or `None` for any other.
    pub fn symbol(&self, expression: &str) -> Option<&str> {
        self.resident.code.symbol(expression)
    }

    /// Loads it on `device`, which may block until the device is idle.
    ///
    /// This happens once for each device: while the cache has the code in memory, all artifacts
    /// of it give the same module, and so share its `__device__` variables.
    ///
    /// # Errors
    /// The driver's error, for example if the cubin is for another architecture.
    pub fn load(&self, device: &Device) -> Result<Loaded> {
        Ok(Loaded { module: self.resident.load(device)?, resident: self.resident.clone() })
    }

    /// Loads the library that was built from the host source, to call its functions whose names
    /// start with `name` and an underscore. It stays loaded until the process ends. [`HostHelper`]
    /// has an example.
    ///
    /// # Safety
    /// Loading runs the host source's static initialisers, which must be sound.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if there was no host source;
    /// [`Io`](crate::ErrorKind::Io) if the library does not load, as with an undefined symbol.
    pub unsafe fn host_helper(&self, name: &str) -> Result<HostHelper> {
        let Some(library) = &self.resident.code.host_library else {
            fail!(NotFound, "{} has no host source", self.entry.name);
        };
        // SAFETY: the caller ensures that the library's static initialisers are sound.
        unsafe { HostHelper::load(self.entry.code, library, name) }
    }
}

impl Bundle {
    /// Writes these artifacts to a bundle file, and returns how many entries it has.
    ///
    /// A linked artifact also gets an entry for each of its parts. The file is replaced atomically.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `path` holds something other than a
    /// bundle, and any error of the file system.
    pub fn write<'a>(
        path: impl AsRef<Path>,
        artifacts: impl IntoIterator<Item = &'a Artifact>,
    ) -> Result<usize> {
        let mut writer = BundleWriter::create(path.as_ref())?;
        for artifact in artifacts.into_iter().flat_map(|it| it.parts.iter().chain([it])) {
            writer.add(&artifact.entry, || artifact.resident.code.seal())?;
        }
        writer.finish()
    }
}

impl fmt::Debug for Artifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Artifact")
            .field("name", &self.entry.name)
            .field("origin", &self.origin)
            .field("image_bytes", &self.image().len())
            .finish_non_exhaustive()
    }
}

/// An [`Artifact`] that is loaded on a device, from which to get kernels and variables.
///
/// Clones share it. A [`Kernel`] keeps its code loaded, so you need not keep this.
///
/// ```
/// use gpu_jit::Program;
///
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
/// let source = "namespace tables { __device__ int limit = 7; }
///     template <class T> __global__ void clamp(T* x) { *x = min(*x, tables::limit); }";
/// let program = Program::new(source).kernel("clamp<int>").kernel("&tables::limit");
/// let loaded = cache.compile(&program, device.arch())?.load(&device)?;
/// assert_eq!(loaded.kernel("clamp<int>")?.device(), device);
/// assert_eq!(loaded.global::<i32>("&tables::limit")?.to_host(&stream)?, [7]);
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[derive(Clone)]
pub struct Loaded {
    module: Module,
    resident: Arc<Resident>,
}

impl Loaded {
    /// Looks up a kernel by a name expression that was given to
    /// [`Program::kernel`](crate::Program::kernel), or by its symbol.
    ///
    /// Keep the result for as long as you launch it. Compiling again, even on a hit, checks the
    /// compiler and every header.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the module has no such kernel.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        match self.resident.code.symbol(name) {
            Some(symbol) => self.module.kernel(symbol),
            None => self.module.kernel(name).map_err(|error| {
                error.context("a kernel that is not extern \"C\" needs Program::kernel")
            }),
        }
    }

    /// Looks up a `__device__` or `__constant__` variable by a name expression that was given to
    /// [`Program::kernel`](crate::Program::kernel), or by its symbol.
    ///
    /// # Errors
    /// As for [`Module::global`].
    pub fn global<T: DeviceCopy>(&self, name: &str) -> Result<Global<T>> {
        self.module.global(self.resident.code.symbol(name).unwrap_or(name))
    }

    /// The underlying [`Module`], which knows its kernels only by their symbols.
    pub fn module(&self) -> &Module {
        &self.module
    }
}

impl fmt::Debug for Loaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loaded").field(&self.module).finish()
    }
}
