"""`gpu_mem.triton` beside tritonclient. The first argument names the function to run."""

import base64
import contextlib
import inspect
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
import warnings

import ml_dtypes
import numpy
from assertions import raises
from gpu_mem.triton import cuda_shared_memory, shared_memory
from tritonclient.utils import serialize_byte_tensor
from tritonclient.utils import shared_memory as their_shared_memory

KEY = f"/gpu-test-{os.getpid()}"
WORDS = numpy.array([[b"one", b""], [b"\0", "é".encode()]], dtype=object)
ARRAYS = [
    numpy.arange(6, dtype=numpy.int16).reshape(2, 3).T,
    numpy.arange(9.0)[::-2],
    numpy.array([True, False]),
    numpy.array([1.5, -2], dtype=ml_dtypes.bfloat16),
    numpy.array([b"ab", b"cde"]),
    numpy.frombuffer(b"read-only", numpy.uint8),
    numpy.empty((0, 3), numpy.float32),
]


def same(found, expected):
    assert (found.dtype, found.shape, found.tolist()) == (expected.dtype, expected.shape, expected.tolist()), found


def round_trips(module, region, exception):
    """What holds for both modules of both libraries."""
    for array in ARRAYS:
        module.set_shared_memory_region(region, [array])
        same(module.get_contents_as_numpy(region, array.dtype, array.shape), array)
    module.set_shared_memory_region(region, (serialize_byte_tensor(WORDS), *ARRAYS))
    for datatype in [numpy.object_, numpy.bytes_]:
        same(module.get_contents_as_numpy(region, datatype, [2, 2]), WORDS)
    packed = serialize_byte_tensor(WORDS).item() + b"".join(it.tobytes() for it in ARRAYS)
    assert module.get_contents_as_numpy(region, numpy.uint8, [len(packed)]).tobytes() == packed
    for wrong in [ARRAYS[0], [[1, 2]], [WORDS]]:
        raises(exception, "", module.set_shared_memory_region, region, wrong)


def bounds(module, region, exception):
    """Ours alone. The region has 1,000 bytes."""
    module.set_shared_memory_region(region, [numpy.full(1000, 255, numpy.uint8)])
    raises(exception, "1001 bytes", module.set_shared_memory_region, region, [numpy.zeros(125), numpy.zeros(1, "u1")])
    assert module.get_contents_as_numpy(region, numpy.uint8, [1000]).min() == 255
    raises(exception, "1008 bytes", module.get_contents_as_numpy, region, numpy.float64, [126])
    raises(exception, "not within", module.get_contents_as_numpy, region, numpy.uint8, [1 << 40, 1 << 40])
    raises(exception, "negative", module.get_contents_as_numpy, region, numpy.uint8, [-1])
    raises(exception, "BYTES element 0", module.get_contents_as_numpy, region, object, [1])
    raises(exception, "Python objects", module.get_contents_as_numpy, region, [("field", object)], [1])
    raises(exception, "Python objects", module.set_shared_memory_region, region, [numpy.zeros(1, [("field", object)])])


def same_signatures(ours, theirs):
    for name, function in inspect.getmembers(theirs, inspect.isfunction):
        if function.__module__ == theirs.__name__ and not name.startswith("_"):
            signatures = (inspect.signature(it).parameters.values() for it in [function, getattr(ours, name)])
            expected, found = ([(it.name, it.default) for it in signature] for signature in signatures)
            assert found == expected, name


def system():
    same_signatures(shared_memory, their_shared_memory)
    for module in [their_shared_memory, shared_memory]:
        exception, create = module.SharedMemoryException, module.create_shared_memory_region
        first = create("any name", KEY, 1000)
        round_trips(module, first, exception)
        raises(exception, "unable to create", create, "r", KEY, 1000, create_only=True)
        raises(exception, "unable to create", create, "r", KEY + "-empty", 0)
        with warnings.catch_warnings(record=True) as caught:
            smaller, larger = create("r", KEY, 10), create("r", KEY, 2000)
        assert ["region size is 1000 instead of requested 2000" in str(it.message) for it in caught] == [True]

        module.set_shared_memory_region(smaller, [numpy.array([1, 2, 3], numpy.int32)], offset=901)
        view = module.get_contents_as_numpy(larger, numpy.int32, [3], offset=901)
        view[0] = 7
        module.set_shared_memory_region(larger, [view], 905)
        assert module.get_contents_as_numpy(first, numpy.int32, [4], 901).tolist() == [7, 7, 2, 3]
        module.set_shared_memory_region(first, [numpy.arange(200, dtype=numpy.int32)])
        view = module.get_contents_as_numpy(larger, numpy.int32, [200])
        if module is shared_memory:
            module.set_shared_memory_region(first, [view], 4)
            assert view[1:].tolist() == list(range(199))
        del view
        for handle in [first, smaller, larger]:
            assert os.path.exists("/dev/shm" + KEY) and module.mapped_shared_memory_regions() == [KEY]
            module.destroy_shared_memory_region(handle)
        assert not os.path.exists("/dev/shm" + KEY) and module.mapped_shared_memory_regions() == []

    region = create("r", KEY[1:], 1000)
    bounds(shared_memory, region, exception)
    raises(exception, "not within", shared_memory.get_contents_as_numpy, region, numpy.uint8, [1], -1)
    view = shared_memory.get_contents_as_numpy(region, numpy.uint8, [1000])
    shared_memory.destroy_shared_memory_region(region)
    assert view.min() == 255 and not os.path.exists("/dev/shm" + KEY)
    raises(exception, "destroyed", shared_memory.set_shared_memory_region, region, [])
    raises(exception, "destroyed", shared_memory.destroy_shared_memory_region, region)

    # A process removes the keys that it created when it exits, and no others.
    kept = create("r", KEY, 10)
    program = "import sys, gpu_mem.triton.shared_memory as m\n"
    program += "for key in sys.argv[1:]: m.create_shared_memory_region('r', key, 10)"
    subprocess.run([sys.executable, "-c", program, KEY, KEY + "-new"], check=True)
    assert os.path.exists("/dev/shm" + KEY) and not os.path.exists(f"/dev/shm{KEY}-new")
    shared_memory.destroy_shared_memory_region(kept)


def cuda():
    module, exception = cuda_shared_memory, cuda_shared_memory.CudaSharedMemoryException
    region = module.create_shared_memory_region("any name", 1000, 0)
    assert module.allocated_shared_memory_regions() == [region]
    assert len(base64.b64decode(module.get_raw_handle(region).decode())) == 64
    round_trips(module, region, exception)
    bounds(module, region, exception)
    raises(exception, "99", module.create_shared_memory_region, "r", 1000, 99)

    module.set_shared_memory_region_from_dlpack(region, [ARRAYS[0], numpy.array([9], numpy.int16)])
    tensor = module.as_shared_memory_tensor(region, "INT16", [7])
    assert tensor.__dlpack_device__() == (2, 0)
    raises(exception, "pass the end", module.as_shared_memory_tensor, region, "FP64", [126])
    raises(exception, "FP32", module.as_shared_memory_tensor, region, "float32", [1])
    raises(exception, "pass the end", module.set_shared_memory_region_from_dlpack, region, [numpy.zeros(126)])
    module.destroy_shared_memory_region(region)
    assert module.allocated_shared_memory_regions() == []
    raises(exception, "destroyed", module.destroy_shared_memory_region, region)
    del region
    other = module.create_shared_memory_region("other", 14, 0)
    module.set_shared_memory_region_from_dlpack(other, [tensor])
    assert module.get_contents_as_numpy(other, numpy.int16, [7]).tolist() == [0, 3, 1, 4, 2, 5, 9]


def cuda_as_tritonclient():
    from tritonclient.utils import cuda_shared_memory as theirs

    same_signatures(cuda_shared_memory, theirs)
    for module in [theirs, cuda_shared_memory]:
        print("with", module.__name__, file=sys.stderr)
        region = module.create_shared_memory_region("any name", 1000, 0)
        round_trips(module, region, module.CudaSharedMemoryException)
        module.destroy_shared_memory_region(region)


def post(path, body):
    """The script's second argument is the URL of a Triton server on loopback."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(f"{sys.argv[2]}/v2/{path}", json.dumps(body).encode()).close()
    except urllib.error.HTTPError as error:
        raise AssertionError(f"{path} {body}: {error.read()}") from None


@contextlib.contextmanager
def registered(module, name):
    """A region of 1,000 bytes that the server knows."""
    print("with", module.__name__, "region", name, file=sys.stderr)
    if module.__name__.endswith("cuda_shared_memory"):
        kind, region = "cuda", module.create_shared_memory_region(name, 1000, 0)
        place = {"raw_handle": {"b64": module.get_raw_handle(region).decode()}, "device_id": 0}
    else:
        kind, region = "system", module.create_shared_memory_region(name, KEY + name, 1000)
        place = {"key": KEY + name, "offset": 0}
    post(f"{kind}sharedmemory/region/{name}/register", place | {"byte_size": 1000})
    yield region
    post(f"{kind}sharedmemory/region/{name}/unregister", {})
    module.destroy_shared_memory_region(region)


def infer(model, datatype, shape, size):
    """Runs the model from `size` bytes of the region "in" to the region "out"."""

    def placed(name, region, size):
        return {"name": name, "parameters": {"shared_memory_region": region, "shared_memory_byte_size": size}}

    given, wanted = {"double": ["X", "Y"], "echo": ["WORDS", "WORDS"]}[model]
    inputs = [placed(given, "in", size) | {"datatype": datatype, "shape": shape}]
    post(f"models/{model}/infer", {"inputs": inputs, "outputs": [placed(wanted, "out", 1000)]})


def infer_from_numpy(module, inputs, outputs):
    numbers, words = numpy.arange(6, dtype=numpy.float32).reshape(3, 2).T, WORDS.flatten()
    encoded = serialize_byte_tensor(words)
    for model, datatype, written, size, expected in [
        ("double", "FP32", numbers, numbers.nbytes, 2 * numbers),
        ("echo", "BYTES", encoded, len(encoded.item()), words),
    ]:
        module.set_shared_memory_region(inputs, [written])
        infer(model, datatype, expected.shape, size)
        same(module.get_contents_as_numpy(outputs, expected.dtype, expected.shape), expected)


def server():
    for module in [their_shared_memory, shared_memory]:
        with registered(module, "in") as inputs, registered(module, "out") as outputs:
            infer_from_numpy(module, inputs, outputs)


def cuda_server():
    import torch
    from tritonclient.utils import cuda_shared_memory as theirs

    for module in [theirs, cuda_shared_memory]:
        with registered(module, "in") as inputs, registered(module, "out") as outputs:
            infer_from_numpy(module, inputs, outputs)
            on_device, on_host = torch.rand(2, 4, device="cuda"), numpy.full((1, 4), 0.25, numpy.float32)
            # tritonclient names no stream to a tensor's producer.
            torch.cuda.synchronize()
            module.set_shared_memory_region_from_dlpack(inputs, [on_device, on_host])
            infer("double", "FP32", [3, 4], 48)
            view = torch.from_dlpack(module.as_shared_memory_tensor(outputs, "FP32", [3, 4]))
            assert view.is_cuda and view.tolist() == (2 * on_device).tolist() + (2 * on_host).tolist(), view
            del view


globals()[sys.argv[1]]()
