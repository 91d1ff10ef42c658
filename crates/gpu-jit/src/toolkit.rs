//! Finding the CUDA toolkit.

use std::env;
use std::path::{Path, PathBuf};

use gpu_core::{Result, fail};

/// An installed CUDA toolkit.
#[derive(Clone, Debug)]
pub struct Toolkit {
    root: PathBuf,
    pub(crate) nvrtc: PathBuf,
}

impl Toolkit {
    /// The first with NVRTC of `CUDA_HOME`, `CUDA_PATH`, the `nvcc` on `PATH`, and `/usr/local/cuda`.
    pub fn find() -> Result<Self> {
        let mut roots: Vec<PathBuf> =
            ["CUDA_HOME", "CUDA_PATH"].iter().filter_map(env::var_os).map(Into::into).collect();
        let on_path =
            env::split_paths(&env::var_os("PATH").unwrap_or_default()).find_map(|folder| {
                Some(folder.join("nvcc").canonicalize().ok()?.ancestors().nth(2)?.into())
            });
        roots.extend(on_path.into_iter().chain(["/usr/local/cuda".into()]));
        for root in &roots {
            if let Some(nvrtc) =
                ["lib64", "lib"].iter().find_map(|it| library(&root.join(it), "libnvrtc.so."))
            {
                return Ok(Self { root: root.clone(), nvrtc });
            }
        }
        fail!(NotFound, "no CUDA toolkit with NVRTC in {roots:?}; set CUDA_HOME")
    }

    /// The folder that holds its `include`.
    pub fn root(&self) -> &Path {
        &self.root
    }
}

pub(crate) fn library(folder: &Path, prefix: &str) -> Option<PathBuf> {
    let entries = folder.read_dir().ok()?.flatten();
    entries
        .filter(|it| it.file_name().to_string_lossy().starts_with(prefix))
        .map(|it| it.path())
        .max()
}
