//! Running NVRTC on one source, and retrying after each failure that we can mend.

use std::path::Path;

use gpu_core::Result;
use tempfile::TempPath;

use super::api::{Job, Outcome};
use super::bom::Mirror;
use super::listing::Listing;
use super::prefix::Prefix;
use super::{flags, remedy, worker};
use crate::compiler::plan::Plan;
use crate::compiler::product::{Product, refusal};
use crate::compiler::scratch::{HEADERS, STANDARD, Scratch, WRAPPERS};
use crate::program::{Backend, Output};
use crate::standard;
use crate::unit::Unit;

/// The folder that we name for source that is not a file. With a bare file name, NVRTC would search
/// the working directory.
const NOWHERE: &str = "/dev/null";
const SHIM: &str = "gpu_jit_shim.h";

pub(super) struct Run<'a> {
    pub plan: &'a Plan<'a>,
    pub unit: &'a Unit,
    pub worker: Option<&'a Path>,
    /// Our standard headers are added from the start, on the guess that the source needs them.
    pub guesses: bool,
}

/// The temporary files that we write for NVRTC to read. If the disk is full, a compile goes on
/// without those that it can spare.
#[derive(Default)]
pub(super) struct Files {
    scratch: Option<Scratch>,
    /// The plan's shim was written as a header. As lines of the source it would end the prefix that
    /// a precompiled header can cover.
    has_shim: bool,
    has_standard: bool,
    /// The standard headers were added on a guess, so they count as used only if one is read.
    is_guess: bool,
    pub mirror: Mirror,
}

impl Files {
    pub fn new(run: &Run<'_>, prefix: Option<&Prefix>) -> Result<Self> {
        let (headers, shim) = (&run.plan.options.headers, run.plan.shim(Backend::Nvrtc));
        let scratch = if headers.is_empty() { Scratch::new().ok() } else { Some(Scratch::new()?) };
        scratch.iter().try_for_each(|it| it.write_headers(headers))?;
        let writes_shim = |it: &Scratch| it.write(SHIM, shim.as_bytes()).is_ok();
        let has_shim = !shim.is_empty() && scratch.as_ref().is_some_and(writes_shim);
        let mut files = Self { scratch, has_shim, ..Self::default() };
        // A compile that is sure to fail for lack of a standard header need not be tried.
        if prefix.is_some_and(|it| it.lacks_standard_header(run.plan)) {
            files.add_standard_headers()?;
        } else if run.guesses {
            files.is_guess = files.add_standard_headers().is_ok();
        }
        Ok(files)
    }

    fn add_standard_headers(&mut self) -> Result<()> {
        let scratch = self.scratch.take().map_or_else(Scratch::new, Ok)?;
        let scratch = self.scratch.insert(scratch);
        for (name, text) in standard::headers() {
            scratch.write(&format!("{STANDARD}/{name}"), text.as_bytes())?;
        }
        for (name, text) in standard::WRAPPERS {
            scratch.write(&format!("{WRAPPERS}/{name}"), text.as_bytes())?;
        }
        self.has_standard = true;
        Ok(())
    }

    /// Whether the files are all still there, for another compile. If something had deleted an
    /// in-memory header, NVRTC might find another header of that name.
    pub fn are_whole(&self, plan: &Plan<'_>) -> bool {
        let has = |it: &Scratch, name| it.join(&format!("{HEADERS}/{name}")).is_file();
        let mut names = plan.options.headers.iter().map(|(name, _)| name);
        self.scratch.as_ref().is_some_and(|it| names.all(|name| has(it, name)))
            && self.mirror.catch_up()
    }

    /// A path for NVRTC to write to, which is removed when it is dropped.
    pub fn temporary(&self, name: &str) -> Option<TempPath> {
        let file = tempfile::Builder::new().prefix(name).tempfile_in(&self.scratch.as_ref()?.path);
        Some(file.ok()?.into_temp_path())
    }
}

/// One call of NVRTC.
pub(super) struct Attempt {
    pub outcome: Outcome,
    /// `None` if it was not asked for, or is not whole.
    pub listing: Option<Listing>,
    may_have_read_standard: bool,
}

impl Attempt {
    /// `None` if the source was refused.
    pub fn product(self, files: &Files, read_before: Option<Vec<String>>) -> Option<Product> {
        let Self { outcome, listing, may_have_read_standard } = self;
        let Outcome { binary, symbols, log, is_outdated } = outcome;
        Some(Product {
            binary: binary?,
            symbols,
            log,
            branches: listing.as_ref().map(|it| it.branches),
            names_main_file: listing.as_ref().is_none_or(|it| it.names_main_file),
            read: read_before.zip(listing).map(|(before, it)| [before, it.headers].concat()),
            has_standard_headers: files.has_standard && (!files.is_guess || may_have_read_standard),
            used_precompiled_header: false,
            is_outdated,
        })
    }
}

impl Run<'_> {
    pub fn compile(
        &self,
        files: &mut Files,
        source: &[u8],
        expressions: &[String],
        extra: &[String],
    ) -> Result<Product> {
        let mut lists = self.plan.is_cached();
        // If a first attempt fails for lack of a standard header, the files that it read are why
        // ours were added, so they belong in the manifest too.
        let mut read_before = Some(Vec::new());
        loop {
            let attempt = self.attempt(files, source, expressions, extra, lists)?;
            let log = attempt.outcome.log.clone();
            if attempt.outcome.binary.is_some() {
                return attempt.product(files, read_before).ok_or_else(|| refusal(log, None));
            }
            if !files.has_standard && remedy::missing_header(&log).is_some_and(standard::has) {
                files.add_standard_headers()?;
                read_before = attempt.listing.map(|it| it.headers);
            } else if lists && ["listing", "--list", "-Xcudafe"].iter().any(|it| log.contains(it)) {
                // As on a full disk, or with an NVRTC that lacks the option.
                lists = false;
            } else if !files.mirror.strip_marks(&log)? {
                let remedy = remedy::for_log(&log);
                return Err(refusal(log, remedy));
            }
        }
    }

    pub fn attempt(
        &self,
        files: &Files,
        source: &[u8],
        expressions: &[String],
        extra: &[String],
        lists: bool,
    ) -> Result<Attempt> {
        let (plan, mirror) = (self.plan, &files.mirror);
        // The front end's listing names the headers read. So does the documented time trace, but that
        // triples the time and memory of a large kernel. With no listing, all possible headers count.
        let listing = lists.then(|| files.temporary("listing")).flatten();
        let mut options = self.options(files);
        options.extend(listing.iter().map(|it| format!("-Xcudafe=--list={}", it.display())));
        options.extend_from_slice(extra);
        let shim = if files.has_shim { "" } else { plan.shim(Backend::Nvrtc) };
        let job = Job {
            libraries: plan.device.compiler.tools.clone(),
            build: plan.device.compiler.digest,
            name: match &self.unit.file {
                Some((folder, name)) => format!("{}{folder}/{name}", mirror.prefix()),
                None => format!("{NOWHERE}/{}", self.unit.file_name()),
            },
            source: mirror.redirect(&after(shim, source)),
            expressions: expressions.into(),
            options,
            wants_ptx: plan.options.program.output == Output::Ptx,
        };
        let delegated = self.worker.and_then(|it| worker::run(it, &job));
        let mut outcome = delegated.map_or_else(|| job.run(), Ok)?;
        outcome.log = mirror.reflect(&outcome.log).replace(&format!("{NOWHERE}/"), "");
        let mut listing = listing.and_then(|it| Listing::read(&it));
        let mut may_have_read_standard = true;
        if let Some(scratch) = &files.scratch {
            outcome.log = scratch.tidy(&outcome.log);
            for Listing { headers, .. } in listing.iter_mut() {
                let standard = scratch.join(STANDARD);
                may_have_read_standard =
                    headers.iter().any(|it| Path::new(it).starts_with(&standard));
                *headers =
                    headers.iter().filter_map(|it| scratch.outside(&mirror.reflect(it))).collect();
            }
        }
        Ok(Attempt { outcome, listing, may_have_read_standard })
    }

    pub fn options(&self, files: &Files) -> Vec<String> {
        let (plan, given) = (self.plan, &self.plan.device.flags);
        let kind = if plan.options.program.output == Output::Ptx { "compute" } else { "sm" };
        let arch = plan.options.arch.to_string().replace("sm", kind);
        let ours = |is_there: bool, flag: &str, name: &str| {
            let scratch = files.scratch.as_ref().filter(|_| is_there);
            scratch.map(|it| format!("{flag}{}/{name}", it.path))
        };
        let folders = plan.given_folders(&plan.device);
        [format!("-arch={arch}"), "-default-device".into()]
            .into_iter()
            .chain(given.standard().is_none().then(|| "-std=c++17".into()))
            .chain(ours(!plan.options.headers.is_empty(), "-I", HEADERS))
            .chain(ours(files.has_standard, "-I", WRAPPERS))
            .chain(folders.map(|it| format!("-I{}{it}", files.mirror.prefix())))
            .chain(ours(files.has_standard, "-I", STANDARD))
            .chain(ours(files.has_shim, "--pre-include=", SHIM))
            .chain(given.macros.iter().cloned())
            .chain(flags::translate(&given.rest))
            .collect()
    }
}

/// `source` after `lines`, with its own numbering.
pub(super) fn after(lines: &str, source: &[u8]) -> Vec<u8> {
    let renumbering = if lines.is_empty() { "" } else { "#line 1\n" };
    [lines.as_bytes(), renumbering.as_bytes(), source].concat()
}
