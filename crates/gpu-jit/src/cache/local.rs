//! Looking in memory, on disk and in the bundles, with every header checked.

use std::cell::RefCell;
use std::sync::Arc;

use gpu_core::internal::support::{lock, report};
use gpu_core::{ErrorKind, Result};

use super::Inner;
use super::serve::{Scope, Wanted};
use crate::artifact::{Artifact, Origin};
use crate::digest::Digest;
use crate::headers::Stamps;
use crate::store::{Disk, Entry, Row};

/// Checks entries against the headers, for one request.
pub(super) struct Checker<'a> {
    scope: Scope<'a>,
    /// The entries of a batch have one manifest, which is checked once.
    last: RefCell<Option<(Arc<Entry>, Stamps)>>,
}

impl<'a> Checker<'a> {
    pub fn new(scope: Scope<'a>) -> Self {
        Self { scope, last: RefCell::default() }
    }

    /// Returns fresh stamps if the entry's headers are unchanged, and otherwise `None`.
    pub fn check(&self, entry: &Arc<Entry>, known: &Stamps) -> Option<Stamps> {
        let mut last = self.last.borrow_mut();
        if last.as_ref().is_none_or(|(checked, _)| checked.manifest != entry.manifest) {
            let Scope { roots, named, .. } = self.scope;
            let manifest =
                entry.manifest.as_ref().filter(|it| named.iter().all(|path| it.covers(path)));
            *last = Some((entry.clone(), manifest?.check(roots, known)?));
        }
        last.as_ref().map(|(_, stamps)| stamps.clone())
    }
}

impl Inner {
    /// Looks for each missing artifact in memory, on disk and in the bundles. Returns whether all
    /// have now been found.
    pub(super) fn find_locally(&self, scope: Scope<'_>, wanted: &mut [Wanted]) -> bool {
        let checker = Checker::new(scope);
        for Wanted { key, found, .. } in wanted.iter_mut().filter(|it| it.found.is_none()) {
            *found = (self.in_memory(*key, &checker))
                .or_else(|| self.on_disk(self.disk.as_ref()?, *key, &checker))
                .or_else(|| self.in_bundles(*key, &checker));
        }
        wanted.iter().all(|it| it.found.is_some())
    }

    fn in_memory(&self, key: Digest, checker: &Checker<'_>) -> Option<Artifact> {
        let variants = self.memory.variants(key);
        variants.iter().find_map(|held| {
            let known = lock(&held.stamps).clone();
            let fresh = checker.check(&held.entry, &known)?;
            self.memory.touch(held);
            if let Some((disk, id)) = self.disk.as_ref().zip(held.on_disk) {
                disk.touch(id, None, !Arc::ptr_eq(held, &variants[0]));
            }
            if fresh != known {
                *lock(&held.stamps) = fresh;
            }
            Some(Artifact::new(held.entry.clone(), held.resident.clone(), Origin::Memory))
        })
    }

    fn on_disk(&self, disk: &Disk, key: Digest, checker: &Checker<'_>) -> Option<Artifact> {
        let rows = disk.variants(key);
        let try_row = |row: &Row| -> Result<Option<Artifact>> {
            let entry = Arc::new(Entry::unseal_own(&row.sealed)?);
            let Some(stamps) = checker.check(&entry, &row.stamps).filter(|_| entry.key == key)
            else {
                return Ok(None);
            };
            let resident = self.memory.share(entry.code, || match &row.code {
                Some(sealed) => entry.unseal_own_code(sealed),
                None => entry.unseal_code(&disk.code(entry.code)?),
            })?;
            if stamps != row.stamps {
                disk.put_stamps(row.id, &stamps);
            }
            disk.touch(row.id, Some(row.used), row.id != rows[0].id);
            self.memory.insert(key, &entry, &resident, Some(row.id), stamps);
            Ok(Some(Artifact::new(entry, resident, Origin::Disk)))
        };
        rows.iter().find_map(|row| match try_row(row) {
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::Unsupported) =>
            {
                tracing::warn!(
                    "dropping an entry of the cache in {}: {error}",
                    disk.folder().display()
                );
                disk.tolerate(disk.remove(row.id)).and(None)
            }
            result => disk.tolerate(result)?,
        })
    }

    fn in_bundles(&self, key: Digest, checker: &Checker<'_>) -> Option<Artifact> {
        let mut places = self
            .bundles
            .iter()
            .flat_map(|bundle| bundle.find(key).iter().map(move |at| (bundle, *at)));
        places.find_map(|(bundle, at)| {
            let entry = Arc::new(report("reading a bundle", bundle.entry(at))?);
            let stamps = checker.check(&entry, &Stamps::default())?;
            let resident = self.memory.share(entry.code, || Ok(bundle.code(at, &entry)?.0));
            let resident = report("reading a bundle", resident)?;
            self.memory.insert(key, &entry, &resident, None, stamps);
            Some(Artifact::new(entry, resident, Origin::Bundle))
        })
    }
}
