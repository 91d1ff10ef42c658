//! Remembering compilers' identities, in memory and on disk, so that each is worked out once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use gpu_core::internal::support::lock;
use gpu_core::{Result, fail};

use super::identity::Identity;
use super::nvcc_tools;
use crate::Toolkit;
use crate::digest::Digest;
use crate::environment::{self, absolute};
use crate::program::Backend;
use crate::store::{Disk, Kind, seal, unseal};

/// The compilers that a cache has met, by how they are started.
#[derive(Default)]
pub(crate) struct Identities(Mutex<HashMap<Digest, Arc<Identity>>>);

impl Identities {
    pub fn get(
        &self,
        toolkit: &Toolkit,
        backend: Backend,
        host_compiler: Option<&Path>,
        variables: &[(String, String)],
        disk: Option<&Disk>,
    ) -> Result<Arc<Identity>> {
        let (tools, variables): (Vec<PathBuf>, _) = match (backend, toolkit.nvrtc(), toolkit.nvcc())
        {
            (Backend::Nvrtc, Some(nvrtc), _) => (
                [nvrtc.into()].into_iter().chain(toolkit.nvrtc_builtins.clone()).collect(),
                &[][..],
            ),
            (Backend::Nvcc, _, Some(nvcc)) => {
                (vec![nvcc.into(), nvcc_tools::find_host_compiler(host_compiler)?], variables)
            }
            _ => {
                fail!(NotFound, "the CUDA toolkit in {} has no {backend}", toolkit.root().display())
            }
        };
        // The host compiler finds its assembler and its linker there.
        let search_path = environment::text("PATH").filter(|_| backend == Backend::Nvcc);
        let settings =
            variables.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        let settings = settings.chain(search_path.as_deref().map(str::as_bytes));
        self.remembered(&tools, settings, disk, |tools| match backend {
            Backend::Nvrtc => Identity::new(tools, Vec::new(), false),
            Backend::Nvcc => nvcc_tools::identify(toolkit, tools, variables),
        })
    }

    /// What `identify` gives for `tools`, unless they are unchanged since it last did.
    pub fn remembered<'a>(
        &self,
        tools: &'a [PathBuf],
        settings: impl Iterator<Item = &'a [u8]>,
        disk: Option<&Disk>,
        identify: impl FnOnce(Vec<String>) -> Result<Identity>,
    ) -> Result<Arc<Identity>> {
        let paths = tools.iter().map(|path| path.as_os_str().as_encoded_bytes());
        let id = Digest::of_parts(paths.chain(settings));
        // Held throughout, so that threads which start together do the work once.
        let mut known = lock(&self.0);
        let is_current = |it: &Arc<Identity>| it.is_settled && it.is_unchanged();
        if let Some(identity) = known.get(&id).filter(|it| is_current(it)) {
            return Ok(identity.clone());
        }
        let stored = disk.and_then(|disk| unseal(Kind::Compiler, &disk.compiler(id)?).ok());
        let identity = match stored.map(|(identity, _)| Arc::new(identity)).filter(is_current) {
            Some(identity) => identity,
            None => {
                let tools = tools.iter().map(|path| absolute(path)).collect::<Result<_>>()?;
                let identity = identify(tools)?;
                if let Some((disk, sealed)) = disk.zip(seal(Kind::Compiler, &identity).ok()) {
                    disk.put_compiler(id, &sealed);
                }
                Arc::new(identity)
            }
        };
        known.insert(id, identity.clone());
        Ok(identity)
    }
}
