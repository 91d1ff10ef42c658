//! The envelope of all that is stored: a kind, a version, a size, a checksum and a zstd frame.
#![forbid(unsafe_code)]

use std::sync::Mutex;

use gpu_core::{Error, ErrorKind, Result, fail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zstd::bulk::{Compressor, Decompressor};

use crate::digest::Digest;

const VERSION: u32 = 1;
const HEADER_BYTES: usize = 48;
/// Smaller values are stored uncompressed: that costs a few pages of disk, and makes a hit faster.
const SMALL_BYTES: usize = 16 << 10;
/// zstd's lowest level, which leaves the bytes as they are.
const QUICKEST_TO_READ: i32 = -(1 << 17);
/// In the byte after a frame's magic number (RFC 8878, 3.1.1.1.1).
const CHECKSUM_FLAG: u8 = 1 << 2;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Entry,
    Code,
    Compiler,
    Index,
}

impl Kind {
    fn magic(self) -> &'static [u8; 4] {
        match self {
            Self::Entry => b"GJEN",
            Self::Code => b"GJCO",
            Self::Compiler => b"GJID",
            Self::Index => b"GJIX",
        }
    }

    /// The most bytes that one may have, unpacked.
    pub(super) fn limit(self) -> u64 {
        match self {
            Self::Code => 500 << 20,
            Self::Index => 256 << 20,
            Self::Entry => 32 << 20,
            Self::Compiler => 1 << 20,
        }
    }
}

pub(crate) fn seal(kind: Kind, value: &impl Serialize) -> Result<Vec<u8>> {
    let plain = postcard::to_stdvec(value).map_err(Error::other)?;
    let size = plain.len() as u64;
    if size > kind.limit() {
        fail!(Unsupported, "{size} bytes pass the limit of {} MiB", kind.limit() >> 20);
    }
    let level =
        if plain.len() < SMALL_BYTES { QUICKEST_TO_READ } else { zstd::DEFAULT_COMPRESSION_LEVEL };
    let mut compressor = Compressor::new(level)?;
    compressor.include_checksum(true)?;
    let packed = compressor.compress(&plain)?;
    Ok([
        kind.magic(),
        &VERSION.to_le_bytes()[..],
        &size.to_le_bytes(),
        &Digest::of(&plain).0,
        &packed,
    ]
    .concat())
}

/// The unpacked size and the digest that an envelope claims, and its frame.
pub(super) fn header(kind: Kind, sealed: &[u8]) -> Result<(u64, Digest, &[u8])> {
    let fields = || {
        let (version, rest) = sealed.strip_prefix(kind.magic())?.split_first_chunk()?;
        let (size, rest) = rest.split_first_chunk()?;
        Some((
            u32::from_le_bytes(*version),
            u64::from_le_bytes(*size),
            Digest(*rest.first_chunk()?),
        ))
    };
    match fields() {
        None => Err(damaged("its header is wrong")),
        Some((VERSION, size, _)) if size > kind.limit() => {
            Err(damaged("its size passes the limit"))
        }
        Some((VERSION, size, digest)) => Ok((size, digest, &sealed[HEADER_BYTES..])),
        Some((version, ..)) => {
            fail!(Unsupported, "an entry has version {version}, and this release reads {VERSION}")
        }
    }
}

/// The value, and the digest that names it.
pub(crate) fn unseal<T: DeserializeOwned>(kind: Kind, sealed: &[u8]) -> Result<(T, Digest)> {
    open(kind, sealed, |_, _| false)
}

/// As [`unseal`], but faster, for our own disk. The digest was checked when the value was stored,
/// so only accidental damage is possible, and in a small envelope zstd's checksum finds that.
pub(super) fn unseal_own<T: DeserializeOwned>(kind: Kind, sealed: &[u8]) -> Result<T> {
    let has_checksum = |frame: &[u8]| frame.get(4).is_some_and(|flags| flags & CHECKSUM_FLAG != 0);
    Ok(open(kind, sealed, |size, frame| size < SMALL_BYTES && has_checksum(frame))?.0)
}

fn open<T: DeserializeOwned>(
    kind: Kind,
    sealed: &[u8],
    skips_digest: impl FnOnce(usize, &[u8]) -> bool,
) -> Result<(T, Digest)> {
    let (size, digest, frame) = header(kind, sealed)?;
    if zstd::zstd_safe::get_frame_content_size(frame).ok().flatten() != Some(size) {
        return Err(damaged("its two sizes differ"));
    }
    let mut plain = Vec::new();
    plain.try_reserve_exact(size as usize).map_err(|it| Error::new(ErrorKind::OutOfMemory, it))?;
    let unpacked = unpack(frame, &mut plain);
    if unpacked.is_err() || !(skips_digest(plain.len(), frame) || Digest::of(&plain) == digest) {
        return Err(damaged("its checksum is wrong"));
    }
    match postcard::take_from_bytes(&plain) {
        Ok((value, [])) => Ok((value, digest)),
        _ => Err(damaged("its fields are wrong")),
    }
}

fn unpack(frame: &[u8], plain: &mut Vec<u8>) -> std::io::Result<usize> {
    // Decompressors are reused, since making one runs `cpuid`, which is slow in a virtual machine.
    static IDLE: Mutex<Vec<Decompressor<'static>>> = Mutex::new(Vec::new());
    // Nobody waits for the lock, which in a forked child may never be released.
    let idle = IDLE.try_lock().ok().and_then(|mut idle| idle.pop());
    let mut decompressor = idle.map_or_else(Decompressor::new, Ok)?;
    let size = decompressor.decompress_to_buffer(frame, plain)?;
    if let Ok(mut idle) = IDLE.try_lock() {
        idle.push(decompressor);
    }
    Ok(size)
}

pub(super) fn damaged(how: &str) -> Error {
    Error::new(ErrorKind::InvalidData, format!("an entry is damaged: {how}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::store::Entry;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn damage_never_gives_another_value(text in ".{0,200}", at: prop::sample::Index, flip in 1..=255u8) {
            let mut sealed = seal(Kind::Entry, &text).unwrap();
            let (open, at) = (|bytes: &[u8]| unseal::<String>(Kind::Entry, bytes).ok().map(|it| it.0), at.index(sealed.len()));
            prop_assert_eq!(open(&sealed), Some(text.clone()));
            prop_assert_eq!(open(&sealed[..at]), None);
            sealed[at] ^= flip;
            prop_assert!(open(&sealed).is_none_or(|it| it == text));
            prop_assert!(unseal_own::<String>(Kind::Entry, &sealed).ok().is_none_or(|it| it == text));
        }

        #[test]
        fn a_good_checksum_on_noise_is_not_an_entry(noise: Vec<u8>) {
            prop_assert!(unseal::<Entry>(Kind::Entry, &seal(Kind::Entry, &noise).unwrap()).is_err());
        }
    }

    #[test]
    fn sizes_are_checked_before_anything_is_unpacked() {
        let mut sealed = seal(Kind::Code, &vec![0u8; 2 << 20]).unwrap();
        sealed[..4].copy_from_slice(Kind::Compiler.magic());
        let refusal =
            |sealed: &[u8]| unseal::<Vec<u8>>(Kind::Compiler, sealed).unwrap_err().to_string();
        assert!(refusal(&sealed).contains("passes the limit"));
        sealed[8..16].copy_from_slice(&100u64.to_le_bytes());
        assert!(refusal(&sealed).contains("sizes differ"));
    }
}
