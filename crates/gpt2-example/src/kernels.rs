//! `kernels.cu`, compiled for one model's sizes.

use gpu_core::{Device, Kernel, Result};
use gpu_jit::{Cache, Program};

use crate::Config;

/// In each block.
pub const THREADS: u32 = 1024;

#[derive(Debug)]
pub struct Kernels {
    pub embed: Kernel,
    pub layer_norm: Kernel,
    pub remember: Kernel,
    pub attend: Kernel,
    pub gelu: Kernel,
    pub add: Kernel,
    pub choose: Kernel,
}

impl Kernels {
    /// Only the first process compiles them. Later ones find them in the cache.
    pub fn load(config: &Config, device: &Device) -> Result<Self> {
        let program = Program::new(include_str!("kernels.cu"))
            .name("kernels.cu")
            .define("THREADS", THREADS)
            .define("LAYERS", config.layers)
            .define("HEADS", config.heads)
            .define("WIDTH", config.width)
            .define("INNER_WIDTH", config.inner_width())
            .define("POSITIONS", config.positions)
            .define("VOCABULARY", config.vocabulary)
            .define("EPSILON", format!("{:e}", config.epsilon));
        let loaded = Cache::open_default()?.compile(&program, device.arch())?.load(device)?;
        Ok(Self {
            embed: loaded.kernel("embed")?,
            layer_norm: loaded.kernel("layer_norm")?,
            remember: loaded.kernel("remember")?,
            attend: loaded.kernel("attend")?,
            gelu: loaded.kernel("gelu")?,
            add: loaded.kernel("add")?,
            choose: loaded.kernel("choose")?,
        })
    }
}
