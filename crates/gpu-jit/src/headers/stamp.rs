//! Knowing that a file is unchanged without reading it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

pub(super) const SECOND: i128 = 1_000_000_000;
/// A second edit within one tick of a file system's clock keeps the first one's time. FAT's tick
/// is the longest, at two seconds.
pub(super) const LONGEST_TICK: i128 = 3 * SECOND;
/// Times before 2001 were made up by whatever built an image, and are the same in each build.
const EARLIEST_REAL_TIME: i128 = 1_000_000_000 * SECOND;

/// A digest of a file's device, inode, size, modification time and change time. No program can
/// set the change time back, as `touch` and `rsync` do with the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp([u8; 16]);

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        let fields = [file.dev(), file.ino(), file.size()].map(i128::from);
        let fields = [fields[0], fields[1], fields[2], modified(file), changed(file)];
        let bytes = fields.map(|field| (field as u64).to_le_bytes());
        let hash = blake3::hash(bytes.as_flattened());
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }

    /// The stamp if any later edit must change it, else one that matches no file. Take it before
    /// reading the file.
    pub fn if_settled(file: &Metadata) -> Self {
        if (now() - changed(file)).abs() > LONGEST_TICK { Self::of(file) } else { Self::default() }
    }

    /// As `if_settled`, but it also distrusts made-up times. It is for files that are cheap to
    /// read.
    pub(super) fn if_telling(file: &Metadata) -> Self {
        if changed(file) > EARLIEST_REAL_TIME { Self::if_settled(file) } else { Self::default() }
    }
}

/// The stamps that go with a manifest's folders and files on this machine, in its order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamps(pub(super) Vec<Stamp>);

impl Stamps {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.as_chunks().0.iter().copied().map(Stamp).collect())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|stamp| stamp.0).collect()
    }
}

pub(super) fn now() -> i128 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as i128)
}

pub(super) fn changed(file: &Metadata) -> i128 {
    i128::from(file.ctime()) * SECOND + i128::from(file.ctime_nsec())
}

pub(super) fn modified(file: &Metadata) -> i128 {
    i128::from(file.mtime()) * SECOND + i128::from(file.mtime_nsec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_was_just_written_gets_no_stamp() {
        let file = tempfile::tempfile().unwrap().metadata().unwrap();
        assert_ne!(Stamp::if_settled(&file), Stamp::of(&file));
    }
}
