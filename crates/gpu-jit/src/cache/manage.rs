//! Listing, checking, pruning, exporting and importing the disk tier.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, SystemTime};

use gpu_core::{Arch, ErrorKind, Result, fail};

use super::{Cache, link_key};
use crate::digest::Digest;
use crate::headers::Stamps;
use crate::program::Backend;
use crate::store::{Bundle, BundleWriter, Disk, Entry, Row};

/// A description of one compiled program in the cache's folder, from [`Cache::entries`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EntryInfo {
    /// Its id: 64 hexadecimal digits, the same in every cache and bundle that holds it.
    pub id: String,
    /// The name of its program, or of its operation.
    pub name: String,
    /// The architecture that it was compiled for.
    pub arch: Arch,
    /// The compiler that built it.
    pub backend: Backend,
    /// Its code's size before compression. The entries of a batch share that code.
    pub code_bytes: u64,
    /// How many headers it depends on.
    pub header_count: usize,
    /// When it was last stored or hit.
    pub last_used: SystemTime,
    /// Whether the same program, built from other headers or by another compiler, was used later.
    pub is_superseded: bool,
}

/// The size of the disk tier, from [`Cache::stats`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// How many entries it has.
    pub entries: usize,
    /// How many compiled modules those share.
    pub modules: usize,
    /// The size of its files in bytes. That includes SQLite's log, which `max_size` does not limit.
    pub size: u64,
    /// The limit on its database's size, in bytes.
    pub max_size: u64,
}

/// What [`Cache::verify`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// How many entries are intact.
    pub sound: usize,
    /// How many were damaged, and are now removed.
    pub damaged: usize,
    /// Whether the database itself was damaged, and is now empty.
    pub was_reset: bool,
}

/// What [`Cache::import`] did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// How many entries the cache did not have. If they pass its size limit, some are evicted
    /// again.
    pub new: usize,
    /// How many were left out because their headers cannot be checked, as with `__DATE__`.
    pub skipped: usize,
}

/// Managing the cache's folder.
///
/// These calls block on the disk. Each fails with [`NotFound`](ErrorKind::NotFound) if the cache
/// has no folder, and may fail with an error of the file system.
///
/// ```
/// use gpu_jit::{Bundle, Program};
///
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let folder = tempfile::tempdir()?;
/// # let cache = gpu_jit::Cache::builder().folder(folder.path()).open()?;
/// # let path = folder.path().join("kernels.bundle");
/// cache.compile(&Program::new("__global__ void nothing() {}"), "sm_80".parse()?)?;
/// assert_eq!(cache.export(&path, &cache.entries()?)?, 1);
/// assert_eq!(cache.prune(0)?, 1);
/// assert_eq!(cache.import(&Bundle::open(&path)?)?.new, 1);
/// assert_eq!(cache.verify()?.sound, 1);
/// # Ok::<(), gpu_jit::Error>(())
/// ```
impl Cache {
    fn disk(&self) -> Result<&Disk> {
        match &self.0.disk {
            Some(disk) => Ok(disk),
            None => fail!(NotFound, "this cache has no folder that it can use"),
        }
    }

    /// Counts the entries and bytes in the cache's folder.
    pub fn stats(&self) -> Result<Stats> {
        let disk = self.disk()?;
        let (entries, modules) = disk.counts()?;
        Ok(Stats { entries, modules, size: disk.bytes(), max_size: disk.max_size() })
    }

    /// Lists the intact entries in the cache's folder, the most recently used first.
    pub fn entries(&self) -> Result<Vec<EntryInfo>> {
        let mut seen = HashSet::new();
        let describe = |row: Row| {
            let entry = Entry::unseal(&row.sealed).ok()?.0;
            let backend = entry.facets.get("back end")?.parse().ok()?;
            Some(EntryInfo {
                id: row.id.to_string(),
                arch: entry.facets.get("architecture")?.parse().ok()?,
                backend,
                code_bytes: entry.code_size,
                header_count: entry.manifest.map_or(0, |it| it.header_count()),
                last_used: SystemTime::UNIX_EPOCH
                    .checked_add(Duration::from_micros(row.used.try_into().unwrap_or(0)))?,
                is_superseded: !seen.insert((
                    entry.request,
                    backend,
                    entry.name.clone(),
                    entry.folders,
                )),
                name: entry.name,
            })
        };
        Ok(self.disk()?.all()?.into_iter().filter_map(describe).collect())
    }

    /// Checks the database and every checksum, and removes what is damaged.
    pub fn verify(&self) -> Result<Verification> {
        let disk = self.disk()?;
        let mut found = Verification { sound: 0, damaged: 0, was_reset: !disk.check_integrity()? };
        let mut sound_code = HashSet::new();
        for row in disk.all()? {
            let checked = Entry::unseal(&row.sealed).and_then(|(entry, _)| {
                match sound_code.contains(&entry.code) {
                    true => Ok(entry.code),
                    false => entry.unseal_code(&disk.code(entry.code)?).map(|_| entry.code),
                }
            });
            match checked {
                Ok(code) => {
                    sound_code.insert(code);
                    found.sound += 1;
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::Unsupported) =>
                {
                    disk.remove(row.id)?;
                    found.damaged += 1;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    /// Removes the least recently used entries until the database takes at most `max_size` bytes,
    /// and returns how many it removed. With 0, it removes all.
    pub fn prune(&self, max_size: u64) -> Result<usize> {
        self.disk()?.prune(max_size)
    }

    /// Writes these entries to a bundle, as [`Bundle::write`] does, and returns how many it wrote.
    /// A linked entry is written with those of its parts that the cache still has.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if an entry has been removed since it was listed;
    /// [`InvalidData`](ErrorKind::InvalidData) while any entry of the cache is damaged.
    pub fn export<'a>(
        &self,
        path: impl AsRef<Path>,
        entries: impl IntoIterator<Item = &'a EntryInfo>,
    ) -> Result<usize> {
        let (disk, mut writer) = (self.disk()?, BundleWriter::create(path.as_ref())?);
        let all = disk.all()?;
        let rows: HashMap<_, _> = all.iter().map(|row| (row.id.to_string(), row)).collect();
        let mut parts = HashMap::<_, Vec<_>>::new();
        for row in &all {
            let Ok((entry, _)) = Entry::unseal(&row.sealed) else {
                fail!(
                    InvalidData,
                    "an entry is damaged, and may be the latest build; verify the cache, and compile again"
                );
            };
            parts.entry(link_key::as_part(&entry).to_string()).or_default().push(row);
        }
        let mut add = |row: &Row| {
            let (entry, _) = Entry::unseal(&row.sealed)?;
            let checked_code =
                || disk.code(entry.code).and_then(|it| entry.unseal_code(&it).map(|_| it));
            let added = writer.add(&entry, checked_code);
            added.map_err(|it| it.context(format!("exporting {}", entry.name))).map(|()| entry)
        };
        for EntryInfo { id, name, .. } in entries {
            let Some(row) = rows.get(id) else {
                fail!(NotFound, "the entry {id} of {name} is not in the cache")
            };
            for part in link_key::parts_of(&add(row)?) {
                match parts.get(part) {
                    Some(rows) => rows.iter().try_for_each(|row| add(row).map(drop))?,
                    None => tracing::warn!("a part of {name} is not in the cache; link it again"),
                }
            }
        }
        writer.finish()
    }

    /// Copies a bundle's entries into the cache's folder. Their headers are checked before each
    /// use, like any other entry's.
    ///
    /// # Errors
    /// [`InvalidData`](ErrorKind::InvalidData) if any entry is damaged. Then nothing is imported.
    pub fn import(&self, bundle: &Bundle) -> Result<Imported> {
        let (disk, mut by_code) = (self.disk()?, Vec::<(Digest, usize)>::new());
        let mut checked = HashSet::new();
        for at in 0..bundle.len() {
            let entry = bundle.entry(at)?;
            if checked.insert(entry.code) {
                bundle.code(at, &entry)?;
            }
            by_code.extend(entry.manifest.map(|_| (entry.code, at)));
        }
        // Backwards, since an export lists the most recently used first.
        by_code.reverse();
        let mut new = 0;
        for group in by_code.chunk_by(|a, b| a.0 == b.0) {
            let entries =
                group.iter().map(|(_, at)| bundle.entry(*at)).collect::<Result<Vec<_>>>()?;
            let sealed = entries.iter().map(Entry::seal).collect::<Result<Vec<_>>>()?;
            let rows: Vec<_> =
                entries.iter().zip(&sealed).map(|(entry, it)| (entry, &it[..])).collect();
            new += disk.put(&rows, &bundle.code(group[0].1, &entries[0])?.1, &Stamps::default())?.1;
        }
        Ok(Imported { new, skipped: bundle.len() - by_code.len() })
    }
}
