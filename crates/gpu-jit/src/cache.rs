//! Programs, and the cache of their cubins.

use std::env;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use gpu_core::internal::report;
use gpu_core::{Arch, Device, Error, Kernel, Module, Result};
use rusqlite::{Connection, OptionalExtension};

use crate::{Toolkit, nvrtc};

/// CUDA source, and the kernels wanted from it.
#[derive(Clone, Debug)]
pub struct Program {
    source: String,
    kernels: Vec<String>,
}

impl Program {
    /// A program that is only this source.
    pub fn new(source: impl Into<String>) -> Self {
        Self { source: source.into(), kernels: Vec::new() }
    }

    /// Asks for a kernel by a C++ name expression, such as `scale<float>`.
    #[must_use]
    pub fn kernel(mut self, expression: impl Into<String>) -> Self {
        self.kernels.push(expression.into());
        self
    }
}

/// Compiled code.
#[derive(Debug)]
pub struct Artifact {
    image: Vec<u8>,
    symbols: Vec<(String, String)>,
    is_hit: bool,
}

/// An [`Artifact`] on a device.
#[derive(Debug)]
pub struct Loaded {
    module: Module,
    symbols: Vec<(String, String)>,
}

impl Artifact {
    /// The cubin.
    pub fn image(&self) -> &[u8] {
        &self.image
    }

    /// Whether it came from the cache.
    pub fn is_hit(&self) -> bool {
        self.is_hit
    }

    /// Loads it on `device`.
    pub fn load(&self, device: &Device) -> Result<Loaded> {
        Ok(Loaded { module: Module::load(device, &self.image)?, symbols: self.symbols.clone() })
    }
}

impl Loaded {
    /// A kernel by the expression that the program asked for, or by its symbol.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        self.module.kernel(self.symbols.iter().find(|it| it.0 == name).map_or(name, |it| &it.1))
    }
}

/// Cubins on disk. Source that includes headers is compiled every time.
#[derive(Debug)]
pub struct Cache {
    toolkit: Toolkit,
    database: Option<Connection>,
}

impl Cache {
    /// The cache in `GPU_JIT_CACHE_DIR`, else in the user's cache folder.
    pub fn open_default() -> Result<Self> {
        Ok(Self {
            toolkit: Toolkit::find()?,
            database: report("opening the kernel cache", open_database()),
        })
    }

    /// The program's cubin for `arch`, compiled only if it is not cached. Needs no GPU.
    pub fn compile(&self, program: &Program, arch: Arch) -> Result<Artifact> {
        let compiler = self.toolkit.nvrtc.metadata()?;
        let identity = format!("{program:?} {arch} {} {:?}", compiler.len(), compiler.modified()?);
        let key = *blake3::hash(identity.as_bytes()).as_bytes();
        let database = self.database.as_ref().filter(|_| !program.source.contains("include"));
        let found = database.and_then(|database| {
            let query = "SELECT cubin, symbols FROM cubins WHERE key = ?";
            let row =
                database.query_row(query, [key], |row| Ok((row.get(0)?, row.get::<_, String>(1)?)));
            report("reading the kernel cache", row.optional().map_err(Error::other))?
        });
        let is_hit = found.is_some();
        let (image, symbols) = match found {
            Some((image, symbols)) => (image, symbols.lines().map(Into::into).collect()),
            None => nvrtc::compile(&self.toolkit, &program.source, &program.kernels, arch)?,
        };
        if let Some(database) = database.filter(|_| !is_hit) {
            let row = (key, &image, symbols.join("\n"));
            let stored = database.execute("INSERT OR REPLACE INTO cubins VALUES (?, ?, ?)", row);
            report("writing the kernel cache", stored.map_err(Error::other));
        }
        Ok(Artifact {
            image,
            symbols: program.kernels.iter().cloned().zip(symbols).collect(),
            is_hit,
        })
    }
}

fn open_database() -> Result<Connection> {
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let folder = variable("GPU_JIT_CACHE_DIR").or_else(|| Some(caches?.join("gpu-jit")));
    let folder = folder.ok_or_else(|| Error::other("neither GPU_JIT_CACHE_DIR nor HOME is set"))?;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let database = Connection::open(folder.join("cubins-0.sqlite")).map_err(Error::other)?;
    let schema =
        "CREATE TABLE IF NOT EXISTS cubins (key BLOB PRIMARY KEY, cubin BLOB, symbols TEXT)";
    database.execute_batch(schema).map_err(Error::other)?;
    Ok(database)
}
