"""Measures the jobs of torch_jobs.py on our allocator and on PyTorch's two, and prints the tables.

The argument is `speed` or `caps`; or `work`, to answer each command on its input with a line of JSON.
"""

import faulthandler
import functools
import gc
import json
import math
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from typing import Any

from torch_jobs import JOBS

# Python's arguments, and PyTorch's settings.
ALLOCATORS = {
    "ours": (["-m", "gpu_mem"], ""),
    "PyTorch": ([], "expandable_segments:False"),
    "expandable": ([], "expandable_segments:True"),
}
HEADER = [*ALLOCATORS, "ours over the better"]
# Processes differ by a few percent for no reason of ours, so each side of a timed job has several.
COPIES = 3
ROUNDS = 3
# The search for the smallest cap starts from half and twice the peak, and ends within 0.3%.
# It gives NaN for a cap outside that range.
HALVINGS = 9
MIB = 1 << 20
SIZES = [1024, 4 * MIB]


def microseconds(call: Callable[[], object]) -> float:
    return timeit.timeit(call, number=4000) / 4000 * 1e6


def work() -> None:
    faulthandler.enable()
    import lightning  # noqa: F401
    import torch
    import torchvision  # noqa: F401
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    # Otherwise each collection would spend most of a job's time on those modules.
    gc.freeze()

    def start_anew(cap: float) -> None:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(min(cap / torch.cuda.mem_get_info()[1], 1.0))

    def results(job: str) -> list[float]:
        return JOBS[job][0]()[0]

    def footprint(job: str) -> Any:
        # In the first run cuDNN tries its algorithms, with as much memory as it can get.
        for _ in range(2):
            start_anew(math.inf)
            results(job)
        peaks = torch.cuda.memory_stats()
        return peaks["requested_bytes.all.peak"], peaks["reserved_bytes.all.peak"]

    def finishes(job: str, cap: float) -> bool:
        start_anew(cap)
        try:
            results(job)
        except RuntimeError as error:
            # cuDNN has these words for it, when no algorithm's workspace fits.
            if isinstance(error, torch.OutOfMemoryError) or "unable to find an engine" in str(error):
                return False
            raise
        return True

    def smallest_cap(job: str, peak: str) -> float:
        low, high = int(peak) / 2, int(peak) * 2.0
        for _ in range(HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if finishes(job, middle) else (middle, high)
        return math.nan if high == int(peak) * 2 or low == int(peak) / 2 else high

    def steps(job: str) -> float:
        gc.collect()
        return JOBS[job][0]()[1]

    def empty() -> list[float]:
        return [microseconds(functools.partial(torch.empty, it, dtype=torch.uint8, device="cuda")) for it in SIZES]

    def streams() -> int:
        start_anew(math.inf)
        before = torch.cuda.memory_reserved()
        for _ in range(8):
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")
            torch.cuda.synchronize()
        return int(torch.cuda.memory_reserved() - before)

    commands: list[Callable[..., Any]] = [results, footprint, smallest_cap, steps, empty, streams]
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, *arguments = line.split()
        command = next(it for it in commands if it.__name__ == name)
        print(json.dumps(command(*arguments)), file=answers, flush=True)


class Worker:
    def __init__(self, allocator: str) -> None:
        options, settings = ALLOCATORS[allocator]
        self.process = subprocess.Popen(
            [sys.executable, *options, __file__, "work"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings, "OMP_NUM_THREADS": "1"},
        )

    def tell(self, command: str) -> "Worker":
        print(command, file=self.process.stdin, flush=True)
        return self

    def answer(self) -> Any:
        line = self.process.stdout and self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.process.args!r} ended early")
        return json.loads(line)


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print_row(row)


def compared(name: str, figures: list[float], digits: int) -> list[str]:
    """A row of ours and its peers, where less is better."""
    best = math.nan if any(map(math.isnan, figures)) else min(figures[1:])
    return [name, *(f"{it:.{digits}f}" for it in figures), f"{figures[0] / best:.3f}"]


def cupy_rows() -> list[list[str]]:
    import cupy
    import gpu_mem

    theirs = cupy.cuda.get_allocator()
    gpu_mem.use_in_cupy()
    allocators, rows = [cupy.cuda.get_allocator(), theirs], []
    for size in SIZES:
        times: list[list[float]] = [[], []]
        for turn in range(2 * 15):
            cupy.cuda.set_allocator(allocators[turn % 2])
            times[turn % 2].append(microseconds(functools.partial(cupy.empty, size, cupy.uint8)))
        rows.append(compared(f"{size} bytes", list(map(statistics.median, times)), 2))
    return rows


def together(workers: list[Worker], command: str) -> list[Any]:
    return [worker.answer() for worker in [worker.tell(command) for worker in workers]]


def first_runs(workers: list[Worker], command: str, tolerance: float) -> list[Any]:
    """A job with a tolerance lets cuDNN time its algorithms, so each worker has the GPU to itself."""
    return [worker.tell(command).answer() for worker in workers] if tolerance else together(workers, command)


def in_turns(groups: list[list[Worker]], command: str, turns: int) -> list[list[Any]]:
    """Each group's answers. Only one worker is busy at a time."""
    answers: list[list[Any]] = [[] for _ in groups]
    for turn in range(turns):
        for group, its in zip(groups, answers, strict=True):
            its.append(group[turn % len(group)].tell(command).answer())
    return answers


def measure_calls(groups: list[list[Worker]]) -> None:
    # Each worker has started once it answers, and so disturbs no timing.
    reserved = [together(group, "streams")[0] / MIB for group in groups]
    table("Reserved MiB", ["work", *HEADER], [compared("8 streams use 256 MiB in turn", reserved, 0)])
    table("Microseconds for cupy.empty and its free", ["size", "ours", "CuPy", "ours over CuPy"], cupy_rows())
    empty, rows = in_turns(groups, "empty", 8 * COPIES), []
    for index, size in enumerate(SIZES):
        rows.append(compared(f"{size} bytes", [statistics.median(it[index] for it in its) for its in empty], 2))
    table("Microseconds for torch.empty and its free", ["size", *HEADER], rows)


def measure_steps(ours: list[Worker], theirs: list[Worker]) -> None:
    table("Milliseconds for a job's steps", ["job", *HEADER[:2], "ours over PyTorch", "results differ by"], [])
    for job, (_, tolerance) in JOBS.items():
        results = first_runs(theirs + ours, f"results {job}", tolerance)
        difference = max(abs(a / b - 1) for other in results for a, b in zip(other, results[0], strict=True))
        seconds = in_turns([ours, theirs], f"steps {job}", ROUNDS * COPIES)
        print_row([*compared(job, [statistics.median(its) * 1e3 for its in seconds], 1), f"{difference:.2%}"])
        if not difference <= tolerance:
            sys.exit(f"the results of {job} differ: {results}")


def measure_caps(workers: list[Worker]) -> None:
    title = "The smallest cap under which a job finishes, in MiB; and what it reserves with no cap"
    table(title, ["job", "peak requested", *HEADER, *(f"{name}, no cap" for name in ALLOCATORS)], [])
    for job, (_, tolerance) in JOBS.items():
        # Its peak is that of the first epoch.
        if job == "lightning_second_epoch":
            continue
        footprints = first_runs(workers, f"footprint {job}", tolerance)
        requested = footprints[1][0]
        smallest = [cap / MIB for cap in together(workers, f"smallest_cap {job} {requested}")]
        uncapped = [f"{reserved / MIB:.0f}" for _, reserved in footprints]
        print_row([job, f"{requested / MIB:.0f}", *compared(job, smallest, 0)[1:], *uncapped])


def finish(workers: list[Worker]) -> None:
    for worker in workers:
        worker.process.communicate()


def speed() -> None:
    groups = [[Worker(name) for _ in range(1 if name == "expandable" else COPIES)] for name in ALLOCATORS]
    measure_calls(groups)
    measure_steps(*groups[:2])
    finish([worker for group in groups for worker in group])


def caps() -> None:
    """Under a cap cuDNN changes its algorithms for good, so these workers are never timed."""
    workers = [Worker(allocator) for allocator in ALLOCATORS]
    measure_caps(workers)
    finish(workers)


if __name__ == "__main__":
    {"speed": speed, "caps": caps, "work": work}[sys.argv[1]]()
