//! Guides, each of which starts from a task. These modules hold no code.

#[doc = include_str!("../guide/kernel_cache.md")]
pub mod kernel_cache {}

#[doc = include_str!("../guide/nvcc_source.md")]
pub mod nvcc_source {}

#[doc = include_str!("../guide/many_kernels.md")]
pub mod many_kernels {}

#[doc = include_str!("../guide/shipping.md")]
pub mod shipping {}

#[doc = include_str!("../guide/from_cutlass.md")]
pub mod from_cutlass {}
