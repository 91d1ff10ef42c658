//! Modules and launches. A launch is queued and ordered, and does nothing.

use std::ffi::{CStr, c_char};

use crate::control::text;
use crate::device::current;
use crate::stream::Work;
use crate::{INVALID_VALUE, Sim, Status, give, misuse};

const NOT_FOUND: u32 = 500;
const NOT_SUPPORTED: u32 = 801;

pub struct Function {
    module: usize,
    parameter_sizes: Vec<usize>,
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    dimensions: [u32; 7],
    stream: usize,
}

/// The sizes in a PTX entry's list of `.param .u64 name` and `.param .align 8 .b8 name[24]`.
fn parameter_sizes(ptx: &str, entry: &str) -> Option<Vec<usize>> {
    let list = ptx.split_once(&format!(".entry {entry}("))?.1.split_once(')')?.0;
    let size = |parameter: &str| {
        let mut words = parameter.split_whitespace().rev();
        let count =
            words.next()?.split(['[', ']']).nth(1).map_or(Ok(1), str::parse::<usize>).ok()?;
        Some(count * words.next()?.get(2..)?.parse::<usize>().ok()? / 8)
    };
    list.split(',').filter(|parameter| !parameter.trim().is_empty()).map(size).collect()
}

entry_points!(
    fn cuModuleLoadDataEx(sim: &mut Sim, module: &mut usize, image: *const c_char) -> Status {
        current()?;
        // SAFETY: the caller passes PTX, or a cubin, whose header has a NUL.
        let image = unsafe { CStr::from_ptr(image) }.to_bytes();
        if image.starts_with(b"\x7fELF") {
            return Err(NOT_SUPPORTED);
        }
        *module = sim.new_handle();
        sim.modules.insert(*module, image.to_vec());
        Ok(())
    }

    fn cuModuleUnload(sim: &mut Sim, unloaded: usize) -> Status {
        if sim
            .queued_work()
            .any(|work| matches!(work, Work::Kernel { module } if *module == unloaded))
        {
            misuse("a module is unloaded while its kernel is queued");
        }
        sim.modules.remove(&unloaded).map(drop).ok_or_else(|| misuse("no such module"))
    }

    fn cuModuleGetFunction(
        sim: &mut Sim,
        out: &mut usize,
        module: usize,
        name: *const c_char,
    ) -> Status {
        let ptx = String::from_utf8_lossy(&sim.modules[&module]);
        let parameter_sizes = parameter_sizes(&ptx, text(name)).ok_or(NOT_FOUND)?;
        *out = sim.new_handle();
        sim.functions.insert(*out, Function { module, parameter_sizes });
        Ok(())
    }

    fn cuFuncGetParamInfo(
        sim: &mut Sim,
        function: usize,
        index: usize,
        _offset: usize,
        size: &mut usize,
    ) -> Status {
        give(size, *sim.functions[&function].parameter_sizes.get(index).ok_or(INVALID_VALUE)?)
    }

    fn cuFuncGetAttribute(
        _: &mut Sim,
        value: &mut u32,
        attribute: u32,
        _function: usize,
    ) -> Status {
        give(value, if attribute == 0 { 1024 } else { 0 })
    }

    fn cuLaunchKernelEx(sim: &mut Sim, config: &LaunchConfig, function: usize) -> Status {
        let module = sim.functions[&function].module;
        if !sim.modules.contains_key(&module) {
            misuse("a kernel of an unloaded module is launched");
        }
        if config.dimensions[..6].contains(&0) {
            return Err(INVALID_VALUE);
        }
        sim.enqueue(config.stream, Work::Kernel { module })
    }
);
