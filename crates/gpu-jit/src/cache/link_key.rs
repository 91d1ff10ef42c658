//! What a link is looked up by.
//!
//! A link's key names the linker and the code of each part, so its manifest is empty: the parts are
//! looked up first, and their headers checked then.

use gpu_core::Arch;

use super::serve::{Scope, Wanted};
use crate::artifact::Artifact;
use crate::compiler::Linker;
use crate::digest::Digest;
use crate::store::{Entry, Facets};

/// Raise this when a change to how we call the linker can change the output.
const RECIPE: &str = "1";
const PARTS: &str = "parts";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rule {
    Always,
    /// A lone part stays as it is if it has no kernel, or a symbol that does not resolve.
    IfPossible,
}

/// The facets of a link that need no toolkit, made from the parts' requests.
pub(super) fn request(parts: impl Iterator<Item = Digest>, arch: Arch, rule: Rule) -> Facets {
    let mut facets = Facets::default();
    facets.add_digest("source", Digest::of_parts(parts));
    facets.add("architecture", arch);
    facets.add("output", if rule == Rule::Always { "linked" } else { "linked if possible" });
    facets
}

pub(super) fn wanted(linker: &Linker, parts: &[Artifact], arch: Arch, rule: Rule) -> Wanted {
    let entries = || parts.iter().map(|it| &it.entry);
    let mut facets = request(entries().map(|it| it.request), arch, rule);
    facets.add("gpu-jit's recipe", RECIPE);
    facets.add("back end", parts[0].entry.facets.get("back end").unwrap_or_default());
    facets.add_digest("linker", linker.digest());
    facets.add_digests(PARTS, entries().map(|it| as_part(it)));
    Wanted::new(facets)
}

/// What a link's key calls this entry.
pub(super) fn as_part(entry: &Entry) -> Digest {
    Digest::of_parts([entry.key, entry.code])
}

/// What it was linked from, each as [`as_part`] gives it, in hexadecimal.
pub(super) fn parts_of(entry: &Entry) -> impl Iterator<Item = &str> {
    entry.facets.digests(PARTS)
}

pub(super) fn scope(parts: &[Artifact]) -> Scope<'static> {
    Scope {
        roots: &[],
        named: &[],
        has_host_library: parts.iter().any(|it| it.resident.code.host_library.is_some()),
        is_cached: parts.iter().all(|it| it.entry.manifest.is_some()),
    }
}

/// What logs and listings call it.
pub(super) fn name<'a>(parts: impl ExactSizeIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 4;
    let more = if parts.len() > SHOWN { "+…" } else { "" };
    Vec::from_iter(parts.take(SHOWN)).join("+") + more
}
