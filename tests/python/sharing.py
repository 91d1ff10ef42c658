"""`gpu_mem.sharing`. The first argument names the function to run."""

import _thread
import operator
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy
from assertions import raises
from checkpoints import save
from gpu_mem.sharing import Publisher, Reader, Receiver, Sender

NAME = f"gpu-test-{os.getpid()}"
# Running into it fails the test.
PATIENCE = 60
MATRIX = numpy.arange(6, dtype=numpy.int16).reshape(2, 3)


def values(tensor):
    return numpy.from_dlpack(tensor, device="cpu").tolist()


def published():
    raises(FileNotFoundError, NAME, Reader, NAME)
    with Publisher(NAME) as publisher:
        raises(FileExistsError, NAME, Publisher, NAME)
        reader = Reader(NAME)
        assert reader.receive(0) is None
        raises(ValueError, "timeout", reader.receive, -1)
        raises(TypeError, "not a tensor", publisher.publish, {"w": [1]}, device=None)
        raises(ValueError, "name", publisher.publish, {"": MATRIX}, device=None)
        assert publisher.publish({"w": MATRIX.T, "none": numpy.zeros(0)}, device=None).version == 1
        first = reader.receive()
    raises(ValueError, "closed", publisher.republish, first)
    raises(ConnectionError, "gone", reader.receive)
    assert (first.version, list(first), len(first), "x" in first) == (1, ["w", "none"], 2, False)
    view = numpy.from_dlpack(first["w"])
    assert not view.flags.writeable and numpy.shares_memory(view, numpy.from_dlpack(first["w"]))

    with Publisher(NAME) as publisher:
        raises(TypeError, "TensorSet", publisher.republish, dict(first))
        publisher.republish(first)
        assert reader.receive(0.01) is None and Reader(NAME).receive().version == 1
        publisher.publish({"w": 2 * MATRIX}, device=None)
        second = reader.receive(PATIENCE)
    del first
    assert (view.tolist(), second.version, values(second["w"])) == (MATRIX.T.tolist(), 2, (2 * MATRIX).tolist())


def channel():
    near, far = socket.socketpair()
    raises(TypeError, "", Sender, near, 1, 12, device="cuda")
    far.setblocking(False)
    assert far.recv(1) == b""

    near, far = socket.socketpair()
    raises(TypeError, "Unix stream socket", Receiver, far.fileno())
    far.settimeout(0.001)
    raises(TimeoutError, "no Sender", Receiver, far)
    with Sender(near, 1, 12, device=None) as sender:
        receiver = Receiver(far)
        raises(OSError, "", Receiver, far)
        assert receiver.receive(0) is None
        raises(IndexError, "pass the end of 12", sender.send, numpy.zeros(2))
        sender.send(MATRIX.T)
        view = numpy.from_dlpack(receiver.receive())
        raises(TimeoutError, "no slot", sender.send, MATRIX, 0.01)
        assert view.tolist() == MATRIX.T.tolist() and not view.flags.writeable
        del view
        sender.send(numpy.array(1.5), 0)
    assert values(receiver.receive()) == 1.5
    raises(ConnectionError, "closed its end", receiver.receive)


def interrupts():
    """Another thread has to run, and the wait has to end, for each of these to return."""
    # A shell's background job starts with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    near, far = socket.socketpair()
    publisher, sender, receiver = Publisher(NAME), Sender(near, 1, 12, device=None), Receiver(far)
    sender.send(MATRIX)
    held = receiver.receive()
    for wait in [Reader(NAME).receive, receiver.receive, lambda: sender.send(MATRIX)]:
        threading.Timer(0.05, _thread.interrupt_main).start()
        raises(KeyboardInterrupt, "", wait)
    del held, publisher
    sender.send(MATRIX)
    assert values(receiver.receive()) == MATRIX.tolist()


def interrupts_lose_nothing():
    """The signal comes during a wait, just before what ends that wait."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    near, far = socket.socketpair()
    publisher, sender, receiver = Publisher(NAME), Sender(near, 1, 12, device=None), Receiver(far)
    reader = Reader(NAME)

    def interrupted(wait, end):
        timer = threading.Timer(0.03, lambda: (_thread.interrupt_main(), end()))
        raises(KeyboardInterrupt, "", lambda: (timer.start(), wait()))
        timer.join()

    interrupted(reader.receive, lambda: publisher.publish({"w": MATRIX}, device=None))
    assert reader.receive(0).version == 1
    interrupted(receiver.receive, lambda: sender.send(MATRIX))
    held = [receiver.receive(0)]
    assert values(held[0]) == MATRIX.tolist()
    interrupted(lambda: sender.send(MATRIX), held.clear)
    assert receiver.receive(0) is None

    # Its export raises the signal in compiled code alone, so that only `publish` can run the handler.
    exports = map(operator.itemgetter(1), zip(iter(_thread.interrupt_main, 0), [MATRIX.__dlpack__()], strict=False))
    tensor = SimpleNamespace(__dlpack__=exports.__next__, __dlpack_device__=MATRIX.__dlpack_device__)
    raises(KeyboardInterrupt, "", publisher.publish, {"w": tensor}, device=None)
    assert reader.receive(0) is None


def checkpoint():
    stored = {"w": ("I16", [2, 3], MATRIX.tobytes()), "none": ("F32", [0], b""), "flag": ("BOOL", [], b"\1")}
    with Publisher(NAME) as publisher, tempfile.TemporaryDirectory() as folder:
        path, reader, reports = Path(folder, "model.safetensors"), Reader(NAME), []
        raises(FileNotFoundError, str(path), publisher.publish_safetensors, path, device=0)
        save(path, stored)
        raises(ZeroDivisionError, "", publisher.publish_safetensors, path, device=0, progress=lambda *_: 1 / 0)
        assert reader.receive(0) is None
        publisher.publish_safetensors(folder, device=0, progress=lambda *counts: reports.append(counts))
        found = reader.receive(PATIENCE)
        os.truncate(path, 20)
        raises(ValueError, "model.safetensors", publisher.publish_safetensors, path, device=0)
    assert {name: values(it) for name, it in found.items()} == {"w": MATRIX.tolist(), "none": [], "flag": True}
    assert (found.version, found["w"].__dlpack_device__(), reports[-1]) == (1, (2, 0), (13, 13))


def drops_release_the_gil():
    """With so long an interval between switches, the other thread runs only when this one lets it."""
    sys.setswitchinterval(10 * PATIENCE)
    near, far = socket.socketpair()
    publisher, sender, receiver = Publisher(NAME), Sender(near, 1, 12, device=0), Receiver(far)
    dropping, seen = None, set()

    def received():
        sender.send(MATRIX)
        return receiver.receive()

    def exported():
        return received().__dlpack__(max_version=(1, 0))

    def version():
        return publisher.publish({"w": MATRIX}, device=0)

    def watch():
        while True:
            seen.add(dropping)
            time.sleep(0)

    threading.Thread(target=watch, daemon=True).start()
    for make in [received, exported, version]:
        deadline = time.monotonic() + PATIENCE
        while make not in seen:
            assert time.monotonic() < deadline, f"dropping the {make.__name__} one keeps the GIL"
            held = make()
            dropping = make
            del held
            dropping = None


def with_rust():
    """Gives back, transposed, what Rust sends and publishes. The arguments are Rust's name and a device.

    A third argument has PyTorch transpose the tensors on that device.
    """

    def transposed(tensor):
        if len(sys.argv) > 4:
            import torch

            return torch.from_dlpack(tensor).T
        return numpy.from_dlpack(tensor, device="cpu").T

    name, device = sys.argv[2], int(sys.argv[3]) if sys.argv[3] else None
    incoming, outgoing = (socket.socket(socket.AF_UNIX) for _ in range(2))
    for link in [incoming, outgoing]:
        link.connect(f"\0{name}-channel")
    receiver, sender = Receiver(incoming), Sender(outgoing, 2, 100, device=device)
    weights = Reader(name).receive(PATIENCE)
    with Publisher(f"{name}-back") as publisher:
        tensor = receiver.receive(PATIENCE)
        for it in [weights["w"], tensor]:
            assert it.__dlpack_device__() == ((1, 0) if device is None else (2, device))
        publisher.publish({"same": weights["w"], "t": transposed(weights["w"])}, device=device)
        sender.send(tensor)
        sender.send(transposed(tensor))
        raises(ConnectionError, "", receiver.receive, PATIENCE)


globals()[sys.argv[1]]()
