//! Precompiled headers, for programs that start with the same heavy includes.
//!
//! One is made from those includes alone, when a second program with them and the same options
//! misses. NVRTC notices no edit to a header that is in one, and leaves those headers out of its
//! listing. So each has a manifest of its own, which is checked before every use, and a list of what
//! it read, which joins the listing. Whatever could differ from a compile without it, such as a
//! warning or a failure, is left to such a compile.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use gpu_core::internal::support::lock;
use gpu_core::{Error, Result, fail};
use rustix::process::{Resource, getrlimit};

use super::api;
use super::prefix::Prefix;
use super::run::{Files, Run};
use crate::compiler::observe::{may_have_missed_a_file, observe};
use crate::compiler::product::Product;
use crate::digest::Digest;
use crate::headers::{Manifest, Stamps, Watch};
use crate::unit::Unit;

/// The most that a cache's precompiled headers take together. CUB's is 170 MB, and CuTe's 270.
const MAX_BYTES: u64 = 1 << 30;
const MAX_HEADERS: usize = 8;
const MAX_PREFIXES: usize = 1024;
/// Less than this is parsed in a few hundredths of a second.
const LEAST_HEADER_BYTES: u64 = 512 << 10;
/// Templates that are instantiated early could come out in another order.
const NO_INSTANCES: &str = "--instantiate-templates-in-pch=false";

#[derive(Default)]
pub(crate) struct PrecompiledHeaders(Mutex<Table>);

#[derive(Default)]
struct Table {
    prefixes: HashMap<Digest, Arc<Mutex<Demand>>>,
    /// The most recently used last.
    ready: Vec<(Digest, Arc<Header>)>,
    /// How many headers were made and have not been used again. Making the next takes that many
    /// more programs, so a sweep with two kernels for each `-D` makes one header, and not one for
    /// each.
    unpaid: usize,
}

/// What is known of one prefix under one set of options. It is locked while the header is made.
#[derive(Default)]
struct Demand {
    /// The different programs that have missed with it.
    programs: usize,
    last_program: Option<Digest>,
    /// How many extra programs must miss before the next try, after a header could not be made or
    /// used.
    reluctance: usize,
}

struct Header {
    /// It has no name, so that it goes with the process.
    file: File,
    bytes: u64,
    /// Their paths are among the options, which NVRTC wants the same in each use.
    files: Files,
    read: Vec<String>,
    has_standard_headers: bool,
    manifest: Manifest,
    stamps: Mutex<Stamps>,
}

/// One program's use of the precompiled header for its prefix.
pub(super) struct PrefixUse<'a> {
    table: &'a Mutex<Table>,
    run: &'a Run<'a>,
    prefix: &'a Prefix,
    key: Digest,
    demand: Arc<Mutex<Demand>>,
}

impl PrecompiledHeaders {
    pub(super) fn for_prefix<'a>(&'a self, run: &'a Run<'a>, prefix: &'a Prefix) -> PrefixUse<'a> {
        let plan = run.plan;
        let folder = run.unit.file.as_ref().map_or("", |(folder, _)| folder);
        let variable = plan.nvrtc_variable().unwrap_or_default();
        let headers = plan.options.headers.iter().flat_map(|(name, text)| [name.as_bytes(), text]);
        let key = Digest::of_parts([
            plan.device.compiler.digest,
            Digest::of_parts(&plan.device.compiler.tools),
            Digest::of_parts(run.options(&Files::default())),
            Digest::of_parts(headers),
            Digest::of_parts(&plan.named),
            Digest::of(&[run.guesses.into()]),
            Digest::of_parts([&prefix.text, folder, &variable, plan.shim(plan.backend)]),
        ]);
        let mut table = lock(&self.0);
        if table.prefixes.len() >= MAX_PREFIXES {
            table.prefixes.retain(|_, demand| Arc::strong_count(demand) > 1);
        }
        let demand = table.prefixes.entry(key).or_default().clone();
        PrefixUse { table: &self.0, run, prefix, key, demand }
    }
}

impl PrefixUse<'_> {
    /// Compiles `source` with the header, if there is one or it is time to make one.
    pub fn compile(&self, source: &[u8]) -> Option<Product> {
        let header = self.header()?;
        let path = format!("/proc/self/fd/{}", header.file.as_raw_fd());
        let extra = [format!("--use-pch={path}"), NO_INSTANCES.into()];
        let expressions = &self.run.plan.options.program.kernels;
        let attempt = self.run.attempt(&header.files, source, expressions, &extra, true);
        let mut attempt = attempt.ok()?;
        let notice = format!(": using precompiled header file \"{path}\"\n");
        let Some((before, after)) = attempt.outcome.log.split_once(&notice) else {
            // As when other code in this process has resized NVRTC's heap.
            self.give_up(&mut lock(&self.demand), attempt.outcome.log.trim());
            return None;
        };
        let start = before.rfind('\n').map_or(0, |end| end + 1);
        attempt.outcome.log = [&before[..start], after].concat();
        // That warning gives a line's number in the prefix, which has lost its blank lines.
        let is_exact = !attempt.outcome.log.contains("redefinition of macro");
        let product = attempt.product(&header.files, Some(header.read.clone()));
        let product = product.filter(|it| is_exact && it.read.is_some())?;
        tracing::debug!("{} used a precompiled header", self.run.unit.name);
        let has_standard_headers = product.has_standard_headers || header.has_standard_headers;
        Some(Product { used_precompiled_header: true, has_standard_headers, ..product })
    }

    /// After a compile with no precompiled header, resets the demand if the headers were too small
    /// to be worth precompiling.
    pub fn weigh(&self, product: &Product) {
        let mut bytes = 0;
        let is_heavy = product.read.iter().flatten().any(|path| {
            bytes += fs::metadata(path).map_or(0, |it| it.len());
            bytes >= LEAST_HEADER_BYTES
        });
        // If it is locked, the header is being made already.
        if !is_heavy && let Ok(mut demand) = self.demand.try_lock() {
            demand.programs = 0;
        }
    }

    /// The precompiled header, which is made now if enough programs have asked. It blocks while
    /// another thread makes it, which loses nothing, since NVRTC's threads parse one at a time.
    fn header(&self) -> Option<Arc<Header>> {
        let Run { plan, unit, .. } = self.run;
        let kernels = plan.options.program.kernels.iter().map(String::as_bytes);
        let program = Digest::of_parts(kernels.chain([&unit.source[..]]));
        let mut demand = lock(&self.demand);
        let is_new = demand.last_program.replace(program) != Some(program);
        demand.programs += usize::from(is_new);
        let known = lock(self.table).find(self.key);
        if let Some(header) = known {
            let holds = header.holds(self.run);
            let mut table = lock(self.table);
            if holds {
                table.unpaid = table.unpaid.saturating_sub(is_new.into());
                return Some(header);
            }
            table.ready.retain(|(key, _)| *key != self.key);
            demand.programs = 1;
        }
        if demand.programs < 2 + demand.reluctance + lock(self.table).unpaid {
            return None;
        }
        let made = Header::make(self.run, self.prefix);
        let header = Arc::new(made.inspect_err(|it| self.give_up(&mut demand, it)).ok()?);
        tracing::debug!("precompiled the includes of {}: {} bytes", unit.name, header.bytes);
        lock(self.table).add(self.key, header.clone());
        Some(header)
    }

    fn give_up(&self, demand: &mut Demand, reason: impl std::fmt::Display) {
        tracing::debug!("{} has no precompiled header: {reason}", self.run.unit.name);
        lock(self.table).ready.retain(|(key, _)| *key != self.key);
        demand.reluctance = (demand.programs + 1).saturating_mul(16);
    }
}

impl Table {
    fn find(&mut self, key: Digest) -> Option<Arc<Header>> {
        let at = self.ready.iter().position(|(it, _)| *it == key)?;
        self.ready[at..].rotate_left(1);
        self.ready.last().map(|(_, header)| header.clone())
    }

    fn add(&mut self, key: Digest, header: Arc<Header>) {
        self.unpaid += 1;
        self.ready.push((key, header));
        while self.ready.len() > MAX_HEADERS
            || self.ready.iter().map(|(_, it)| it.bytes).sum::<u64>() > MAX_BYTES
        {
            let (evicted, _) = self.ready.remove(0);
            // Its demand starts again, or prefixes that take turns would each be made every time.
            self.prefixes.remove(&evicted);
        }
    }
}

impl Header {
    fn make(run: &Run<'_>, prefix: &Prefix) -> Result<Self> {
        let (plan, watch) = (run.plan, Watch::start(&run.plan.roots));
        let (product, files, file) = precompile(run, prefix)?;
        // A use would not repeat a warning, and would keep this program's name.
        if !product.log.is_empty() || product.names_main_file {
            fail!(Unsupported, "its headers warn, or use __BASE_FILE__");
        }
        let unit =
            Unit { source: prefix.text.clone().into(), host_source: None, ..run.unit.clone() };
        let observed = observe(plan, &unit, &watch, &product, None)?;
        let is_confirmed = || precompile(run, prefix).map(|it| it.0.branches == product.branches);
        if observed.is_doubtful || may_have_missed_a_file(plan, &observed) && !is_confirmed()? {
            fail!(Busy, "its headers may have changed meanwhile");
        }
        Ok(Self {
            bytes: file.metadata()?.len(),
            file,
            files,
            has_standard_headers: product.has_standard_headers,
            read: product.read.ok_or_else(|| Error::other("NVRTC did not list its headers"))?,
            manifest: observed.manifest,
            stamps: Mutex::default(),
        })
    }

    fn holds(&self, run: &Run<'_>) -> bool {
        let mut stamps = lock(&self.stamps);
        let fresh = self.manifest.check(&run.plan.roots, &stamps);
        fresh.map(|fresh| *stamps = fresh).is_some() && self.files.are_whole(run.plan)
    }
}

/// Compiles the prefix alone. Gives the files that it was compiled with, and the header.
fn precompile(run: &Run<'_>, prefix: &Prefix) -> Result<(Product, Files, File)> {
    let mut files = Files::new(run, Some(prefix))?;
    let Some(path) = files.temporary("header") else { fail!(Io, "there is no temporary folder") };
    let room = rustix::fs::statvfs(&*path).map_err(std::io::Error::from)?;
    let largest = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    if largest.min(room.f_bavail.saturating_mul(room.f_frsize)) < 2 * MAX_BYTES {
        fail!(OutOfMemory, "the temporary folder has too little room");
    }
    api::reserve_header_heap(&run.plan.device.compiler, MAX_BYTES as usize)?;
    let extra = [
        format!("--create-pch={}", path.display()),
        "--pch-messages=false".into(),
        NO_INSTANCES.into(),
    ];
    let product = run.compile(&mut files, prefix.text.as_bytes(), &[], &extra)?;
    Ok((product, files, File::open(&path)?))
}
