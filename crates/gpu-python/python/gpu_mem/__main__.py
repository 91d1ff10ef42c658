"""usage: python -m gpu_mem SCRIPT [ARGUMENT]...
       python -m gpu_mem -m MODULE [ARGUMENT]...

Runs an unchanged program with PyTorch on gpu-mem's pool, and so the Python processes that it starts.
"""

import os
import re
import sys

from . import _library, _native


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return
    if not arguments:
        sys.exit(__doc__.rstrip())
    if re.match("-[^mc]", arguments[0]):
        sys.exit(f"gpu_mem: Python's own options, such as {arguments[0]}, go before `-m gpu_mem`")
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("gpu_mem: -E, -I and -S keep the pool from the program; call gpu_mem.use_in_torch() in it instead")
    try:
        _native.require_driver()
    except RuntimeError as error:
        sys.exit(f"gpu_mem: {error}")

    # Python's own options are what precedes `-m gpu_mem`, which may also be spelt `-um gpu_mem` or `-mgpu_mem`.
    before = "\0".join(sys.orig_argv[1 : -len(arguments)])
    options = filter(None, re.sub(r"-?m\0?gpu_mem$", "", before).split("\0"))
    path = [str(_library.PACKAGE / "_startup"), os.environ.get("PYTHONPATH", "")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "_GPU_MEM_PYTHON": sys.prefix}
    os.execve(sys.executable, [sys.executable, *options, *arguments], os.environ | variables)


main()
