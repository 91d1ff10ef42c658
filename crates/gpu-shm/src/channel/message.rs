//! The message that describes one tensor.
#![forbid(unsafe_code)]

use gpu_core::{DType, Result, fail};

use super::MAX_AXES;

/// A slot's number, the number of axes, the type's name in three words, and the shape.
pub(super) const WORDS: usize = 5 + MAX_AXES;
pub(super) type Message = [u64; WORDS];

/// The bytes that such a tensor takes, which for BYTES is all of the slot.
pub(super) fn checked_size(dtype: DType, shape: &[usize], slot_size: usize) -> Result<usize> {
    if shape.len() > MAX_AXES {
        fail!(
            InvalidInput,
            "a tensor in a channel has at most {MAX_AXES} axes, not {}",
            shape.len()
        );
    }
    const LENGTH_PREFIX_BITS: usize = 32;
    let count = gpu_mem::internal::support::element_count(&ndarray::IxDyn(shape))?;
    let least =
        count.saturating_mul(dtype.size_in_bits().unwrap_or(LENGTH_PREFIX_BITS)).div_ceil(8);
    if least > slot_size {
        fail!(OutOfBounds, "{dtype} {shape:?} takes {least} bytes, and a slot has {slot_size}");
    }
    Ok(if dtype == DType::Bytes { slot_size } else { least })
}

/// A type is sent by its name, which stays the same in every release.
fn name_words(dtype: DType) -> [u64; 3] {
    let mut bytes = [0u8; 24];
    bytes.iter_mut().zip(dtype.name().bytes()).for_each(|(to, from)| *to = from);
    bytemuck::cast(bytes)
}

/// `shape` has been checked.
pub(super) fn encode(slot: usize, dtype: DType, shape: &[usize]) -> Message {
    let mut message = [0; WORDS];
    (message[0], message[1]) = (slot as u64, shape.len() as u64);
    message[2..5].copy_from_slice(&name_words(dtype));
    message[5..].iter_mut().zip(shape).for_each(|(word, len)| *word = *len as u64);
    message
}

pub(super) fn decode(message: &Message) -> Result<(DType, Vec<usize>)> {
    let dtype = DType::ALL.iter().find(|dtype| name_words(**dtype) == message[2..5]);
    match (dtype, message[5..].get(..message[1] as usize)) {
        (Some(dtype), Some(shape)) => Ok((*dtype, shape.iter().map(|len| *len as usize).collect())),
        _ => fail!(InvalidData, "the other end sent an unknown type, or too many axes"),
    }
}
