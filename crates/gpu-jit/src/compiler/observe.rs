//! Working out what a finished compile depended on, and whether that can be believed.

use std::fs;

use gpu_core::{Error, Result, fail};
use rustix::fs::{Mode, OFlags};

use super::named;
use super::plan::Plan;
use super::product::Product;
use crate::headers::{CompilerRun, Observed, Observer, Watch};
use crate::program::Backend;
use crate::standard;
use crate::unit::Unit;

/// More than NVRTC has open at once.
const SPARE_DESCRIPTORS: usize = 16;

pub(super) fn observe(
    plan: &Plan<'_>,
    unit: &Unit,
    watch: &Watch,
    device: &Product,
    host: Option<&Product>,
) -> Result<Observed> {
    if device.is_outdated || !plan.compilers_are_unchanged() {
        fail!(Unsupported, "the compiler was replaced while it was in use");
    }
    plan.named.iter().try_for_each(|path| named::check_is_whole(path))?;
    let mut observer = Observer::new(&plan.roots, watch);
    let device_side = (&plan.device, &unit.source, plan.own_folder, device, plan.backend);
    let host_side = (plan.host.as_ref().zip(unit.host_source.as_ref()).zip(host))
        .map(|((side, source), product)| (side, source, None, product, Backend::Nvcc));
    for (side, source, folder, product, backend) in [device_side].into_iter().chain(host_side) {
        let mut implied = side.flags.macro_lines() + &plan.preamble(side, backend);
        if backend == Backend::Nvcc {
            implied += "#include <stdc-predef.h>\n#include <cuda_runtime.h>\n";
        }
        let ours = product.has_standard_headers.then(standard::headers).into_iter().flatten();
        let ours = Vec::from_iter(ours.map(|(name, text)| (name, text.into_bytes())));
        let in_memory = || plan.options.headers.iter().chain(&ours);
        let headers = in_memory().map(|(_, text)| (&text[..], None));
        observer.retrace(&CompilerRun {
            search: &side.search,
            texts: headers.chain([(implied.as_bytes(), folder), (source, folder)]).collect(),
            in_memory: in_memory().map(|(name, _)| name.as_str()).collect(),
            reported: product.read.as_deref(),
            named_sources: (side.flags.inputs.iter().map(String::as_str))
                .filter(|it| named::is_source(it))
                .collect(),
            named: &plan.named,
        })?;
    }
    let mut observed = observer.finish()?;
    if plan.backend == Backend::Nvrtc && observed.manifest.unread_files(&plan.roots).count() > 0 {
        check_spare_descriptors()?;
    }
    if device.has_standard_headers {
        observed.manifest.pin_standard_headers();
    }
    Ok(observed)
}

/// NVRTC takes a file that it fails to open for one that is absent, and says nothing.
fn check_spare_descriptors() -> Result<()> {
    let open = |_| rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let spare = (0..SPARE_DESCRIPTORS).map(open).collect::<Result<Vec<_>, _>>();
    let failure =
        |it| Error::from(std::io::Error::from(it)).context("headers may have been missed");
    spare.map(drop).map_err(failure)
}

/// Whether NVRTC looked for a file of the user's that is there, and did not read it. That is also
/// what a passing failure to open the file looks like.
pub(super) fn may_have_missed_a_file(plan: &Plan<'_>, observed: &Observed) -> bool {
    // Programs often name the toolkit's folder themselves, by another path.
    let is_toolkits = |path: &str| {
        let mut folders = plan.toolkit.includes.iter().flat_map(fs::canonicalize);
        fs::canonicalize(path).is_ok_and(|path| folders.any(|it| path.starts_with(it)))
    };
    plan.backend == Backend::Nvrtc
        && observed.manifest.unread_files(&plan.roots).any(|path| !is_toolkits(&path))
}
