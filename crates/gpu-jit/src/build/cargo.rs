//! What a build script tells cargo.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::compiler::{KEYED, Plan};
use crate::store::Entry;

/// The variables that choose the compilers or change their flags, besides those in `KEYED`.
const VARIABLES: &str = "CUDA_HOME CUDA_PATH CONDA_PREFIX VIRTUAL_ENV PYTHONPATH CUTLASS_PATH CPATH \
    CPLUS_INCLUDE_PATH NVCC_CCBIN NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS NVRTC_APPEND_FLAGS";

/// What the compiles depended on.
#[derive(Default)]
pub(super) struct Inputs {
    files: BTreeSet<PathBuf>,
    /// Where a new file would be compiled, or would shadow or replace a header.
    folders: BTreeSet<PathBuf>,
    /// Some code cannot be checked for staleness, so the script must run on every build.
    is_untracked: bool,
}

impl Inputs {
    pub fn add_folder(&mut self, folder: &Path) {
        self.folders.insert(folder.into());
    }

    pub fn add_files(&mut self, files: Vec<String>) {
        self.files.extend(files.into_iter().map(PathBuf::from));
    }

    pub fn add(&mut self, plan: &Plan<'_>, entry: &Entry) {
        let Some(manifest) = &entry.manifest else { return self.is_untracked = true };
        self.files.extend(manifest.files(&plan.roots).chain(plan.tools()).map(PathBuf::from));
        self.files.extend(plan.options.source_file().map(PathBuf::from));
        // Cargo looks at every file under a folder, so the toolkit's and the system's are left out.
        let real = |path: &str| Path::new(".").join(path).canonicalize().ok();
        let own = Vec::from_iter(plan.options.given_folders().iter().filter_map(|it| real(it)));
        let is_own = |path: &Path| own.iter().any(|it| path.starts_with(it));
        for (root, path, has_header) in manifest.folders(&plan.roots) {
            let Some((root, folder)) = real(root).zip(real(&path)) else { continue };
            // `..` and symbolic links can lead out of the user's folders. Watch such a folder if a
            // header was read there, unless it is a parent of the root, which may hold anything.
            let is_beside = has_header && is_own(&root) && !root.starts_with(&folder);
            // Unresolved, so that cargo notices when a symbolic link gets another target.
            self.folders.extend((is_own(&folder) || is_beside).then(|| path.into()));
        }
    }

    pub fn tell(&self, out: &Path) {
        // A folder that holds the build's own output would be newer every time.
        let real_out = out.canonicalize().unwrap_or_else(|_| out.into());
        let overlaps = |it: PathBuf| real_out.starts_with(&it) || it.starts_with(&real_out);
        let is_apart = |it: &&PathBuf| it.canonicalize().is_ok_and(|it| !overlaps(it));
        // Cargo runs a script again while a path that it named is missing.
        let missing = self.is_untracked.then(|| out.join("not cached"));
        // What the script itself wrote is newer than the script's start, and follows from its inputs.
        let files = self.files.iter().filter(|it| !it.starts_with(out));
        let folders = self.folders.iter().filter(is_apart);
        for path in files.chain(folders).chain(&missing) {
            println!("cargo::rerun-if-changed={}", path.display());
        }
        for variable in VARIABLES.split_whitespace().chain(KEYED.split_whitespace()) {
            println!("cargo::rerun-if-env-changed={variable}");
        }
    }
}
