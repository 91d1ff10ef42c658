//! Checks a module's image before the driver reads it.
//!
//! The driver takes no length: it trusts the image's own headers, so a truncated one would make it
//! read past the end.
#![forbid(unsafe_code)]

use crate::{Result, fail};

const ELF_MAGIC: &[u8] = b"\x7fELF";
const FATBIN_MAGIC: &[u8] = &[0x50, 0xed, 0x55, 0xba];
const SECTION_WITHOUT_BYTES: u64 = 8;
/// NVIDIA's section types, of which some (shared memory, zeroed globals) have no bytes either.
const PROCESSOR_SECTIONS: u64 = 0x7000_0000;

/// The image, aligned and followed by the NUL that ends PTX.
pub(super) fn checked_copy(image: &[u8]) -> Result<Vec<u64>> {
    let needed = if image.starts_with(ELF_MAGIC) {
        elf_size(image)
    } else if image.starts_with(FATBIN_MAGIC) {
        fatbin_size(image)
    } else if is_text(image) {
        Some(0)
    } else {
        fail!(InvalidData, "the {} bytes given are not a cubin, a fatbin or PTX", image.len());
    };
    if needed.is_none_or(|needed| needed > image.len() as u64) {
        fail!(InvalidData, "the image is truncated: its headers pass its {} bytes", image.len());
    }
    let mut words = vec![0; image.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
    Ok(words)
}

fn is_text(image: &[u8]) -> bool {
    let text = image.strip_suffix(b"\0").unwrap_or(image);
    !text.contains(&0) && text.windows(8).any(|window| window == b".version")
}

/// The little-endian number of `size` bytes at `offset`.
fn field(image: &[u8], offset: u64, size: usize) -> Option<u64> {
    let bytes = image.get(usize::try_from(offset).ok()?..)?.get(..size)?;
    Some(bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

fn fatbin_size(image: &[u8]) -> Option<u64> {
    field(image, 6, 2)?.checked_add(field(image, 8, 8)?)
}

/// How far the tables and sections of a 64-bit ELF file reach.
fn elf_size(image: &[u8]) -> Option<u64> {
    let (programs, sections) = (field(image, 32, 8)?, field(image, 40, 8)?);
    let (section_size, section_count) = (field(image, 58, 2)?, field(image, 60, 2)?);
    let mut end = (programs.checked_add(field(image, 54, 2)? * field(image, 56, 2)?)?)
        .max(sections.checked_add(section_size * section_count)?);
    for index in 0..section_count {
        let header = image.get(usize::try_from(sections + index * section_size).ok()?..)?;
        let kind = field(header, 4, 4)?;
        if kind != SECTION_WITHOUT_BYTES && kind < PROCESSOR_SECTIONS {
            end = end.max(field(header, 24, 8)?.checked_add(field(header, 32, 8)?)?);
        }
    }
    Some(end)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A header, then one section's header, then its 8 bytes.
    fn small_elf() -> Vec<u8> {
        let mut image = vec![0; 136];
        image[..4].copy_from_slice(ELF_MAGIC);
        for (offset, value) in [(40, 64), (58, 64), (60, 1), (68, 1), (88, 128), (96, 8)] {
            image[offset] = value;
        }
        image
    }

    #[test]
    fn every_truncation_of_a_binary_is_refused() {
        let fatbin = [FATBIN_MAGIC, &[1, 0, 16, 0], &8u64.to_le_bytes(), &[7; 8]].concat();
        for image in [small_elf(), fatbin] {
            assert!(checked_copy(&image).is_ok());
            for len in 0..image.len() {
                assert!(checked_copy(&image[..len]).is_err(), "{len} bytes passed");
            }
        }
    }

    #[test]
    fn ptx_gets_its_nul() {
        let words = checked_copy(b".version").unwrap();
        assert_eq!(&bytemuck::cast_slice::<_, u8>(&words)[..9], b".version\0");
        assert!(checked_copy(b"__global__ void not_ptx() {}").is_err());
    }
}
