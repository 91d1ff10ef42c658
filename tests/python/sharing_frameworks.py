"""`gpu_mem.sharing` with PyTorch or CuPy on a GPU. The argument names the function to run."""

import os
import socket
import sys
import tempfile
from pathlib import Path

import numpy
from checkpoints import save
from dlpack_frameworks import Cupy, Torch
from gpu_mem.sharing import Publisher, Reader, Receiver, Sender

NAME = f"gpu-test-{os.getpid()}"
SIZE = 1 << 20


class Unordered:
    """A tensor whose export waits for nothing, which shows that a test would notice that."""

    def __init__(self, tensor):
        self.__dlpack_device__ = tensor.__dlpack_device__
        self.__dlpack__ = lambda **options: tensor.__dlpack__(**options | {"stream": -1})


def streams_are_ordered(framework, take_published):
    """Each case fills a tensor with 7, delays that or the reading, and gives the values that it has read."""
    near, far = socket.socketpair()
    sender, receiver = Sender(near, 1, SIZE, device=0), Receiver(far)
    publisher, reader = Publisher(NAME), Reader(NAME)
    sevens, nines = (numpy.full(SIZE, it, numpy.uint8) for it in [7, 9])

    def values(array):
        framework.synchronize()
        return set(framework.to_bytes(array))

    def take_on_another_stream(tensor):
        with framework.new_stream():
            return framework.from_dlpack(tensor)

    def read_late(array):
        framework.hold()
        return array + 0

    def sending(wrap=lambda tensor: tensor):
        sender.send(wrap(framework.slowly_filled(SIZE, 7)))
        return values(framework.from_dlpack(receiver.receive()))

    def reusing_a_slot(take=framework.from_dlpack):
        sender.send(sevens)
        late = read_late(take(receiver.receive()))
        sender.send(nines, timeout=10)
        assert values(framework.from_dlpack(receiver.receive())) == {9}
        return values(late)

    def publishing():
        publisher.publish({"w": framework.slowly_filled(SIZE, 7)}, device=0)
        return values(framework.from_dlpack(reader.receive()["w"]))

    def freeing_a_version():
        publisher.publish({"w": sevens}, device=0)
        tensors = reader.receive()
        publisher.publish({"w": nines}, device=0)
        late = read_late(take_published(tensors, "w"))
        del tensors
        return values(late)

    with framework.new_stream():
        # Loading a kernel, or growing the allocator, would wait for the device and hide a fault.
        values(framework.slowly_filled(SIZE, 7) + 0)
        found = {case.__name__: case() for case in [sending, reusing_a_slot, publishing, freeing_a_version]}
        assert all(it == {7} for it in found.values()), found
        for case, mistake in [(sending, Unordered), (reusing_a_slot, take_on_another_stream)]:
            assert any(case(mistake) != {7} for _ in range(3)), f"a missing wait would not show in {case.__name__}"

    tensor = reader.receive()["w"]
    first, second = framework.from_dlpack(tensor), framework.from_dlpack(tensor)
    assert framework.address(first) == framework.address(second), "a published tensor was copied"


def a_model_runs_from_a_published_checkpoint(torch):
    def new_model():
        return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.BatchNorm1d(32)).to(torch.bfloat16).eval()

    model, inputs = new_model().cuda(), torch.randn(5, 64, dtype=torch.bfloat16, device="cuda")
    expected, state = model(inputs), model.state_dict()
    types = {torch.bfloat16: "BF16", torch.int64: "I64"}
    raw = {name: it.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for name, it in state.items()}
    with Publisher(f"{NAME}-model") as publisher, tempfile.TemporaryDirectory() as folder:
        path, reader = Path(folder, "model.safetensors"), Reader(f"{NAME}-model")
        save(path, {name: (types[it.dtype], list(it.shape), raw[name]) for name, it in state.items()})
        for publish, source in [(publisher.publish, state), (publisher.publish_safetensors, path)]:
            publish(source, device=0)
            with torch.device("meta"):
                worker = new_model()
            before = torch.cuda.memory_allocated()
            worker.load_state_dict(reader.receive().to_torch(), assign=True)
            assert torch.cuda.memory_allocated() == before, "the weights were copied"
            assert torch.equal(worker(inputs), expected), publish.__name__


def with_torch():
    framework = Torch("cuda")
    streams_are_ordered(framework, lambda tensors, name: tensors.to_torch()[name])
    with Publisher(f"{NAME}-host") as publisher:
        on_host = publisher.publish({"w": numpy.arange(3), "none": numpy.zeros(0)}, device=None).to_torch()
        assert {name: it.tolist() for name, it in on_host.items()} == {"w": [0, 1, 2], "none": []}
    with framework.torch.no_grad():
        a_model_runs_from_a_published_checkpoint(framework.torch)


def with_cupy():
    framework = Cupy()
    streams_are_ordered(framework, lambda tensors, name: framework.from_dlpack(tensors[name]))


globals()[sys.argv[1]]()
