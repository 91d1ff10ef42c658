#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod copy;
#[cfg(feature = "cudarc")]
pub mod cudarc;
mod export;
mod foreign;
mod format;
#[cfg(any(doc, doctest))]
pub mod guide;
mod host_view;
mod import;
mod layout;
mod memory;
mod order;
#[cfg(feature = "pyo3")]
pub mod pyo3;
mod raw;
mod reaper;
#[cfg(feature = "shm")]
mod region;
#[cfg(feature = "safetensors")]
pub mod safetensors;
mod sources;
mod tensor;
mod views;

pub use export::{Export, ExportError};
pub use gpu_core::{DType, Error, ErrorKind, Result};
#[cfg(feature = "shm")]
pub use gpu_shm;
pub use memory::Location;
#[cfg(feature = "shm")]
pub use region::IntoDType;
pub use tensor::Tensor;
pub use {gpu_core, gpu_mem, ndarray};
