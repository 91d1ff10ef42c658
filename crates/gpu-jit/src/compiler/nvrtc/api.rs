//! The NVRTC library, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Mutex;

use gpu_core::internal::support::lock;
use gpu_core::{Error, ErrorKind, Result, fail};
use libloading::Library;
use serde::{Deserialize, Serialize};

use crate::compiler::identity::Identity;
use crate::compiler::library::{Libraries, c_string};
use crate::digest::Digest;
use crate::fork::Section;
use crate::parallel::join;

static NVRTC: Section = Section::new("NVRTC");

/// The compiler recurses deeply on templates, and a thread has 2 MiB by default.
const STACK_BYTES: usize = 256 << 20;

/// One compile, in a form that can be sent to a worker.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Job {
    /// NVRTC, then what must be loaded before it.
    pub libraries: Vec<String>,
    pub build: Digest,
    pub name: String,
    pub source: Vec<u8>,
    pub expressions: Vec<String>,
    pub options: Vec<String>,
    pub wants_ptx: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outcome {
    /// `None` if the source was refused.
    pub binary: Option<Vec<u8>>,
    pub symbols: Vec<String>,
    pub log: String,
    /// The library was replaced on disk after this process loaded it.
    pub is_outdated: bool,
}

type Raw = *mut c_void;
type Text = *const c_char;

/// Calls a function of nvrtc.h, and gives its status.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: the signature is that of nvrtc.h, and each pointer outlives the call.
        unsafe { $library.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name)).map(|it| it($($value),*)) }
            .map_err(|_| Error::new(ErrorKind::Unsupported, concat!("NVRTC lacks ", stringify!($name))))
    };
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {
        call!($library, $name($($value => $type),*) -> c_int)
            .and_then(|status| check($library, stringify!($name), status))
    };
}

fn check(library: &Library, function: &str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let name = call!(library, nvrtcGetErrorString(status => c_int) -> Text)?;
    // SAFETY: it is a static C string, also for an unknown status.
    fail!(Compile, "{function} failed with {}", unsafe { CStr::from_ptr(name) }.to_string_lossy())
}

/// The first of `libraries`, and the build that it was when it was loaded.
fn load(libraries: &[String], build: Digest) -> Result<(&'static Library, Digest)> {
    static LOADED: Libraries = Libraries::new();
    let [nvrtc, needed @ ..] = libraries else { fail!(NotFound, "no NVRTC") };
    LOADED.load(nvrtc, needed, build).map_err(|error| error.context("loading NVRTC"))
}

/// Reserves addresses for precompiled headers. Doing so again would spoil those that there are.
pub(super) fn reserve_header_heap(compiler: &Identity, bytes: usize) -> Result<()> {
    static RESIZING: Mutex<()> = Mutex::new(());
    let (_inside, _resizing) = (NVRTC.enter()?, lock(&RESIZING));
    let ((nvrtc, _), mut size) = (load(&compiler.tools, compiler.digest)?, 0);
    call!(nvrtc, nvrtcGetPCHHeapSize(&mut size => *mut usize))?;
    if size < bytes {
        call!(nvrtc, nvrtcSetPCHHeapSize(bytes => usize))?;
    }
    Ok(())
}

struct Program(&'static Library, Raw);

impl Drop for Program {
    fn drop(&mut self) {
        gpu_core::internal::support::report(
            "freeing a program",
            call!(self.0, nvrtcDestroyProgram(&mut self.1 => *mut Raw)),
        );
    }
}

impl Job {
    pub fn run(&self) -> Result<Outcome> {
        let _inside = NVRTC.enter().map_err(|error| error.context("with no worker"))?;
        // The main thread's stack is large enough, and its heap grows faster.
        if rustix::thread::gettid() == rustix::process::getpid() {
            return self.run_here();
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
            join(thread.spawn_scoped(scope, || self.run_here())?)
        })
    }

    fn run_here(&self) -> Result<Outcome> {
        let (nvrtc, build) = load(&self.libraries, self.build)?;
        let mut version = (0, 0);
        call!(nvrtc, nvrtcVersion(&mut version.0 => *mut c_int, &mut version.1 => *mut c_int))?;
        // Turn off NVRTC's own cache, which would start the driver.
        let no_cache = (version >= (12, 9)).then(|| "--no-cache".into());
        let options = self.options.iter().cloned().chain(no_cache).map(c_string);
        let options = options.collect::<Result<Vec<_>>>()?;
        let options: Vec<Text> = options.iter().map(|option| option.as_ptr()).collect();
        let expressions =
            self.expressions.iter().map(|it| c_string(&**it)).collect::<Result<Vec<_>>>()?;
        let (source, name) = (c_string(&*self.source)?, c_string(&*self.name)?);

        let (mut raw, none): (Raw, _) = (std::ptr::null_mut(), std::ptr::null());
        call!(nvrtc, nvrtcCreateProgram(&mut raw => *mut Raw, source.as_ptr() => Text,
            name.as_ptr() => Text, 0 => c_int, none => *const Text, none => *const Text))?;
        let _program = Program(nvrtc, raw);
        for expression in &expressions {
            call!(nvrtc, nvrtcAddNameExpression(raw => Raw, expression.as_ptr() => Text))?;
        }
        let compiled = call!(nvrtc, nvrtcCompileProgram(raw => Raw, options.len() as c_int => c_int, options.as_ptr() => *const Text));

        macro_rules! fetch {
            ($size:ident, $get:ident) => {{
                let mut size = 0;
                call!(nvrtc, $size(raw => Raw, &mut size => *mut usize))?;
                let mut bytes = vec![0; size];
                call!(nvrtc, $get(raw => Raw, bytes.as_mut_ptr() => *mut u8))?;
                bytes
            }};
        }
        let log = String::from_utf8_lossy(&fetch!(nvrtcGetProgramLogSize, nvrtcGetProgramLog))
            .replace('\0', "");
        let mut outcome = Outcome { log, is_outdated: build != self.build, ..Outcome::default() };
        if compiled.is_err() {
            return if outcome.log.is_empty() { compiled.map(|()| outcome) } else { Ok(outcome) };
        }
        outcome.binary = Some(match self.wants_ptx {
            true => {
                fetch!(nvrtcGetPTXSize, nvrtcGetPTX).into_iter().take_while(|it| *it != 0).collect()
            }
            false => fetch!(nvrtcGetCUBINSize, nvrtcGetCUBIN),
        });
        for expression in &expressions {
            let mut symbol = c"".as_ptr();
            call!(nvrtc, nvrtcGetLoweredName(raw => Raw, expression.as_ptr() => Text, &mut symbol => *mut Text))?;
            // SAFETY: it is a C string that lives as long as the program.
            outcome.symbols.push(unsafe { CStr::from_ptr(symbol) }.to_string_lossy().into_owned());
        }
        Ok(outcome)
    }
}
