//! A program's options as they were given, checked.

use std::path::{Path, PathBuf};

use gpu_core::{Arch, Result, fail};

use super::flags::Flags;
use crate::digest::Digest;
use crate::program::{Output, Program, Source};
use crate::store::Facets;
use crate::unit::{self, Unit};

/// A program's checked options: all that can be known about its compile with no toolkit.
pub(crate) struct Options<'a> {
    pub program: &'a Program,
    pub arch: Arch,
    pub headers: Vec<(String, Vec<u8>)>,
    pub(super) flags: Flags,
    pub(super) host_flags: Flags,
}

impl<'a> Options<'a> {
    pub fn new(program: &'a Program, arch: Arch) -> Result<Self> {
        if let Some(name) =
            program.kernels.iter().find(|it| it.trim().is_empty() || it.contains(char::is_control))
        {
            fail!(InvalidInput, "{name:?} is not a name expression such as scale<float>");
        }
        let mut flags = Flags::parse(&program.flags)?;
        flags.folders.splice(..0, program.include_dirs.iter().cloned());
        Ok(Self {
            program,
            arch,
            headers: unit::headers(program)?,
            flags,
            host_flags: Flags::parse(&program.host_flags)?,
        })
    }

    /// What was asked for. A bundle is searched by this alone where there is no compiler.
    pub fn facets(&self, unit: &Unit) -> Facets {
        let mut facets = Facets::default();
        let output = if self.program.output == Output::Ptx { "PTX" } else { "cubin" };
        facets.add_digest("source", Digest::of(&unit.source));
        facets.add("architecture", self.arch);
        facets.add("output", output);
        facets.add("flags", self.flags.describe());
        let mut kernels: Vec<_> = self.program.kernels.iter().map(String::as_str).collect();
        kernels.sort_unstable();
        kernels.dedup();
        facets.add("name expressions", serde_json::Value::from(kernels));
        for (name, text) in &self.headers {
            facets.add_digest(&format!("in-memory header {name}"), Digest::of(text));
        }
        if let Some(source) = &unit.host_source {
            facets.add_digest("host source", Digest::of(source));
            facets.add("host flags", self.host_flags.describe());
            facets.add("host processor", std::env::consts::ARCH);
        }
        if self.program.cutlass.is_some() {
            facets.add("preset", "CUTLASS");
        }
        if unit.is_independent {
            facets.add("batch", "independent");
        }
        facets
    }

    /// Whether it asks for a cubin that has yet to be linked.
    pub fn is_relocatable(&self) -> bool {
        self.flags.is_relocatable() && self.program.output == Output::Cubin
    }

    pub fn source_file(&self) -> Option<&Path> {
        match &self.program.source {
            Source::File(path) => Some(path),
            Source::Text(_) => None,
        }
    }

    /// The include folders, and that of the source file, as they were given.
    pub fn given_folders(&self) -> Vec<String> {
        let own = self.source_file().and_then(Path::parent);
        let folders =
            self.flags.folders.iter().chain(&self.flags.system_folders).map(PathBuf::as_path);
        folders.chain(own).map(|folder| folder.to_string_lossy().into_owned()).collect()
    }
}
