"""Seconds for CuPy to get a transposed square float32 array onto the device in C order."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import cupy
import numpy


def median_seconds(upload: Callable[[], Any]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        on_device = upload()
        cupy.cuda.Device().synchronize()
        times.append(time.perf_counter() - start)
        assert on_device.flags.c_contiguous
    return statistics.median(times[1:])


side = int(sys.argv[1])
transposed = numpy.random.default_rng(0).random((side, side), dtype=numpy.float32).T
ways = {
    "asarray(a, order='C')": lambda: cupy.asarray(transposed, order="C"),
    "ascontiguousarray(asarray(a))": lambda: cupy.ascontiguousarray(cupy.asarray(transposed)),
}
print(json.dumps({way: median_seconds(upload) for way, upload in ways.items()}))
