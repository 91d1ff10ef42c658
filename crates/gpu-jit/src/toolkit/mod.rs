//! Finding the CUDA toolkit.

mod cutlass;
mod python;

use std::path::{Path, PathBuf};

use gpu_core::{Error, ErrorKind, Result};

use crate::environment::{self, absolute, find_program};
pub(crate) use cutlass::{cutlass_folders, find_cutlass};

/// The name that NVIDIA gives this processor under `targets`, and Debian's under `lib`.
const TARGETS: [&str; 2] = match cfg!(target_arch = "aarch64") {
    true => ["targets/sbsa-linux", "lib/aarch64-linux-gnu"],
    false => ["targets/x86_64-linux", "lib/x86_64-linux-gnu"],
};

/// An installed CUDA toolkit, with NVRTC or nvcc or both.
///
/// A cache finds one by itself. Use this type to check that there is one, or to choose another.
///
/// ```
/// use gpu_jit::{Cache, Toolkit};
///
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// let toolkit = Toolkit::find()?;
/// println!("compiling with {}", toolkit.root().display());
/// assert!(toolkit.nvrtc().is_some() || toolkit.nvcc().is_some());
/// let builder = Cache::builder().toolkit(toolkit);
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Toolkit {
    root: PathBuf,
    nvrtc: Option<PathBuf>,
    nvcc: Option<PathBuf>,
    /// NVRTC opens this library by its bare name, which works only if it is loaded already.
    pub(crate) nvrtc_builtins: Option<PathBuf>,
    pub(crate) includes: Vec<String>,
    /// Where CUDA 13 keeps Thrust, CUB and libcu++.
    pub(crate) cccl: Option<String>,
}

impl Toolkit {
    /// Finds the toolkit, without loading or running anything.
    ///
    /// It takes the first in `CUDA_HOME`, `CUDA_PATH`, the folder of the `nvcc` on `PATH`,
    /// `/usr/local/cuda`, `/opt/cuda`, `/usr/local/cuda-*`, `/usr`, `CONDA_PREFIX`, and NVIDIA's
    /// wheels in Python's package folders.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound), with a list of where it looked.
    pub fn find() -> Result<Self> {
        let sources: [fn() -> Vec<PathBuf>; 5] = [
            || ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(environment::path).collect(),
            roots_on_path,
            usual_roots,
            || environment::path("CONDA_PREFIX").into_iter().collect(),
            python::package_folders,
        ];
        let mut tried = Vec::new();
        for folder in sources.iter().flat_map(|source| source()) {
            if let Some(toolkit) = Self::in_or_under(&folder) {
                return Ok(toolkit);
            }
            tried.push(folder);
        }
        let remedy =
            "CUDA_HOME, CUDA_PATH, nvcc on PATH, CONDA_PREFIX and Python's packages; set CUDA_HOME";
        Err(not_found("CUDA toolkit", remedy, &tried))
    }

    /// The toolkit in `root`: an installation, a conda environment, or a folder of NVIDIA's wheels.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if it holds neither NVRTC nor nvcc.
    pub fn at(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        Self::in_or_under(root).ok_or_else(|| {
            let message = format!("{} holds neither libnvrtc.so nor bin/nvcc", root.display());
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The folder that it is installed in.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The path of the NVRTC library, if it has one.
    pub fn nvrtc(&self) -> Option<&Path> {
        self.nvrtc.as_deref()
    }

    /// The path of the nvcc program, if it has one.
    pub fn nvcc(&self) -> Option<&Path> {
        self.nvcc.as_deref()
    }

    fn in_or_under(folder: &Path) -> Option<Self> {
        // Since CUDA 13 the wheels share one tree, `nvidia/cu13`; before, each had its own.
        let wheels = folder.join("nvidia");
        let unified = || newest_first(&wheels, "cu").iter().find_map(|root| Self::exactly(root));
        Self::exactly(folder).or_else(unified).or_else(|| Self::exactly(&wheels))
    }

    fn exactly(root: &Path) -> Option<Self> {
        let root = PathBuf::from(absolute(root).ok()?);
        let nvrtc = library_folders(&root).find_map(|folder| nvrtc_in(&folder));
        let nvcc = find_program("nvcc", &[root.join("bin")]);
        if nvrtc.is_none() && nvcc.is_none() {
            return None;
        }
        let folder =
            |name: &str| absolute(&root.join(name)).ok().filter(|it| Path::new(it).is_dir());
        let includes =
            match folder(&format!("{}/include", TARGETS[0])).or_else(|| folder("include")) {
                Some(include) => vec![include],
                None => ["cuda_runtime/include", "cuda_cccl/include", "cuda_nvcc/include"]
                    .into_iter()
                    .filter_map(folder)
                    .collect(),
            };
        let cccl = includes.first().and_then(|include| folder(&format!("{include}/cccl")));
        let (nvrtc, nvrtc_builtins) = nvrtc.unzip();
        Some(Self { root, nvrtc, nvcc, nvrtc_builtins: nvrtc_builtins.flatten(), includes, cccl })
    }

    pub(crate) fn library_folders(&self) -> impl Iterator<Item = PathBuf> {
        library_folders(&self.root)
    }

    /// nvJitLink, and then the device runtime if there is one.
    pub(crate) fn linker(&self) -> Result<Vec<PathBuf>> {
        const NAME: &str = "libnvJitLink.so.";
        // Before CUDA 13, each wheel has its own folder.
        let wheels = ["nvjitlink/lib", "cuda_runtime/lib"].map(|name| self.root.join(name));
        let folders = Vec::from_iter(self.library_folders().chain(wheels));
        let Some(linker) = folders.iter().find_map(|it| newest_first(it, NAME).into_iter().next())
        else {
            return Err(not_found("nvJitLink", "the toolkit's libraries; install it", &folders));
        };
        let runtime = folders.iter().map(|it| it.join("libcudadevrt.a")).find(|it| it.is_file());
        Ok([linker].into_iter().chain(runtime).collect())
    }

    /// The CUDA runtime, which host helpers are linked with.
    pub(crate) fn static_runtime(&self) -> Option<PathBuf> {
        library_folders(&self.root).map(|it| it.join("libcudart_static.a")).find(|it| it.is_file())
    }
}

fn library_folders(root: &Path) -> impl Iterator<Item = PathBuf> {
    let folders = ["lib64", "lib", "cuda_nvrtc/lib", TARGETS[1]].map(|name| root.join(name));
    folders.into_iter().chain([root.join(TARGETS[0]).join("lib")])
}

/// NVRTC and its builtins. The wheels have only versioned names.
fn nvrtc_in(folder: &Path) -> Option<(PathBuf, Option<PathBuf>)> {
    let names = names_in(folder, "libnvrtc");
    let newest = |prefix| by_version(&names, prefix).first().map(|name| folder.join(name));
    Some((newest("libnvrtc.so.")?, newest("libnvrtc-builtins.so.")))
}

fn names_in(folder: &Path, prefix: &str) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| name.starts_with(prefix)).collect()
}

/// Those that are `prefix` and a version, the highest first.
fn by_version<'a>(names: &'a [String], prefix: &str) -> Vec<&'a String> {
    let version = |name: &str| -> Option<Vec<u32>> {
        name.strip_prefix(prefix)?.split('.').map(|number| number.parse().ok()).collect()
    };
    let mut versioned: Vec<_> = names.iter().filter(|name| version(name).is_some()).collect();
    versioned.sort_by_key(|name| std::cmp::Reverse(version(name)));
    versioned
}

fn newest_first(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    by_version(&names_in(folder, prefix), prefix).iter().map(|name| folder.join(name)).collect()
}

fn roots_on_path() -> Vec<PathBuf> {
    let nvcc = find_program("nvcc", &environment::paths("PATH"));
    let real = nvcc.as_ref().and_then(|nvcc| nvcc.canonicalize().ok());
    real.iter().chain(&nvcc).filter_map(|nvcc| Some(nvcc.ancestors().nth(2)?.into())).collect()
}

fn usual_roots() -> Vec<PathBuf> {
    let mut roots = vec!["/usr/local/cuda".into(), "/opt/cuda".into()];
    roots.extend(newest_first(Path::new("/usr/local"), "cuda-"));
    roots.push("/usr".into());
    roots
}

fn not_found(what: &str, remedy: &str, tried: &[PathBuf]) -> Error {
    let mut message = format!("found no {what} by {remedy}. Looked in:");
    for (index, folder) in tried.iter().enumerate() {
        if !tried[..index].contains(folder) {
            message += &format!("\n  {}", folder.display());
        }
    }
    Error::new(ErrorKind::NotFound, message)
}
