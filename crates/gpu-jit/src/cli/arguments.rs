//! The command's arguments.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use gpu_core::{Arch, Device, Result};

use crate::environment::parse_size;
use crate::program::Source;
use crate::{Backend, Output, Program};

/// Compiles CUDA kernels through a cache, and looks after that cache.
#[derive(Parser)]
#[command(name = "gpu-jit", version)]
pub(super) struct Arguments {
    /// The cache's folder [default: GPU_JIT_CACHE_DIR, else gpu-jit in the user's cache folder]
    #[arg(long, global = true, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// Use the folder even if other users can write it
    #[arg(long, global = true)]
    pub trust_shared: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Compile a file unless it is cached; the last line of output starts with `hit` or `miss`
    #[command(mut_arg("output", |it| it.required(true)))]
    Compile(CompileArguments),
    /// Say why `compile` with the same arguments would miss
    Explain(CompileArguments),
    /// Show the cache's folder and size
    Stats,
    /// List the entries, the most recently used first
    List(Choice),
    /// Check every entry, and remove the damaged ones
    Verify,
    /// Remove the least recently used entries
    Prune {
        /// How much to keep, such as 500M, or 0 for nothing [default: the cache's cap]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        max_size: Option<u64>,
    },
    /// Write entries to a bundle: by default, the latest build of every program
    Export {
        /// The bundle to write
        file: PathBuf,
        #[command(flatten)]
        choice: Choice,
        /// Also write builds from earlier headers and compilers
        #[arg(long)]
        all: bool,
    },
    /// Merge a bundle into the cache
    Import {
        /// The bundle to read
        file: PathBuf,
    },
    /// Run one NVRTC compile for another process
    #[command(hide = true)]
    Worker { release: String },
}

#[derive(Args)]
pub(super) struct Choice {
    /// Only the entries with these names, or whose ids start so
    #[arg(value_name = "NAME_OR_ID")]
    pub names: Vec<String>,
    /// Only the entries for this architecture; may be repeated
    #[arg(long)]
    pub arch: Vec<Arch>,
}

#[derive(Args)]
pub(super) struct CompileArguments {
    /// The CUDA source
    pub file: PathBuf,
    /// Such as sm_80 or sm_90a [default: that of the first GPU]
    #[arg(long)]
    arch: Option<Arch>,
    /// Search this folder for headers
    #[arg(short = 'I', value_name = "DIR")]
    include: Vec<PathBuf>,
    /// Define a macro
    #[arg(short = 'D', value_name = "K=V")]
    define: Vec<String>,
    /// nvrtc or nvcc [default: nvrtc, and nvcc with --host or where there is no NVRTC]
    #[arg(long)]
    backend: Option<Backend>,
    /// Pass a flag to the compiler, as in --flag=-lineinfo
    #[arg(long, allow_hyphen_values = true)]
    flag: Vec<String>,
    /// Instantiate a kernel by a C++ name expression, and print its symbol
    #[arg(long, value_name = "EXPRESSION")]
    pub kernel: Vec<String>,
    /// Add CUTLASS's include folders and flags
    #[arg(long)]
    cutlass: bool,
    /// Also build this host source, and cache it with the cubin
    #[arg(long, value_name = "FILE")]
    pub host: Option<PathBuf>,
    /// Pass a flag to the build of the host source
    #[arg(long, allow_hyphen_values = true, value_name = "FLAG")]
    host_flag: Vec<String>,
    /// Link it with these files, which get the same options but for --kernel and --host
    #[arg(long, value_name = "FILE", num_args = 0.., conflicts_with = "ptx")]
    pub link: Option<Vec<PathBuf>>,
    /// Write PTX instead of a cubin
    #[arg(long)]
    ptx: bool,
    /// Compile even if it is cached, and store nothing
    #[arg(long, visible_alias = "no-cache")]
    bypass_cache: bool,
    /// Take it from GPU_JIT_BUNDLES with no compiler and no header, or fail
    #[arg(long)]
    pub bundles_only: bool,
    /// Where `compile` writes the code
    #[arg(short, long, value_name = "OUT")]
    pub output: Option<PathBuf>,
}

impl CompileArguments {
    pub fn arch(&self) -> Result<Arch> {
        let first_gpu = || Device::new(0).map(|device| device.arch());
        self.arch
            .map_or_else(first_gpu, Ok)
            .map_err(|error| error.context("with no GPU, give --arch"))
    }

    /// The programs to link, if there is `--link`.
    pub fn linked(&self) -> Result<Option<Vec<Program>>> {
        let Some(files) = &self.link else { return Ok(None) };
        let first = self.program()?;
        let other = |file: &PathBuf| Program {
            source: Source::File(file.clone()),
            kernels: Vec::new(),
            host_source: None,
            ..first.clone()
        };
        Ok(Some([first.clone()].into_iter().chain(files.iter().map(other)).collect()))
    }

    pub fn program(&self) -> Result<Program> {
        let mut program = Program::from_file(&self.file).bypass_cache(self.bypass_cache);
        program.include_dirs.clone_from(&self.include);
        program.kernels.clone_from(&self.kernel);
        let beside_host =
            self.host.iter().map(|file| format!("-I{}", file.with_file_name(".").display()));
        program.host_flags = beside_host.chain(self.host_flag.clone()).collect();
        program.flags =
            self.define.iter().map(|it| format!("-D{it}")).chain(self.flag.clone()).collect();
        program.backend = self.backend;
        program.host_source = self.host.as_deref().map(crate::unit::read).transpose()?;
        program.output = if self.ptx { Output::Ptx } else { Output::Cubin };
        Ok(if self.cutlass { program.cutlass() } else { program })
    }
}
