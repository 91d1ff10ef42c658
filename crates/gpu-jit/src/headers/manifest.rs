//! What the file system told a compile, and checking that it still says so.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::place::Place;
use super::stamp::{Stamp, Stamps};
use crate::digest::Digest;
use crate::standard;

/// The root index that stands for our standard headers in `pinned`. Its path is their digest.
const STANDARD_HEADERS: u32 = u32::MAX;

/// Part of a stored entry: see `docs/formats.md` before changing it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(super) folders: Vec<Folder>,
    /// Roots whose path is embedded in the code, so that they may not move.
    pub(super) pinned: Vec<(u32, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Folder {
    pub place: Place,
    /// Names that it does not hold, with `/` between them.
    pub absent: String,
    pub items: Vec<(String, State)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    /// A symbolic link to nothing. Its target can appear with no change to the link's folder.
    Dangling,
    Folder,
    /// A file that was looked for and not read.
    File,
    Read {
        size: u64,
        digest: Digest,
    },
    /// It may not be read, or the way to it may not be searched.
    Denied,
    /// A folder that is also at another place, where its headers are noted.
    SameAs(Place),
}

/// One way in which the headers are not as they were.
#[derive(Debug)]
pub(crate) struct Change {
    path: String,
    what: &'static str,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
        let path = Path::new(&self.path);
        let short = here.and_then(|here| path.strip_prefix(here).ok());
        let short = short.filter(|it| !it.as_os_str().is_empty()).unwrap_or(path);
        write!(f, "{} {}", short.display(), self.what)
    }
}

impl Manifest {
    /// Returns fresh stamps if nothing has changed. A file that still has its stamp in `known` is
    /// not read.
    pub fn check(&self, roots: &[String], known: &Stamps) -> Option<Stamps> {
        self.compare(roots, known, |_| None)
    }

    pub fn changes(&self, roots: &[String]) -> Vec<Change> {
        let mut changes = Vec::new();
        self.compare(roots, &Stamps::default(), |change| {
            changes.push(change);
            Some(())
        });
        changes
    }

    fn items(&self) -> impl Iterator<Item = (&Place, &String, &State)> {
        self.folders
            .iter()
            .flat_map(|it| it.items.iter().map(|(name, state)| (&it.place, name, state)))
    }

    /// How many headers were read.
    pub fn header_count(&self) -> usize {
        self.items().filter(|(.., state)| matches!(state, State::Read { .. })).count()
    }

    /// The paths of the files that were looked for and found, and not read.
    pub fn unread_files(&self, roots: &[String]) -> impl Iterator<Item = String> {
        let unread = self.items().filter(|(.., state)| **state == State::File);
        unread.map(|(folder, name, _)| folder.join(name).locate(roots))
    }

    /// The paths of the files that were found.
    #[cfg(feature = "build")]
    pub fn files(&self, roots: &[String]) -> impl Iterator<Item = String> {
        let files = self.items().filter(|it| matches!(it.2, State::Read { .. } | State::File));
        files.map(|(folder, name, _)| folder.join(name).locate(roots))
    }

    /// For each folder that was looked in from a root: that root, its path, and whether a header
    /// was read there.
    #[cfg(feature = "build")]
    pub fn folders<'a>(
        &'a self,
        roots: &'a [String],
    ) -> impl Iterator<Item = (&'a String, String, bool)> {
        self.folders.iter().filter_map(|Folder { place, items, .. }| {
            let has_header = items.iter().any(|it| matches!(it.1, State::Read { .. }));
            Some((roots.get(place.root? as usize)?, place.locate(roots), has_header))
        })
    }

    /// Whether it has the contents of the file at this absolute path.
    pub fn covers(&self, path: &str) -> bool {
        let place = Place::absolute(path);
        let (folder, name) = place.split();
        self.items()
            .any(|it| (it.0, &**it.1) == (&folder, name) && matches!(it.2, State::Read { .. }))
    }

    /// Ties it to our standard headers as they are in this release.
    pub fn pin_standard_headers(&mut self) {
        self.pinned.push((STANDARD_HEADERS, standard::digest().into()));
    }

    /// Ties it to each root whose path is in one of `binaries`, as by `__FILE__` or `-lineinfo`.
    pub fn pin(&mut self, roots: &[String], binaries: &[&[u8]]) {
        let is_embedded = |root: &str| {
            // PTX spells a string as a list of numbers.
            let numbers = Vec::from_iter(root.bytes().map(|byte| byte.to_string())).join(", ");
            let has = |text: &str| {
                binaries.iter().any(|it| memchr::memmem::find(it, text.as_bytes()).is_some())
            };
            has(root) || has(&numbers)
        };
        let embedded = (0..).zip(roots).filter(|(_, root)| is_embedded(root));
        self.pinned.extend(embedded.map(|(index, root)| (index, root.clone())));
    }

    /// Stops when `differs` returns `None`.
    fn compare(
        &self,
        roots: &[String],
        known: &Stamps,
        mut differs: impl FnMut(Change) -> Option<()>,
    ) -> Option<Stamps> {
        let mut differs = |path: &str, what| differs(Change { path: path.into(), what });
        for (index, path) in &self.pinned {
            if *index == STANDARD_HEADERS {
                if path != standard::digest() {
                    differs("gpu-jit's standard headers", "changed")?;
                }
            } else if roots.get(*index as usize) != Some(path) {
                differs(path, "moved, and the code embeds its path")?;
            }
        }
        let (mut known, mut fresh) = (known.0.iter().copied(), Vec::with_capacity(known.0.len()));
        for folder in &self.folders {
            let mut path = folder.place.locate(roots);
            // Adding a name changes its folder's stamp, so one call answers for all absent names.
            let mut suspects = None;
            if !folder.absent.is_empty() {
                let (before, now) = (known.next(), fs::metadata(&path));
                let is_gone = now.as_ref().is_err_and(means_absent);
                let now = now.ok();
                let is_same = before.is_some() && before == now.as_ref().map(Stamp::of);
                suspects = (!is_gone && !is_same).then(|| folder.absent.split('/'));
                fresh.push(
                    before
                        .filter(|_| is_same)
                        .or(now.as_ref().map(Stamp::if_telling))
                        .unwrap_or_default(),
                );
            }
            path.push('/');
            let length = path.len();
            for name in suspects.into_iter().flatten() {
                path.replace_range(length.., name);
                match fs::symlink_metadata(&path) {
                    Ok(_) => differs(&path, NEW)?,
                    Err(error) if means_absent(&error) => {}
                    Err(_) => differs(&path, UNREADABLE)?,
                }
            }
            for (name, state) in &folder.items {
                path.replace_range(length.., name);
                let before = matches!(state, State::Read { .. }).then(|| known.next()).flatten();
                match state.compare(&path, before, roots) {
                    Ok(stamp) => fresh.extend(stamp),
                    Err(what) => differs(&path, what)?,
                }
            }
        }
        Some(Stamps(fresh))
    }
}

const NEW: &str = "is new, and would shadow a header or change a __has_include";
const UNREADABLE: &str = "cannot be read";

/// Whether the error proves that nothing is at the path. Other errors leave that unknown.
fn means_absent(error: &io::Error) -> bool {
    let answers = [libc::ENOENT, libc::ENOTDIR, libc::ELOOP, libc::ENAMETOOLONG];
    error.raw_os_error().is_some_and(|code| answers.contains(&code))
}

impl State {
    /// What a compiler that looks for `path` finds, short of reading it. `None` is nothing.
    pub(super) fn at(path: &str) -> io::Result<Option<Self>> {
        let mut is_link = false;
        let found = fs::symlink_metadata(path).and_then(|step| {
            is_link = step.is_symlink();
            match if is_link { fs::metadata(path)? } else { step } {
                file if file.is_dir() => Ok(Self::Folder),
                file if file.is_file() => File::open(path).map(|_| Self::File),
                _ => Ok(Self::File),
            }
        });
        match found {
            Err(error) if means_absent(&error) => Ok(is_link.then_some(Self::Dangling)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(Some(Self::Denied)),
            found => found.map(Some),
        }
    }

    /// The stamp of a file that was read, or what is different.
    fn compare(
        &self,
        path: &str,
        known: Option<Stamp>,
        roots: &[String],
    ) -> Result<Option<Stamp>, &'static str> {
        let failure = |error: io::Error| if means_absent(&error) { "is gone" } else { UNREADABLE };
        let id = |path: &str| fs::metadata(path).map(|it| (it.dev(), it.ino())).map_err(failure);
        match self {
            Self::Read { size, digest } => match fs::metadata(path).map_err(failure)? {
                now if known == Some(Stamp::of(&now)) => Ok(known),
                now if now.is_file() && now.len() == *size => {
                    let stamp = Stamp::if_telling(&now);
                    let is_same = Digest::of(&read(path, *size).map_err(failure)?) == *digest;
                    if is_same { Ok(Some(stamp)) } else { Err("changed") }
                }
                _ => Err("changed"),
            },
            Self::SameAs(other) if id(path)? == id(&other.locate(roots))? => Ok(None),
            Self::SameAs(_) => Err("leads to another folder"),
            _ => match (self, Self::at(path).map_err(failure)?) {
                (_, Some(now)) if now == *self => Ok(None),
                (Self::Dangling, None) => Ok(None),
                (_, None | Some(Self::Dangling)) => Err("is gone"),
                (_, Some(Self::Denied)) => Err(UNREADABLE),
                (Self::Denied, _) => Err("can be read now"),
                (Self::Dangling, _) => Err(NEW),
                _ => Err("changed"),
            },
        }
    }
}

/// Reads a file that should have `size` bytes. It reads one more, so that a longer file shows.
pub(super) fn read(path: &str, size: u64) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    text.try_reserve_exact(size as usize + 1)?;
    File::open(path)?.take(size + 1).read_to_end(&mut text)?;
    Ok(text)
}
