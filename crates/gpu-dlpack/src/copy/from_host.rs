//! Reading a host tensor of any type and layout, which others may be writing.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use gpu_core::{Result, Stream};
use gpu_mem::SliceMut;
use gpu_mem::internal::host_copy::{upload_units, write_units};

use super::units::Units;
use crate::Tensor;
use crate::host_view::raw_view;

/// Runs `$body` with `$view`, an ndarray view of the units of a host tensor that has elements.
macro_rules! with_units {
    ($tensor:expr, |$view:ident| $body:expr) => {{
        let address = $tensor.view.address;
        let Units { width, layout } = Units::of($tensor, size_of::<AtomicU64>(), &[address]);
        with_units!(@each AtomicU8 AtomicU16 AtomicU32 AtomicU64; width, address, layout, $view, $body)
    }};
    (@each $($unit:ident)*; $width:ident, $address:ident, $layout:ident, $view:ident, $body:expr) => {
        match $width {
            $(width if width == size_of::<$unit>() => {
                // SAFETY: the units are aligned and tile the tensor's elements. Any bytes are valid
                // ones, and atomics allow other writers.
                let $view = unsafe { raw_view::<$unit>($address, &$layout).deref_into_view() };
                $body
            })*
            _ => unreachable!("a width is a power of two up to 8"),
        }
    };
}

/// Uploads a host tensor that is not empty to `to`, which has its size. Blocks until that is done.
pub(super) fn upload(to: SliceMut<'_, u8>, from: &Tensor, stream: &Stream) -> Result<()> {
    from.synchronize()?;
    with_units!(from, |units| upload_units(to, units, stream))
}

/// Copies a host tensor that is not empty to `to`, in C order.
///
/// # Safety
/// `to` has room for the tensor and does not overlap it, and no Rust reference points into `to`.
pub(super) unsafe fn copy(to: *mut u8, from: &Tensor) -> Result<()> {
    from.synchronize()?;
    // SAFETY: the caller promises room at `to` that is apart from the tensor and not borrowed.
    with_units!(from, |units| unsafe { write_units(to, units) });
    Ok(())
}
