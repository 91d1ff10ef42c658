//! One compile with NVRTC.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::ManuallyDrop;

use gpu_core::{Arch, Error, ErrorKind, Result, fail};
use libloading::Library;

use crate::toolkit::{Toolkit, library};

type Raw = *mut c_void;

/// The cubin, and the symbol of each name expression.
pub(crate) fn compile(
    toolkit: &Toolkit,
    source: &str,
    names: &[String],
    arch: Arch,
) -> Result<(Vec<u8>, Vec<String>)> {
    let text =
        |text: &str| CString::new(text).map_err(|error| Error::new(ErrorKind::InvalidInput, error));
    let open = |path: &std::path::Path| {
        // SAFETY: NVIDIA's libraries may be loaded at any time. They are never unloaded.
        unsafe { Library::new(path) }
            .map(ManuallyDrop::new)
            .map_err(|it| Error::new(ErrorKind::Io, it))
    };
    // NVRTC opens this one by its bare name, which works only if it is loaded already.
    let builtins =
        toolkit.nvrtc.parent().and_then(|folder| library(folder, "libnvrtc-builtins.so."));
    builtins.as_deref().map(open).transpose()?;
    let nvrtc = open(&toolkit.nvrtc)?;
    macro_rules! call {
        ($name:ident($($value:expr => $type:ty),*)) => {
            // SAFETY: the signature is that of nvrtc.h, and each pointer outlives the call.
            match unsafe { nvrtc.get::<unsafe extern "C" fn($($type),*) -> u32>(stringify!($name)).map(|f| f($($value),*)) } {
                Ok(0) => Ok(()),
                failure => Err(Error::new(ErrorKind::Compile, format!("{}: {failure:?}", stringify!($name)))),
            }
        };
    }

    let (source, names) =
        (text(source)?, names.iter().map(|it| text(it)).collect::<Result<Vec<_>>>()?);
    let include = format!("-I{}", toolkit.root().join("include").display());
    let options =
        [text(&format!("-arch={arch}"))?, text(&include)?, text(&format!("{include}/cccl"))?];
    let options = options.each_ref().map(|option| option.as_ptr());
    let mut program: Raw = std::ptr::null_mut();
    call!(nvrtcCreateProgram(&mut program => *mut Raw, source.as_ptr() => *const c_char,
        c"/dev/null/program.cu".as_ptr() => *const c_char, 0 => i32, 0 => usize, 0 => usize))?;
    let build = || {
        for name in &names {
            call!(nvrtcAddNameExpression(program => Raw, name.as_ptr() => *const c_char))?;
        }
        let mut size = 0;
        if call!(nvrtcCompileProgram(program => Raw, 3 => i32, options.as_ptr() => *const *const c_char)).is_err() {
            call!(nvrtcGetProgramLogSize(program => Raw, &mut size => *mut usize))?;
            let mut log = vec![0; size];
            call!(nvrtcGetProgramLog(program => Raw, log.as_mut_ptr() => *mut u8))?;
            fail!(Compile, "{}", String::from_utf8_lossy(&log).trim_end_matches('\0'));
        }
        call!(nvrtcGetCUBINSize(program => Raw, &mut size => *mut usize))?;
        let (mut cubin, mut symbols) = (vec![0; size], Vec::new());
        call!(nvrtcGetCUBIN(program => Raw, cubin.as_mut_ptr() => *mut u8))?;
        for name in &names {
            let mut symbol = c"".as_ptr();
            call!(nvrtcGetLoweredName(program => Raw, name.as_ptr() => *const c_char, &mut symbol => *mut *const c_char))?;
            // SAFETY: it is a C string that lives as long as the program.
            symbols.push(unsafe { CStr::from_ptr(symbol) }.to_string_lossy().into_owned());
        }
        Ok((cubin, symbols))
    };
    let built = build();
    call!(nvrtcDestroyProgram(&mut program => *mut Raw))?;
    built
}
