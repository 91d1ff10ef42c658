//! Reading and checking the header of one file.
#![forbid(unsafe_code)]

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use ::safetensors::Dtype;
use ::safetensors::tensor::{Metadata, TensorInfo};
use gpu_core::{DType, Error, ErrorKind, Result, fail};

use super::Contents;
use super::entry::{Entry, Shard};
use super::listing::Listing;
use crate::format::Format;
use crate::layout::Layout;

/// The format's own limit on a header.
pub(super) const LARGEST_JSON: u64 = 100_000_000;
/// A file starts with its header's length, in this many bytes.
const PREFIX: u64 = 8;

/// Files that are often found in a checkpoint's place, by how they start.
const IMPOSTORS: [(&[u8], &str); 4] = [
    (b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (b"PK\x03\x04", "a zip archive, as `torch.save` writes, and not in the safetensors format"),
    (b"<!", "a web page, as a failed download leaves, and not in the safetensors format"),
    (b"GGUF", "in the GGUF format, and not in the safetensors format"),
];

/// A regular file and its size.
pub(super) fn open(path: &Path) -> Result<(File, u64)> {
    // Opening a pipe would wait for its writer.
    if !path.metadata()?.is_file() {
        fail!(InvalidInput, "it is not a regular file");
    }
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    Ok((file, size))
}

/// Fails with a better cause than a parser's, if `start` shows one.
pub(super) fn refuse_impostor(start: &[u8]) -> Result<()> {
    match IMPOSTORS.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, what)) => fail!(InvalidData, "it is {what}"),
        None => Ok(()),
    }
}

pub(super) fn read(path: &Path) -> Result<Contents> {
    read_contents(path).map_err(|error| error.context(path.display()))
}

fn read_contents(path: &Path) -> Result<Contents> {
    let (file, size) = open(path)?;
    let json = read_json(&file, size)?;
    let Listing { mut tensors, metadata } =
        serde_json::from_str(str::from_utf8(&json).map_err(invalid)?).map_err(invalid)?;
    tensors.sort_unstable_by(|(a, x), (b, y)| (x.data_offsets, a).cmp(&(y.data_offsets, b)));
    let (shard, data) =
        (Arc::new(Shard { file, path: path.to_owned() }), PREFIX + json.len() as u64);
    let entries = tensors.iter().map(|(name, info)| {
        entry(&shard, data, name, info).map_err(|error| error.context(format!("tensor {name:?}")))
    });
    let entries = entries.collect::<Result<Vec<_>>>();
    // This checks that the tensors have their sizes, and tile the data with no gap or overlap.
    let header = Metadata::new(None, tensors).map_err(invalid)?;
    let end = u128::from(data) + header.data_len() as u128;
    if end > size.into() {
        fail!(InvalidData, "it is cut short: it has {size} bytes, and its tensors end at {end}");
    }
    if end < size.into() {
        fail!(InvalidData, "it has {size} bytes, but its tensors end at {end}");
    }
    let (entries, mut names) = (entries?, HashSet::new());
    names.reserve(entries.len());
    if let Some(twice) = entries.iter().find(|entry| !names.insert(entry.name())) {
        fail!(InvalidData, "its header has the name {:?} twice", twice.name());
    }
    Ok(Contents { entries, metadata })
}

fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidData, format!("its header is invalid: {cause}"))
}

fn read_json(file: &File, size: u64) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    file.take(PREFIX).read_to_end(&mut start)?;
    let Some(len) = start.first_chunk().copied().map(u64::from_le_bytes) else {
        fail!(InvalidData, "it is cut short: it has {size} bytes, and so no header");
    };
    if len > LARGEST_JSON {
        file.take(64).read_to_end(&mut start)?;
        refuse_impostor(&start)?;
        fail!(
            InvalidData,
            "it is not in the safetensors format: its header would have {len} bytes, and the \
             limit is {LARGEST_JSON}"
        );
    }
    let mut json = Vec::with_capacity(len.min(size) as usize);
    if (file.take(len).read_to_end(&mut json)? as u64) < len {
        fail!(InvalidData, "it is cut short: it ends within its header of {len} bytes");
    }
    Ok(json)
}

fn entry(shard: &Arc<Shard>, data: u64, name: &str, info: &TensorInfo) -> Result<Entry> {
    let format = Format::new(dtype_of(info.dtype)?)?;
    let layout = match Layout::c_order(&info.shape) {
        Ok(layout) => layout,
        Err(error) => fail!(InvalidData, "{error}"),
    };
    let (start, end) = info.data_offsets;
    // A tensor's safety rests on this size, so it does not rest on another crate's check.
    let Some(size) = format.size_of(layout.len()).filter(|it| end.checked_sub(start) == Some(*it))
    else {
        fail!(InvalidData, "{format} {:?} does not fill the bytes {start}..{end}", info.shape);
    };
    let (shard, name, offset) = (shard.clone(), name.to_owned(), data.saturating_add(start as u64));
    Ok(Entry { shard, name, format, shape: layout.shape, offset, size })
}

fn dtype_of(theirs: Dtype) -> Result<DType> {
    Ok(match theirs {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::U16 => DType::U16,
        Dtype::U32 => DType::U32,
        Dtype::U64 => DType::U64,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        Dtype::C64 => DType::Complex64,
        Dtype::F8_E4M3 => DType::F8E4M3FN,
        Dtype::F8_E4M3FNUZ => DType::F8E4M3FNUZ,
        Dtype::F8_E5M2 => DType::F8E5M2,
        Dtype::F8_E5M2FNUZ => DType::F8E5M2FNUZ,
        Dtype::F8_E8M0 => DType::F8E8M0FNU,
        Dtype::F6_E2M3 => DType::F6E2M3FN,
        Dtype::F6_E3M2 => DType::F6E3M2FN,
        Dtype::F4 => DType::F4E2M1FN,
        newer => fail!(Unsupported, "its type {newer} is newer than this library"),
    })
}
