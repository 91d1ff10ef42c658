//! A program's options as this machine resolves them: its compilers, folders and variables.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpu_core::{Error, Result, fail};

use super::flags::Flags;
use super::identity::Identity;
use super::machine::Machine;
use super::options::Options;
use super::{named, nvcc_tools, variable_flags};
use crate::Toolkit;
use crate::digest::Digest;
use crate::environment::{self, about, absolute};
use crate::headers::Search;
use crate::program::{Backend, Cutlass};
use crate::store::Facets;
use crate::toolkit::cutlass_folders;
use crate::unit::Unit;

/// Raise this when a change to our own flags or generated source can change the output.
const RECIPE: &str = "1";

/// Without `NDEBUG`, ptxas serialises wgmma. The second macro lets a host helper call the driver
/// without starting the CUDA runtime.
const CUTLASS_MACROS: [&str; 2] = ["-DNDEBUG", "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL"];
/// CUTLASS's Sm90 headers use these from `std`, which NVRTC lacks.
const CUTLASS_UNDER_NVRTC: &str = "#include <cuda/std/type_traits>\n\
    namespace std { using cuda::std::is_pointer_v; using cuda::std::void_t; }\n";
/// Under NVRTC CUTLASS aligns a TMA descriptor to 64 bytes, and CUDA 13's cuda.h to 128. The host
/// helper must lay out the parameters as the kernel does.
const CUTLASS_BESIDE_NVRTC: &str =
    "#define alignas(bytes) alignas(64)\n#include <cuda.h>\n#undef alignas\n";

/// The device's or the host's side of a compile.
pub(crate) struct Side {
    pub flags: Flags,
    /// What the environment and the working directory did to the flags, if anything.
    added_flags: Option<String>,
    pub search: Search,
    pub compiler: Arc<Identity>,
}

impl Side {
    fn is_native(&self) -> bool {
        self.flags.rest.iter().any(|flag| flag.contains("=native"))
    }
}

pub(crate) struct Plan<'a> {
    pub options: &'a Options<'a>,
    pub toolkit: &'a Toolkit,
    pub backend: Backend,
    /// Every folder that a header can be found in, as an absolute path.
    pub roots: Vec<String>,
    /// The root that the source file is in.
    pub own_folder: Option<u32>,
    pub device: Side,
    pub host: Option<Side>,
    /// The variables that nvcc is run with, and which change its output.
    pub variables: Vec<(String, String)>,
    /// The absolute path of each file that a flag names.
    pub named: Vec<String>,
    /// Why it cannot be cached, if a flag names what the cache cannot follow.
    pub untracked: Option<Error>,
    /// What `-march=native` depends on, if a flag asks for that.
    processor: Option<Digest>,
}

impl<'a> Plan<'a> {
    /// A plan for units like this one: from the same file, and with host source or without.
    pub fn new(machine: &'a Machine, options: &'a Options<'a>, unit: &Unit) -> Result<Self> {
        let (toolkit, has_host) = (machine.toolkit()?, unit.host_source.is_some());
        let usual =
            if has_host || toolkit.nvrtc().is_none() { Backend::Nvcc } else { Backend::Nvrtc };
        let backend = options.program.backend.unwrap_or(usual);
        let variables = if has_host || backend == Backend::Nvcc {
            nvcc_tools::variables()?
        } else {
            Vec::new()
        };
        let cutlass = match &options.program.cutlass {
            Some(Cutlass::At(root)) => cutlass_folders(root)?.into(),
            Some(Cutlass::Find) => cutlass_folders(machine.cutlass()?)?.into(),
            None => Vec::new(),
        };
        let mut roots = Vec::from_iter(unit.file.iter().map(|(folder, _)| folder.clone()));
        let own_folder = unit.file.as_ref().map(|_| 0);
        let mut side = |backend, own: &Flags| {
            let mut flags = Flags::default();
            flags.macros.extend(
                CUTLASS_MACROS.map(String::from).into_iter().filter(|_| !cutlass.is_empty()),
            );
            let mut expected = flags.clone();
            expected.append(own);
            let (flags, last) = with_variables(backend, flags, own)?;
            let added_flags = Some(flags.describe()).filter(|all| *all != expected.describe());
            let compiler = machine.identity(backend, flags.host_compiler.as_deref(), &variables)?;
            let user = flags.folders.iter().chain(&flags.system_folders).map(|it| absolute(it));
            let mut given = user.collect::<Result<Vec<_>>>()?;
            given.extend(cutlass.iter().chain(&toolkit.includes).cloned());
            // nvcc makes CCCL a system folder, and so searches it after all that it is given.
            let at = given.len() + usize::from(backend == Backend::Nvrtc && toolkit.cccl.is_some());
            given.extend(toolkit.cccl.clone());
            given.splice(at..at, last.iter().map(|it| absolute(it)).collect::<Result<Vec<_>>>()?);
            let first_new = roots.len().min(usize::from(own_folder.is_some()));
            let mut index = |folder: &String| {
                let known = roots[first_new..].iter().position(|it| it == folder);
                known.map_or_else(
                    || {
                        roots.push(folder.clone());
                        roots.len() - 1
                    },
                    |at| at + first_new,
                ) as u32
            };
            let given = given.iter().map(&mut index).collect();
            let search =
                Search { given, system: compiler.system_folders.iter().map(index).collect() };
            Ok::<_, gpu_core::Error>(Side { flags, added_flags, search, compiler })
        };
        let device = side(backend, &options.flags)?;
        let host = has_host.then(|| {
            let standard =
                options.flags.standard().filter(|_| options.host_flags.standard().is_none());
            let mut flags = Flags {
                rest: Vec::from_iter(standard.cloned()),
                inputs: Vec::new(),
                ..options.flags.clone()
            };
            flags.append(&options.host_flags);
            side(Backend::Nvcc, &flags)
        });
        let host = host.transpose()?;
        let is_native = [&device].into_iter().chain(&host).any(Side::is_native);
        let mut plan = Self {
            options,
            toolkit,
            backend,
            roots,
            own_folder,
            device,
            host,
            variables,
            named: Vec::new(),
            untracked: None,
            processor: is_native.then(processor_features).transpose()?,
        };
        match plan.named_files() {
            Ok(named) => plan.named = named,
            Err(reason) => plan.untracked = Some(reason),
        }
        Ok(plan)
    }

    fn named_files(&self) -> Result<Vec<String>> {
        let added = self.nvrtc_variable().and_then(|it| shlex::split(&it)).unwrap_or_default();
        let added = Flags::parse(&added)?.rest;
        let device = self.device.flags.rest.iter().chain(&added).map(String::as_str);
        let mut files = named::files(device, self.backend)?;
        let for_tools = self.variables.iter().filter(|(name, _)| name.ends_with("_FLAGS"));
        files.extend(named::files(for_tools.flat_map(|it| it.1.split(' ')), Backend::Nvcc)?);
        if let Some(Side { flags, .. }) = &self.host {
            files.extend(named::files(flags.rest.iter().map(String::as_str), Backend::Nvcc)?);
            files.extend(named::libraries(&flags.rest, self.toolkit)?);
        }
        Ok(files)
    }

    /// Whether it may be looked up and stored.
    pub fn is_cached(&self) -> bool {
        !self.options.program.bypasses_cache && self.untracked.is_none()
    }

    /// The flags that NVRTC takes from the environment.
    pub(super) fn nvrtc_variable(&self) -> Option<String> {
        environment::text(NVRTC_FLAGS).filter(|_| self.backend == Backend::Nvrtc)
    }

    /// The files of its compilers.
    #[cfg(feature = "build")]
    pub fn tools(&self) -> impl Iterator<Item = String> {
        [&self.device].into_iter().chain(&self.host).flat_map(|it| it.compiler.tools.clone())
    }

    /// Adds all else that the output depends on, apart from the headers. It holds no folder's path.
    pub fn add_facets(&self, unit: &Unit, facets: &mut Facets) {
        facets.add("gpu-jit's recipe", RECIPE);
        facets.add("name", &unit.name);
        if let Some((_, name)) = &unit.file {
            facets.add("source file", name);
        }
        facets.add("back end", self.backend);
        let host = self.host.iter().map(|it| ("host ", it));
        for (prefix, side) in [("", &self.device)].into_iter().chain(host) {
            facets.add_digest(&format!("{prefix}compiler"), side.compiler.digest);
            if let Some(added) = &side.added_flags {
                facets.add(&format!("{prefix}flags from the environment"), added);
            }
            let Search { given, system } = &side.search;
            facets.add(
                &format!("{prefix}include folders, by number"),
                format_args!("{given:?} {system:?}"),
            );
            if let Some(features) = self.processor.filter(|_| side.is_native()) {
                facets.add_digest(&format!("{prefix}processor's features"), features);
            }
        }
        self.variables
            .iter()
            .for_each(|(name, value)| facets.add(&format!("variable {name}"), value));
        if let Some(flags) = self.nvrtc_variable() {
            facets.add(&format!("variable {NVRTC_FLAGS}"), flags);
        }
        // Entries from before this facet all gave their name pointers the same symbols, and so
        // cannot be linked together. The facet keeps them from being found.
        let has_pointers =
            self.backend == Backend::Nvcc && !self.options.program.kernels.is_empty();
        if has_pointers && self.device.flags.is_relocatable() {
            facets.add("naming of pointers", "unique");
        }
    }

    /// What `backend` needs before CUTLASS's headers.
    pub(super) fn shim(&self, backend: Backend) -> &'static str {
        match (&self.options.program.cutlass, self.backend, backend) {
            (Some(_), Backend::Nvrtc, Backend::Nvrtc) => CUTLASS_UNDER_NVRTC,
            (Some(_), Backend::Nvrtc, Backend::Nvcc) => CUTLASS_BESIDE_NVRTC,
            _ => "",
        }
    }

    /// The lines that go before the source.
    pub(super) fn preamble(&self, side: &Side, backend: Backend) -> String {
        [self.shim(backend), &side.flags.pre_include_lines()].concat()
    }

    pub(super) fn given_folders(&self, side: &'a Side) -> impl Iterator<Item = &String> {
        side.search.given.iter().map(|index| &self.roots[*index as usize])
    }

    pub(super) fn compilers_are_unchanged(&self) -> bool {
        [&self.device].into_iter().chain(&self.host).all(|side| side.compiler.is_unchanged())
    }
}

const NVRTC_FLAGS: &str = "NVRTC_APPEND_FLAGS";

/// `flags`, then `own` with what the environment adds; and the folders that it adds at the end.
fn with_variables(
    backend: Backend,
    mut flags: Flags,
    own: &Flags,
) -> Result<(Flags, Vec<PathBuf>)> {
    let flags_in = |variable| variable_flags::read(variable, backend);
    let last = if backend == Backend::Nvrtc {
        // NVRTC reads this variable itself, so only what it adds to the search matters here.
        let added = flags_in(NVRTC_FLAGS)?;
        if !added.pre_includes.is_empty() {
            fail!(
                InvalidInput,
                "{NVRTC_FLAGS} has a pre-include, which the cache cannot follow; use Program::flag"
            );
        }
        flags.append(own);
        flags.macros.extend(added.macros);
        added.folders
    } else {
        flags.host_compiler = environment::path("NVCC_CCBIN");
        flags.append(&flags_in("NVCC_PREPEND_FLAGS")?);
        flags.append(own);
        flags.append(&flags_in("NVCC_APPEND_FLAGS")?);
        ["CPATH", "CPLUS_INCLUDE_PATH"].into_iter().flat_map(environment::paths).collect()
    };
    for name in flags.pre_includes.iter_mut().filter(|name| Path::new(name).is_file()) {
        *name = absolute(Path::new(name))?;
    }
    Ok((flags, last))
}

fn processor_features() -> Result<Digest> {
    let path = Path::new("/proc/cpuinfo");
    let info = std::fs::read_to_string(path).map_err(about("reading", path))?;
    let tells = |line: &&str| {
        ["model", "flags", "Features", "CPU part"].iter().any(|it| line.starts_with(it))
    };
    Ok(Digest::of_parts(info.lines().take_while(|line| !line.is_empty()).filter(tells)))
}
