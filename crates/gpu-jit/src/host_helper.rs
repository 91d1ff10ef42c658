//! Host code that was cached with a kernel, loaded from memory.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use gpu_core::internal::support::lock;
use gpu_core::{Error, ErrorKind, Result, fail};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::digest::Digest;
use crate::fork::Section;

/// Added to all host source, so that a block is freed by the allocator that made it.
pub(crate) const FREE_FUNCTION: &str = "extern \"C\" __attribute__((visibility(\"default\"))) \
    void gpu_jit_free_params(char* block) { delete[] block; }\n";

/// C++ host functions that were compiled and cached with a kernel, such as those that fill in a
/// CUTLASS kernel's parameters.
///
/// ```
/// use gpu_jit::{Backend, Program};
///
/// # if !gpu_jit::Toolkit::find().is_ok_and(|it| it.nvcc().is_some()) { return Ok(()) }
/// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
/// let host = r#"
///     extern "C" int fill_get_param_size() { return 2; }
///     extern "C" char* fill_get_params(char value) { return new char[2]{value, value}; }"#;
/// let device = r#"struct Params { char values[2]; }; extern "C" __global__ void fill(Params) {}"#;
/// let program = Program::new(device).host_source(host).backend(Backend::Nvrtc);
/// let artifact = cache.compile(&program, "sm_80".parse()?)?;
///
/// type GetParams = unsafe extern "C" fn(value: u8) -> *mut u8;
/// // SAFETY: the host source has no initialisers, and its functions have these signatures.
/// let params = unsafe { artifact.host_helper("fill")?.params(|get: GetParams| get(7)) }?;
/// assert_eq!(params, [7, 7]); // to pass to the launch as `ParamBytes(&params)`
/// # Ok::<(), gpu_jit::Error>(())
/// ```
///
/// The functions are `extern "C"`, and are named as CUTLASS's Python interface names them. `NAME`
/// is what you give to [`Artifact::host_helper`](crate::Artifact::host_helper). Define only those
/// that you call.
///
/// ```cpp
/// int   NAME_get_param_size();
/// char* NAME_get_params(/* your arguments */);   // a block from `new char[size]`
/// int   NAME_shared_memory_size();
/// ```
///
/// The library may call the CUDA runtime and driver. Where it does, as for a TMA descriptor, make
/// the device current first with a [`DeviceGuard`](gpu_core::DeviceGuard).
#[derive(Clone, Debug)]
pub struct HostHelper {
    library: &'static Library,
    name: String,
}

impl HostHelper {
    /// # Safety
    /// The library's initialisers are sound.
    pub(crate) unsafe fn load(id: Digest, bytes: &[u8], name: &str) -> Result<Self> {
        // Never unloaded: the functions are handed out, and the CUDA runtime hooks the exit.
        static LOADED: Mutex<BTreeMap<Digest, &'static Library>> = Mutex::new(BTreeMap::new());
        static LOADER: Section = Section::new("the loading of a host helper");
        let _inside = LOADER.enter()?;
        let mut loaded = lock(&LOADED);
        let library = match loaded.get(&id) {
            Some(library) => *library,
            // SAFETY: the caller ensures that the library's initialisers are sound.
            None => Box::leak(Box::new(unsafe { open(id, bytes) }?)),
        };
        loaded.insert(id, library);
        Ok(Self { library, name: name.into() })
    }

    /// Looks up the function `NAME_suffix`, where `suffix` is the argument.
    ///
    /// # Safety
    /// `F` is an `unsafe extern "C" fn` type with that function's signature.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if the library has no such function.
    pub unsafe fn function<F: Copy>(&self, suffix: &str) -> Result<F> {
        // SAFETY: the caller ensures that `F` is a pointer with that function's signature.
        unsafe { self.symbol(&format!("{}_{suffix}", self.name)) }
    }

    /// # Safety
    /// `F` is an `unsafe extern "C" fn` type with that symbol's signature.
    unsafe fn symbol<F: Copy>(&self, symbol: &str) -> Result<F> {
        const { assert!(size_of::<F>() == size_of::<usize>(), "F must be a function pointer") };
        // SAFETY: the caller ensures that `F` is the symbol's type, and the library is never
        // unloaded.
        match unsafe { self.library.get::<F>(symbol) } {
            Ok(function) => Ok(*function),
            Err(_) => fail!(NotFound, "the host source has no extern \"C\" function {symbol}"),
        }
    }

    /// # Safety
    /// `NAME_suffix` takes nothing, returns an `int`, and is sound to call.
    unsafe fn size(&self, suffix: &str) -> Result<usize> {
        // SAFETY: the caller ensures that the function has this signature and is sound to call.
        let size = unsafe { self.function::<unsafe extern "C" fn() -> c_int>(suffix)?() };
        match usize::try_from(size) {
            Ok(size) => Ok(size),
            Err(_) => fail!(InvalidData, "{}_{suffix} returned {size}", self.name),
        }
    }

    /// Calls `NAME_get_param_size`, which returns the size of the kernel's parameter block in
    /// bytes.
    ///
    /// # Safety
    /// That function takes nothing, returns an `int`, and is sound to call.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if it is missing;
    /// [`InvalidData`](ErrorKind::InvalidData) if the size is negative.
    pub unsafe fn param_size(&self) -> Result<usize> {
        // SAFETY: the caller ensures that the function is `int ()` and is sound to call.
        unsafe { self.size("get_param_size") }
    }

    /// Calls `NAME_shared_memory_size`, for [`Grid::shared_memory`](gpu_core::Grid::shared_memory).
    ///
    /// # Safety
    /// That function takes nothing, returns an `int`, and is sound to call.
    ///
    /// # Errors
    /// As for [`param_size`](Self::param_size).
    #[doc(alias = "shared_memory_capacity")]
    pub unsafe fn shared_memory_size(&self) -> Result<usize> {
        // SAFETY: the caller ensures that the function is `int ()` and is sound to call.
        unsafe { self.size("shared_memory_size") }
    }

    /// Gets the kernel's parameter block from `NAME_get_params`.
    ///
    /// `call` receives that function, and calls it with your arguments. The block that it returns
    /// is copied and freed. Pass the copy to a launch as [`ParamBytes`](gpu_core::ParamBytes).
    /// [`HostHelper`] has an example.
    ///
    /// # Safety
    /// As for [`function`](Self::function) and [`param_size`](Self::param_size). `call` returns null,
    /// or a block from the library's `new char[]` with that many initialised bytes.
    ///
    /// # Errors
    /// As for those two; [`InvalidInput`](ErrorKind::InvalidInput) if `call` returns null.
    #[doc(alias = "get_args")]
    pub unsafe fn params<F: Copy>(&self, call: impl FnOnce(F) -> *mut u8) -> Result<Vec<u8>> {
        // SAFETY: the caller ensures both functions' signatures, and that the block has `size`
        // initialised bytes from `new char[]`. `free` is `FREE_FUNCTION`, which is `delete[]`.
        unsafe {
            let free: unsafe extern "C" fn(*mut u8) = self.symbol("gpu_jit_free_params")?;
            let size = self.param_size()?;
            let block = call(self.function("get_params")?);
            if block.is_null() {
                fail!(InvalidInput, "{}_get_params returned null", self.name);
            }
            let params = std::slice::from_raw_parts(block, size).to_vec();
            free(block);
            Ok(params)
        }
    }
}

/// # Safety
/// The library's initialisers are sound.
unsafe fn open(id: Digest, bytes: &[u8]) -> Result<Library> {
    let descriptor = memfd_create("gpu-jit-host-helper", MemfdFlags::CLOEXEC);
    let mut file = File::from(descriptor.map_err(std::io::Error::from)?);
    file.write_all(bytes)?;
    let path = path_for(id, &file);
    let open = |path: &str, flags| {
        // SAFETY: the caller ensures that the library's initialisers are sound, and the driver's
        // may run at any time.
        unsafe { Library::open(Some(path), flags) }.map_err(|error| {
            std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
        })
    };
    let lacks_driver = |error: &String| {
        error
            .split_once("undefined symbol: cu")
            .is_some_and(|it| it.1.starts_with(char::is_uppercase))
    };
    let mut opened = open(&path, RTLD_NOW | RTLD_LOCAL);
    // The library is linked with no driver present, so it finds one only among global symbols.
    if opened.as_ref().is_err_and(lacks_driver) {
        std::mem::forget(open("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL));
        opened = open(&path, RTLD_NOW | RTLD_LOCAL);
    }
    // With no driver, the functions that do not call it still work.
    if opened.as_ref().is_err_and(lacks_driver) {
        opened = open(&path, RTLD_LAZY | RTLD_LOCAL);
    }
    opened.map_err(|error| {
        let reason = error.replace(&format!("{path}: "), "");
        Error::new(ErrorKind::Io, reason).context("loading the host helper")
    })
}

/// A path to `file` that is unique to the library `id`: the digest's bits, spelled as `/` and `./`.
/// The dynamic loader knows libraries by path, so for a plain `/proc/self/fd/N` it would return an
/// earlier library whose descriptor had the same number.
fn path_for(id: Digest, file: &File) -> String {
    let bits = String::from_iter(id.0.map(|byte| format!("{byte:08b}")));
    let detour = bits.replace('0', "/").replace('1', "./");
    format!("/proc/self/fd/{detour}{}", file.as_raw_fd())
}
