//! `gpu_mem.triton` and `gpu_mem.sharing`. The tests' bodies are in `tests/python`.

use std::process::Command;

use gpu_core::{DType, Device};
use gpu_shm::Listener;
use gpu_shm::channel::{Receiver, Sender};
use gpu_shm::published::{Draft, Publisher, Reader};
use ndarray::array;
use test_kit::peer::{Peer, unique};
use test_kit::support::{project_path, python};
use test_kit::{TestResult, tests};

use crate::published::{PATIENCE, next};
use crate::triton::Server;

tests! {
    [Capi, Python("tritonclient")] => [system_regions_are_as_tritonclients],
    [Capi, Driver, Python("tritonclient")] => [cuda_regions_are_checked],
    [Capi, Triton] => [the_server_takes_both_modules_regions],
    [Capi, Python("numpy")] => [
        tensors_are_published,
        a_channel_carries_tensors,
        waits_answer_an_interrupt,
        an_interrupt_loses_nothing,
        rust_and_python_exchange_on_the_host,
    ],
    [Capi, Driver, Python("numpy")] => [
        rust_and_python_exchange_on_a_device,
        a_checkpoint_is_published,
        dropping_device_memory_releases_the_gil,
    ],
    [Capi, Gpu, Python("torch")] => [rust_and_torch_exchange_on_a_device],
    [Capi, Gpu, Python("torch"), NoSanitizer] => [torch_shares_in_stream_order],
    [Capi, Gpu, Python("cupy"), NoSanitizer] => [cupy_shares_in_stream_order],
    [Capi, Gpu, Python("tritonclient"), Python("cuda"), NoSanitizer] => [cuda_regions_are_as_tritonclients],
    [Capi, Gpu, Triton, Python("cuda"), Python("torch"), NoSanitizer] => [the_server_takes_both_modules_cuda_regions],
}

fn start(script: &str, arguments: &[&str]) -> gpu_shm::Result<Peer> {
    let script = project_path("tests/python").join(script);
    Peer::start(Command::new("python3").arg("-B").arg(script).args(arguments))
}

fn system_regions_are_as_tritonclients() -> TestResult {
    python("triton_modules.py", "system")
}

fn cuda_regions_are_checked() -> TestResult {
    python("triton_modules.py", "cuda")
}

fn the_server_takes_both_modules_regions() -> TestResult {
    let server = Server::start()?;
    start("triton_modules.py", &["server", &server.url])?.succeeds();
    Ok(())
}

fn the_server_takes_both_modules_cuda_regions() -> TestResult {
    let server = Server::start()?;
    start("triton_modules.py", &["cuda_server", &server.url])?.succeeds();
    Ok(())
}

fn cuda_regions_are_as_tritonclients() -> TestResult {
    python("triton_modules.py", "cuda_as_tritonclient")
}

fn tensors_are_published() -> TestResult {
    python("sharing.py", "published")
}

fn a_channel_carries_tensors() -> TestResult {
    python("sharing.py", "channel")
}

fn waits_answer_an_interrupt() -> TestResult {
    python("sharing.py", "interrupts")
}

fn an_interrupt_loses_nothing() -> TestResult {
    python("sharing.py", "interrupts_lose_nothing")
}

fn a_checkpoint_is_published() -> TestResult {
    python("sharing.py", "checkpoint")
}

fn dropping_device_memory_releases_the_gil() -> TestResult {
    python("sharing.py", "drops_release_the_gil")
}

fn torch_shares_in_stream_order() -> TestResult {
    python("sharing_frameworks.py", "with_torch")
}

fn cupy_shares_in_stream_order() -> TestResult {
    python("sharing_frameworks.py", "with_cupy")
}

fn exchange(device: Option<Device>, options: &[&str]) -> TestResult {
    let (name, matrix) = (unique(0), array![[1i32, 2, 3], [4, 5, 6]]);
    let mut publisher = Publisher::bind(&name)?;
    let listener = Listener::bind(&format!("{name}-channel"))?;
    let ordinal = device.map(|it| it.ordinal().to_string()).unwrap_or_default();
    let python = start("sharing.py", &[&["with_rust", &name, &ordinal], options].concat())?;
    let (link, layout) = (listener.accept()?, [("w", DType::I32, [2, 3])]);
    let (mut sender, draft) = match device {
        Some(it) => (Sender::on_device(link, &it, 1, 24)?, Draft::on_device(&it, layout)?),
        None => (Sender::on_host(link, 1, 24)?, Draft::on_host(layout)?),
    };
    draft.tensor("w")?.write(0, &[&matrix])?;
    publisher.publish(draft)?;
    let slot = sender.acquire()?;
    slot.write(0, &[&matrix])?;
    slot.send(DType::I32, &[2, 3])?;

    let mut receiver = Receiver::new(listener.accept()?)?;
    for (tensor_name, expected) in [("same", matrix.view()), ("t", matrix.t())] {
        let sent = receiver.receive_timeout(PATIENCE)?.expect("it hangs");
        assert_eq!((sent.dtype(), sent.device()), (DType::I32, device));
        assert_eq!(sent.read::<i32, _>(0, sent.shape())?, expected.into_dyn());
        let set = next(&mut Reader::connect(&format!("{name}-back"))?)?;
        let published = set.tensor(tensor_name)?;
        assert_eq!((published.dtype(), published.device()), (DType::I32, device));
        assert_eq!(published.read::<i32, _>(0, published.shape())?, expected.into_dyn());
    }
    drop(sender);
    python.succeeds();
    Ok(())
}

fn rust_and_python_exchange_on_the_host() -> TestResult {
    exchange(None, &[])
}

fn rust_and_python_exchange_on_a_device() -> TestResult {
    exchange(Some(Device::new(0)?), &[])
}

fn rust_and_torch_exchange_on_a_device() -> TestResult {
    exchange(Some(Device::new(0)?), &["torch"])
}
