"""Seconds for new processes, each with its context made, to get a set of tensors as PyTorch's.

The argument is the name that they are published under. This process has copies of them for
torch.multiprocessing to send: as separate tensors, and as views of one, which is opened only once.
"""

import json
import sys
import time
from typing import Any

import torch
import torch.multiprocessing
from gpu_mem.sharing import Reader

ROUNDS = 3
OURS = ["to_torch", "from_dlpack"]


def attach(way: str) -> dict[str, torch.Tensor]:
    published = Reader(sys.argv[1]).receive()
    assert published is not None
    return (
        published.to_torch() if way == "to_torch" else {name: torch.from_dlpack(it) for name, it in published.items()}
    )


def read(owner: Any, way: str) -> None:
    torch.zeros(1, device="cuda")
    torch.cuda.synchronize()
    owner.send("has its context")
    owner.recv()

    start = time.perf_counter()
    if way in OURS:
        tensors = attach(way)
    else:
        owner.send("asks")
        tensors = owner.recv()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start

    last_elements = torch.stack([it[-1, -1] for it in tensors.values()])
    assert last_elements.is_cuda and last_elements.tolist() == list(map(int, tensors)), f"{way}: wrong values"
    tensors.clear()
    owner.send(seconds)


def main() -> None:
    # They are forked before CUDA starts here, which saves each the import of torch.
    context, readers = torch.multiprocessing.get_context("fork"), []
    for way in ROUNDS * [*OURS, "separate", "views"]:
        near, far = context.Pipe()
        process = context.Process(target=read, args=(far, way), daemon=True)
        process.start()
        far.close()
        readers.append((way, near, process))

    separate = {name: it.clone() for name, it in attach("to_torch").items()}
    sent = {"separate": separate, "views": dict(zip(separate, torch.stack(list(separate.values())), strict=True))}
    torch.cuda.synchronize()
    for _, pipe, _ in readers:
        pipe.recv()

    seconds: dict[str, list[float]] = {}
    for way, pipe, process in readers:
        pipe.send("start")
        if way in sent:
            pipe.recv()
            pipe.send(sent[way])
        seconds.setdefault(way, []).append(pipe.recv())
        process.join()
        # PyTorch has events for only so many sent tensors, and is slower past that.
        torch.cuda.ipc_collect()
    print(json.dumps(seconds))


main()
