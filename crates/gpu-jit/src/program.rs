//! What the caller asks to have compiled.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use gpu_core::{Error, Result, fail};

/// The compiler that builds device code, for [`Program::backend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// NVIDIA's compiler library. It needs no host compiler, and of the standard library it gets
    /// only the headers that device code uses.
    Nvrtc,
    /// The `nvcc` command, with the host's `g++`.
    Nvcc,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nvrtc => "nvrtc",
            Self::Nvcc => "nvcc",
        })
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "nvrtc" => Ok(Self::Nvrtc),
            "nvcc" => Ok(Self::Nvcc),
            _ => fail!(InvalidInput, "{text:?} is not a back end: nvrtc or nvcc"),
        }
    }
}

/// Whether to compile to a cubin or to PTX, for [`Program::output`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Output {
    /// Machine code for one architecture. It loads even if the toolkit is newer than the driver.
    #[default]
    Cubin,
    /// Text that the driver compiles, also for later GPUs. It needs a driver as new as the toolkit.
    Ptx,
}

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Text(Vec<u8>),
    File(PathBuf),
}

impl Default for Source {
    fn default() -> Self {
        Self::Text(Vec::new())
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Cutlass {
    Find,
    At(PathBuf),
}

/// CUDA C++ source, and the options to compile it with.
///
/// Nothing is read or checked until you give it to [`Cache::compile`](crate::Cache::compile).
///
/// ```
/// use gpu_jit::Program;
///
/// let source = r#"#include "tile.h"
///     template <class T> __global__ void fill(T* x) { *x = tile; }"#;
/// let program = Program::new(source)
///     .header("tile.h", "constexpr int tile = TILE;")
///     .define("TILE", 64)
///     .flag("--use_fast_math")
///     .kernel("fill<float>");
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
/// assert!(cache.compile(&program, "sm_80".parse()?)?.symbol("fill<float>").is_some());
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "CompilationOptions")]
pub struct Program {
    pub(crate) source: Source,
    pub(crate) name: Option<String>,
    pub(crate) kernels: Vec<String>,
    pub(crate) headers: BTreeMap<String, Vec<u8>>,
    pub(crate) host_source: Option<Vec<u8>>,
    pub(crate) flags: Vec<String>,
    pub(crate) host_flags: Vec<String>,
    pub(crate) include_dirs: Vec<PathBuf>,
    pub(crate) cutlass: Option<Cutlass>,
    pub(crate) backend: Option<Backend>,
    pub(crate) output: Output,
    pub(crate) bypasses_cache: bool,
}

impl Program {
    /// A program with this source text. It may have a byte order mark, CRLF and Latin-1 comments.
    pub fn new(source: impl AsRef<[u8]>) -> Self {
        Self { source: Source::Text(source.as_ref().into()), ..Self::default() }
    }

    /// A program whose source is read from `path` on every compile. Its quoted includes are
    /// looked for beside it first.
    pub fn from_file(path: impl Into<PathBuf>) -> Self {
        Self { source: Source::File(path.into()), ..Self::default() }
    }

    /// Sets the name that logs and listings show. The default is its file's name, or `program.cu`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Names a kernel or a variable that you will look up, by a C++ expression such as
    /// `scale<float>` or `&tables::gamma`.
    ///
    /// This instantiates a template, and records the mangled symbol, so that
    /// [`Loaded::kernel`](crate::Loaded::kernel) accepts the same expression. It is not needed for
    /// `extern "C"` names.
    pub fn kernel(mut self, expression: impl Into<String>) -> Self {
        self.kernels.push(expression.into());
        self
    }

    /// Adds a header from memory, under a relative name such as `util/tile.h`. Such headers are
    /// searched before the include folders.
    pub fn header(mut self, name: impl Into<String>, contents: impl AsRef<[u8]>) -> Self {
        self.headers.insert(name.into(), contents.as_ref().into());
        self
    }

    /// Adds a folder to search for headers, before the toolkit's.
    pub fn include_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.include_dirs.push(folder.into());
        self
    }

    /// Defines a macro, for the device and the host source.
    pub fn define(self, name: impl AsRef<str>, value: impl fmt::Display) -> Self {
        self.flag(format!("-D{}={value}", name.as_ref()))
    }

    /// Passes a flag to the device compiler, such as `-lineinfo` or `-Xptxas -v`.
    ///
    /// Compiling fails if a flag chooses the output or the architecture, or makes the compiler read
    /// files that the cache cannot check, as `-pch` and `--options-file` do. NVRTC is not given
    /// nvcc's flags that would change nothing there, such as `-O3`.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Sets C++ source that nvcc builds into a shared library: see
    /// [`HostHelper`](crate::HostHelper). It shares the program's headers, include folders, macros
    /// and `-std`, but not its source.
    pub fn host_source(self, source: impl AsRef<[u8]>) -> Self {
        Self { host_source: Some(source.as_ref().into()), ..self }
    }

    /// Passes a flag to the nvcc that builds the host source, such as `-Xcompiler=-O2`.
    pub fn host_flag(mut self, flag: impl Into<String>) -> Self {
        self.host_flags.push(flag.into());
        self
    }

    /// Adds CUTLASS's include folders and the flags that it needs. It is found by `CUTLASS_PATH`,
    /// else in the wheel `nvidia-cutlass`.
    pub fn cutlass(self) -> Self {
        Self { cutlass: Some(Cutlass::Find), ..self }
    }

    /// As [`cutlass`](Self::cutlass), but with the copy in `root`, the folder that holds `include`.
    pub fn cutlass_at(self, root: impl Into<PathBuf>) -> Self {
        Self { cutlass: Some(Cutlass::At(root.into())), ..self }
    }

    /// Chooses the device compiler. The default is NVRTC, and nvcc where there is host source or
    /// the toolkit has no NVRTC.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Chooses between a cubin, the default, and PTX.
    pub fn output(self, output: Output) -> Self {
        Self { output, ..self }
    }

    /// If true, the program is compiled every time, and the result is not stored.
    pub fn bypass_cache(self, bypass: bool) -> Self {
        Self { bypasses_cache: bypass, ..self }
    }
}
