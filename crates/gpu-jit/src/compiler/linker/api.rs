//! The nvJitLink library, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};

use gpu_core::{Arch, Error, ErrorKind, Result, fail};
use libloading::Library;

use crate::compiler::identity::Identity;
use crate::compiler::library::{Libraries, c_string};
use crate::fork::Section;

const UNRECOGNIZED_OPTION: c_int = 1;
const INPUT_CUBIN: c_int = 1;
const INPUT_LIBRARY: c_int = 6;

type Raw = *mut c_void;
type Text = *const c_char;

pub(super) struct Outcome {
    /// `None` if the inputs were refused.
    pub image: Option<Vec<u8>>,
    pub log: String,
    /// The library was not replaced on disk after this process loaded it.
    pub is_current: bool,
}

struct Link<'a> {
    library: &'static Library,
    /// Every release has the functions under names that end in `_MAJOR_0`.
    major: &'a str,
    raw: Raw,
}

/// Calls a function of nvJitLink.h, and gives its status.
macro_rules! call {
    ($link:expr, $name:expr, $($value:expr => $type:ty),*) => {{
        let name = format!("__nvJitLink{}_{}_0", $name, $link.major);
        // SAFETY: the signature is that of nvJitLink.h, and each pointer outlives the call.
        unsafe { $link.library.get::<unsafe extern "C" fn($($type),*) -> c_int>(&*name).map(|it| it($($value),*)) }
            .map_err(|_| Error::new(ErrorKind::Unsupported, format!("nvJitLink lacks {name}")))
    }};
}

impl Link<'_> {
    fn create(&mut self, options: &[&CStr]) -> Result<c_int> {
        let options = Vec::from_iter(options.iter().map(|it| it.as_ptr()));
        self.destroy();
        call!(self, "Create", &mut self.raw => *mut Raw, options.len() as u32 => u32, options.as_ptr() => *const Text)
    }

    fn destroy(&mut self) {
        if !self.raw.is_null() {
            let _ = call!(self, "Destroy", &mut self.raw => *mut Raw);
            self.raw = std::ptr::null_mut();
        }
    }

    fn fetch(&self, what: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        let mut status =
            call!(self, format!("Get{what}Size"), self.raw => Raw, &mut size => *mut usize)?;
        let mut bytes = vec![0; size];
        if status == 0 && size > 0 {
            status =
                call!(self, format!("Get{what}"), self.raw => Raw, bytes.as_mut_ptr() => *mut u8)?;
        }
        if status != 0 {
            fail!(Compile, "nvJitLinkGet{what} failed with {status}");
        }
        Ok(bytes)
    }
}

impl Drop for Link<'_> {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// Links named cubins, and the archive at `runtime`.
pub(super) fn link(
    linker: &Identity,
    arch: Arch,
    cubins: &[(&str, &[u8])],
    runtime: Option<&String>,
) -> Result<Outcome> {
    static NVJITLINK: Section = Section::new("nvJitLink");
    static LOADED: Libraries = Libraries::new();
    let (_inside, path) = (NVJITLINK.enter()?, &linker.tools[0]);
    let (library, build) =
        LOADED.load(path, &[], linker.digest).map_err(|it| it.context("loading nvJitLink"))?;
    let major = path.rsplit(".so.").next().and_then(|it| it.split('.').next()).unwrap_or_default();
    // nvJitLink keeps these pointers for its messages, so they have to outlive the link.
    let names = cubins.iter().map(|(name, _)| c_string(*name)).collect::<Result<Vec<_>>>()?;
    let runtime = runtime.map(|it| c_string(&**it)).transpose()?;
    let (arch, no_cache) = (c_string(format!("-arch={arch}"))?, c"-no-cache");
    let mut link = Link { library, major, raw: std::ptr::null_mut() };
    // Turn off nvJitLink's own cache, which would start the driver. Early releases have neither the
    // cache nor the option.
    let status = match link.create(&[&arch, no_cache])? {
        UNRECOGNIZED_OPTION => link.create(&[&arch])?,
        status => status,
    };
    if status != 0 {
        fail!(Compile, "nvJitLink refused {}, with status {status}", arch.to_string_lossy());
    }
    let mut status = 0;
    for (name, (_, cubin)) in names.iter().zip(cubins) {
        status |= call!(link, "AddData", link.raw => Raw, INPUT_CUBIN => c_int,
            cubin.as_ptr() => *const u8, cubin.len() => usize, name.as_ptr() => Text)?;
    }
    if let Some(path) = &runtime {
        status |=
            call!(link, "AddFile", link.raw => Raw, INPUT_LIBRARY => c_int, path.as_ptr() => Text)?;
    }
    if status == 0 {
        status = call!(link, "Complete", link.raw => Raw)?;
    }
    let log = [link.fetch("ErrorLog")?, link.fetch("InfoLog")?].concat();
    let mut log = String::from_utf8_lossy(&log).replace('\0', "");
    if status != 0 && log.is_empty() {
        log = format!("nvJitLink failed with status {status}");
    }
    let image = (status == 0).then(|| link.fetch("LinkedCubin")).transpose()?;
    Ok(Outcome { image, log, is_current: build == linker.digest })
}
