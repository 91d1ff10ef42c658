//! What a run of a compiler ends in: code, or a refusal.

use gpu_core::{Error, ErrorKind};

use super::demangle::demangled;
use super::diagnostics::abridged;
use crate::digest::Digest;

pub(super) const LINKING: &str = "link the program that defines it, with Cache::link or --link";
pub(super) const WIDE_INTEGERS: &str = "int64_t, uint64_t and intptr_t are long long under NVRTC and \
    long under nvcc, so spell the type the same way everywhere, or use nvcc for all";

/// The error of a compiler or linker that rejected a program. Get it from [`Error::details`].
///
/// ```
/// use gpu_jit::{CompileError, ErrorKind, Program};
///
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
/// let program = Program::new("__global__ void broken(int* x) { *x = missing; }");
/// let error = cache.compile(&program, "sm_80".parse()?).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Compile);
/// assert!(error.details::<CompileError>().unwrap().log().contains("missing"));
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the compiler said:\n{}", self.shown())]
pub struct CompileError {
    log: String,
    remedy: Option<String>,
}

impl CompileError {
    /// The compiler's messages, with the source lines that they are about.
    pub fn log(&self) -> &str {
        &self.log
    }

    #[cfg(feature = "build")]
    pub(crate) fn with_log(&self, log: String) -> Self {
        Self { log, remedy: self.remedy.clone() }
    }

    fn shown(&self) -> String {
        match &self.remedy {
            // One remedy serves every place that has the same message.
            Some(remedy) => format!("{}\nhelp: {remedy}", abridged(&self.log).trim_end()),
            None => self.log.trim_end().into(),
        }
    }
}

pub(super) fn refusal(log: String, remedy: Option<String>) -> Error {
    let remedy = remedy.or_else(|| for_unresolved(&log));
    Error::new(ErrorKind::Compile, CompileError { log, remedy })
}

/// The remedy for ptxas's message about an unresolved function, which comes under either back end.
fn for_unresolved(log: &str) -> Option<String> {
    let symbol = log.split_once("Unresolved extern function '")?.1.split('\'').next()?;
    Some(format!("{} is declared and not defined: {LINKING}", demangled(symbol)))
}

/// What one run of a compiler gave.
#[derive(Default)]
pub(super) struct Product {
    pub binary: Vec<u8>,
    pub symbols: Vec<String>,
    pub log: String,
    /// The absolute path of each file that it read, if it can tell.
    pub read: Option<Vec<String>>,
    /// A digest of how each `#if` came out, if the compiler can tell.
    pub branches: Option<Digest>,
    /// It may have expanded `__BASE_FILE__`.
    pub names_main_file: bool,
    pub has_standard_headers: bool,
    pub used_precompiled_header: bool,
    /// The compiler was replaced on disk after it was loaded, so it is not the one that the key
    /// names.
    pub is_outdated: bool,
}
