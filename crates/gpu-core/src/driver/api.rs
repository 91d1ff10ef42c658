//! Every driver function that the crates call. A missing one is a [`Failure`], not a panic.
//!
//! Each is bound to the symbol that has its CUDA 12.0 signature, which later drivers keep. Each
//! line of the table is also a test against cudarc's bindings. Enums and flags have types from
//! `constants.rs`, except flags that are always 0, which are named `no_flags`.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_void};

use super::types::*;
use super::{Failure, driver};

macro_rules! driver_functions {
    ($($name:ident $($suffix:literal)? ($($argument:ident: $type:ty),*);)*) => {
        pub(super) struct Functions {
            $($name: Option<unsafe extern "C" fn($($type),*) -> CUresult>,)*
        }

        impl Functions {
            pub(super) fn find(library: &libloading::Library) -> Self {
                Self {$(
                    // SAFETY: the signature is that of cuda.h, and the library is never unloaded.
                    $name: unsafe { library.get(concat!(stringify!($name), $($suffix,)? "\0")) }
                        .ok()
                        .map(|symbol| *symbol),
                )*}
            }
        }

        $(
            /// # Safety
            /// As for the driver function of this name.
            #[inline]
            pub unsafe fn $name($($argument: $type),*) -> Result<(), Failure> {
                let function = driver().as_ref().ok().and_then(|driver| driver.functions.$name);
                // SAFETY: the caller keeps this driver function's conditions.
                match function.map(|function| unsafe { function($($argument),*) }) {
                    Some(CUDA_SUCCESS) => Ok(()),
                    code => Err(Failure { call: stringify!($name), code }),
                }
            }

            #[cfg(test)]
            driver_abi::check_function!(driver_abi::Exact, $name $($suffix)? ($($argument: $type),*));
        )*
    };
}

driver_functions! {
    cuInit(no_flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuGetErrorName(code: CUresult, text: *mut *const c_char);
    cuGetErrorString(code: CUresult, text: *mut *const c_char);

    cuDeviceGetCount(count: *mut i32);
    cuDeviceGet(device: *mut i32, ordinal: i32);
    cuDeviceGetName(name: *mut c_char, capacity: i32, device: i32);
    cuDeviceGetUuid "_v2" (uuid: *mut [u8; 16], device: i32);
    cuDeviceTotalMem "_v2" (bytes: *mut usize, device: i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: CUdevice_attribute, device: i32);
    cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);

    cuCtxGetCurrent(context: *mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuCtxGetDevice(device: *mut i32);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(peer: Handle, no_flags: u32);
    cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32);

    cuStreamCreateWithPriority(stream: *mut Handle, flags: CUstream_flags, priority: i32);
    cuStreamDestroy "_v2" (stream: Handle);
    cuStreamGetCtx(stream: Handle, context: *mut Handle);
    cuStreamGetId(stream: Handle, id: *mut u64);
    cuStreamGetPriority(stream: Handle, priority: *mut i32);
    cuStreamQuery(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, no_flags: u32);

    cuEventCreate(event: *mut Handle, flags: CUevent_flags);
    cuEventDestroy "_v2" (event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventSynchronize(event: Handle);
    cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);

    cuStreamIsCapturing(stream: Handle, status: *mut CUstreamCaptureStatus);
    cuStreamBeginCapture "_v2" (stream: Handle, mode: CUstreamCaptureMode);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, no_flags: u64);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuStreamGetCaptureInfo "_v2" (
        stream: Handle, status: *mut CUstreamCaptureStatus, id: *mut u64, graph: *mut Handle,
        dependencies: *mut *const Handle, dependency_count: *mut usize
    );
    cuUserObjectCreate(
        object: *mut Handle, data: *mut c_void, destroy: Option<unsafe extern "C" fn(*mut c_void)>,
        references: u32, flags: CUuserObject_flags
    );
    cuUserObjectRelease(object: Handle, references: u32);
    cuGraphRetainUserObject(graph: Handle, object: Handle, references: u32, no_flags: u32);
    cuGraphDestroy(graph: Handle);
    cuGraphExecDestroy(executable: Handle);

    cuModuleLoadDataEx(
        module: *mut Handle, image: *const c_void,
        option_count: u32, options: *mut CUjit_option, values: *mut *mut c_void
    );
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuModuleGetGlobal "_v2" (ptr: *mut u64, bytes: *mut usize, module: Handle, name: *const c_char);
    cuFuncGetAttribute(value: *mut i32, attribute: CUfunction_attribute, function: Handle);
    cuFuncSetAttribute(function: Handle, attribute: CUfunction_attribute, value: i32);
    cuFuncGetParamInfo(function: Handle, index: usize, offset: *mut usize, size: *mut usize);
    cuLaunchKernelEx(
        config: *const LaunchConfig, function: Handle,
        parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut i32, function: Handle, threads: i32, shared_bytes: usize
    );
    cuOccupancyMaxPotentialBlockSize(
        blocks: *mut i32, threads: *mut i32, function: Handle,
        shared_bytes_of: Option<unsafe extern "C" fn(i32) -> usize>,
        shared_bytes: usize, thread_limit: i32
    );
    cuOccupancyMaxActiveClusters(clusters: *mut i32, function: Handle, config: *const LaunchConfig);

    cuMemGetInfo "_v2" (free: *mut usize, total: *mut usize);
    cuMemAlloc "_v2" (ptr: *mut u64, bytes: usize);
    cuMemAllocManaged(ptr: *mut u64, bytes: usize, flags: CUmemAttach_flags);
    cuMemFree "_v2" (ptr: u64);
    cuMemHostAlloc(ptr: *mut *mut c_void, bytes: usize, flags: HostAllocFlags);
    cuMemFreeHost(ptr: *mut c_void);
    cuMemHostRegister "_v2" (ptr: *mut c_void, bytes: usize, flags: HostRegisterFlags);
    cuMemHostUnregister(ptr: *mut c_void);
    cuPointerGetAttribute(value: *mut u32, attribute: CUpointer_attribute, ptr: u64);
    cuMemGetAddressRange "_v2" (base: *mut u64, bytes: *mut usize, ptr: u64);

    cuMemPoolCreate(pool: *mut Handle, properties: *const PoolProperties);
    cuMemPoolDestroy(pool: Handle);
    cuMemPoolSetAttribute(pool: Handle, attribute: CUmemPool_attribute, value: *mut u64);
    cuMemPoolGetAttribute(pool: Handle, attribute: CUmemPool_attribute, value: *mut u64);
    cuMemPoolSetAccess(pool: Handle, access: *const AccessDescription, count: usize);
    cuMemPoolTrimTo(pool: Handle, bytes_to_keep: usize);
    cuMemAllocFromPoolAsync(ptr: *mut u64, bytes: usize, pool: Handle, stream: Handle);
    cuMemFreeAsync(ptr: u64, stream: Handle);

    cuMemGetAllocationGranularity(
        bytes: *mut usize, properties: *const MemoryProperties,
        option: CUmemAllocationGranularity_flags
    );
    cuMemAddressReserve(ptr: *mut u64, bytes: usize, alignment: usize, wanted: u64, no_flags: u64);
    cuMemAddressFree(ptr: u64, bytes: usize);
    cuMemCreate(memory: *mut u64, bytes: usize, properties: *const MemoryProperties, no_flags: u64);
    cuMemRetainAllocationHandle(memory: *mut u64, address: *mut c_void);
    cuMemRelease(memory: u64);
    cuMemMap(ptr: u64, bytes: usize, offset: usize, memory: u64, no_flags: u64);
    cuMemUnmap(ptr: u64, bytes: usize);
    cuMemSetAccess(ptr: u64, bytes: usize, access: *const AccessDescription, count: usize);

    cuMemExportToShareableHandle(
        descriptor: *mut i32, memory: u64, kind: CUmemAllocationHandleType, no_flags: u64
    );
    cuMemImportFromShareableHandle(
        memory: *mut u64, descriptor: *mut c_void, kind: CUmemAllocationHandleType
    );

    cuIpcGetMemHandle(handle: *mut IpcHandle, ptr: u64);
    cuIpcOpenMemHandle "_v2" (ptr: *mut u64, handle: IpcHandle, flags: CUipcMem_flags);
    cuIpcCloseMemHandle(ptr: u64);

    cuMemcpyDtoH "_v2" (to: *mut c_void, from: u64, bytes: usize);
    cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: Handle);
    cuMemcpyPeerAsync(
        to: u64, to_context: Handle, from: u64, from_context: Handle, bytes: usize, stream: Handle
    );
    cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle);
    cuMemsetD16Async(to: u64, value: u16, count: usize, stream: Handle);
    cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle);
}
