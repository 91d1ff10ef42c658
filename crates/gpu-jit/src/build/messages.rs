//! Showing each message of the compilers once, though it may come for every file and architecture.

use std::collections::HashSet;

use gpu_core::{Result, fail};

use crate::artifact::Artifact;
use crate::compiler::{CompileError, diagnostics};

#[derive(Default)]
struct Shown(HashSet<String>);

impl Shown {
    /// The log without what was said already. `None` if no new message is left.
    fn news(&mut self, log: &str) -> Option<String> {
        let all = diagnostics(log);
        let is_placed = all.iter().any(|it| it.headline.is_some());
        // A log with no source position is a summary or ptxas's report, and belongs to this module.
        let mut has_news = (!is_placed || log.contains("ptxas ")) && self.0.insert(log.into());
        let mut text = String::new();
        for diagnostic in all {
            if diagnostic.headline.is_none_or(|it| self.0.insert(it.into())) {
                has_news |= diagnostic.headline.is_some();
                text += diagnostic.text;
            }
        }
        has_news.then_some(text)
    }
}

pub(super) fn show_warnings(artifacts: &[Artifact]) {
    let mut shown = Shown::default();
    for log in artifacts.iter().filter_map(|it| shown.news(it.log())) {
        let lines = log.lines().filter(|line| !line.trim().is_empty());
        lines.for_each(|line| println!("cargo::warning={line}"));
    }
}

/// Prints the compilers' refusals, if there are any.
pub(super) fn all_or_report(results: Vec<Result<Artifact>>) -> Result<Vec<Artifact>> {
    let (total, mut shown) = (results.len(), Shown::default());
    let (mut artifacts, mut failed) = (Vec::new(), Vec::new());
    for result in results {
        let error = match result {
            Ok(artifact) => {
                artifacts.push(artifact);
                continue;
            }
            Err(error) => error,
        };
        let Some(refusal) = error.details::<CompileError>() else { return Err(error) };
        if let Some(news) = shown.news(refusal.log()) {
            let message = error.to_string();
            let context = message.strip_suffix(&refusal.to_string()).unwrap_or_default();
            eprintln!("error: {context}{}\n", refusal.with_log(news));
            failed.push(message.split(": ").next().unwrap_or_default().to_owned());
        }
    }
    if let count @ 1.. = total - artifacts.len() {
        fail!(Compile, "{count} of {total} modules failed, in {}", failed.join(", and "));
    }
    Ok(artifacts)
}
