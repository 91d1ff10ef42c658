//! GPU architectures, as compilers name them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind};

/// A GPU architecture to compile for, such as `sm_80` or `sm_90a`.
///
/// ```
/// let arch: gpu_core::Arch = "sm_90a".parse()?;
/// assert_eq!(arch.compute_capability(), (9, 0));
/// assert_ne!(arch, "sm_90".parse()?);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arch {
    major: u32,
    minor: u32,
    suffix: &'static str,
}

impl Arch {
    /// The architecture that has every instruction of a device with this compute capability. From
    /// 9.0 on, that is the `a` variant, such as `sm_90a`.
    pub const fn for_compute_capability(major: u32, minor: u32) -> Self {
        Self { major, minor, suffix: if major >= 9 { "a" } else { "" } }
    }

    /// Its compute capability, as `(major, minor)`.
    pub const fn compute_capability(self) -> (u32, u32) {
        (self.major, self.minor)
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}{}", self.major, self.minor, self.suffix)
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let rest = text.strip_prefix("sm_").unwrap_or(text);
        let suffix = ["a", "f"].into_iter().find(|suffix| rest.ends_with(suffix)).unwrap_or("");
        match rest[..rest.len() - suffix.len()].parse::<u32>() {
            Ok(number @ 10..1000) => Ok(Self { major: number / 10, minor: number % 10, suffix }),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{text:?} is not an architecture such as sm_80 or sm_90a"),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        for name in ["sm_75", "sm_90", "sm_90a", "sm_100f", "sm_121a"] {
            assert_eq!(name.parse::<Arch>().unwrap().to_string(), name);
        }
        assert_eq!(Arch::for_compute_capability(9, 0).to_string(), "sm_90a");
        assert_eq!(Arch::for_compute_capability(8, 6).to_string(), "sm_86");
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "sm_", "sm_9", "sm_90b", "hopper", "sm_90 -G", "sm_9000"] {
            assert_eq!(text.parse::<Arch>().unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
}
