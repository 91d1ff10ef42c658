//! What every tier stores. These types are formats: see `docs/formats.md` before changing one.

use std::fmt::Display;

use gpu_core::Result;
use serde::{Deserialize, Serialize};

use super::seal::{Kind, damaged, header, seal, unseal, unseal_own};
use crate::digest::Digest;
use crate::headers::Manifest;

/// The named inputs of a compile. A key is their digest, and two lists tell why two keys differ.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Facets(Vec<(String, String)>);

/// Starts a facet's value that is a digest, which messages do not show.
const DIGEST_MARK: char = '#';

impl Facets {
    pub fn add(&mut self, name: &str, value: impl Display) {
        self.0.push((name.into(), value.to_string()));
    }

    pub fn add_digest(&mut self, name: &str, digest: Digest) {
        self.add(name, format_args!("{DIGEST_MARK}{digest}"));
    }

    pub fn add_digests(&mut self, name: &str, digests: impl Iterator<Item = Digest>) {
        self.add(name, String::from_iter(digests.map(|it| format!("{DIGEST_MARK}{it}"))));
    }

    pub fn digests(&self, name: &str) -> impl Iterator<Item = &str> {
        self.get(name).unwrap_or_default().split(DIGEST_MARK).skip(1)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(it, _)| it == name).map(|(_, value)| value.as_str())
    }

    pub fn digest(&self) -> Digest {
        Digest::of_parts(self.0.iter().flat_map(|(name, value)| [name, value]))
    }

    /// A sentence for each facet that is not as in `earlier`.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let removed = earlier.0.iter().filter(|(name, _)| self.get(name).is_none());
        let removed = removed.filter_map(|(name, _)| self.change_in(name, earlier));
        self.differences_in(earlier).into_iter().chain(removed).collect()
    }

    /// The same, for only those facets that this list has.
    pub fn differences_in(&self, earlier: &Self) -> Vec<String> {
        self.0.iter().filter_map(|(name, _)| self.change_in(name, earlier)).collect()
    }

    fn change_in(&self, name: &str, earlier: &Self) -> Option<String> {
        let [before, now] = [earlier, self].map(|it| it.get(name).unwrap_or("none"));
        let is_opaque = [before, now].iter().any(|it| it.starts_with(DIGEST_MARK));
        let values = if is_opaque { String::new() } else { format!(" from {before} to {now}") };
        (earlier.get(name) != self.get(name)).then(|| format!("the {name} changed{values}"))
    }

    /// The facets as text for a message, without digests and empty lists.
    pub fn summary(&self) -> String {
        let telling =
            self.0.iter().filter(|(_, value)| !value.starts_with(DIGEST_MARK) && value != "[]");
        Vec::from_iter(telling.map(|(name, value)| format!("{name} {value}"))).join(", ")
    }
}

/// One compile's inputs, and the name of its output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The digest of those facets that need no toolkit.
    pub request: Digest,
    /// The digest of all of them.
    pub key: Digest,
    pub name: String,
    pub facets: Facets,
    /// The include folders and the source's own, as the caller gave them.
    pub folders: Vec<String>,
    /// `None` if it cannot be known when the code is stale. Only a bundle holds such an entry.
    pub manifest: Option<Manifest>,
    pub code: Digest,
    /// The code's size before compression.
    pub code_size: u64,
}

impl Entry {
    pub fn seal(&self) -> Result<Vec<u8>> {
        seal(Kind::Entry, self)
    }

    /// The entry and its id.
    pub fn unseal(sealed: &[u8]) -> Result<(Self, Digest)> {
        unseal(Kind::Entry, sealed)
    }

    /// Opens an envelope only if it claims to be this entry's code.
    pub fn unseal_code(&self, sealed: &[u8]) -> Result<Code> {
        self.check_names(sealed)?;
        Ok(unseal(Kind::Code, sealed)?.0)
    }

    /// As [`unseal`](Self::unseal), for a hit on our own disk.
    pub fn unseal_own(sealed: &[u8]) -> Result<Self> {
        unseal_own(Kind::Entry, sealed)
    }

    /// As [`unseal_code`](Self::unseal_code), for a hit on our own disk.
    pub fn unseal_own_code(&self, sealed: &[u8]) -> Result<Code> {
        self.check_names(sealed)?;
        unseal_own(Kind::Code, sealed)
    }

    fn check_names(&self, sealed: &[u8]) -> Result<()> {
        let (size, digest, _) = header(Kind::Code, sealed)?;
        if (size, digest) != (self.code_size, self.code) {
            return Err(damaged("its code is another's"));
        }
        Ok(())
    }
}

/// One compile's output. The entries of an independent batch share it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Code {
    #[serde(with = "serde_bytes")]
    pub image: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub host_library: Option<Vec<u8>>,
    /// Each name expression, and its symbol.
    pub symbols: Vec<(String, String)>,
    pub log: String,
}

impl Code {
    /// The digest and the size by which entries refer to it.
    pub fn identify(&self) -> Result<(Digest, u64)> {
        let plain = postcard::to_stdvec(self).map_err(gpu_core::Error::other)?;
        Ok((Digest::of(&plain), plain.len() as u64))
    }

    pub fn seal(&self) -> Result<Vec<u8>> {
        seal(Kind::Code, self)
    }

    pub fn symbol(&self, expression: &str) -> Option<&str> {
        self.symbols.iter().find(|(it, _)| it == expression).map(|(_, symbol)| symbol.as_str())
    }
}
