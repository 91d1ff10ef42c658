#![doc = include_str!("../README.md")]

mod blas;
mod config;
mod kernels;
mod model;
mod weights;

pub use config::Config;
pub use model::Gpt2;
pub use weights::Weights;
