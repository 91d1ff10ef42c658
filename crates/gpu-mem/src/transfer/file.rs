//! Reading files into device memory.
//!
//! They are read and not mapped, so one that shrinks meanwhile gives an error and not SIGBUS.
#![forbid(unsafe_code)]

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::path::Path;

use bytemuck::Pod;
use gpu_core::{DeviceCopy, Result, Stream, fail};
use rustix::io::{pread, retry_on_intr};

use super::joined::Joined;
use super::read_ahead;
use super::ring::Progress;
use super::scatter::scatter;
use crate::SliceMut;
use crate::buffer::cast_for_copy;

/// Each step starts at a new place in the file, and the kernel reads ahead only once a second read
/// follows on. So long steps are read in pieces.
const LONGEST_READ: usize = 256 << 10;

/// Where some bytes start in a file.
#[derive(Clone, Copy, Debug)]
pub struct FilePosition<'a> {
    /// Its own position is neither used nor moved.
    pub file: &'a File,
    /// What errors call it.
    pub path: Option<&'a Path>,
    /// In bytes. With the length that is read it fits a `u64`.
    pub offset: u64,
}

impl FilePosition<'_> {
    fn key(&self) -> (i32, u64) {
        (self.file.as_raw_fd(), self.offset)
    }

    fn advanced(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }

    fn read(mut self, mut out: &mut [MaybeUninit<u8>]) -> Result<()> {
        while !out.is_empty() {
            let len = out.len().min(LONGEST_READ);
            let read = || pread(self.file, &mut out[..len], self.offset).map(|(it, _)| it.len());
            let count = retry_on_intr(read).map_err(std::io::Error::from)?;
            if count == 0 {
                fail!(InvalidData, "the file has shrunk, and has no byte {}", self.offset);
            }
            (self, out) = (self.advanced(count), &mut out[count..]);
        }
        Ok(())
    }
}

/// Fills each target from its position. Blocks until that is done.
pub fn read_files(
    mut reads: Vec<(FilePosition<'_>, SliceMut<'_, u8>)>,
    stream: &Stream,
    progress: Progress<'_>,
) -> Result<()> {
    // In the files' order, neighbours share system calls and the kernel can read ahead.
    reads.sort_by_key(|(from, _)| from.key());
    let mut sources = Joined::<FilePosition<'_>>::new();
    for (from, to) in &reads {
        sources.push(*from, to.len(), |last, len| last.advanced(len).key() == from.key());
    }
    let sources = sources.map(|it, len| (it, read_ahead::is_worthwhile(it.file, it.offset, len)));
    let fill = |start, out: &mut [MaybeUninit<u8>]| {
        sources.cut(start, out.len()).try_for_each(|((source, is_cold), offset, place)| {
            let from = source.advanced(offset);
            if *is_cold {
                read_ahead::fetch(from.file, from.offset, place.len());
            }
            from.read(&mut out[place]).map_err(|error| match from.path {
                Some(path) => error.context(path.display()),
                None => error.context("reading a file"),
            })
        })
    };
    scatter(reads.into_iter().map(|(_, to)| to), stream, fill, progress)
}

pub(crate) fn from_file<T: DeviceCopy + Pod>(
    to: SliceMut<'_, T>,
    file: &File,
    offset: u64,
    stream: &Stream,
) -> Result<()> {
    let (metadata, bytes) = (file.metadata()?, to.size_in_bytes());
    // A block device states no size here.
    let size = if metadata.is_file() { metadata.len() } else { u64::MAX };
    if offset.checked_add(bytes as u64).is_none_or(|end| end > size) {
        fail!(
            OutOfBounds,
            "{bytes} bytes at offset {offset} pass the end of a file of {size} bytes"
        );
    }
    read_files(vec![(FilePosition { file, path: None, offset }, cast_for_copy(to))], stream, None)
}
