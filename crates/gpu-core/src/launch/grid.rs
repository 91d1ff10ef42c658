//! The shape of a launch.

use crate::driver::types::{Handle, LaunchAttribute, LaunchConfig};
use crate::{Result, fail};

/// The size of a grid, a block or a cluster in x, y and z. It converts from a `u32`, or a pair or
/// triple of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dim3([u32; 3]);

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self([x, 1, 1])
    }
}

impl From<(u32, u32)> for Dim3 {
    fn from((x, y): (u32, u32)) -> Self {
        Self([x, y, 1])
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self([x, y, z])
    }
}

/// The shape of a launch: its blocks, threads, dynamic shared memory and clusters.
///
/// ```
/// # use gpu_core::Grid;
/// assert_eq!(Grid::covering(1000), Grid::new(4, 256));
/// let tiled = Grid::new((64, 64), 128).shared_memory(96 << 10).cluster((2, 1));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[doc(alias = "LaunchConfig")]
pub struct Grid {
    /// Wider than the driver's, so that too many is an error at launch and never wraps.
    blocks: [u64; 3],
    threads: [u32; 3],
    pub(super) shared_bytes: usize,
    cluster: Option<[u32; 3]>,
    cooperative: bool,
}

impl Grid {
    /// A grid of `blocks` blocks, each of `threads` threads. With no blocks, a launch does nothing.
    pub fn new(blocks: impl Into<Dim3>, threads: impl Into<Dim3>) -> Self {
        Self {
            blocks: blocks.into().0.map(u64::from),
            threads: threads.into().0,
            shared_bytes: 0,
            cluster: None,
            cooperative: false,
        }
    }

    /// A grid with a thread for each element, in blocks of 256 along x. The last block may have
    /// threads to spare, so the kernel must check its index.
    pub fn covering(elements: usize) -> Self {
        Self { blocks: [elements.div_ceil(256) as u64, 1, 1], ..Self::new(0, 256) }
    }

    /// Gives each block this much dynamic shared memory. Above 48 KiB, the launch raises the
    /// kernel's limit for you.
    pub fn shared_memory(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes, ..self }
    }

    /// Groups the blocks into clusters of this shape (compute capability 9.0 and later).
    pub fn cluster(self, blocks: impl Into<Dim3>) -> Self {
        Self { cluster: Some(blocks.into().0), ..self }
    }

    /// Makes the launch cooperative: all blocks run at once, and can synchronise with each other.
    pub fn cooperative(self) -> Self {
        Self { cooperative: true, ..self }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.blocks.contains(&0)
    }

    /// Blocks in a cluster: 1 with none.
    pub(super) fn cluster_size(&self) -> u32 {
        self.cluster.into_iter().flatten().fold(1, u32::saturating_mul)
    }

    /// Calls `call` with the driver's form of the grid.
    pub(super) fn with_config<T>(
        &self,
        stream: Handle,
        call: impl FnOnce(&LaunchConfig) -> Result<T>,
    ) -> Result<T> {
        const MAX_BLOCKS: [u64; 3] = [i32::MAX as u64, 65_535, 65_535];
        if self.blocks.iter().zip(MAX_BLOCKS).any(|(blocks, max)| *blocks > max) {
            fail!(
                InvalidInput,
                "a grid of {:?} blocks passes the limit, {MAX_BLOCKS:?}",
                self.blocks
            );
        }
        let mut attributes = smallvec::SmallVec::<[_; 2]>::new();
        if let Some(cluster) = self.cluster {
            attributes.push(LaunchAttribute::cluster(cluster));
        }
        if self.cooperative {
            attributes.push(LaunchAttribute::cooperative());
        }
        call(&LaunchConfig {
            blocks: self.blocks.map(|blocks| blocks as u32),
            threads: self.threads,
            shared_bytes: u32::try_from(self.shared_bytes).unwrap_or(u32::MAX),
            stream,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u32,
        })
    }
}
