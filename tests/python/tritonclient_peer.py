"""tritonclient's side of a shared region: `system KEY`, or `cuda`, which prints its handle.

It writes its tensors, says so, waits for a line, and checks what the other side has written.
"""

import sys

import numpy
from tritonclient.utils import serialize_byte_tensor

if sys.argv[1] == "cuda":
    import tritonclient.utils.cuda_shared_memory as shm

    # A small region is a part of a block, and the second one is not at its start.
    first, region = (shm.create_shared_memory_region(name, 4096, 0) for name in "ab")
    ready = shm.get_raw_handle(region).decode()
else:
    import tritonclient.utils.shared_memory as shm

    region, ready = shm.create_shared_memory_region("theirs", sys.argv[2], 4096), "ready"


def exchange():
    print(ready, flush=True)
    sys.stdin.readline()


words = numpy.array([b"from", b"", b"python"], dtype=object)
shm.set_shared_memory_region(region, [serialize_byte_tensor(words), numpy.arange(6, dtype=numpy.int16).reshape(2, 3).T])
exchange()
assert shm.get_contents_as_numpy(region, numpy.float64, [2, 2]).tolist() == [[1, 3], [2, 4]]
exchange()
assert shm.get_contents_as_numpy(region, numpy.object_, [3]).tolist() == [b"", "é".encode(), b"rust"]
shm.destroy_shared_memory_region(region)
