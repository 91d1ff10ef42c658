//! Writing a manifest, one look at the file system at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, Metadata};

use gpu_core::{Error, Result};

use super::manifest::{Folder, Manifest, State};
use super::place::Place;
use super::stamp::Stamp;
use super::watch::Watch;
use crate::digest::Digest;
use crate::environment::about;

/// What a compile depended on.
pub(crate) struct Observed {
    pub manifest: Manifest,
    /// Something may have changed while the compiler ran.
    pub is_doubtful: bool,
    /// The stamps of all files that were looked at. If two compiles in a row give the same stamps
    /// and manifest, nothing changed during the second.
    pub times: Vec<Stamp>,
    /// A `__has_include` may have asked about one of our standard headers.
    pub probes_standard_header: bool,
}

pub(crate) struct Observer<'a> {
    pub(super) roots: &'a [String],
    pub(super) watch: &'a Watch,
    pub(super) is_doubtful: bool,
    pub(super) probes_standard_header: bool,
    seen: HashMap<Place, Option<Metadata>>,
    folders: BTreeMap<Place, (BTreeSet<String>, BTreeMap<String, State>)>,
    times: BTreeMap<Place, Stamp>,
    /// The first error that left open whether a file exists.
    failure: Option<Error>,
}

impl<'a> Observer<'a> {
    pub fn new(roots: &'a [String], watch: &'a Watch) -> Self {
        let (is_doubtful, probes_standard_header, seen, folders, times) = Default::default();
        Self {
            roots,
            watch,
            is_doubtful,
            probes_standard_header,
            seen,
            folders,
            times,
            failure: None,
        }
    }

    /// What is there, through any links.
    pub(super) fn look(&mut self, place: &Place) -> Option<&Metadata> {
        if !self.seen.contains_key(place) {
            let in_folder = place.path.is_empty() || self.is_folder(&place.split().0);
            let found = in_folder.then(|| fs::metadata(place.locate(self.roots)).ok()).flatten();
            self.seen.insert(place.clone(), found);
        }
        self.seen[place].as_ref()
    }

    fn is_folder(&mut self, place: &Place) -> bool {
        self.look(place).is_some_and(Metadata::is_dir)
    }

    /// Notes what is at `place`, and gives the place that settles it: `a`, if `a/b/c.h` is absent
    /// because there is no `a`.
    pub(super) fn note_presence(&mut self, place: &Place) -> Place {
        let (folder, name) = place.split();
        if !folder.path.is_empty() && !self.is_folder(&folder) {
            return self.note_presence(&folder);
        }
        let (absent, items) = self.folders.entry(folder.clone()).or_default();
        if !absent.contains(name) && !items.contains_key(name) {
            let path = place.locate(self.roots);
            match State::at(&path) {
                Ok(Some(state)) => drop(items.insert(name.into(), state)),
                Ok(None) => drop(absent.insert(name.into())),
                Err(error) => self.failure = Some(about("looking at", path.as_ref())(error)),
            }
        }
        place.clone()
    }

    /// Notes the answer to a `__has_include`, which a file's removal changes too.
    pub(super) fn note_probe(&mut self, place: &Place) {
        let settling = self.note_presence(place);
        let (folder, name) = settling.split();
        let was_absent =
            folder.path.is_empty() && folder.root.is_some_and(|root| self.watch.lacked(root, name));
        let watch = self.watch;
        if self.look(&settling).is_none() && !was_absent {
            self.is_doubtful |= self.look(&folder).is_some_and(|it| watch.doubts(it));
        }
    }

    pub(super) fn note_contents(&mut self, place: &Place, size: u64, digest: Digest) {
        self.note(place, State::Read { size, digest });
    }

    /// Notes that two places are one folder.
    pub(super) fn note_alias(&mut self, alias: &Place, folder: &Place) {
        self.note(&alias.join("."), State::SameAs(folder.clone()));
    }

    fn note(&mut self, place: &Place, state: State) {
        let (folder, name) = place.split();
        self.folders.entry(folder).or_default().1.insert(name.into(), state);
    }

    /// Looks at the time of a file, and of each step on the way to it.
    fn check_times(&mut self, place: &Place) {
        if place.path.is_empty() || self.times.contains_key(place) {
            return;
        }
        let path = place.locate(self.roots);
        let step = fs::symlink_metadata(&path).ok();
        let target =
            step.clone().filter(|it| !it.is_symlink()).or_else(|| fs::metadata(&path).ok());
        let file = target.filter(|it| !it.is_dir());
        let is_up = matches!(place.split().1, "." | "..");
        self.is_doubtful |= step.as_ref().is_none_or(|it| !is_up && self.watch.doubts_step(it))
            || file.as_ref().is_some_and(|it| self.watch.doubts(it));
        self.times.insert(place.clone(), file.as_ref().map(Stamp::of).unwrap_or_default());
        self.check_times(&place.split().0);
    }

    pub fn finish(mut self) -> Result<Observed> {
        self.failure.take().map_or(Ok(()), Err)?;
        let mut manifest = Manifest::default();
        for (place, (absent, items)) in std::mem::take(&mut self.folders) {
            // Last of all, so that an edit made while we read the files shows too.
            for (name, state) in &items {
                // A file that we may not look at has no times, so its folder's are used.
                let step = place.join(name);
                let is_hidden = *state == State::Denied && self.look(&step).is_none();
                self.check_times(if is_hidden { &place } else { &step });
            }
            let absent = Vec::from_iter(absent).join("/");
            manifest.folders.push(Folder { place, absent, items: items.into_iter().collect() });
        }
        Ok(Observed {
            manifest,
            is_doubtful: self.is_doubtful || self.watch.roots_moved(self.roots),
            times: self.times.into_values().collect(),
            probes_standard_header: self.probes_standard_header,
        })
    }
}
