"""Builds and loads shim.cpp. As a command, it fails where that cannot be built."""

import ctypes
import hashlib
import os
import subprocess
import sys
from functools import cache
from importlib import metadata, util
from pathlib import Path

from tests.simulated.machine import GPUS

SOURCE = Path(__file__).with_suffix(".cpp")


class Unavailable(Exception):
    """Why this machine cannot simulate CUDA."""


def build():
    """Return the shim's library, which is compiled once for each install of torch."""
    torch = Path(util.find_spec("torch").origin).parent
    if (torch / "lib" / "libtorch_cuda.so").exists():
        raise Unavailable("the simulated CUDA needs a CPU build of torch")
    key = hashlib.sha256(f"{SOURCE.read_text()}{torch}{metadata.version('torch')}".encode()).hexdigest()[:16]
    built = SOURCE.parent / "__pycache__" / f"shim-{key}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        paths = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        command = ["g++", SOURCE, "-std=c++20", "-shared", "-fPIC", *paths, "-lc10", "-ltorch_cpu", "-o", partial]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"g++ cannot build the simulated CUDA: {getattr(error, 'stderr', error)}") from None
        partial.replace(built)
    return built


@cache
def load():
    """Return the shim, with its devices registered."""
    assert "torch" not in sys.modules, "The simulated CUDA must be installed before torch is imported."
    shim = ctypes.PyDLL(str(build()))
    shim.alias.argtypes = shim.resize.argtypes = [ctypes.c_size_t] * 2
    shim.to_device.argtypes = [ctypes.c_size_t] * 3
    shim.start(GPUS)
    return shim


def bytes_by_device(name):
    """Return the allocator's live counts of `used` or `peak` bytes."""
    return (ctypes.c_int64 * 8).in_dll(load(), name)


if __name__ == "__main__":
    build()
