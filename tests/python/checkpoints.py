"""`gpu_mem.load_safetensors`. The argument names the function to run."""

import ctypes
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gpu_mem


def save(path, tensors):
    """`tensors` gives each name a type as the format calls it, a shape and the bytes."""
    header, data = {}, b""
    for name, (dtype, shape, raw) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def refusal(kind, *arguments, **options):
    try:
        gpu_mem.load_safetensors(*arguments, **options)
    except kind as error:
        return error
    raise AssertionError(f"{arguments} gave no {kind}")


def install_small_torch():
    """As much of PyTorch as a load calls, over the pool. A type is the size of its element."""
    pool, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    pool.gpu_mem_malloc.restype = ctypes.c_void_p

    class Tensor:
        def __init__(self, shape, dtype, device):
            self.shape, self.nbytes = shape, math.prod(shape) * dtype
            self.address = ctypes.c_void_p(pool.gpu_mem_malloc(ctypes.c_size_t(self.nbytes), device.index, None))

        def __del__(self):
            pool.gpu_mem_free(self.address, ctypes.c_size_t(0), 0, None)

        def data_ptr(self):
            return self.address.value or 0

        def read(self):
            context, host = ctypes.c_void_p(), ctypes.create_string_buffer(self.nbytes)
            assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == driver.cuCtxSetCurrent(context) == 0
            assert not self.nbytes or driver.cuMemcpyDtoH_v2(host, self.address, ctypes.c_size_t(self.nbytes)) == 0
            return host.raw

    class Device:
        def __init__(self, kind, index=0):
            self.type, self.index = kind, index

    cuda = SimpleNamespace(current_stream=lambda device: SimpleNamespace(device_index=device.index, cuda_stream=0))
    types = {"uint8": 1, "bfloat16": 2, "float4_e2m1fn_x2": 1}
    parts = {"Tensor": Tensor, "empty": Tensor, "device": Device, "dtype": int, "cuda": cuda, "__version__": "0"}
    sys.modules["torch"] = SimpleNamespace(**parts, **types)


def without_torch(path):
    install_small_torch()
    stored = {
        "large": ("U8", [9 << 20], os.urandom(9 << 20)),
        "empty": ("BF16", [0, 2], b""),
        "scalar": ("BF16", [], b"ab"),
        "nibbles": ("F4", [3, 2], b"cde"),
    }
    save(path, stored)
    reports, total = [], (9 << 20) + 5
    loaded = gpu_mem.load_safetensors(path.parent, progress=lambda *counts: reports.append(counts))
    assert [it.shape for it in loaded.values()] == [[9 << 20], [0, 2], [], [3, 1]]
    assert {name: it.read() for name, it in loaded.items()} == {name: it[2] for name, it in stored.items()}
    assert reports[-1] == (total, total)
    del loaded

    def interrupt(done, total):
        raise KeyboardInterrupt("enough")

    kept = refusal(KeyboardInterrupt, str(path), progress=interrupt)
    assert str(kept) == "enough" and gpu_mem.statistics()["live_bytes"] == 0
    assert "not 'cpu'" in str(refusal(ValueError, path, "cpu"))
    os.truncate(path, 1000)
    assert f"{path}: it is cut short" in str(refusal(ValueError, path))
    save(path, {"w": ("F6_E2M3", [4], b"abc")})
    assert "'w' is float6_e2m3fn, which PyTorch 0 lacks" in str(refusal(ValueError, path))
    save(path, {"w": ("F4", [2, 3], b"abc")})
    assert "even last axis" in str(refusal(ValueError, path))
    path.unlink()
    assert str(path) in str(refusal(FileNotFoundError, path))


def as_load_file(path):
    import safetensors.torch
    import torch

    def raw(tensor):
        return tensor.cpu().reshape(-1).view(torch.uint8)

    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    stored = {it: torch.randint(2, (3, 16), dtype=torch.uint8).view(getattr(torch, it)) for it in names.split()}
    stored |= {"large": torch.randn(1500, 2001), "empty": torch.zeros(4, 0), "scalar": torch.tensor(0.5)}
    safetensors.torch.save_file(stored, path)
    theirs = safetensors.torch.load_file(path)
    for device in [0, "cuda", torch.device("cuda:0")]:
        with torch.cuda.stream(torch.cuda.Stream()):
            ours = gpu_mem.load_safetensors(path, device)
        assert ours.keys() == theirs.keys()
        for name, expected in theirs.items():
            assert (ours[name].dtype, ours[name].shape, ours[name].is_cuda) == (expected.dtype, expected.shape, True)
            assert torch.equal(raw(ours[name]), raw(expected)), name
    before = torch.cuda.memory_allocated()
    del ours["large"]
    assert before - torch.cuda.memory_allocated() >= stored["large"].nbytes


def as_load_file_on_the_pool(path):
    gpu_mem.use_in_torch()
    as_load_file(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        globals()[sys.argv[1]](Path(folder, "model.safetensors"))
