//! The NVRTC back end.

mod api;
mod bom;
mod flags;
mod foresight;
mod listing;
mod precompiled;
mod prefix;
mod remedy;
mod run;
pub(crate) mod worker;

use std::path::Path;

use gpu_core::Result;

use super::plan::Plan;
use super::product::Product;
use crate::program::Backend;
use crate::unit::Unit;
pub(super) use foresight::may_lack_standard_header;
pub(crate) use precompiled::PrecompiledHeaders;
use prefix::Prefix;
use run::{Files, Run, after};

/// False only if the source surely reads no header. A backslash could split one of those words.
pub(super) fn may_include(plan: &Plan<'_>, unit: &Unit) -> bool {
    let flags = &plan.device.flags;
    let implied = flags.macro_lines() + &plan.preamble(&plan.device, Backend::Nvrtc);
    let is_used = |word: &&str| {
        [implied.as_bytes(), &unit.source]
            .iter()
            .any(|text| memchr::memmem::find(text, word.as_bytes()).is_some())
    };
    ["include", "import", "embed", "\\"].iter().any(is_used)
}

pub(super) fn compile(
    plan: &Plan<'_>,
    unit: &Unit,
    worker: Option<&Path>,
    precompiled: Option<&PrecompiledHeaders>,
    guesses: bool,
) -> Result<Product> {
    let run = Run { plan, unit, worker, guesses };
    let source = after(&plan.device.flags.pre_include_lines(), &unit.source);
    let expressions = &plan.options.program.kernels;
    if !may_include(plan, unit) {
        return run.compile(&mut Files::default(), &source, expressions, &[]);
    }
    let prefix = Prefix::of(&source);
    // A precompiled header works only in the process that made it.
    let precompiled = precompiled.filter(|_| worker.is_none() && plan.is_cached());
    let prefix_use =
        precompiled.zip(prefix.as_ref()).map(|(all, prefix)| all.for_prefix(&run, prefix));
    if let Some(product) = prefix_use.as_ref().and_then(|it| it.compile(&source)) {
        return Ok(product);
    }
    let product =
        run.compile(&mut Files::new(&run, prefix.as_ref())?, &source, expressions, &[])?;
    prefix_use.inspect(|it| it.weigh(&product));
    Ok(product)
}
