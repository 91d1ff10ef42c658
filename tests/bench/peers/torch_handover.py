"""Seconds to fill 1 MiB, hand it to another Python process, have it read, and hear back.

The tensor goes through torch.multiprocessing or through our channel. The answer takes a queue, or
with `both` a second channel of ours.
"""

import json
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.multiprocessing
from gpu_mem.sharing import Receiver, Sender
from timing import median_seconds

COUNT = 1 << 18
ROUNDS = 500
TURNS = [(fill, way) for fill in ["kernel", "upload"] for way in ["torch", "ours", "both"]]


def read_each(tensors: Any, link: socket.socket, back: socket.socket, done: Any) -> None:
    receiver, copy = Receiver(link), torch.empty(COUNT, dtype=torch.int32, device="cuda")
    answers, answer = Sender(back, 1, 1, device=None), torch.zeros(1, dtype=torch.uint8)
    for _, way in TURNS:
        copy.zero_()
        for _ in range(ROUNDS + 1):
            tensor = tensors.get() if way == "torch" else torch.from_dlpack(receiver.receive())
            copy.copy_(tensor)
            torch.cuda.synchronize()
            # torch keeps the memory open while the last tensor lives, and our slot has to go back.
            if way != "torch":
                del tensor
            if way == "both":
                answers.send(answer)
            else:
                done.put(None)
        done.put(int(copy.sum()))


def main() -> None:
    # A fork before CUDA starts saves the import of torch.
    context, (near, far) = torch.multiprocessing.get_context("fork"), socket.socketpair()
    # These have no feeder thread, which makes them faster than Queue.
    tensors, done = context.SimpleQueue(), context.SimpleQueue()
    near_back, far_back = socket.socketpair()
    reader = context.Process(target=read_each, args=(tensors, far, far_back, done), daemon=True)
    reader.start()
    # With this end closed here, the reader's death is an error and not an endless wait.
    done._writer.close()
    far_back.close()
    slot = torch.empty(COUNT, dtype=torch.int32, device="cuda")
    pinned = torch.ones(COUNT, dtype=torch.int32).pin_memory()
    sender = Sender(near, 1, slot.nbytes, device=0)
    answers = Receiver(near_back)

    senders: dict[tuple[str, str], Callable[[], object]] = {
        ("kernel", "torch"): lambda: tensors.put(slot.fill_(1)),
        ("kernel", "ours"): lambda: sender.send(slot.fill_(1)),
        ("upload", "torch"): lambda: tensors.put(slot.copy_(pinned, non_blocking=True)),
        ("upload", "ours"): lambda: sender.send(pinned),
    }

    def time_of(fill: str, way: str) -> float:
        send, hear = (senders[fill, "ours"], answers.receive) if way == "both" else (senders[fill, way], done.get)
        seconds = median_seconds(lambda: (send(), hear()), ROUNDS)
        assert done.get() == COUNT, "the tensor did not arrive"
        return seconds

    print(json.dumps({f"{fill} {way}": time_of(fill, way) for fill, way in TURNS}))
    reader.join()


main()
