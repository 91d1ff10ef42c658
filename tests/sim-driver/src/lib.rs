//! A `libcuda.so` over host memory, for tests on machines with no GPU.
//!
//! It runs stream work as late as CUDA's rules allow, so a missing wait gives wrong bytes every
//! time, and it aborts on misuse that a GPU would punish only sometimes. It runs no kernels.
#![allow(non_snake_case, clippy::too_many_arguments)]

/// Exports functions of `(&mut Sim, arguments..)` under the driver's names.
macro_rules! entry_points {
    ($(fn $name:ident($sim:tt: &mut $state:ty $(, $argument:ident: $type:ty)* $(,)?) -> $status:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::control::call(stringify!($name), |$sim: &mut $state| -> $status { $body })
        }
    )*};
}

mod address_space;
mod control;
mod device;
mod graph;
mod ipc;
mod memory;
mod module;
mod stream;
mod virtual_memory;

use std::collections::BTreeMap;

type Status<T = ()> = Result<T, u32>;

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const INVALID_CONTEXT: u32 = 201;
const NOT_READY: u32 = 600;

#[derive(Default)]
struct Sim {
    control: control::Control,
    /// A bit for each device whose context exists.
    contexts: u32,
    last_handle: usize,
    streams: BTreeMap<usize, stream::Stream>,
    events: BTreeMap<usize, stream::Event>,
    graphs: BTreeMap<usize, Vec<stream::Work>>,
    modules: BTreeMap<usize, Vec<u8>>,
    functions: BTreeMap<usize, module::Function>,
    memory: address_space::AddressSpace,
}

impl Sim {
    fn new_handle(&mut self) -> usize {
        self.last_handle = self.last_handle.max(0x1000) + 16;
        self.last_handle
    }
}

#[track_caller]
fn misuse(what: impl std::fmt::Display) -> ! {
    eprintln!("sim-driver: misuse: {what}\n{}", std::backtrace::Backtrace::force_capture());
    std::process::abort()
}

/// Writes an out-parameter.
fn give<T>(out: &mut T, value: T) -> Status {
    *out = value;
    Ok(())
}
