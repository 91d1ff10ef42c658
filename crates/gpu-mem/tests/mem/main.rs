//! The tests of gpu-mem. The same ones run on the simulator and on real GPUs.

mod adaptors;
mod buffers;
mod bulk_uploads;
mod capi;
mod capi_framework;
mod casts;
mod conformance;
mod graph_memory;
mod graph_reuse;
mod graphs;
mod growable;
mod order_model;
mod order_precision;
mod ordering;
mod pool;
mod pool_full;
mod pool_model;
mod pool_sizes;
mod pool_streams;
mod python;
mod stream_threads;
mod transfers;

test_kit::suite!(
    adaptors,
    buffers,
    bulk_uploads,
    capi,
    capi_framework,
    casts,
    conformance,
    graph_memory,
    graph_reuse,
    graphs,
    growable,
    order_model,
    order_precision,
    ordering,
    pool,
    pool_full,
    pool_model,
    pool_sizes,
    pool_streams,
    python,
    stream_threads,
    transfers
);
