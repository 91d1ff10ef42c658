//! What the crates layered on this one need of it. Not public API: it may change in any release.

/// Reading many ranges of files in one copy.
pub mod files {
    pub use crate::transfer::{FilePosition, RingStart, read_files};
}

/// Copies to and from host memory that others may be using.
pub mod host_copy {
    pub use crate::transfer::shared::{upload_units, write_elements, write_units};
    pub use crate::transfer::{copy_shared, download_to};
}

/// Reading allocation logs.
pub mod logs {
    use crate::rmm_log::{self, Record};

    /// As [`rmm_log::read`], with the number of a last line that was cut short and skipped.
    pub fn read_with_cut_line(
        input: impl std::io::Read,
    ) -> crate::Result<(Vec<Record>, Option<usize>)> {
        rmm_log::read_with_cut_line(input)
    }
}

/// Keeping the uses of an allocation in order.
pub mod order {
    pub use crate::allocation::{AllocationExt, PendingWorkExt};
}

/// Preparing a pool for many allocations.
pub mod pools {
    pub use crate::pool::grow_ahead;
}

/// Slices and buffers over memory whose state only the caller knows.
pub mod slices {
    pub use crate::buffer::{assume_writable, cast_for_copy, initialize, room_of, unaligned_slice};
}

/// Sizes and per-device state.
pub mod support {
    pub use crate::buffer::element_count;
    pub use crate::per_device::PerDevice;
}
