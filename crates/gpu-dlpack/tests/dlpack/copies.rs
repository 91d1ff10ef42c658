use std::fmt::Debug;

use gpu_core::num_complex::Complex;
use gpu_core::{Device, Element, Grid, Stream};
use gpu_dlpack::{DType, Tensor};
use gpu_mem::{Buffer, PinnedBuffer};
use ndarray::{Array, ArrayViewD, s};
use test_kit::support::{compile, hold, streams};
use test_kit::{TestResult, assert_fails, sim, tests};

tests! {
    [Driver] => [host_tensors_upload_in_any_layout],
    [Driver] => [a_cudarc_slice_becomes_a_tensor, a_device_tensor_lends_its_elements],
    [Gpu] => [device_tensors_copy_in_any_layout],
    [Gpu, WholeGpu, NoSanitizer] => [more_than_four_billion_units_are_gathered],
    [Gpu, Toolkit] => [tensors_are_kernel_arguments],
    [TwoDevices] => [a_tensor_copies_to_another_device],
    [Sim] => [only_a_strided_device_tensor_needs_the_kernel],
}

fn copies_equal<T: Element + PartialEq + Debug>(
    tensor: &Tensor,
    view: ArrayViewD<'_, T>,
    stream: &Stream,
) -> TestResult {
    assert!(tensor.to_host_array::<T>()? == view, "{tensor:?}");
    assert!(tensor.to_host_tensor()?.view::<T>()? == view, "{tensor:?}");
    assert!(tensor.to_device_array::<T>(stream)?.to_host(stream)? == view, "{tensor:?}");
    let copy = tensor.to_device_tensor(stream)?;
    assert!(copy.is_contiguous() && copy.to_host_array::<T>()? == view, "{tensor:?}");
    // At an odd address.
    let mut bytes = Buffer::<u8>::zeroed(tensor.size_in_bytes() + 1, stream)?;
    tensor.copy_to(bytes.slice_mut(1..)?, stream)?;
    let expected = Vec::from_iter(view.iter().copied());
    assert!(bytes.to_host(stream)?[1..] == *bytemuck::cast_slice::<T, u8>(&expected), "{tensor:?}");
    assert_fails!(tensor.copy_to(&mut bytes, stream), InvalidInput);
    Ok(())
}

fn layouts_of<T: Element + PartialEq + Debug>(
    element: fn(usize) -> T,
    place: &dyn Fn(Vec<T>) -> gpu_core::Result<Tensor>,
    stream: &Stream,
) -> TestResult {
    for (x, y, z) in [(3, 4, 8), (37, 129, 68)] {
        let values = Vec::from_iter((0..x * y * z).map(element));
        let array = Array::from_shape_vec((x, y, z), values.clone())?.into_dyn();
        let tensor = place(values)?.reshape(&[x, y, z])?;
        copies_equal(&tensor, array.view(), stream)?;
        copies_equal(
            &tensor.permute(&[2, 0, 1])?,
            array.view().permuted_axes(&[2, 0, 1][..]),
            stream,
        )?;
        for parts in [s![..;-1, 1.., ..;-2], s![.., ..;2, ..], s![.., .., 1..7], s![.., ..0, ..]] {
            copies_equal(&tensor.slice(parts)?, array.slice(parts).into_dyn(), stream)?;
        }
        copies_equal(&tensor.slice(s![1, 2, 3])?, array.slice(s![1, 2, 3]).into_dyn(), stream)?;
        let (column, shape) = (s![0, .., ..1], [2, y, 5]);
        let wide = tensor.slice(column)?.broadcast(&shape)?;
        copies_equal(&wide, array.slice(column).broadcast(&shape[..]).unwrap(), stream)?;
    }
    Ok(())
}

macro_rules! every_width {
    ($place:expr, $stream:expr) => {
        layouts_of(|n| (n % 251) as u8, &$place, $stream)?;
        layouts_of(|n| n as u16, &$place, $stream)?;
        layouts_of(|n| n as f32, &$place, $stream)?;
        layouts_of(|n| Complex::new(n as f64, -1.0), &$place, $stream)?;
    };
}

fn host_tensors_upload_in_any_layout() -> TestResult {
    let (device, [stream]) = streams()?;
    every_width!(|values| Ok(Tensor::from(values)), &stream);
    layouts_of(
        |n| n as i64,
        &|values| Ok(PinnedBuffer::from_slice(&values, &device)?.into()),
        &stream,
    )
}

fn device_tensors_copy_in_any_layout() -> TestResult {
    let (_, [home, stream]) = streams()?;
    every_width!(|values| Ok(gpu_mem::to_device(&values, &home)?.into()), &stream);
    Ok(())
}

fn more_than_four_billion_units_are_gathered() -> TestResult {
    let (_, [stream]) = streams()?;
    let pattern = Tensor::from(gpu_mem::to_device(&[1u8, 2, 3], &stream)?);
    let rows = (1 << 32) / 3 + 5;
    let copy = pattern.broadcast(&[rows, 3])?.to_device_tensor(&stream)?;
    assert_eq!(
        copy.slice(s![-10.., ..])?.to_host_array::<u8>()?,
        pattern.broadcast(&[10, 3])?.to_host_array::<u8>()?
    );
    Ok(())
}

fn tensors_are_kernel_arguments() -> TestResult {
    let source = r#"extern "C" __global__ void add(int *to, const int *from, long long stride) {
        to[threadIdx.x] += from[threadIdx.x * stride];
    }"#;
    let ((device, [first, second]), (_, [add])) = (streams()?, compile(source, ["add"])?);
    let mut sums = Tensor::from(Buffer::filled(3, 10, &first)?);
    let backwards =
        Tensor::from(PinnedBuffer::from_slice(&[1, 2, 3], &device)?).slice(s![..;-1])?;
    hold(&first)?;
    for stream in [&first, &second] {
        // SAFETY: it follows the stride over three elements.
        unsafe {
            add.launch(stream, Grid::new(1, 3), (&mut sums, &backwards, backwards.strides()[0]))
        }?;
    }
    assert_eq!(sums.to_host_array::<i32>()?.as_slice(), Some(&[16, 14, 12][..]));
    Ok(())
}

fn a_cudarc_slice_becomes_a_tensor() -> TestResult {
    let (device, [ours]) = streams()?;
    let theirs = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    let mut slice = theirs.clone_htod(&[1u32; 6])?;
    hold(&gpu_core::cudarc::borrow_stream(&theirs)?)?;
    theirs.memset_zeros(&mut slice)?;
    let tensor = gpu_dlpack::cudarc::into_tensor(slice)?.reshape(&[2, 3])?;
    assert_eq!((tensor.dtype(), tensor.device()), (DType::U32, Some(device)));
    let copy = tensor.to_device_array::<u32>(&ours)?;
    drop(tensor);
    assert_eq!(copy.to_host(&ours)?.sum(), 0);
    Ok(())
}

fn a_tensor_copies_to_another_device() -> TestResult {
    let ((_, [near]), far) = (streams()?, Device::new(1)?.new_stream()?);
    let mut buffer = Buffer::zeroed(6, &near)?;
    hold(&near)?;
    buffer.fill(7u32, &near)?;
    let copy = Tensor::from(buffer).to_device_tensor(&far)?;
    assert_eq!((copy.device(), copy.to_host_array::<u32>()?.sum()), (Some(far.device()), 42));
    Ok(())
}

fn only_a_strided_device_tensor_needs_the_kernel() -> TestResult {
    let ((_, [near]), far) = (streams()?, Device::new(1)?.new_stream()?);
    let tensor = Tensor::from(Buffer::<u32>::zeroed(6, &near)?).reshape(&[2, 3])?;
    let (modules, launches) = (sim::live("modules"), || sim::calls("cuLaunchKernel"));
    tensor.slice(s![1.., ..])?.to_device_tensor(&near)?;
    assert_eq!(launches(), 0);
    for stream in [&near, &far] {
        tensor.permute(&[1, 0])?.to_device_tensor(stream)?.synchronize()?;
    }
    assert_eq!((launches(), sim::live("modules")), (2, modules + 1));
    Ok(())
}

fn a_device_tensor_lends_its_elements() -> TestResult {
    let (device, [first, second]) = streams()?;
    let mut buffer = Buffer::<u32>::zeroed(6, &first)?;
    hold(&first)?;
    buffer.fill(1, &first)?;
    let theirs = test_kit::dlpack::Theirs::of_buffer(&buffer).import(Some(&first)).0?;
    let matrix = theirs.reshape(&[3, 2])?;
    matrix.slice(s![1, ..])?.as_slice_mut::<u32>()?.fill(2, &second)?;
    assert_eq!(matrix.as_slice::<u32>()?.to_host(&first)?, [1, 1, 2, 2, 1, 1]);
    assert!(matrix.slice(s![3.., ..])?.as_slice::<u32>()?.is_empty());
    assert!(Tensor::from(Buffer::<u32>::zeroed(0, &first)?).as_slice_mut::<u32>()?.is_empty());

    assert_fails!(matrix.as_slice::<f32>(), InvalidInput);
    assert_fails!(matrix.permute(&[1, 0])?.as_slice::<u32>(), InvalidInput);
    assert_fails!(matrix.into_read_only().as_slice_mut::<u32>(), PermissionDenied);
    assert_fails!(Tensor::from(vec![1u32]).as_slice::<u32>(), WrongDevice);
    let mut pinned = Tensor::from(PinnedBuffer::<u32>::zeroed(1, &device)?);
    assert_fails!(pinned.as_slice_mut::<u32>(), WrongDevice);
    Ok(())
}
