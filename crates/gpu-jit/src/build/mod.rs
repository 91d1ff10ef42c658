//! Compiling kernels in a build script.

mod cargo;
mod jobs;
mod messages;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use gpu_core::{Arch, Error, ErrorKind, Result, fail};

use crate::artifact::Artifact;
use crate::cache::{CacheBuilder, relocatable};
use crate::environment::{self, about};
use crate::program::{Output, Program, Source};
use crate::store::Bundle;
use crate::unit::Unit;
use cargo::Inputs;

/// Compiles kernels in a `build.rs`, into a bundle or PTX files in `OUT_DIR`.
///
/// Compiles go through the user's cache, so `cargo clean` causes none, and an edit recompiles only
/// the programs that read the file. They run in parallel within cargo's limit on jobs. Cargo is
/// told of every header that was read, and shows the compilers' warnings.
///
/// ```
/// use gpu_jit::{Build, Program};
///
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()); }
/// # let package = tempfile::tempdir()?;
/// # std::env::set_current_dir(&package)?;
/// # unsafe { std::env::set_var("OUT_DIR", package.path()) };
/// # unsafe { std::env::set_var("GPU_JIT_CACHE_DIR", package.path().join("cache")) };
/// # std::fs::create_dir("kernels")?;
/// # std::fs::write("kernels/scale.cu", "extern \"C\" __global__ void scale(float* x) { *x *= 2; }")?;
/// let bundle = Build::new(Program::default().flag("--use_fast_math"))
///     .files(["kernels/scale.cu"])
///     .architectures(["sm_80", "sm_90a"])
///     .write_bundle("kernels.bundle")?;
/// assert_eq!(gpu_jit::Bundle::open(bundle)?.len(), 2);
/// # Ok::<(), gpu_jit::Error>(())
/// ```
///
/// The application embeds the bundle with [`Bundle::from_bytes`], and asks a cache that is
/// [`bundles_only`](CacheBuilder::bundles_only) for the same source, as from `include_str!`, with the
/// same flags and name expressions. The guide [Shipping compiled kernels](crate::guide::shipping)
/// shows both sides.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Build {
    base: Program,
    items: Vec<Item>,
    architectures: Vec<String>,
    cache: CacheBuilder,
}

#[derive(Clone, Debug)]
enum Item {
    /// A file, or a folder of `.cu` files.
    Path(PathBuf),
    Module(Module),
}

#[derive(Clone, Debug)]
enum Module {
    Compiled(Box<Program>),
    Linked(Vec<Program>),
}

impl Build {
    /// An empty build, whose [`files`](Self::files) get the options and headers of `base`.
    pub fn new(base: Program) -> Self {
        Self { base, ..Self::default() }
    }

    /// Adds source files, each of which becomes a module. A folder stands for the `.cu` and `.CU`
    /// files in it and in its subfolders, except hidden ones.
    pub fn files(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.items.extend(paths.into_iter().map(|it| Item::Path(it.into())));
        self
    }

    /// Adds a program. It keeps its own options, and gets none of `base`.
    pub fn program(mut self, program: Program) -> Self {
        self.items.push(Item::Module(Module::Compiled(program.into())));
        self
    }

    /// Adds programs that are linked into one module, as by [`Cache::link`](crate::Cache::link).
    pub fn link(mut self, programs: impl IntoIterator<Item = Program>) -> Self {
        self.items.push(Item::Module(Module::Linked(programs.into_iter().collect())));
        self
    }

    /// Adds architectures to compile for, as [`Device::arch`](gpu_core::Device::arch) names them:
    /// `sm_80`, `sm_90a`.
    pub fn architectures(mut self, names: impl IntoIterator<Item = impl ToString>) -> Self {
        self.architectures.extend(names.into_iter().map(|it| it.to_string()));
        self
    }

    /// Sets the cache to compile through, instead of the default one.
    pub fn cache(self, cache: CacheBuilder) -> Self {
        Self { cache, ..self }
    }

    /// Compiles everything for every architecture into the bundle `name` in `OUT_DIR`, and gives
    /// its path.
    ///
    /// # Errors
    /// [`Compile`](ErrorKind::Compile) names the programs that failed, whose messages have gone to
    /// standard error. [`InvalidInput`](ErrorKind::InvalidInput) with no program or no architecture.
    /// Otherwise as for [`Cache::compile`](crate::Cache::compile).
    pub fn write_bundle(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let (out, mut inputs) = (out_dir()?, Inputs::default());
        let artifacts = self.compile(&self.modules(&mut inputs)?, inputs, &out)?;
        let path = out.join(name);
        Bundle::write(&path, &artifacts).map(|_| path)
    }

    /// Compiles each program for the one architecture into a PTX file in `OUT_DIR`, such as
    /// `scale.ptx` for `scale.cu`, and gives their paths.
    ///
    /// # Errors
    /// As for [`write_bundle`](Self::write_bundle); [`InvalidInput`](ErrorKind::InvalidInput) with
    /// several architectures, with a link, or if two files would get one name.
    pub fn write_ptx(&self) -> Result<Vec<PathBuf>> {
        if self.architectures.len() > 1 {
            fail!(
                InvalidInput,
                "PTX is for one architecture, and runs on later ones: give the oldest"
            );
        }
        let (out, mut inputs) = (out_dir()?, Inputs::default());
        let (mut modules, mut paths) = (self.modules(&mut inputs)?, Vec::new());
        for module in &mut modules {
            let Module::Compiled(program) = module else {
                fail!(InvalidInput, "linking gives a cubin, and not PTX: write a bundle");
            };
            program.output = Output::Ptx;
            let name = Unit::of(program)?.name;
            let stem = if is_source(name.as_ref()) { name.rsplit_once('.') } else { None };
            let stem = stem.map_or(&*name, |(stem, _)| stem).replace('/', "_");
            let path = out.join(format!("{stem}.ptx"));
            if paths.contains(&path) {
                let remedy = "add one through Build::program, with a Program::name";
                fail!(InvalidInput, "two programs called {name} would be {stem}.ptx: {remedy}");
            }
            paths.push(path);
        }
        for (path, artifact) in paths.iter().zip(self.compile(&modules, inputs, &out)?) {
            fs::write(path, artifact.image()).map_err(about("writing", path))?;
        }
        Ok(paths)
    }

    fn modules(&self, inputs: &mut Inputs) -> Result<Vec<Module>> {
        let from_file = |path| {
            let program = Program { source: Source::File(path), name: None, ..self.base.clone() };
            Module::Compiled(program.into())
        };
        let mut modules = Vec::new();
        for item in &self.items {
            match item {
                Item::Module(module) => modules.push(module.clone()),
                Item::Path(folder) if folder.is_dir() => {
                    modules.extend(sources_in(folder, inputs)?.into_iter().map(from_file));
                }
                Item::Path(file) => modules.push(from_file(file.clone())),
            }
        }
        Ok(modules)
    }

    /// Each module for each architecture.
    fn compile(&self, modules: &[Module], mut inputs: Inputs, out: &Path) -> Result<Vec<Artifact>> {
        if modules.is_empty() || self.architectures.is_empty() {
            fail!(InvalidInput, "a build needs a program and an architecture");
        }
        let cache = self.cache.clone().bundles_only(false).open()?;
        let mut jobs = Vec::new();
        // One architecture after another, since only its programs can share a precompiled header.
        for arch in &self.architectures {
            let arch = arch.parse::<Arch>()?;
            jobs.extend(modules.iter().map(|module| (module, arch)));
        }
        let results = jobs::run(&jobs, |(module, arch)| match module {
            Module::Compiled(program) => cache.compile(program, *arch),
            Module::Linked(programs) => cache.link_on(1, programs, *arch),
        })?;
        let artifacts = messages::all_or_report(results)?;
        for ((module, arch), artifact) in jobs.iter().zip(&artifacts) {
            let programs = match module {
                Module::Compiled(program) => vec![Program::clone(program)],
                Module::Linked(programs) => relocatable(programs, *arch)?,
            };
            let parts = if artifact.parts.is_empty() {
                std::slice::from_ref(artifact)
            } else {
                inputs.add_files(cache.linker_files()?);
                &artifact.parts
            };
            for (program, part) in programs.iter().zip(parts) {
                cache.with_plan(program, *arch, |plan| inputs.add(plan, &part.entry))?;
            }
        }
        inputs.tell(out);
        messages::show_warnings(&artifacts);
        let compiled = artifacts.iter().filter(|it| !it.is_hit()).count();
        eprintln!("gpu-jit compiled {compiled} of {} modules", artifacts.len());
        Ok(artifacts)
    }
}

fn out_dir() -> Result<PathBuf> {
    let unset = || Error::new(ErrorKind::NotFound, "OUT_DIR is not set: Build is for a build.rs");
    environment::path("OUT_DIR").ok_or_else(unset)
}

fn is_source(path: &Path) -> bool {
    path.extension().is_some_and(|it| it.eq_ignore_ascii_case("cu"))
}

/// The `.cu` files in a folder and under it.
fn sources_in(top: &Path, inputs: &mut Inputs) -> Result<Vec<PathBuf>> {
    let (mut sources, mut folders, mut seen) = (Vec::new(), vec![top.to_owned()], HashSet::new());
    while let Some(folder) = folders.pop() {
        // Links can lead to a folder twice.
        if !seen.insert(folder.canonicalize().map_err(about("reading", &folder))?) {
            continue;
        }
        // Each folder is named by itself, since cargo cannot watch a parent that holds `target`.
        inputs.add_folder(&folder);
        let paths = fs::read_dir(&folder).and_then(|all| all.map(|it| Ok(it?.path())).collect());
        let mut paths: Vec<PathBuf> = paths.map_err(about("reading", &folder))?;
        // Editors and macOS leave hidden files with the same ending, and cargo tags its `target`.
        let is_hidden =
            |it: &Path| it.file_name().is_some_and(|it| it.as_encoded_bytes()[0] == b'.');
        paths.retain(|it| !is_hidden(it) && !it.join("CACHEDIR.TAG").exists());
        paths.sort();
        let (inner, files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|it| it.is_dir());
        sources.extend(files.into_iter().filter(|it| is_source(it)));
        folders.extend(inner.into_iter().rev());
    }
    if sources.is_empty() {
        fail!(NotFound, "{} holds no .cu file", top.display());
    }
    Ok(sources)
}
