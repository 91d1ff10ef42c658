//! Devices and contexts.

use std::cell::Cell;
use std::ffi::c_char;

use crate::{INVALID_CONTEXT, INVALID_VALUE, Sim, Status, give};

const CONTEXT_OF_DEVICE_0: usize = 0x100;

thread_local!(static CURRENT: Cell<Option<u32>> = const { Cell::new(None) });

pub fn current() -> Status<u32> {
    CURRENT.get().ok_or(INVALID_CONTEXT)
}

pub fn context_of(device: u32) -> usize {
    CONTEXT_OF_DEVICE_0 + device as usize
}

fn device_of(context: usize) -> Option<u32> {
    Some(context.checked_sub(CONTEXT_OF_DEVICE_0)? as u32)
}

fn error_text(code: u32) -> Status<[&'static std::ffi::CStr; 2]> {
    Ok(match code {
        1 => [c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"],
        2 => [c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"],
        100 => [c"CUDA_ERROR_NO_DEVICE", c"no device"],
        201 => [c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context"],
        500 => [c"CUDA_ERROR_NOT_FOUND", c"named symbol not found"],
        700 => [c"CUDA_ERROR_ILLEGAL_ADDRESS", c"illegal memory access"],
        _ => return Err(INVALID_VALUE),
    })
}

entry_points!(
    fn cuInit(sim: &mut Sim, _flags: u32) -> Status {
        if sim.control.setting("devices") == 0 { Err(100) } else { Ok(()) }
    }

    // NVRTC asks for this if it finds a driver, and does not check that the function exists.
    fn cuGetExportTable(_: &mut Sim) -> Status {
        Err(INVALID_VALUE)
    }

    fn cuDriverGetVersion(sim: &mut Sim, version: &mut u32) -> Status {
        give(version, sim.control.setting("driver_version") as u32)
    }

    fn cuGetErrorName(_: &mut Sim, code: u32, text: &mut *const c_char) -> Status {
        give(text, error_text(code)?[0].as_ptr())
    }

    fn cuGetErrorString(_: &mut Sim, code: u32, text: &mut *const c_char) -> Status {
        give(text, error_text(code)?[1].as_ptr())
    }

    fn cuDeviceGetCount(sim: &mut Sim, count: &mut u32) -> Status {
        give(count, sim.control.setting("devices") as u32)
    }

    fn cuDeviceGet(_: &mut Sim, device: &mut u32, ordinal: u32) -> Status {
        give(device, ordinal)
    }

    fn cuDeviceGetName(_: &mut Sim, name: &mut [u8; 14], _capacity: i32, _device: u32) -> Status {
        give(name, *b"Simulated GPU\0")
    }

    fn cuDeviceGetUuid_v2(_: &mut Sim, uuid: &mut [u8; 16], device: u32) -> Status {
        give(uuid, [0x50 + device as u8; 16])
    }

    fn cuDeviceTotalMem_v2(sim: &mut Sim, bytes: &mut u64, _device: u32) -> Status {
        give(bytes, sim.control.setting("memory"))
    }

    fn cuDeviceGetAttribute(
        sim: &mut Sim,
        value: &mut u32,
        attribute: u32,
        _device: u32,
    ) -> Status {
        *value = match attribute {
            1 => 1024,
            10 => 32,
            16 => 132,
            75 => 9,
            97 => 227 << 10,
            41 | 83 | 95 | 103 | 115 | 120 => 1,
            102 => sim.control.setting("virtual_memory") as u32,
            _ => 0,
        };
        Ok(())
    }

    fn cuDeviceCanAccessPeer(_: &mut Sim, can: &mut u32, device: u32, peer: u32) -> Status {
        give(can, (device != peer).into())
    }

    fn cuDevicePrimaryCtxRetain(sim: &mut Sim, context: &mut usize, device: u32) -> Status {
        sim.contexts |= 1 << device;
        give(context, context_of(device))
    }

    fn cuCtxGetCurrent(_: &mut Sim, context: &mut usize) -> Status {
        give(context, CURRENT.get().map_or(0, context_of))
    }

    fn cuCtxSetCurrent(_: &mut Sim, context: usize) -> Status {
        CURRENT.set(device_of(context));
        Ok(())
    }

    fn cuCtxGetDevice(_: &mut Sim, device: &mut u32) -> Status {
        give(device, current()?)
    }

    fn cuCtxEnablePeerAccess(sim: &mut Sim, peer: usize, _flags: u32) -> Status {
        let pair = (current()?, device_of(peer).ok_or(INVALID_CONTEXT)?);
        if sim.memory.peers.insert(pair) { Ok(()) } else { Err(704) }
    }

    fn cuCtxGetStreamPriorityRange(_: &mut Sim, least: &mut i32, greatest: &mut i32) -> Status {
        (*least, *greatest) = (0, -5);
        current().map(drop)
    }
);
