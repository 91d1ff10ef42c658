//! The driver's handles and structs, whose layouts are tested against cudarc's.
//!
//! The simulator compiles this file too, so it uses nothing of the crate but the constants.
#![allow(missing_docs)]

use std::ffi::c_void;

use super::constants::*;

/// Any of the driver's opaque pointers: a context, stream, event, module, function or graph.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub *mut c_void);

// SAFETY: a handle is only a name, which the driver accepts from every thread.
unsafe impl Send for Handle {}
// SAFETY: a handle is only a name, so reading it from several threads touches nothing.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(std::ptr::null_mut());
    // cuda.h defines these two by casts, so cudarc's bindings lack them.
    pub const LEGACY_STREAM: Self = Self(std::ptr::without_provenance_mut(1));
    pub const PER_THREAD_STREAM: Self = Self(std::ptr::without_provenance_mut(2));
}

#[cfg(test)]
impl<T, R> driver_abi::Matches<*mut T, R> for Handle {
    const HOLDS: bool = size_of::<T>() == 0;
}

/// After each `=` stands the name in `cuda.h`: a struct's, or those of the fields that ours covers.
macro_rules! structs {
    ($(
        $(#[$attribute:meta])*
        struct $name:ident = $theirs:ident { $($field:ident: $type:ty = $($covered:ident)+,)* }
    )*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        $(#[$attribute])*
        pub struct $name {
            $(pub $field: $type,)*
        }

        #[cfg(test)]
        driver_abi::check_struct!($name = $theirs { $($field = $($covered)+,)* });
    )*};
}

structs! {
    struct Location = CUmemLocation {
        kind: CUmemLocationType = type_,
        id: i32 = id,
    }

    struct MemoryProperties = CUmemAllocationProp {
        kind: CUmemAllocationType = type_,
        handle_types: CUmemAllocationHandleType = requestedHandleTypes,
        location: Location = location,
        no_windows_metadata: usize = win32HandleMetaData,
        flags: AllocationFlags = allocFlags,
    }

    struct AllocationFlags = CUmemAllocationProp_st__bindgen_ty_1 {
        compression: u8 = compressionType,
        is_rdma_capable: u8 = gpuDirectRDMACapable,
        zeros: [u16; 3] = usage reserved,
    }

    struct PoolProperties = CUmemPoolProps {
        kind: CUmemAllocationType = allocType,
        handle_types: CUmemAllocationHandleType = handleTypes,
        location: Location = location,
        zeros: [u64; 9] = win32SecurityAttributes maxSize usage reserved,
    }

    struct AccessDescription = CUmemAccessDesc {
        location: Location = location,
        flags: CUmemAccess_flags = flags,
    }

    struct IpcHandle = CUipcMemHandle {
        bytes: [u8; 64] = reserved,
    }

    #[repr(align(8))]
    struct LaunchAttribute = CUlaunchAttribute {
        id: CUlaunchAttributeID = id,
        padding: u32 = pad,
        value: [u32; 16] = value,
    }

    struct LaunchConfig = CUlaunchConfig {
        blocks: [u32; 3] = gridDimX gridDimY gridDimZ,
        threads: [u32; 3] = blockDimX blockDimY blockDimZ,
        shared_bytes: u32 = sharedMemBytes,
        stream: Handle = hStream,
        attributes: *const LaunchAttribute = attrs,
        attribute_count: u32 = numAttrs,
    }
}
