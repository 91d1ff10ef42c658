"""Memory on several streams."""

import ctypes
import threading

import torch

from . import MIB, case, empty, expect_computed, hold, is_ours, requested


@case
def record_stream():
    ones, side = torch.ones(4 * MIB, device="cuda"), torch.cuda.Stream()
    torch.zeros_like(ones).clone()
    source = ones * 2
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hold()
        copy = source.clone()
    source.record_stream(side)
    del source
    overwriters = [torch.zeros_like(ones) for _ in range(8)]
    torch.cuda.synchronize()
    expect_computed(copy.min().item(), 2)
    return len(overwriters), requested()


@case
def a_reader_that_the_owner_will_wait_for():
    """It needs no record_stream on PyTorch's allocator, so a third stream must not get its block."""
    owner, third = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(owner):
        source = torch.full((16 * MIB,), 2, device="cuda")
    torch.cuda.synchronize()
    hold()
    copy = source.clone()
    del source
    with torch.cuda.stream(third):
        overwriter = torch.full_like(copy, 3)
    owner.wait_stream(torch.cuda.current_stream())
    torch.cuda.synchronize()
    expect_computed((copy.max().item(), overwriter.min().item()), (2, 3))
    return requested()


@case
def streams_take_turns():
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_reserved() <= (512 if is_ours() else 2048) * MIB, torch.cuda.max_memory_reserved()
    return requested("peak")


@case
def external_streams_are_destroyed():
    driver, kept = ctypes.CDLL("libcuda.so.1"), []
    empty(1)
    for turn in range(8):
        handle = ctypes.c_void_p()
        assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            outliving = torch.ones(1, device="cuda")
            kept.append(torch.full((16 * MIB,), turn, device="cuda").max())
        assert driver.cuStreamDestroy_v2(handle) == 0
        del outliving
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    expect_computed([int(each) for each in kept], list(range(8)))
    return requested()


@case
def threads_allocate_during_a_capture():
    stop, wrong = threading.Event(), []
    theirs, source = torch.cuda.Stream(), torch.ones(MIB, device="cuda")
    (source + 1).min()
    torch.full_like(source, 1)

    def churn():
        with torch.cuda.stream(theirs):
            size = 1
            while not stop.is_set():
                size = size * 7 % 23
                if torch.full((size * MIB,), float(size), device="cuda").min().item() != size:
                    wrong.append(size)
            wrong.append("ended")

    thread, graphs = threading.Thread(target=churn), []
    thread.start()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(30):
                empty(32 * MIB)
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                graphs.append((graph, source + turn))
                graph.capture_end()
    finally:
        stop.set()
        thread.join()
    assert wrong.pop() == "ended"
    expect_computed(wrong, [])
    for graph, _ in graphs:
        graph.replay()
    expect_computed([output.min().item() for _, output in graphs], list(range(1, 31)))
    return len(graphs), requested()
