//! A device's identity across processes.

use std::fmt;
use std::str::FromStr;

use crate::{Error, fail};

/// The UUID of a GPU, which is the same in every process whatever `CUDA_VISIBLE_DEVICES` is.
///
/// It prints and parses as `nvidia-smi -L` shows it.
///
/// ```
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// let text = device.uuid().to_string(); // GPU-xxxxxxxx-xxxx-…, to send to another process
/// assert_eq!(gpu_core::Device::from_uuid(text.parse()?)?, device);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(test, derive(Default))]
pub struct Uuid([u8; 16]);

impl Uuid {
    /// Makes one from the bytes of a `CUuuid`.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The bytes of the `CUuuid`.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        for (index, byte) in self.0.iter().enumerate() {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Uuid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let trimmed = text.trim();
        let unprefixed = ["GPU-", "MIG-"].iter().find_map(|prefix| trimmed.strip_prefix(prefix));
        let digits = unprefixed.unwrap_or(trimmed).replace('-', "");
        match u128::from_str_radix(&digits, 16) {
            Ok(value) if digits.len() == 32 && !digits.starts_with('+') => {
                Ok(Self(value.to_be_bytes()))
            }
            _ => fail!(InvalidInput, "{text:?} is not a GPU's UUID as `nvidia-smi -L` shows it"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_and_parses_as_nvidia_smi() {
        let uuid = Uuid::from_bytes(std::array::from_fn(|index| index as u8 * 17));
        let text = "GPU-00112233-4455-6677-8899-aabbccddeeff";
        assert_eq!(uuid.to_string(), text);
        assert_eq!(text.parse::<Uuid>().unwrap(), uuid);
        assert_eq!(text[4..].to_uppercase().parse::<Uuid>().unwrap(), uuid);
        assert!(text[..39].parse::<Uuid>().is_err());
    }
}
