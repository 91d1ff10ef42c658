"""The median seconds of each loader's first load in a new process, or why it has none.

The arguments are a checkpoint's path, and JSON with `sum`, `is_cold` and `rounds`.
"""

import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
PATH, TASK = sys.argv[1], json.loads(sys.argv[2])


def instanttensor(backend: Callable[[Any], object]) -> Callable[[Any], Tensors]:
    def load(module: Any) -> Tensors:
        with module.safe_open(PATH, framework="pt", device=0, backend=backend(module)) as file:
            return dict(file.tensors())

    return load


def fastsafetensors(module: Any) -> Tensors:
    with module.fastsafe_open(PATH, device="cuda:0", nogds=True) as file:
        return {name: file.get_tensor(name) for name in file.keys()}


def runai(module: Any) -> Tensors:
    with module.SafetensorsStreamer() as streamer:
        streamer.stream_file(PATH, device="cuda:0")
        return {name: tensor.to("cuda:0") for name, tensor in streamer.get_tensors()}


LOADERS: dict[str, tuple[str, Callable[[Any], Tensors]]] = {
    "ours in Python": ("gpu_mem", lambda module: module.load_safetensors(PATH)),
    "safetensors": ("safetensors.torch", lambda module: module.load_file(PATH, device=0)),
    "InstantTensor": ("instanttensor", instanttensor(lambda module: None)),
    "InstantTensor, buffered": ("instanttensor", instanttensor(lambda module: module.BackendPolicy.BUFFERED)),
    "InstantTensor, buffered AIO": ("instanttensor", instanttensor(lambda module: module.Backend.AIO_BUFFERED)),
    "InstantTensor, mapped": ("instanttensor", instanttensor(lambda module: module.Backend.MMAP)),
    "fastsafetensors": ("fastsafetensors", fastsafetensors),
    "Run:ai's streamer": ("runai_model_streamer", runai),
}


def first_load(name: str) -> float:
    module_name, load = LOADERS[name]
    module = importlib.import_module(module_name)
    torch.empty(1, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    tensors = load(module)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    total = sum(int(it.clone().view(torch.int64).sum()) for it in tensors.values())
    if (total - TASK["sum"]) % 2**64 or not all(it.is_cuda for it in tensors.values()):
        raise ValueError("the loaded tensors are wrong")
    return seconds


def in_new_process(name: str) -> float:
    with open(PATH, "rb", buffering=0) as file:
        if TASK["is_cold"]:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        # Some loaders drop what they have read from the cache.
        while not TASK["is_cold"] and file.read(1 << 20):
            pass
    # This process never starts CUDA, so a fork saves only the import of torch.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(first_load, name).result()


def outcome(name: str) -> float | str:
    try:
        return statistics.median(in_new_process(name) for _ in range(TASK["rounds"]))
    except Exception as error:
        # Only a peer's mode may fail, as some do on some file systems.
        if LOADERS[name][0] == "gpu_mem":
            raise
        return repr(error)[:100]


if not all(importlib.util.find_spec(module.split(".")[0]) for module, _ in LOADERS.values()):
    sys.exit("a peer is missing: pip install safetensors instanttensor fastsafetensors runai-model-streamer")
print(json.dumps({name: outcome(name) for name in LOADERS}))
