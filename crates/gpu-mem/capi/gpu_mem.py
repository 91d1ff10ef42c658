"""Puts PyTorch or CuPy on gpu-mem's pool. Keep this file beside libgpu_mem.so."""

import ctypes
import weakref
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).resolve().parent
_STATISTICS = ("live_bytes", "peak_live_bytes", "reserved_bytes", "peak_reserved_bytes", "live_allocations")

# Global, so that the PyTorch hooks find its functions.
_library = ctypes.CDLL(str(_FOLDER / "libgpu_mem.so"), ctypes.RTLD_GLOBAL)
_library.gpu_mem_malloc.argtypes = [c_size_t, c_int, c_void_p]
_library.gpu_mem_malloc.restype = c_void_p
_library.gpu_mem_free.argtypes = [c_void_p, c_size_t, c_int, c_void_p]
_library.gpu_mem_statistic.restype = c_size_t
_library.gpu_mem_last_error.restype = c_char_p


def use_in_torch() -> None:
    """Makes PyTorch allocate from the pool. Call it before the first CUDA tensor.

    The first call compiles torch_hooks.cpp, which takes a C++ compiler and ninja.
    """
    import torch
    from torch.utils import cpp_extension

    path = cpp_extension.load("gpu_mem_torch", [str(_FOLDER / "torch_hooks.cpp")], is_python_module=False)
    hooks = ctypes.CDLL(path)

    def address(function: Any) -> int | None:
        return ctypes.cast(function, c_void_p).value

    # The public CUDAPluggableAllocator takes both functions from one library, and no hooks.
    allocator = torch._C._cuda_customAllocator(address(hooks.gpu_mem_torch_malloc), address(_library.gpu_mem_free))
    allocator.set_record_stream_fn(address(_library.gpu_mem_record_stream))
    allocator.set_reset_fn(address(hooks.gpu_mem_torch_empty_cache))
    torch._C._cuda_changeCurrentAllocator(allocator)


class _Owner:
    """Its end frees a CuPy array's memory."""


def use_in_cupy() -> None:
    """Makes CuPy allocate from the pool, on its current stream."""
    import cupy

    def allocate(size: int) -> Any:
        device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        ptr = _library.gpu_mem_malloc(size, device, stream)
        if size and not ptr:
            error = MemoryError if _library.gpu_mem_last_error_is_out_of_memory() else RuntimeError
            raise error(_library.gpu_mem_last_error().decode())
        owner = _Owner()
        weakref.finalize(owner, _library.gpu_mem_free, ptr, size, device, stream).atexit = False
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(ptr or 0, size, owner, device), 0)

    cupy.cuda.set_allocator(allocate)


def statistics(device: int = 0) -> dict[str, int]:
    """The pool's figures. PyTorch's own memory statistics do not work with another allocator."""
    return {name: _library.gpu_mem_statistic(device, which) for which, name in enumerate(_STATISTICS)}


def trim(device: int = 0) -> None:
    """Gives the free memory back to the driver. Blocks until the device is idle."""
    _library.gpu_mem_trim(device)
