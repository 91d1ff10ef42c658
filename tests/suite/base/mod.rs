//! gpu-core.

mod cudarc;
mod device;
mod errors;
mod graph;
mod launch;
mod stream;

crate::modules!(cudarc, device, errors, graph, launch, stream);
