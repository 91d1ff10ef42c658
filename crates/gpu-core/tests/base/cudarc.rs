use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use gpu_core::internal::driver::api;
use gpu_core::internal::driver::types::Handle;
use gpu_core::{DevicePtr, Error, Grid, Stream};
use gpu_jit::{Cache, Program};
use gpu_mem::cudarc::Bridge;
use gpu_mem::{Buffer, to_device};
use test_kit::support::{assert_all, compile, hold, hold_for, streams};
use test_kit::{TestResult, tests};

tests! {
    [Gpu, Toolkit] => [their_slices_work_in_our_launches, our_buffers_work_in_their_launches],
    [Driver] => [
        a_growable_buffer_is_lent_as_a_buffer_is,
        their_graph_cannot_take_our_buffers,
        their_calls_go_into_our_graph,
        their_slices_are_ordered_with_our_work,
        their_work_between_two_declarations_is_awaited,
        their_write_follows_both_of_two_readers,
    ],
    [Driver, Toolkit] => [our_buffers_are_ordered_with_their_work],
    [Gpu, Library("libcublas.so")] => [our_buffers_work_in_cublas, cublas_runs_directly_and_captured],
}

const INCREMENT: &str = r#"extern "C" __global__ void increment(const unsigned *in, unsigned *out) {
    out[threadIdx.x] = in[threadIdx.x] + 1;
}"#;

fn their_slices_work_in_our_launches() -> TestResult {
    let (device, [ours]) = streams()?;
    let (context, (_, [increment])) = (CudaContext::new(0)?, compile(INCREMENT, ["increment"])?);
    assert_eq!(context.cu_ctx().cast(), device.raw_context()?);
    let theirs = context.new_stream()?;
    let (ones, mut output) = (theirs.clone_htod(&[1u32; 32])?, theirs.alloc_zeros::<u32>(32)?);
    let mut input = theirs.alloc_zeros::<u32>(32)?;
    hold(&gpu_core::cudarc::borrow_stream(&theirs)?)?;
    theirs.memcpy_dtod(&ones, &mut input)?;
    // SAFETY: both have a word for each thread.
    unsafe { increment.launch(&ours, Grid::new(1, 32), (&input, &mut output)) }?;
    hold(&ours)?;
    // SAFETY: both have a word for each thread.
    unsafe {
        increment.launch(&ours, Grid::new(1, 32), (&output.as_view(), &mut input.as_view_mut()))
    }?;
    assert_eq!(theirs.clone_dtoh(&input)?, [3; 32]);
    Ok(())
}

fn our_buffers_work_in_their_launches() -> TestResult {
    let (device, [ours]) = streams()?;
    let context = CudaContext::new(0)?;
    let cubin = Cache::open_default()?.compile(&Program::new(INCREMENT), device.arch())?;
    let increment =
        context.load_module(Ptx::from_binary(cubin.image().into()))?.load_function("increment")?;
    let theirs = context.new_stream()?;
    let bridge = Bridge::new(&theirs)?;
    hold(&ours)?;
    let (input, mut output) = (Buffer::filled(32, 1u32, &ours)?, Buffer::zeroed(32, &ours)?);
    let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: both have a word for each thread, and the launch is on the bridge's stream.
    unsafe {
        bridge.submit(|scope| {
            let (input, mut output) = (scope.read(&input)?, scope.write(&mut output)?);
            hold(bridge.stream())?;
            let mut launch = theirs.launch_builder(&increment);
            launch.arg(&input).arg(&mut output).launch(config).map_err(Error::other)
        })
    }?;
    assert_all(&output, 2, &ours);
    Ok(())
}

/// Copies carry the values here, so that a missing wait shows on the simulator too.
fn our_buffers_are_ordered_with_their_work() -> TestResult {
    let (device, [ours]) = streams()?;
    let context = CudaContext::new(0)?;
    let cubin = Cache::open_default()?.compile(&Program::new(INCREMENT), device.arch())?;
    let increment =
        context.load_module(Ptx::from_binary(cubin.image().into()))?.load_function("increment")?;
    let theirs = context.new_stream()?;
    let (bridge, mut scratch) = (Bridge::new(&theirs)?, theirs.alloc_zeros::<u32>(32)?);
    hold(&ours)?;
    let (input, mut output) = (Buffer::filled(32, 1u32, &ours)?, Buffer::zeroed(32, &ours)?);
    let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: each has a word for each thread, and the work is on the bridge's stream.
    unsafe {
        bridge.submit(|scope| {
            let (input, mut output) = (scope.read(&input)?, scope.write(&mut output)?);
            hold(bridge.stream())?;
            let mut launch = theirs.launch_builder(&increment);
            launch.arg(&input).arg(&mut scratch).launch(config).map_err(Error::other)?;
            theirs.memcpy_dtod(&input, &mut output).map_err(Error::other)
        })
    }?;
    assert_all(&output, 1, &ours);
    Ok(())
}

fn a_growable_buffer_is_lent_as_a_buffer_is() -> TestResult {
    let (device, [ours]) = streams()?;
    let theirs = CudaContext::new(0)?.new_stream()?;
    let (bridge, pool) = (Bridge::new(&theirs)?, gpu_mem::Pool::new(&device)?);
    let new = || gpu_mem::GrowableBuffer::with_capacity_in(1 << 30, &pool, &ours);
    let (mut input, mut output) = (new()?, new()?);
    input.resize(1 << 20, 1u32, &ours)?;
    output.resize(1 << 20, 0, &ours)?;
    // SAFETY: the copy is on the bridge's stream.
    unsafe {
        bridge.submit(|scope| {
            let (input, mut output) = (scope.read(&input)?, scope.write(&mut output)?);
            hold(bridge.stream())?;
            theirs.memcpy_dtod(&input, &mut output).map_err(Error::other)
        })
    }?;
    input.resize(0, 0, &ours)?;
    assert_all(&output.into_buffer(), 1, &ours);
    Ok(())
}

fn their_graph_cannot_take_our_buffers() -> TestResult {
    let theirs = CudaContext::new(0)?.new_stream()?;
    let bridge = Bridge::new(&theirs)?;
    test_kit::assert_fails!(bridge.stream().capture(|| Ok(())), InvalidInput);
    theirs
        .begin_capture(cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    test_kit::assert_fails!(Buffer::<u32>::zeroed(1, bridge.stream()), Capturing);
    Ok(())
}

fn our_buffers_work_in_cublas() -> TestResult {
    let (_, [ours]) = streams()?;
    let theirs = CudaContext::new(0)?.new_stream()?;
    let (bridge, blas) = (Bridge::new(&theirs)?, CudaBlas::new(theirs)?);
    let (a, b) =
        (to_device(&[1.0f32, 2.0, 3.0, 4.0], &ours)?, to_device(&[5.0f32, 6.0, 7.0, 8.0], &ours)?);
    hold(&ours)?;
    let mut c = Buffer::filled(4, 100.0f32, &ours)?;
    // SAFETY: all three are 2 by 2, and cuBLAS has the bridge's stream.
    unsafe {
        bridge.submit(|scope| {
            blas.gemm(
                two_by_two(1.0),
                &scope.read(&a)?,
                &scope.read(&b)?,
                &mut scope.write(&mut c)?,
            )
            .map_err(Error::other)
        })
    }?;
    assert_eq!(c.to_host(&ours)?, [123.0, 134.0, 131.0, 146.0]);
    Ok(())
}

fn two_by_two(beta: f32) -> GemmConfig<f32> {
    let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
    GemmConfig { transa, transb, m: 2, n: 2, k: 2, alpha: 1.0, beta, lda: 2, ldb: 2, ldc: 2 }
}

fn cublas_runs_directly_and_captured() -> TestResult {
    let (_, [stream, other]) = streams()?;
    // SAFETY: the stream outlives all that is made of the wrapper.
    let theirs = unsafe { CudaContext::new(0)?.wrap_borrowed_stream(stream.as_raw().cast()) };
    let (bridge, blas) = (Bridge::new(&theirs)?, CudaBlas::new(theirs)?);
    let square = |a: &Buffer<f32>| {
        let mut product = Buffer::zeroed(4, &stream)?;
        // SAFETY: all are 2 by 2, and cuBLAS has the bridge's stream and outlives the graph.
        unsafe {
            bridge.submit(|scope| {
                let (a, mut product) = (scope.read(a)?, scope.write(&mut product)?);
                blas.gemm(two_by_two(0.0), &a, &a, &mut product).map_err(Error::other)
            })
        }?;
        Ok(product)
    };
    let mut a = to_device(&[1.0f32, 2.0, 3.0, 4.0], &other)?;
    assert_eq!(square(&a)?.to_host(&other)?, [7.0, 10.0, 15.0, 22.0]);
    let (graph, product) = stream.capture(|| square(&a))?;
    for value in [2.0, 3.0] {
        hold(&other)?;
        a.fill(value, &other)?;
        graph.launch(&stream)?;
        assert_eq!(product.to_host(&other)?, [2.0 * value * value; 4]);
    }
    Ok(())
}

fn their_calls_go_into_our_graph() -> TestResult {
    let (_, [stream, other]) = streams()?;
    // SAFETY: the stream outlives all that is made of the wrapper.
    let theirs = unsafe { CudaContext::new(0)?.wrap_borrowed_stream(stream.as_raw().cast()) };
    let bridge = Bridge::new(&theirs)?;
    assert!(*bridge.stream() == stream);
    let (mut input, mut output) = (Buffer::<u32>::zeroed(32, &other)?, Buffer::zeroed(32, &other)?);
    // SAFETY: the copy is on the bridge's stream.
    let (graph, ()) = stream.capture(|| unsafe {
        bridge.submit(|scope| {
            theirs
                .memcpy_dtod(&scope.read(&input)?, &mut scope.write(&mut output)?)
                .map_err(Error::other)
        })
    })?;
    hold(&other)?;
    input.fill(1, &other)?;
    graph.launch(&stream)?;
    assert_all(&output, 1, &other);
    Ok(())
}

/// Copies carry the values, with cudarc's event tracking on and then off.
fn their_slices_are_ordered_with_our_work() -> TestResult {
    let (_, [ours]) = streams()?;
    let context = CudaContext::new(0)?;
    let theirs = context.new_stream()?;
    let borrowed = gpu_core::cudarc::borrow_stream(&theirs)?;
    for (round, stream) in [&ours, &borrowed, &ours, &borrowed].into_iter().enumerate() {
        if round == 2 {
            // SAFETY: cudarc uses the slices on their own stream alone.
            unsafe { context.disable_event_tracking() };
        }
        let (ones, mut output) = (theirs.clone_htod(&[1u32; 32])?, theirs.alloc_zeros::<u32>(32)?);
        let mut input = theirs.alloc_zeros::<u32>(32)?;
        hold(&borrowed)?;
        theirs.memcpy_dtod(&ones, &mut input)?;
        stream.submit(|submission| {
            let (from, to) = (submission.read(&input)?, submission.write(&mut output)?);
            hold_for(stream, 20_000)?;
            copy_32_words(to, from, stream)
        })?;
        assert_eq!(theirs.clone_dtoh(&output)?, [1; 32]);
    }
    Ok(())
}

fn copy_32_words(to: DevicePtr, from: DevicePtr, stream: &Stream) -> gpu_core::Result<()> {
    // SAFETY: the callers have declared that many words at both.
    Ok(unsafe {
        api::cuMemcpyAsync(to.address(), from.address(), 4 * 32, Handle(stream.as_raw()))
    }?)
}

fn their_work_between_two_declarations_is_awaited() -> TestResult {
    let (_, [ours]) = streams()?;
    let context = CudaContext::new(0)?;
    // SAFETY: cudarc uses the slices on their own stream alone.
    unsafe { context.disable_event_tracking() };
    let theirs = context.new_stream()?;
    let (ones, mut late) = (theirs.clone_htod(&[1u32; 32])?, theirs.alloc_zeros::<u32>(32)?);
    let mut output = Buffer::<u32>::zeroed(32, &ours)?;
    ours.submit(|submission| {
        submission.read(&ones)?;
        hold(&gpu_core::cudarc::borrow_stream(&theirs)?)?;
        theirs.memcpy_dtod(&ones, &mut late).map_err(Error::other)?;
        copy_32_words(submission.write(&mut output)?, submission.read(&late)?, &ours)
    })?;
    assert_all(&output, 1, &ours);
    Ok(())
}

/// cudarc has one event for all reads of a slice, so the quick reader's record must cover the slow one.
fn their_write_follows_both_of_two_readers() -> TestResult {
    let (_, [slow, quick]) = streams()?;
    let context = CudaContext::new(0)?;
    let (theirs, writer) = (context.new_stream()?, context.new_stream()?);
    let (mut weights, mut seen) = (theirs.clone_htod(&[1u32; 32])?, Buffer::zeroed(32, &slow)?);
    quick.submit(|outer| {
        outer.read(&weights)?;
        slow.submit(|inner| {
            let (from, to) = (inner.read(&weights)?, inner.write(&mut seen)?);
            hold(&slow)?;
            copy_32_words(to, from, &slow)
        })
    })?;
    writer.memset_zeros(&mut weights)?;
    writer.synchronize()?;
    assert_all(&seen, 1, &slow);
    Ok(())
}
