//! One request, from the keys to the artifacts.

use std::sync::Arc;

use gpu_core::Result;

use super::Inner;
use crate::artifact::{Artifact, Origin};
use crate::compiler::{self, Linker, Options, Plan};
use crate::digest::Digest;
use crate::headers::{Manifest, Stamps};
use crate::store::{Code, Disk, Entry, Facets};
use crate::unit::Unit;

/// A unit's key, and its artifact once it is found.
pub(super) struct Wanted {
    pub key: Digest,
    pub facets: Facets,
    pub found: Option<Artifact>,
}

impl Wanted {
    pub fn new(facets: Facets) -> Self {
        Self { key: facets.digest(), facets, found: None }
    }

    pub fn of_unit(plan: &Plan<'_>, unit: &Unit) -> Self {
        let mut facets = plan.options.facets(unit);
        plan.add_facets(unit, &mut facets);
        Self::new(facets)
    }
}

/// What entries are checked against.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub roots: &'a [String],
    /// Files that an entry's manifest has to have.
    pub named: &'a [String],
    #[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only the server asks"))]
    pub has_host_library: bool,
    /// If false, nothing is looked up.
    pub is_cached: bool,
}

impl<'a> Scope<'a> {
    pub fn of(plan: &'a Plan<'_>) -> Self {
        let (has_host_library, is_cached) = (plan.host.is_some(), plan.is_cached());
        Self { roots: &plan.roots, named: &plan.named, has_host_library, is_cached }
    }
}

/// The fields of an entry that describe what was asked for, besides its key.
pub(super) struct Label {
    pub request: Digest,
    pub name: String,
    pub folders: Vec<String>,
}

/// Makes the code for the wanted artifacts with these indices. The manifest is `None` if the code
/// must not be cached.
type Make<'a> = &'a dyn Fn(&[usize]) -> Result<(Code, Option<Manifest>)>;

pub(super) fn missing_keys(wanted: &[Wanted]) -> Vec<Digest> {
    wanted.iter().filter(|it| it.found.is_none()).map(|it| it.key).collect()
}

/// Joins the units with these indices into one.
pub(super) type Join<'a> = &'a dyn Fn(&[usize]) -> Result<Unit>;

impl Inner {
    pub(super) fn serve_one(&self, options: &Options<'_>, unit: Unit) -> Result<Artifact> {
        Ok(self.serve(options, std::slice::from_ref(&unit), &|_| Ok(unit.clone()))?.remove(0))
    }

    /// An artifact for each of `units`, which all have host source or all have none.
    pub(super) fn serve(
        &self,
        options: &Options<'_>,
        units: &[Unit],
        join: Join<'_>,
    ) -> Result<Vec<Artifact>> {
        let Some(first) = units.first().filter(|_| !self.is_bundles_only) else {
            return units.iter().map(|unit| self.precompiled(options, unit)).collect();
        };
        let artifacts =
            self.compile_units(&Plan::new(&self.machine, options, first)?, units, join)?;
        // Only the code shows whether it is relocatable, since `-rdc` can come from the
        // environment.
        match artifacts.iter().any(|it| Linker::is_relocatable(it.image())) {
            true => self.link_each_if_possible(artifacts, options.arch),
            false => Ok(artifacts),
        }
    }

    /// What the compiler makes of each of `units`, with no linking.
    pub(super) fn compile_units(
        &self,
        plan: &Plan<'_>,
        units: &[Unit],
        join: Join<'_>,
    ) -> Result<Vec<Artifact>> {
        let wanted = units.iter().map(|unit| Wanted::of_unit(plan, unit)).collect();
        let label = |at: usize| Label {
            request: plan.options.facets(&units[at]).digest(),
            name: units[at].name.clone(),
            folders: plan.options.given_folders(),
        };
        self.find_or_make(Scope::of(plan), wanted, &label, &|missing| {
            let _permit = self.permits.take(plan);
            compiler::build(
                plan,
                &join(missing)?,
                self.worker.as_deref(),
                &self.precompiled_headers,
            )
        })
    }

    /// Tries the tiers in their order, then makes what is still missing into one module.
    pub(super) fn find_or_make(
        &self,
        scope: Scope<'_>,
        mut wanted: Vec<Wanted>,
        label: &dyn Fn(usize) -> Label,
        make: Make<'_>,
    ) -> Result<Vec<Artifact>> {
        if !scope.is_cached {
            self.make_missing(scope, &mut wanted, label, make)?;
        } else if !self.find_locally(scope, &mut wanted) {
            let _keys =
                self.locks.lock(missing_keys(&wanted), self.disk.as_deref().map(Disk::folder));
            self.disk.iter().for_each(|disk| disk.refresh());
            if !self.find_locally(scope, &mut wanted) {
                let _lease = self.find_remotely(scope, &mut wanted);
                self.make_missing(scope, &mut wanted, label, make)?;
            }
        }
        Ok(wanted.into_iter().filter_map(|it| it.found).collect())
    }

    fn make_missing(
        &self,
        scope: Scope<'_>,
        wanted: &mut [Wanted],
        label: &dyn Fn(usize) -> Label,
        make: Make<'_>,
    ) -> Result<()> {
        let missing: Vec<_> = (0..wanted.len()).filter(|at| wanted[*at].found.is_none()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let (code, manifest) = make(&missing)?;
        let (id, code_size) = code.identify()?;
        let resident = self.memory.share(id, || Ok(code))?;
        let stamps = manifest.as_ref().and_then(|it| it.check(scope.roots, &Stamps::default()));
        let mut artifacts = Vec::new();
        for at in missing {
            let (Wanted { key, facets, found }, Label { request, name, folders }) =
                (&mut wanted[at], label(at));
            let entry = Arc::new(Entry {
                request,
                key: *key,
                name,
                facets: std::mem::take(facets),
                folders,
                manifest: manifest.clone(),
                code: id,
                code_size,
            });
            *found = Some(Artifact::new(entry, resident.clone(), Origin::Compiler));
            artifacts.extend(found.clone());
        }
        if manifest.is_some() {
            self.keep(&artifacts, stamps.unwrap_or_default(), None);
        }
        Ok(())
    }

    /// Stores artifacts that share their code. `fetched` is that code's envelope if it came from
    /// the server, and then nothing is published back.
    pub(super) fn keep(&self, artifacts: &[Artifact], stamps: Stamps, fetched: Option<&[u8]>) {
        let store = || {
            let sealed_code =
                fetched.map_or_else(|| artifacts[0].resident.code.seal(), |it| Ok(it.into()))?;
            let sealed = artifacts.iter().map(|it| it.entry.seal()).collect::<Result<Vec<_>>>()?;
            let entries: Vec<_> = artifacts
                .iter()
                .zip(&sealed)
                .map(|(it, sealed)| (&*it.entry, &sealed[..]))
                .collect();
            let stored = self
                .disk
                .as_ref()
                .and_then(|disk| disk.tolerate(disk.put(&entries, &sealed_code, &stamps)));
            if fetched.is_none() {
                self.shared.publish(&entries, &sealed_code, &artifacts[0].resident.code);
            }
            Ok::<_, gpu_core::Error>(stored.unwrap_or_default().0)
        };
        let ids = gpu_core::internal::support::report("storing compiled code", store())
            .unwrap_or_default();
        for (at, Artifact { entry, resident, .. }) in artifacts.iter().enumerate() {
            self.memory.insert(entry.key, entry, resident, ids.get(at).copied(), stamps.clone());
        }
    }
}
