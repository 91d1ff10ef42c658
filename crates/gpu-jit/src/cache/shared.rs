//! Looking on the shared server, and publishing to it.

use std::sync::Arc;

use gpu_core::Result;

use super::Inner;
use super::local::Checker;
use super::serve::{Scope, Wanted, missing_keys};
use crate::artifact::{Artifact, Origin};
use crate::environment;
use crate::fork::Inherit;
use crate::headers::Stamps;
use crate::store::remote::{Remote, Server, Visit};
use crate::store::{Code, Entry};

pub(super) struct Shared(Option<Arc<Server>>);

impl Shared {
    pub fn open(remote: Option<Remote>) -> Result<Self> {
        let from_environment = |url| {
            let server = Remote::new(url).or_environment().and_then(Server::new);
            server.inspect_err(|error| tracing::warn!("ignoring GPU_JIT_REMOTE: {error}")).ok()
        };
        let server = match remote {
            Some(remote) => Some(Server::new(remote.or_environment()?)?),
            None => environment::text("GPU_JIT_REMOTE").and_then(from_environment),
        };
        Ok(Self(server.map(Arc::new)))
    }

    pub fn publish(&self, entries: &[(&Entry, &[u8])], sealed_code: &[u8], code: &Code) {
        if let Some(server) = self.0.as_ref().filter(|it| it.shares(code.host_library.is_some())) {
            server.put(entries, sealed_code);
        }
    }
}

impl Inherit for Shared {
    fn for_child(&self) -> Self {
        Self(self.0.as_ref().and_then(|server| server.again().ok()).map(Arc::new))
    }
}

impl Inner {
    /// Fetches what the server has, waiting for a machine that is compiling it. While the result
    /// lives, other machines wait for this one to compile the rest.
    pub(super) fn find_remotely(
        &self,
        scope: Scope<'_>,
        wanted: &mut [Wanted],
    ) -> Option<impl Sized + use<>> {
        let server = self.shared.0.as_ref().filter(|it| it.shares(scope.has_host_library))?;
        self.fetch(server, scope, wanted);
        let keys = Some(missing_keys(wanted)).filter(|keys| !keys.is_empty())?;
        let lease = server.take_turn(&keys);
        self.fetch(server, scope, wanted);
        lease
    }

    fn fetch(&self, server: &Server, scope: Scope<'_>, wanted: &mut [Wanted]) {
        let (mut visit, checker) = (Visit::new(server), Checker::new(scope));
        // The entries of a batch share their code, which is fetched once.
        let mut last = None;
        let variants = visit.variants(&missing_keys(wanted));
        for (wanted, variants) in wanted.iter_mut().filter(|it| it.found.is_none()).zip(variants) {
            // Lazily, so that a damaged entry warns only if no good one comes before it.
            let mut sound = variants
                .filter_map(|it| it.inspect_err(|it| server.complain(it)).ok().map(Arc::new));
            wanted.found = sound.find_map(|entry| {
                let stamps = checker.check(&entry, &Stamps::default())?;
                if last.as_ref().is_none_or(|(id, _, _)| *id != entry.code) {
                    let (code, sealed) = visit.code(&entry)?;
                    last = Some((
                        entry.code,
                        self.memory.share(entry.code, || Ok(code)).ok()?,
                        sealed,
                    ));
                }
                let (_, resident, sealed) = last.as_ref()?;
                let artifact = Artifact::new(entry, resident.clone(), Origin::Remote);
                self.keep(std::slice::from_ref(&artifact), stamps, Some(sealed));
                Some(artifact)
            });
        }
    }
}
