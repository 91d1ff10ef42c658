//! The nvcc back end, and the build of host helpers.
//!
//! nvcc hands its arguments to a shell, and splits them at commas. So it runs in a scratch folder,
//! where any other path is a plainly named link, and any other macro a line of a header.

mod reports;

use std::fs;
use std::path::Path;
use std::process::Command;

use gpu_core::{Result, fail};

use super::nvcc_tools::{self, is_plain};
use super::plan::{Plan, Side};
use super::product::{Product, refusal};
use super::scratch::{HEADERS, SOURCES, Scratch};
use crate::environment::{about, absolute};
use crate::host_helper::FREE_FUNCTION;
use crate::program::{Backend, Output};
use crate::unit::Unit;

/// Our source file, which includes the caller's.
const MAIN: &str = "gpu_jit_main";
const MACROS: &str = "gpu_jit_macros.h";

pub(super) fn compile(plan: &Plan<'_>, unit: &Unit) -> Result<Product> {
    let (mut run, program) = (Run::new(plan, &plan.device)?, plan.options.program);
    let source = match &unit.file {
        Some((folder, name)) if name.contains('"') => {
            fail!(InvalidInput, "nvcc cannot read {folder}/{name}: its name has a quote")
        }
        Some((folder, name)) => format!("{}/{name}", run.reach(folder)?),
        None => run.write_source(unit, &unit.source)?,
    };
    let (real, virtual_) = (plan.options.arch.to_string(), virtual_arch(plan));
    let (mode, code) = match program.output {
        Output::Cubin => ("-cubin", &real),
        Output::Ptx => ("-ptx", &virtual_),
    };
    run.command.args([mode, &format!("-gencode=arch={virtual_},code={code}")]);
    let wants_symbols = !program.kernels.is_empty();
    if wants_symbols && program.output == Output::Cubin {
        run.command.arg("-keep");
    }
    let pointer = reports::pointer_name(plan, unit);
    let mut product = run.finish(&source, &reports::name_pointers(&pointer, &program.kernels))?;
    if wants_symbols {
        let kept = fs::read(run.scratch.join(&format!("{MAIN}.ptx")));
        let ptx = String::from_utf8_lossy(kept.as_ref().unwrap_or(&product.binary));
        product.symbols = reports::symbols(&ptx, &pointer, &program.kernels)?;
    }
    Ok(product)
}

pub(super) fn build_host(plan: &Plan<'_>, unit: &Unit, source: &[u8]) -> Result<Product> {
    let (Some(side), Some(runtime)) = (&plan.host, plan.toolkit.static_runtime()) else {
        fail!(
            NotFound,
            "the CUDA toolkit in {} has no libcudart_static.a",
            plan.toolkit.root().display()
        );
    };
    let (mut run, arch) = (Run::new(plan, side)?, virtual_arch(plan));
    let source = run.write_source(unit, source)?;
    // nvcc looks only in lib64, which the wheels lack.
    let libraries = run.reach(&absolute(&runtime.with_file_name(""))?)?;
    run.command.args(["-shared", "-nodlink", "-cudart=static", &format!("-L{libraries}")]);
    run.command.args([&format!("-gencode=arch={arch},code={arch}"), "-Xcompiler=-fPIC"]);
    // Two helpers may define one name differently, and each must keep its own.
    run.command.arg("-Xlinker=-Bsymbolic,-z,lazy");
    run.command.args((!side.compiler.is_clang).then_some("-Xcompiler=-fno-gnu-unique"));
    run.finish(&source, FREE_FUNCTION)
}

fn virtual_arch(plan: &Plan<'_>) -> String {
    plan.options.arch.to_string().replace("sm", "compute")
}

/// One run of nvcc.
struct Run<'a> {
    plan: &'a Plan<'a>,
    side: &'a Side,
    scratch: Scratch,
    command: Command,
    /// Each link's name, and what it stands for.
    links: Vec<(String, String)>,
}

impl<'a> Run<'a> {
    fn new(plan: &'a Plan<'a>, side: &'a Side) -> Result<Self> {
        let scratch = Scratch::new()?;
        scratch.write_headers(&plan.options.headers)?;
        let command = nvcc_tools::nvcc(&side.compiler.tools, &plan.variables, &scratch)?;
        Ok(Self { plan, side, scratch, command, links: Vec::new() })
    }

    /// A spelling of `path` that nvcc's shell leaves alone, through a symbolic link if need be.
    fn reach(&mut self, path: &str) -> Result<String> {
        if is_plain(path, " ") {
            return Ok(path.into());
        }
        let name = format!("link_{}_", self.links.len());
        let name = match path.rsplit_once('/').filter(|_| Path::new(path).is_file()) {
            // Through its folder, a source file finds the headers beside it.
            Some((folder, file)) if is_plain(file, " ") => {
                return Ok(format!("{}/{file}", self.reach(folder)?));
            }
            Some((_, file)) => format!("{name}.{}", file.rsplit('.').next().unwrap_or_default()),
            None => name,
        };
        std::os::unix::fs::symlink(path, self.scratch.join(&name))?;
        self.links.push((name.clone(), path.into()));
        Ok(name)
    }

    fn write_source(&self, unit: &Unit, source: &[u8]) -> Result<String> {
        let path = format!("{SOURCES}/{}", unit.file_name());
        self.scratch.write(&path, &[source, b"\n"].concat()).map(|()| path)
    }

    /// Compiles the file `source`, and then `epilogue`.
    fn finish(&mut self, source: &str, epilogue: &str) -> Result<Product> {
        let (plan, flags) = (self.plan, &self.side.flags);
        let preamble = plan.preamble(self.side, Backend::Nvcc);
        let main = format!("{preamble}#include \"{source}\"\n{epilogue}");
        self.scratch.write(&format!("{MAIN}.cu"), main.as_bytes())?;

        let mut arguments = vec!["--expt-relaxed-constexpr".into(), format!("-I{HEADERS}")];
        arguments.extend(flags.standard().is_none().then(|| "-std=c++17".into()));
        for folder in plan.given_folders(self.side) {
            arguments.push(format!("-I{}", self.reach(folder)?));
        }
        if flags.macros.iter().all(|it| is_plain(it, "")) {
            arguments.extend_from_slice(&flags.macros);
        } else {
            // This comes before the cuda_runtime.h that nvcc includes, as `-D` does.
            self.scratch.write(MACROS, flags.macro_lines().as_bytes())?;
            arguments.push(format!("-Xcompiler=-imacros,{MACROS}"));
        }
        arguments.extend([&format!("{MAIN}.cu"), "-o", "output"].map(String::from));
        // Each run of GCC appends what it read to this file. nvcc's own way costs one more run.
        match self.side.compiler.is_clang {
            true => self.command.args(["-MD", "-MF", "read.d"]),
            false => self.command.env("SUNPRO_DEPENDENCIES", "read.d"),
        };
        for flag in flags.rest.iter().filter(|it| !it.ends_with("expt-relaxed-constexpr")) {
            arguments.push(match flag.strip_prefix("-L") {
                Some(folder) => format!("-L{}", self.reach(folder)?),
                None if flags.inputs.contains(flag) => self.reach(flag)?,
                None if is_plain(flag, ",") => flag.clone(),
                None => fail!(
                    InvalidInput,
                    "the flag {flag:?} is refused: nvcc would let a shell interpret it"
                ),
            });
        }
        let nvcc = Path::new(&self.side.compiler.tools[0]);
        let output = self.command.args(arguments).output().map_err(about("running", nvcc))?;
        let log =
            self.scratch.tidy(&String::from_utf8_lossy(&[output.stderr, output.stdout].concat()));
        let log = self.links.iter().fold(log, |log, (name, path)| log.replace(name, path));
        let log = log.replace(
            &format!("of \"{MAIN}.cu\""),
            &format!("of \"{}\"", self.scratch.tidy(source)),
        );
        if !output.status.success() {
            let ending = || format!("nvcc ended with {}", output.status);
            return Err(refusal(if log.is_empty() { ending() } else { log }, None));
        }
        let listed = fs::read_to_string(self.scratch.join("read.d")).ok();
        // Every compile reads this header, so a list without it is not that of the compile.
        let is_whole = |paths: &Vec<String>| paths.iter().any(|it| it.ends_with("/cuda_runtime.h"));
        let read = listed.as_deref().and_then(reports::dependencies).filter(is_whole);
        let read = read.map(|paths| paths.iter().filter_map(|path| self.original(path)).collect());
        let binary =
            fs::read(self.scratch.join("output")).map_err(about("reading the output of", nvcc))?;
        Ok(Product { binary, log, read, ..Product::default() })
    }

    /// The absolute path of a file that nvcc read, unless it is one of ours.
    fn original(&self, path: &str) -> Option<String> {
        let through_link = self
            .links
            .iter()
            .find_map(|(name, target)| Some(format!("{target}{}", path.strip_prefix(name)?)));
        through_link.or_else(|| self.scratch.outside(path))
    }
}
