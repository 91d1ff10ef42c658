//! Guessing that a compile will lack a standard header, before NVRTC has parsed its way there.
//!
//! No condition is evaluated, so it is only a guess. A compile that was given our headers on a guess
//! counts only if no `__has_include` can have noticed them.

use std::borrow::Cow;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::prefix::Prefix;
use super::run::after;
use crate::compiler::plan::Plan;
use crate::headers::{Directive, HeaderName, directives};
use crate::standard;
use crate::unit::{self, Unit};

/// A wrong "no" costs only time, so the search need not be whole.
const MAX_HEADERS: usize = 256;

/// Whether the source or one of the user's headers seems to include one of our standard headers. It
/// is false if the prefix surely does, since then no guess is needed.
pub(in crate::compiler) fn may_lack_standard_header(plan: &Plan<'_>, unit: &Unit) -> bool {
    let source = after(&plan.device.flags.pre_include_lines(), &unit.source);
    if Prefix::of(&source).is_some_and(|it| it.lacks_standard_header(plan)) {
        return false;
    }
    let flags = &plan.device.flags;
    let own_folder = unit.file.as_ref().map(|(folder, _)| PathBuf::from(folder));
    let (mut texts, mut seen) = (vec![(Cow::from(source), own_folder)], HashSet::new());
    while let Some((text, folder)) = texts.pop() {
        let Some(names) = includes(&text) else { return false };
        for HeaderName { path: name, is_quoted } in names {
            let given = flags.folders.iter().chain(&flags.system_folders);
            let folders = folder.iter().filter(|_| is_quoted).chain(given);
            let mut paths = folders.map(|it| it.join(&name)).chain(absolute(&name));
            if let Some((_, text)) = plan.options.headers.iter().find(|(it, _)| *it == name) {
                texts.extend(seen.insert(PathBuf::from(name)).then(|| (text.into(), None)));
            } else if let Some(path) = paths.find(|it| it.is_file()) {
                if seen.len() < MAX_HEADERS && seen.insert(path.clone()) {
                    let text = unit::read(&path).unwrap_or_default();
                    texts.push((text.into(), path.parent().map(Path::to_owned)));
                }
            } else if standard::has(&name) {
                return true;
            }
        }
    }
    false
}

fn absolute(name: &str) -> Option<PathBuf> {
    name.starts_with('/').then(|| name.into())
}

/// `None` if a guess would be in vain, since the text asks about one of ours or cannot be cached.
fn includes(text: &[u8]) -> Option<Vec<HeaderName>> {
    let mut names = Vec::new();
    for directive in directives(text) {
        match directive {
            Directive::Include { operand, .. } => names.extend(HeaderName::parse(&operand)),
            Directive::Condition(condition) => {
                let operands = condition.split('(').map(str::trim_start);
                if operands.filter_map(HeaderName::parse).any(|it| standard::has(&it.path)) {
                    return None;
                }
            }
            Directive::Clock(_) => return None,
            Directive::Define(_) | Directive::Line => {}
        }
    }
    Some(names)
}
