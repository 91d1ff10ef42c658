//! Retracing a compiler's search for headers.
//!
//! Compilers report the files that they read, but not where they looked in vain. So this follows
//! the directives of those files through the search folders, and notes each place on the way.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::rc::Rc;

use gpu_core::{Result, fail};

use super::macros::{HeaderName, Macros};
use super::manifest::read;
use super::observe::Observer;
use super::place::Place;
use super::reported::{FileId, Reported, id};
use super::scan::{Directive, directives};
use crate::digest::Digest;
use crate::standard;

const MAX_HEADERS: usize = 100_000;
const MAX_HEADER_SIZE: u64 = 1 << 30;
/// Links and `..` can give a folder any number of paths. Past so many, they are noted as aliases.
const MAX_SPELLINGS: usize = 4;

/// The folders that one compiler searches, as indices of the compile's roots.
#[derive(Clone, Debug, Default)]
pub(crate) struct Search {
    /// Those that it is given, in order.
    pub given: Vec<u32>,
    /// The host compiler's own, which come later.
    pub system: Vec<u32>,
}

/// One run of a compiler.
pub(crate) struct CompilerRun<'a> {
    pub search: &'a Search,
    /// Source that is in the key, and the root that its quoted includes try first.
    pub texts: Vec<(&'a [u8], Option<u32>)>,
    /// The names of the in-memory headers.
    pub in_memory: Vec<&'a str>,
    /// The files that the compiler says it read. If it cannot say, all that it may have read count.
    pub reported: Option<&'a [String]>,
    /// Files that flags name and that are source, with includes of their own.
    pub named_sources: Vec<&'a str>,
    /// All files that flags name, such as archives.
    pub named: &'a [String],
}

struct Header {
    size: u64,
    digest: Digest,
    directives: Vec<Directive>,
}

struct Walk<'a, 'o> {
    observer: &'a mut Observer<'o>,
    /// Each search folder, and whether a match there surely ends the search.
    folders: Vec<(Place, bool)>,
    in_memory: &'a [&'a str],
    reported: Option<Reported<'a>>,
    headers: HashMap<FileId, Rc<Header>>,
    entered: HashSet<Place>,
    /// The paths by which each root has led to a folder.
    spellings: HashMap<(Option<u32>, FileId), Vec<Place>>,
    queue: Vec<(Place, Rc<Header>)>,
    searched: HashSet<(HeaderName, Option<Place>, bool)>,
    macros: Macros,
    /// Directives that need all macros to be known, each with its file's folder.
    deferred: Vec<(Directive, Option<Place>)>,
    renames_lines: bool,
}

impl Observer<'_> {
    /// Notes all that `run` depended on. It is an error if that cannot be known.
    pub fn retrace(&mut self, run: &CompilerRun<'_>) -> Result<()> {
        let root = |index: &u32| Place::root(*index);
        let all: Vec<_> = run.search.given.iter().chain(&run.search.system).map(root).collect();
        let ids: Vec<_> = all.iter().map(|folder| self.look(folder).map(id)).collect();
        // GCC moves a given folder back if it is also a system folder.
        let is_final = |at: usize| at < run.search.given.len() && !ids[at + 1..].contains(&ids[at]);
        let files = run.reported.unwrap_or_default().iter().map(|path| (path, fs::metadata(path)));
        let files: Vec<_> = files.filter_map(|(path, file)| Some((path, file.ok()?))).collect();
        let mut walk = Walk {
            observer: self,
            folders: all
                .into_iter()
                .enumerate()
                .map(|(at, folder)| (folder, is_final(at)))
                .collect(),
            in_memory: &run.in_memory,
            reported: run.reported.map(|_| Reported::new(&files)),
            headers: HashMap::new(),
            entered: HashSet::new(),
            spellings: HashMap::new(),
            queue: Vec::new(),
            searched: HashSet::new(),
            macros: Macros::default(),
            deferred: Vec::new(),
            renames_lines: false,
        };
        for (text, folder) in &run.texts {
            walk.follow(&directives(text), folder.as_ref().map(root), "the source")?;
        }
        run.named_sources.iter().try_for_each(|path| walk.enter(Place::absolute(path)))?;
        walk.settle()?;
        for (path, file) in files.iter().rev() {
            if !walk.headers.contains_key(&id(file)) {
                walk.adopt(path)?;
            }
        }
        walk.settle()?;
        walk.note_probes()?;
        if files.len() < run.reported.map_or(0, <[_]>::len) {
            if !walk.renames_lines {
                fail!(Unsupported, "a header that it read is gone");
            }
            self.is_doubtful = true;
        }
        for path in run.named {
            let contents = fs::read(path)?;
            self.note_contents(
                &Place::absolute(path),
                contents.len() as u64,
                Digest::of(&contents),
            );
        }
        Ok(())
    }
}

impl Walk<'_, '_> {
    fn follow(
        &mut self,
        directives: &[Directive],
        folder: Option<Place>,
        file: &str,
    ) -> Result<()> {
        for directive in directives {
            match directive {
                Directive::Include { operand, is_next } => match HeaderName::parse(operand) {
                    Some(name) => self.include(name, folder.as_ref(), *is_next)?,
                    None => self.deferred.push((directive.clone(), folder.clone())),
                },
                Directive::Define(definition) => self.macros.define(definition),
                Directive::Condition(_) => self.deferred.push((directive.clone(), folder.clone())),
                Directive::Line => self.renames_lines = true,
                Directive::Clock(name) => fail!(Unsupported, "{file} uses {name}"),
            }
        }
        Ok(())
    }

    /// Follows includes, plain and computed, until they lead to nothing new.
    fn settle(&mut self) -> Result<()> {
        loop {
            while let Some((place, header)) = self.queue.pop() {
                self.follow(&header.directives, Some(place.split().0), &place.path)?;
            }
            for (operand, folder, is_next) in self.computed_includes() {
                match self.macros.included(&operand) {
                    Some(names) => names
                        .into_iter()
                        .try_for_each(|it| self.include(it, folder.as_ref(), is_next))?,
                    None => fail!(Unsupported, "`#include {operand}` can mean too many headers"),
                }
            }
            if self.queue.is_empty() {
                return Ok(());
            }
        }
    }

    fn computed_includes(&self) -> Vec<(String, Option<Place>, bool)> {
        let computed = self.deferred.iter().filter_map(|(directive, folder)| match directive {
            Directive::Include { operand, is_next } => {
                Some((operand.clone(), folder.clone(), *is_next))
            }
            _ => None,
        });
        computed.collect()
    }

    /// Where a name is looked for, and whether a match there surely ends the search.
    fn candidates(
        &self,
        name: &HeaderName,
        includer: Option<&Place>,
    ) -> Result<Vec<(Place, bool)>> {
        if name.path.contains(char::REPLACEMENT_CHARACTER) {
            fail!(Unsupported, "the header name {:?} is not UTF-8", name.path);
        }
        if name.path.starts_with('/') {
            return Ok(vec![(Place::absolute(&name.path), true)]);
        }
        let beside = includer.filter(|_| name.is_quoted).map(|folder| (folder, true));
        let folders =
            beside.into_iter().chain(self.folders.iter().map(|(folder, ends)| (folder, *ends)));
        let places = folders.map(|(folder, ends)| (folder.descend(&name.path), ends));
        Ok(places.filter(|(place, _)| !place.path.is_empty()).collect())
    }

    fn include(&mut self, name: HeaderName, includer: Option<&Place>, is_next: bool) -> Result<()> {
        let includer = includer.filter(|_| name.is_quoted);
        if !self.searched.insert((name.clone(), includer.cloned(), is_next)) {
            return Ok(());
        }
        let is_in_memory = self.in_memory.contains(&&*Place::absolute(&name.path).path);
        let (mut passed, mut was_followed) = (Vec::new(), self.reported.is_none() || is_in_memory);
        for (place, ends_search) in self.candidates(&name, includer)? {
            if !self.was_read(&place)? {
                passed.push(place);
                continue;
            }
            self.enter(place)?;
            was_followed = true;
            if ends_search && !is_next {
                break;
            }
        }
        // Otherwise the directive is in a branch that was not taken.
        if was_followed {
            passed.iter().for_each(|place| drop(self.observer.note_presence(place)));
        }
        Ok(())
    }

    fn was_read(&mut self, place: &Place) -> Result<bool> {
        let roots = self.observer.roots;
        let Some(file) = self.observer.look(place).filter(|file| !file.is_dir()) else {
            return Ok(false);
        };
        // nvcc misreports such names.
        match self.reported.as_mut().filter(|_| !place.path.contains(['\\', '"'])) {
            Some(reported) => Ok(reported.has(file, || place.locate(roots))?),
            None => Ok(true),
        }
    }

    /// The place itself. If its folder has already been reached by `MAX_SPELLINGS` other paths, the
    /// same file by the first of those.
    fn respell(&mut self, place: Place) -> Place {
        let (folder, name) = place.split();
        let Some(id) = self.observer.look(&folder).map(id) else { return place };
        let known = self.spellings.entry((folder.root, id)).or_default();
        if known.contains(&folder) {
            return place;
        }
        if known.len() < MAX_SPELLINGS {
            known.push(folder);
            return place;
        }
        self.observer.note_alias(&folder, &known[0]);
        known[0].join(name)
    }

    fn enter(&mut self, place: Place) -> Result<()> {
        let place = self.respell(place);
        let path = place.locate(self.observer.roots);
        let file =
            self.observer.look(&place).filter(|it| it.is_file() && it.len() <= MAX_HEADER_SIZE);
        let Some((file, size)) =
            file.map(|it| (id(it), it.len())).filter(|_| self.entered.len() < MAX_HEADERS)
        else {
            fail!(Unsupported, "{path} is not a plain file, or passes the limits on headers");
        };
        if let Entry::Vacant(vacant) = self.headers.entry(file) {
            let text = read(&path, size)?;
            let header = Header {
                size: text.len() as u64,
                digest: Digest::of(&text),
                directives: directives(&text),
            };
            vacant.insert(Rc::new(header));
        }
        let header = self.headers[&file].clone();
        self.observer.note_contents(&place, header.size, header.digest);
        if self.entered.insert(place.clone()) {
            self.queue.push((place, header));
        }
        Ok(())
    }

    /// Accounts for a reported file that no directive was seen to include. It assumes that any
    /// computed `#include` may have named it, by its path in any search folder.
    fn adopt(&mut self, path: &str) -> Result<()> {
        let includers = self.computed_includes().into_iter().map(|(_, folder, _)| folder);
        let includers: HashSet<_> = includers.chain([None]).collect();
        let mut is_placed = false;
        for (index, root) in (0..).zip(self.observer.roots) {
            let Some(name) = Path::new(path).strip_prefix(root).ok().and_then(Path::to_str) else {
                continue;
            };
            for includer in &includers {
                self.include(
                    HeaderName { path: name.into(), is_quoted: true },
                    includer.as_ref(),
                    false,
                )?;
            }
            self.enter(Place::root(index).descend(name))?;
            is_placed = true;
        }
        if !is_placed {
            self.enter(Place::absolute(path))?;
        }
        self.settle()
    }

    fn note_probes(&mut self) -> Result<()> {
        let probing = self.macros.probing();
        for (directive, folder) in &self.deferred {
            let Directive::Condition(condition) = directive else { continue };
            let Some(names) = self.macros.probed(condition, &probing) else {
                fail!(Unsupported, "`#if {condition}` can ask about too many headers");
            };
            for name in names {
                self.observer.probes_standard_header |= standard::could_answer(&name.path);
                for (place, _) in self.candidates(&name, folder.as_ref())? {
                    self.observer.note_probe(&place);
                }
            }
        }
        Ok(())
    }
}
