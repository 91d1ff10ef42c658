//! Running NVRTC, nvcc and nvJitLink.

mod demangle;
mod diagnostics;
mod flags;
mod identities;
mod identity;
mod library;
mod linker;
mod machine;
mod named;
mod nvcc;
mod nvcc_tools;
mod nvrtc;
mod observe;
mod options;
mod permits;
mod plan;
mod product;
mod scratch;
mod variable_flags;

use std::path::Path;

use gpu_core::{Error, Result};

use crate::digest::Digest;
use crate::headers::{Manifest, Observed, Watch};
use crate::parallel::join;
use crate::program::Backend;
use crate::store::Code;
use crate::unit::Unit;
#[cfg(feature = "build")]
pub(crate) use diagnostics::diagnostics;
pub(crate) use linker::Linker;
pub(crate) use machine::Machine;
#[cfg(feature = "build")]
pub(crate) use nvcc_tools::KEYED;
pub(crate) use nvrtc::PrecompiledHeaders;
#[cfg(feature = "cli")]
pub(crate) use nvrtc::worker;
use observe::{may_have_missed_a_file, observe};
pub(crate) use options::Options;
pub(crate) use permits::Permits;
pub(crate) use plan::Plan;
pub use product::CompileError;

/// One run of the compilers.
struct Built {
    code: Code,
    /// `None` if the code must not be used again.
    observed: Option<Observed>,
    branches: Option<Digest>,
    used_precompiled_header: bool,
}

/// Compiles `unit`. The manifest is `None` if the code must not be used again.
pub(crate) fn build(
    plan: &Plan<'_>,
    unit: &Unit,
    worker: Option<&Path>,
    precompiled: &PrecompiledHeaders,
) -> Result<(Code, Option<Manifest>)> {
    let in_context =
        |error: Error| error.context(format!("compiling {} for {}", unit.name, plan.options.arch));
    // Guess that our standard headers are needed only if the manifest can check that guess, and
    // only without host source, which a wrong guess would build twice.
    let mut guesses = plan.backend == Backend::Nvrtc
        && plan.is_cached()
        && plan.host.is_none()
        && nvrtc::may_include(plan, unit)
        && nvrtc::may_lack_standard_header(plan, unit);
    let mut once = |may_precompile: bool| {
        let run = |guesses| {
            build_once(plan, unit, worker, may_precompile.then_some(precompiled), guesses)
        };
        // Our headers cannot change a program that compiles without them, unless it asks about one
        // with `__has_include`.
        let is_exact =
            |it: &Built| it.observed.as_ref().is_some_and(|it| !it.probes_standard_header);
        let guessed = guesses.then(|| run(true).ok().filter(is_exact)).flatten();
        guesses = guessed.is_some();
        guessed.map_or_else(|| run(false), Ok).map_err(in_context)
    };
    if let Some(reason) = &plan.untracked {
        tracing::warn!("{} is not cached: {reason}", unit.name);
    }
    let mut built = once(true)?;
    let is_in_doubt = |it: &mut Observed| it.is_doubtful || may_have_missed_a_file(plan, it);
    // Now that the headers are known, a second compile shows whether they hold still.
    if let Some(first) = built.observed.take_if(is_in_doubt) {
        // The branches in a precompiled header are not listed, so both have to use one or neither.
        let second = once(built.used_precompiled_header)?;
        let branches = std::mem::replace(&mut built, second).branches;
        let differs = |it: &mut Observed| {
            it.is_doubtful && (it.manifest != first.manifest || it.times != first.times)
                || may_have_missed_a_file(plan, it) && built.branches != branches
        };
        if built.observed.take_if(differs).is_some() {
            tracing::warn!("{} is not cached: its headers keep changing", unit.name);
        }
    }
    let (code, mut manifest) = (built.code, built.observed.map(|it| it.manifest));
    if let Some(manifest) = &mut manifest {
        manifest.pin(&plan.roots, &[&code.image, code.host_library.as_deref().unwrap_or_default()]);
    }
    Ok((code, manifest))
}

fn build_once(
    plan: &Plan<'_>,
    unit: &Unit,
    worker: Option<&Path>,
    precompiled: Option<&PrecompiledHeaders>,
    guesses: bool,
) -> Result<Built> {
    let may_read = plan.backend == Backend::Nvcc
        || plan.host.is_some()
        || !plan.named.is_empty()
        || nvrtc::may_include(plan, unit);
    let watched = if may_read { &plan.roots[..] } else { &[] };
    let watch = plan.is_cached().then(|| Watch::start(watched));
    let (device, host) = std::thread::scope(|scope| {
        let spawn = |source| {
            std::thread::Builder::new()
                .spawn_scoped(scope, move || nvcc::build_host(plan, unit, source))
        };
        let host = unit.host_source.as_deref().map(spawn).transpose()?;
        let device = match plan.backend {
            Backend::Nvrtc => nvrtc::compile(plan, unit, worker, precompiled, guesses),
            Backend::Nvcc => nvcc::compile(plan, unit),
        };
        let host = host.map(join).transpose().map_err(|error| error.context("in the host source"));
        Ok::<_, Error>((device?, host?))
    })?;
    let observed = watch.and_then(|watch| {
        let observed = observe(plan, unit, &watch, &device, host.as_ref());
        // If this was a guess, the compile that follows gives the warning.
        if let (Err(reason), false) = (&observed, guesses) {
            tracing::warn!("{} is not cached: {reason}", unit.name);
        }
        observed.ok()
    });
    let log = device.log + host.as_ref().map_or("", |host| &host.log);
    let code = Code {
        image: device.binary,
        host_library: host.map(|host| host.binary),
        symbols: plan.options.program.kernels.iter().cloned().zip(device.symbols).collect(),
        log,
    };
    Ok(Built {
        code,
        observed,
        branches: device.branches,
        used_precompiled_header: device.used_precompiled_header,
    })
}
