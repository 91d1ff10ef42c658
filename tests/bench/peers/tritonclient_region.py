"""Seconds to write and read a CUDA region of the given size, and to read 4 KiB of it, with tritonclient and ours."""

import json
import sys
from typing import Any

import gpu_mem.triton.cuda_shared_memory
import numpy
import tritonclient.utils.cuda_shared_memory
from timing import median_seconds

size = int(sys.argv[1])
values = numpy.random.default_rng(0).random(size // 4, dtype=numpy.float32)


def measure(shm: Any, rounds: int) -> dict[str, float]:
    region = shm.create_shared_memory_region("bench", size, 0)
    seconds = {
        "write": median_seconds(lambda: shm.set_shared_memory_region(region, [values]), rounds),
        "read": median_seconds(lambda: shm.get_contents_as_numpy(region, numpy.float32, values.shape), rounds),
        "read_small": median_seconds(lambda: shm.get_contents_as_numpy(region, numpy.float32, [1024]), rounds),
    }
    assert numpy.array_equal(shm.get_contents_as_numpy(region, numpy.float32, values.shape), values)
    shm.destroy_shared_memory_region(region)
    return seconds


# Each gets about as much time.
theirs, ours = measure(tritonclient.utils.cuda_shared_memory, 3), measure(gpu_mem.triton.cuda_shared_memory, 31)
print(json.dumps({"tritonclient": theirs, "ours": ours}))
