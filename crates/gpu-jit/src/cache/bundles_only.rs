//! Serving from bundles where there is no compiler.

use std::slice;
use std::sync::Arc;

use gpu_core::{Arch, Error, ErrorKind, Result, fail};

use super::Inner;
use super::link_key::{self, Rule};
use crate::artifact::{Artifact, Origin};
use crate::compiler::{Linker, Options};
use crate::digest::Digest;
use crate::headers::Stamps;
use crate::program::Backend;
use crate::store::{Bundle, Entry, Facets};
use crate::unit::Unit;

/// How many entries an error looks through for the nearest.
const MAX_COMPARED: usize = 2_000;

/// What a bundle is searched by.
pub(super) struct Request {
    /// The request's facets name no header, so several entries can match. The other fields choose
    /// among those.
    pub facets: Facets,
    pub name: String,
    pub folders: Vec<String>,
    pub backend: Option<Backend>,
    usual_backend: Backend,
}

impl Request {
    pub fn new(options: &Options<'_>, unit: &Unit) -> Self {
        Self {
            facets: options.facets(unit),
            name: unit.name.clone(),
            folders: options.given_folders(),
            backend: options.program.backend,
            usual_backend: if unit.host_source.is_some() { Backend::Nvcc } else { Backend::Nvrtc },
        }
    }

    /// The request for a link of these, of which there is at least one.
    pub fn of_link(parts: &[Self], arch: Arch, rule: Rule) -> Self {
        Self {
            facets: link_key::request(parts.iter().map(|it| it.facets.digest()), arch, rule),
            name: link_key::name(parts.iter().map(|it| &*it.name)),
            folders: parts.iter().flat_map(|it| it.folders.clone()).collect(),
            ..parts[0]
        }
    }

    fn arch(&self) -> &str {
        self.facets.get("architecture").unwrap_or_default()
    }
}

impl Inner {
    pub(super) fn precompiled(&self, options: &Options<'_>, unit: &Unit) -> Result<Artifact> {
        let request = Request::new(options, unit);
        // Only the code shows whether it is relocatable, since `-rdc` may have come from an
        // environment variable where the bundle was made.
        let found = self.in_a_bundle(&request)?;
        if found.as_ref().is_none_or(|it| Linker::is_relocatable(it.image())) {
            let link = Request::of_link(slice::from_ref(&request), options.arch, Rule::IfPossible);
            if let Some(linked) = self.in_a_bundle(&link)? {
                return Ok(linked);
            }
        }
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, self.describe_miss(&request)))
    }

    pub(super) fn require(&self, request: &Request) -> Result<Artifact> {
        let miss = || Error::new(ErrorKind::NotFound, self.describe_miss(request));
        self.in_a_bundle(request)?.ok_or_else(miss)
    }

    fn in_a_bundle(&self, request: &Request) -> Result<Option<Artifact>> {
        let backend = request.backend.map(|it| it.to_string());
        let choices = [backend.as_deref().unwrap_or_default(), &request.name]
            .into_iter()
            .chain(request.folders.iter().map(String::as_str));
        let key = Digest::of_parts([request.facets.digest(), Digest::of_parts(choices)]);
        if let Some(held) = self.memory.variants(key).first() {
            self.memory.touch(held);
            return Ok(Some(Artifact::new(
                held.entry.clone(),
                held.resident.clone(),
                Origin::Memory,
            )));
        }
        for bundle in &self.bundles {
            if let Some((at, entry)) = choose(bundle, request)? {
                let resident = self.memory.share(entry.code, || Ok(bundle.code(at, &entry)?.0))?;
                let entry = Arc::new(entry);
                self.memory.insert(key, &entry, &resident, None, Stamps::default());
                return Ok(Some(Artifact::new(entry, resident, Origin::Bundle)));
            }
        }
        Ok(None)
    }

    fn describe_miss(&self, request: &Request) -> String {
        let mut facets = request.facets.clone();
        request.backend.into_iter().for_each(|backend| facets.add("back end", backend));
        let entries =
            self.bundles.iter().flat_map(|it| (0..it.len()).filter_map(|at| it.entry(at).ok()));
        let is_related =
            |it: &Entry| it.name == request.name || it.facets.get("source") == facets.get("source");
        let nearest = entries
            .take(MAX_COMPARED)
            .filter(is_related)
            .map(|it| facets.differences_in(&it.facets))
            .min_by_key(Vec::len);
        let nearest = nearest
            .filter(|it| !it.is_empty())
            .map(|it| format!(" Since the nearest entry, {}.", it.join(", and ")));
        format!(
            "no bundle has {} for {} (of {} searched), and this cache compiles nothing.{} Precompile it with {}, \
             then write it with Bundle::write or `gpu-jit export`",
            request.name,
            request.arch(),
            self.bundles.len(),
            nearest.unwrap_or_default(),
            facets.summary(),
        )
    }
}

fn choose(bundle: &Bundle, request: &Request) -> Result<Option<(usize, Entry)>> {
    let mut found = bundle
        .find(request.facets.digest())
        .iter()
        .map(|at| Ok((*at, bundle.entry(*at)?)))
        .collect::<Result<Vec<_>>>()?;
    let is_by = |entry: &Entry, backend: Backend| {
        entry.facets.get("back end") == Some(&backend.to_string())
    };
    found.retain(|(_, entry)| request.backend.is_none_or(|it| is_by(entry, it)));
    let likeness = |entry: &Entry| {
        let is_usual = is_by(entry, request.usual_backend);
        (entry.folders == request.folders, entry.name == request.name, is_usual)
    };
    let best = found.iter().map(|(_, entry)| likeness(entry)).max();
    found.retain(|(_, entry)| Some(likeness(entry)) == best);
    if found.iter().any(|(_, entry)| entry.code != found[0].1.code) {
        fail!(
            InvalidData,
            "a bundle has {} different builds of {} for {}, from other headers or compilers; export only one, \
             or give the program the include folders or the name that it was compiled with",
            found.len(),
            request.name,
            request.arch()
        );
    }
    Ok(found.pop())
}
