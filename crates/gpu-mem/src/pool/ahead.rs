//! Growing once for many blocks that are about to be asked for.
#![forbid(unsafe_code)]

use gpu_core::{Device, ErrorKind, Result};

use super::class::{Class, PerClass};
use crate::current::current_choice;

/// With fewer bytes, growing block by block takes little time.
const WORTH_GROWING_AHEAD: u64 = 32 << 20;

/// If the device's current resource is a pool of pages, grows it by what it lacks for blocks of
/// these sizes. One growth makes a few large pages, where one for each block makes many small ones.
///
/// Lack of memory is no error here, since the blocks' own requests have more ways to find some.
pub fn grow_ahead(device: &Device, sizes: impl IntoIterator<Item = usize>) -> Result<()> {
    let mut needed = PerClass::<u64>::default();
    for size in sizes {
        let size = crate::align_size(size)? as u64;
        needed[Class::of(size)] = needed[Class::of(size)].saturating_add(size);
    }
    if needed.0.iter().all(|bytes| *bytes < WORTH_GROWING_AHEAD) {
        return Ok(());
    }
    let Some(pool) = current_choice(device)?.pool else { return Ok(()) };
    let mut locked = pool.shared.lock()?;
    let free = pool.shared.reserved_bytes().saturating_sub(pool.shared.live_bytes());
    for class in Class::BOTH {
        let lacking = needed[class].saturating_sub(free);
        // More than the device has free would be asked for as one page, which no trim can split.
        if lacking >= WORTH_GROWING_AHEAD
            && locked.central.backing.as_pages().is_some()
            && lacking <= device.memory_info()?.free as u64
        {
            match locked.grow(class, None, lacking, 0) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
                grown => grown?,
            }
        }
    }
    Ok(())
}
