"""The package `gpu_mem` itself: its errors and its command. The argument names the function to run."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gpu_mem


def python(*arguments, folder=None, **variables):
    """`folder` comes first among its modules."""
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, **variables}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=variables, input="typed")


def fails(words, *arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 1 and words in done.stderr, done


def no_driver():
    for name in gpu_mem.__all__:
        arguments = "'.'" if name == "load_safetensors" else ""
        fails("RuntimeError: cannot load the CUDA driver", "-c", f"import gpu_mem; gpu_mem.{name}({arguments})")
    fails("cannot load the CUDA driver", "-m", "gpu_mem", "script.py")


def one_pool():
    library = ctypes.CDLL(str(Path(gpu_mem.__file__).parents[1] / "libgpu_mem.so"))
    library.gpu_mem_malloc.restype = ctypes.c_void_p
    ptr = ctypes.c_void_p(library.gpu_mem_malloc(ctypes.c_size_t(1000), 0, None))
    assert gpu_mem.statistics()["live_bytes"] == 1000
    library.gpu_mem_free(ptr, ctypes.c_size_t(0), 0, None)
    assert gpu_mem.statistics()["reserved_bytes"] > 0
    gpu_mem.trim()
    assert gpu_mem.statistics()["reserved_bytes"] == 0


def write_torch(folder, version, cuda):
    """It has as much of PyTorch as is looked at before the back end is compiled."""
    root = Path(folder, "torch")
    (root / "lib").mkdir(parents=True, exist_ok=True)
    (root / "__init__.py").write_text(f"__version__ = {version!r}\nclass version: cuda = {cuda!r}")
    return root


def unfit_torch():
    with tempfile.TemporaryDirectory() as folder:

        def refuses(words, **variables):
            variables = {"XDG_CACHE_HOME": folder, "CUDA_HOME": folder, "CXX": ""} | variables
            fails(words, "-c", "import gpu_mem; gpu_mem.use_in_torch()", folder=folder, **variables)

        write_torch(folder, "2.11.0+cpu", None)
        refuses("built without CUDA; install")
        for version in ["2.9.1+cu128", "3.0.0a0+git1234"]:
            write_torch(folder, version, "13.0")
            refuses(f"and this is {version}; install one of those")

        root = write_torch(folder, "2.11.0+cu130", "13.0")
        compile_c = ["gcc", "-shared", "-xc", "-", "-o", root / "lib/libc10_cuda.so"]
        subprocess.run(compile_c, input=b"void cudaGetDevice(void) {}", check=True)
        (root / "lib/libc10.so").touch()
        refuses("needs CUDA's header cuda_runtime_api.h")
        (root / "include/crt").mkdir(parents=True)
        for header in ["cuda_runtime_api.h", "crt/host_defines.h"]:
            (root / "include" / header).touch()
        refuses("found no `c++`; install g++", PATH=folder)
        refuses("could not compile gpu_mem's back end; install g++")
        refuses("set XDG_CACHE_HOME", XDG_CACHE_HOME=os.devnull)


def command():
    with tempfile.TemporaryDirectory(prefix="a b;") as folder:
        Path(folder, "sitecustomize.py").write_text("is_the_users = True")
        Path(folder, "script.py").write_text(
            "import importlib.util, json, sitecustomize, sys\n"
            "importlib.util.find_spec('torch')\n"
            "seen = __name__, sys.argv, sys.path, sys.flags.optimize, input(), sitecustomize.is_the_users\n"
            "print(json.dumps([*seen, 'torch' in sys.modules]))\n"
            "sys.exit(7)"
        )
        write_torch(folder, "2.11.0+cpu", None)
        for program in [[f"{folder}/script.py", "-m", "", "a b"], ["-m", "script", "--help"]]:
            plain = python("-O", *program, folder=folder)
            assert plain.returncode == 7 and json.loads(plain.stdout)[0] == "__main__", plain
            for ours in [["-O", "-m", "gpu_mem"], ["-Omgpu_mem"]]:
                done = python(*ours, *program, folder=folder)
                assert (done.returncode, done.stdout, done.stderr) == (7, plain.stdout, ""), done

        # The refusal of this torch shows that a process has tried to install the back end.
        in_child = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', 'import torch']))"
        for program in ["import torch", in_child]:
            fails("built without CUDA", "-m", "gpu_mem", "-c", program, folder=folder)
    fails("usage: python -m gpu_mem SCRIPT", "-m", "gpu_mem")
    fails("go before `-m gpu_mem`", "-m", "gpu_mem", "-I", "script.py")


def too_late():
    call = "import gpu_mem, torch; {}; gpu_mem.use_in_torch()"
    fails("call gpu_mem.use_in_torch() right after the imports", "-c", call.format("torch.cuda.init()"))
    fails("take `backend:` out of", "-c", call.format("pass"), PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


def torchs_variables():
    program = """
import torch
try:
    tensor = torch.ones(torch.cuda.mem_get_info()[1] // 50, dtype=torch.uint8, device="cuda")
    print(tensor[-1].item(), torch.cuda.memory_reserved())
except torch.OutOfMemoryError:
    print("full at", round(torch.cuda.get_per_process_memory_fraction(), 6))
"""
    for variables, expected in [
        ({"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.01"}, "full at 0.01\n"),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "1 0\n"),
    ]:
        for allocator in [[], ["-m", "gpu_mem"]]:
            done = python(*allocator, "-c", program, **variables)
            assert done.stdout == expected, (variables, done)


globals()[sys.argv[1]]()
