//! Linking, as a second cached step after the compiles.

use std::collections::HashMap;
use std::slice;

use gpu_core::{Arch, ErrorKind, Result, fail};

use super::bundles_only::Request;
use super::link_key::{Rule, name, request, scope, wanted};
use super::serve::Label;
use super::{Cache, Inner};
use crate::artifact::{Artifact, Origin};
use crate::compiler::{Linker, Options, Plan};
use crate::headers::Manifest;
use crate::parallel::map_in_parallel;
use crate::program::{Output, Program};
use crate::store::Code;
use crate::unit::Unit;

const MAX_PARTS: usize = 10_000;

impl Cache {
    /// Compiles the programs as relocatable code, and links them into one cubin.
    ///
    /// Each can then use the others' functions and variables, and a kernel can launch a kernel.
    ///
    /// Each program and the link are cached on their own, so after an edit only that program is
    /// compiled. The result is a hit only if all of them were. It has every program's name
    /// expressions and warnings. It blocks as [`compile`](Self::compile) does.
    ///
    /// ```
    /// use gpu_jit::{Cache, Program};
    ///
    /// # if gpu_jit::Toolkit::find().is_err() { return Ok(()); }
    /// let library = Program::new("__device__ int twice(int x) { return 2 * x; }");
    /// let caller = Program::new(
    ///     "extern __device__ int twice(int);
    ///      __global__ void apply(int* x) { *x = twice(*x); }",
    /// );
    /// let cache = Cache::builder().memory_only(true).open()?;
    /// let linked = cache.link(&[caller.kernel("apply"), library], "sm_80".parse()?)?;
    /// assert_eq!(linked.symbol("apply"), Some("_Z5applyPi"));
    /// # Ok::<(), gpu_jit::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`compile`](Self::compile). [`Compile`](ErrorKind::Compile) names a symbol that is
    /// not defined, or defined twice. [`NotFound`](ErrorKind::NotFound) if the toolkit has no
    /// nvJitLink. [`InvalidInput`](ErrorKind::InvalidInput) for no programs, one that asks for PTX,
    /// or more than one with host source.
    pub fn link(&self, programs: &[Program], arch: Arch) -> Result<Artifact> {
        self.link_on(self.0.permits.limit(), programs, arch)
    }

    /// As [`link`](Self::link), but it compiles the programs on this many threads.
    pub(crate) fn link_on(
        &self,
        threads: usize,
        programs: &[Program],
        arch: Arch,
    ) -> Result<Artifact> {
        let (cache, programs) = (&**self.0, relocatable(programs, arch)?);
        if cache.is_bundles_only {
            let request = |it| Ok(Request::new(&Options::new(it, arch)?, &Unit::of(it)?));
            let parts = programs.iter().map(request).collect::<Result<Vec<_>>>()?;
            return cache.require(&Request::of_link(&parts, arch, Rule::Always));
        }
        let linker = cache.machine.linker()?;
        let compile = |program: &Program| {
            let (options, unit) = (Options::new(program, arch)?, Unit::of(program)?);
            let plan = Plan::new(&cache.machine, &options, &unit)?;
            Ok(cache.compile_units(&plan, slice::from_ref(&unit), &|_| Ok(unit.clone()))?.remove(0))
        };
        let parts = map_in_parallel(&programs, threads, compile, |_, _| {});
        let parts = parts.into_iter().collect::<Result<_>>()?;
        Ok(cache.link_alike(&linker, vec![parts], arch, Rule::Always)?.remove(0))
    }
}

impl Inner {
    /// Links each artifact by itself, if it can be. Those that share their code, as in a batch,
    /// share the result.
    pub(super) fn link_each_if_possible(
        &self,
        mut artifacts: Vec<Artifact>,
        arch: Arch,
    ) -> Result<Vec<Artifact>> {
        let linker = match self.machine.linker() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                tracing::warn!("relocatable code is left unlinked: {error}");
                return Ok(artifacts);
            }
            linker => linker?,
        };
        let mut by_code = HashMap::<_, Vec<_>>::new();
        for (at, artifact) in artifacts.iter().enumerate() {
            by_code.entry(artifact.entry.code).or_default().push(at);
        }
        for places in by_code.into_values() {
            let links = places.iter().map(|at| vec![artifacts[*at].clone()]).collect();
            let linked = self.link_alike(&linker, links, arch, Rule::IfPossible)?;
            places.into_iter().zip(linked).for_each(|(at, it)| artifacts[at] = it);
        }
        Ok(artifacts)
    }

    /// Links each list of parts. All lists have the same code under different entries, so the
    /// linker runs at most once.
    fn link_alike(
        &self,
        linker: &Linker,
        links: Vec<Vec<Artifact>>,
        arch: Arch,
        rule: Rule,
    ) -> Result<Vec<Artifact>> {
        let scope = scope(&links[0]);
        let wanted = links.iter().map(|parts| wanted(linker, parts, arch, rule)).collect();
        let label = |at: usize| {
            let entries = || links[at].iter().map(|it| &it.entry);
            Label {
                request: request(entries().map(|it| it.request), arch, rule).digest(),
                name: name(entries().map(|it| &*it.name)),
                folders: entries().flat_map(|it| it.folders.clone()).collect(),
            }
        };
        let mut linked = self.find_or_make(scope, wanted, &label, &|_| {
            let context = || format!("linking {} for {arch}", label(0).name);
            let (code, is_sound) =
                run(linker, &links[0], arch, rule).map_err(|it| it.context(context()))?;
            Ok((code, (is_sound && scope.is_cached).then(Manifest::default)))
        })?;
        for (artifact, parts) in linked.iter_mut().zip(links) {
            if !parts.iter().all(Artifact::is_hit) {
                artifact.origin = Origin::Compiler;
            }
            artifact.parts = parts;
        }
        Ok(linked)
    }
}

/// The code, and whether it may be stored.
fn run(linker: &Linker, parts: &[Artifact], arch: Arch, rule: Rule) -> Result<(Code, bool)> {
    let parts = Vec::from_iter(parts.iter().map(|it| (&*it.entry.name, &it.resident.code)));
    let unlinked = || Ok((parts[0].1.clone(), true));
    if rule == Rule::IfPossible && !Linker::has_kernel(parts[0].1) {
        return unlinked();
    }
    match linker.link(&parts, arch) {
        Err(error) if rule == Rule::IfPossible && error.kind() == ErrorKind::Compile => {
            tracing::warn!("{} is left unlinked: {error}", parts[0].0);
            // Only an undefined reference is cached. Another failure may be temporary, as when the
            // device runtime could not be read.
            unlinked().map(|(code, _)| (code, error.to_string().contains("Undefined reference")))
        }
        result => result,
    }
}

/// The programs, each with the flag that makes it relocatable.
pub(crate) fn relocatable(programs: &[Program], arch: Arch) -> Result<Vec<Program>> {
    if !(1..=MAX_PARTS).contains(&programs.len()) {
        fail!(InvalidInput, "a link has 1 to {MAX_PARTS} programs, and not {}", programs.len());
    }
    let part = |program: &Program| match program.output {
        Output::Ptx => fail!(InvalidInput, "linking gives a cubin, and a program asks for PTX"),
        Output::Cubin if Options::new(program, arch)?.is_relocatable() => Ok(program.clone()),
        Output::Cubin => Ok(program.clone().flag("-rdc=true")),
    };
    programs.iter().map(part).collect()
}
