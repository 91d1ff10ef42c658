//! Bundles: compiled programs in one file, to ship with an application.
#![forbid(unsafe_code)]

mod write;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use gpu_core::{Result, fail};
use serde::{Deserialize, Serialize};

use super::seal::damaged;
use super::{Entry, Kind, unseal};
use crate::digest::Digest;
use crate::environment::about;
pub(crate) use write::BundleWriter;

const MAGIC: &[u8; 4] = b"GJBU";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = 24;
const MAX_ENTRIES: usize = 1_000_000;

/// An offset in the file, and a length.
type Span = (u64, u64);

/// A format: see `docs/formats.md` before changing it.
#[derive(Default, Serialize, Deserialize)]
struct Index {
    entries: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    key: Digest,
    request: Digest,
    entry: Span,
    code: Span,
}

enum Bytes {
    File(File),
    Memory(Cow<'static, [u8]>),
}

/// A file of compiled programs, to ship with an application.
///
/// A cache that is [given one](crate::CacheBuilder::bundle) only reads it. Clones share it.
///
/// ```
/// use gpu_jit::{Bundle, Cache, Origin, Program};
///
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("kernels.bundle");
/// let (program, arch) = (Program::new("__global__ void nothing() {}"), "sm_80".parse()?);
/// Bundle::write(&path, [&cache.compile(&program, arch)?])?;
///
/// // On a machine with no toolkit:
/// let cache = Cache::builder().bundle(Bundle::open(&path)?).bundles_only(true).open()?;
/// assert_eq!(cache.compile(&program, arch)?.origin(), Origin::Bundle);
/// # Ok::<(), gpu_jit::Error>(())
/// ```
///
/// It holds code that gets executed, and its checksums detect damage but not forgery. So protect it
/// as you do the application.
#[derive(Clone)]
pub struct Bundle(Arc<Inner>);

struct Inner {
    name: String,
    bytes: Bytes,
    index: Index,
    /// Where each key and each request is in the index.
    places: HashMap<Digest, Vec<usize>>,
}

impl Bundle {
    /// Opens a bundle file. It reads the index now, and each entry when that is needed.
    ///
    /// # Errors
    /// [`InvalidData`](crate::ErrorKind::InvalidData) if it is truncated or is not a bundle;
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if a newer release wrote it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(about("opening the bundle", path))?;
        Self::new(path.display().to_string(), file.metadata()?.len(), Bytes::File(file))
    }

    /// Takes a bundle's bytes, such as those of `include_bytes!`, without copying them.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn from_bytes(bytes: impl Into<Cow<'static, [u8]>>) -> Result<Self> {
        let bytes = bytes.into();
        Self::new("in memory".into(), bytes.len() as u64, Bytes::Memory(bytes))
    }

    /// How many entries it has.
    pub fn len(&self) -> usize {
        self.0.index.entries.len()
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn new(name: String, size: u64, bytes: Bytes) -> Result<Self> {
        let index =
            read_index(&bytes, size).map_err(|it| it.context(format!("the bundle {name}")))?;
        let mut places = HashMap::<_, Vec<_>>::new();
        for (at, listed) in index.entries.iter().enumerate() {
            [listed.key, listed.request]
                .into_iter()
                .for_each(|it| places.entry(it).or_default().push(at));
        }
        Ok(Self(Arc::new(Inner { name, bytes, index, places })))
    }

    /// The positions of the entries that have this key, or this request.
    pub(crate) fn find(&self, digest: Digest) -> &[usize] {
        self.0.places.get(&digest).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn entry(&self, at: usize) -> Result<Entry> {
        let listed = &self.0.index.entries[at];
        let entry =
            self.0.bytes.read(listed.entry).and_then(|sealed| match Entry::unseal(&sealed)?.0 {
                entry if (entry.key, entry.request) == (listed.key, listed.request) => Ok(entry),
                _ => Err(damaged("the index names another")),
            });
        self.in_context(entry)
    }

    /// An entry's code, and its envelope.
    pub(crate) fn code(&self, at: usize, entry: &Entry) -> Result<(super::Code, Cow<'_, [u8]>)> {
        let sealed = self.0.bytes.read(self.0.index.entries[at].code);
        self.in_context(sealed.and_then(|sealed| Ok((entry.unseal_code(&sealed)?, sealed))))
    }

    fn in_context<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.context(format!("the bundle {}", self.0.name)))
    }
}

fn read_index(bytes: &Bytes, size: u64) -> Result<Index> {
    let header = bytes.read((0, HEADER_BYTES.min(size)))?;
    if !MAGIC.starts_with(&header[..header.len().min(MAGIC.len())]) {
        fail!(InvalidData, "it is not a gpu-jit bundle");
    }
    let field = |range: std::ops::Range<usize>| {
        Some(header.get(range)?.iter().rev().fold(0, |sum, it| sum << 8 | u64::from(*it)))
    };
    if let Some(version) = field(4..8).filter(|version| *version > u64::from(VERSION)) {
        fail!(
            Unsupported,
            "it has version {version}, from a newer gpu-jit; this release reads {VERSION}"
        );
    }
    let (Some(version), Some(whole), Some(start)) = (field(4..8), field(8..16), field(16..24))
    else {
        fail!(InvalidData, "it is truncated: {size} bytes are less than its header");
    };
    if size < whole {
        fail!(InvalidData, "it is truncated: it has {size} of its {whole} bytes");
    }
    if version != u64::from(VERSION) || size > whole || start > size {
        fail!(InvalidData, "it is damaged: its header does not fit its {size} bytes");
    }
    let (index, _): (Index, _) = unseal(Kind::Index, &bytes.read((start, size - start))?)?;
    let is_inside =
        |(offset, length): Span| offset.checked_add(length).is_some_and(|end| end <= start);
    if index.entries.len() > MAX_ENTRIES
        || !index.entries.iter().all(|it| is_inside(it.entry) && is_inside(it.code))
    {
        fail!(InvalidData, "it is damaged: its index passes its end");
    }
    Ok(index)
}

impl Bytes {
    /// The span must be inside the size that the bundle had when it was opened.
    fn read(&self, (offset, length): Span) -> Result<Cow<'_, [u8]>> {
        if length > 2 * Kind::Code.limit() {
            return Err(damaged("its size passes the limit"));
        }
        Ok(match self {
            Self::Memory(bytes) => bytes[offset as usize..][..length as usize].into(),
            Self::File(file) => {
                let mut bytes = vec![0; length as usize];
                file.read_exact_at(&mut bytes, offset)?;
                bytes.into()
            }
        })
    }
}

impl fmt::Debug for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bundle").field("name", &self.0.name).field("entries", &self.len()).finish()
    }
}
