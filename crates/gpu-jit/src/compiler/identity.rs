//! A compiler's exact build: a digest of its tools.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;

use gpu_core::Result;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::environment::about;
use crate::headers::Stamp;
use crate::parallel::map_in_parallel;

/// Stored in the database: see `docs/formats.md` before changing it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The first is the compiler itself. For nvcc, the second is the host compiler.
    pub tools: Vec<String>,
    pub system_folders: Vec<String>,
    pub is_clang: bool,
    pub digest: Digest,
    stamps: Vec<Stamp>,
    /// The tools were old enough that any edit must change their stamps.
    pub is_settled: bool,
}

impl Identity {
    pub(super) fn new(
        tools: Vec<String>,
        system_folders: Vec<String>,
        is_clang: bool,
    ) -> Result<Self> {
        /// Hundreds of megabytes are hashed in pieces of this size, on all cores.
        const PIECE: u64 = 8 << 20;
        let (mut pieces, mut stamps, mut is_settled) = (Vec::new(), Vec::new(), true);
        for path in &tools {
            let file = fs::metadata(path).map_err(about("reading", Path::new(path)))?;
            stamps.push(Stamp::of(&file));
            is_settled &= Stamp::if_settled(&file) == Stamp::of(&file);
            pieces.extend((0..=file.len() / PIECE).map(|index| (path, index * PIECE)));
        }
        let hash = |(path, offset): &(&String, u64)| {
            let mut file = File::open(path)?;
            file.seek(io::SeekFrom::Start(*offset))?;
            Ok(Digest(blake3::Hasher::new().update_reader(file.take(PIECE))?.finalize().into()))
        };
        let digests = map_in_parallel(&pieces, crate::parallel::cores(), hash, |_, _| {});
        let digest = Digest::of_parts(digests.into_iter().collect::<io::Result<Vec<_>>>()?);
        Ok(Self { tools, system_folders, is_clang, digest, stamps, is_settled })
    }

    pub(super) fn is_unchanged(&self) -> bool {
        let now = self.tools.iter().map(|path| fs::metadata(path).ok().map(|it| Stamp::of(&it)));
        now.eq(self.stamps.iter().copied().map(Some))
    }
}
