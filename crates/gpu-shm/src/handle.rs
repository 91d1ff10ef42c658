//! How a [`Region`](crate::Region) is named to another process.
#![forbid(unsafe_code)]

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpu_core::{Error, Result, Uuid, fail};

/// Far above any handle or descriptor.
const LONGEST_TEXT: usize = 4096;

fn decode(text: &str, what: &str) -> Result<Vec<u8>> {
    if text.len() > LONGEST_TEXT {
        fail!(InvalidData, "{} characters are too many for a {what}", text.len());
    }
    match BASE64_STANDARD.decode(String::from_iter(text.split_whitespace())) {
        Ok(bytes) => Ok(bytes),
        Err(error) => fail!(InvalidData, "the {what} is not base64: {error}"),
    }
}

/// The CUDA IPC handle (`cudaIpcMemHandle_t`) by which Triton and tritonclient identify a region.
///
/// ```
/// use gpu_shm::{Handle, Region};
///
/// # let Ok(device) = gpu_shm::gpu_core::Device::new(0) else { return Ok(()) };
/// let region = Region::create(&device, "inputs", 4096)?;
/// let text = region.handle().to_base64();
/// assert_eq!(Handle::from_base64(&text)?, region.handle());
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle([u8; 64]);

impl Handle {
    /// Makes a handle from its 64 raw bytes.
    pub const fn from_bytes(bytes: [u8; 64]) -> Self {
        Self(bytes)
    }

    /// The handle's raw bytes, as Triton's gRPC protocol takes them.
    pub const fn to_bytes(&self) -> [u8; 64] {
        self.0
    }

    /// Parses a handle from base64. Whitespace is ignored.
    ///
    /// # Errors
    /// `InvalidData` unless it is the base64 of 64 bytes.
    pub fn from_base64(text: &str) -> Result<Self> {
        match decode(text, "handle")?.try_into() {
            Ok(bytes) => Ok(Self(bytes)),
            Err(bytes) => fail!(InvalidData, "a CUDA IPC handle has 64 bytes, not {}", bytes.len()),
        }
    }

    /// The handle in base64, as Triton's HTTP protocol takes it.
    #[doc(alias = "get_raw_handle")]
    pub fn to_base64(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({})", self.to_base64())
    }
}

/// A [`Handle`] with its device's UUID and a range of bytes: enough to open it in any process.
///
/// It prints and parses as base64. Its format has a version, and later releases read this one's.
///
/// ```
/// use gpu_shm::{Region, RegionDescriptor};
///
/// # let Ok(device) = gpu_shm::gpu_core::Device::new(0) else { return Ok(()) };
/// let region = Region::create(&device, "inputs", 4096)?;
/// let text = region.descriptor_of(&region, 256, 100)?.to_string();
/// let descriptor: RegionDescriptor = text.parse()?;
/// assert_eq!((descriptor.offset(), descriptor.size_in_bytes()), (256, 100));
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionDescriptor {
    pub(crate) handle: Handle,
    pub(crate) device: Uuid,
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

const MAGIC: &[u8; 4] = b"GSHD";
const VERSION: u32 = 1;
const LEN: usize = 108;

impl RegionDescriptor {
    /// The region's handle.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// The UUID of the device that holds the region.
    pub fn device_uuid(&self) -> Uuid {
        self.device
    }

    /// The range's offset in bytes, in the memory that the handle opens.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The size of the range in bytes.
    pub fn size_in_bytes(&self) -> usize {
        self.size
    }

    /// Serialises the descriptor, with a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let [offset, size] = [self.offset, self.size].map(|number| (number as u64).to_le_bytes());
        let mut bytes = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &offset,
            &size,
            &self.device.to_bytes(),
            &self.handle.0,
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Parses what [`to_bytes`](Self::to_bytes) has written.
    ///
    /// # Errors
    /// `InvalidData` if it is damaged; `Unsupported` if a newer release wrote it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Some(version) = bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk) else {
            fail!(InvalidData, "these {} bytes are not a region's descriptor", bytes.len());
        };
        let version = u32::from_le_bytes(*version);
        if version != VERSION {
            fail!(
                Unsupported,
                "the descriptor has version {version}, and this release reads {VERSION}"
            );
        }
        if bytes.len() != LEN
            || crc32fast::hash(&bytes[..LEN - 4]).to_le_bytes() != bytes[LEN - 4..]
        {
            fail!(InvalidData, "the descriptor is truncated or damaged");
        }
        Ok(Self {
            offset: u64::from_le_bytes(field(bytes, 8)) as usize,
            size: u64::from_le_bytes(field(bytes, 16)) as usize,
            device: Uuid::from_bytes(field(bytes, 24)),
            handle: Handle(field(bytes, 40)),
        })
    }
}

/// The `N` bytes at `offset`, which `bytes` is known to have.
pub(crate) fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

impl fmt::Display for RegionDescriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.to_bytes()))
    }
}

impl FromStr for RegionDescriptor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&decode(text, "descriptor")?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXAMPLE: RegionDescriptor = RegionDescriptor {
        handle: Handle([7; 64]),
        device: Uuid::from_bytes([9; 16]),
        offset: 256,
        size: 1000,
    };

    /// Later releases must go on reading this.
    #[test]
    fn version_1_parses() {
        let stored = "R1NIRAEAAAAAAQAAAAAAAOgDAAAAAAAACQkJCQkJCQkJCQkJCQkJCQcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwdwa4u7";
        assert_eq!(stored.parse::<RegionDescriptor>().unwrap(), EXAMPLE);
        assert_eq!(EXAMPLE.to_string(), stored);
    }

    #[test]
    fn every_truncation_and_flipped_bit_is_refused() {
        let bytes = EXAMPLE.to_bytes();
        for index in 0..bytes.len() * 8 {
            let mut altered = bytes.clone();
            altered[index / 8] ^= 1 << (index % 8);
            assert!(
                RegionDescriptor::from_bytes(&altered).is_err()
                    && RegionDescriptor::from_bytes(&bytes[..index / 8]).is_err()
            );
        }
    }

    #[test]
    fn base64_may_have_whitespace_and_nothing_else() {
        let text = EXAMPLE.handle.to_base64();
        assert_eq!(
            Handle::from_base64(&format!(" {}\r\n{}\n", &text[..76], &text[76..])).unwrap(),
            EXAMPLE.handle
        );
        for wrong in ["", &text[4..], &format!("b'{text}'"), &EXAMPLE.to_string()] {
            assert!(Handle::from_base64(wrong).is_err(), "{wrong}");
        }
    }
}
