"""Runs a module or a script with the pretend GPU installed. See this package's docstring."""

import ctypes
import importlib.metadata
import importlib.util
import os
import runpy
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path


def load_device_hooks():
    """Compiles `hooks.cpp`, once for each build of torch, and loads it ahead of torch."""
    source = Path(__file__).with_name("hooks.cpp")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    key = zlib.crc32(source.read_bytes() + importlib.metadata.version("torch").encode())
    library = Path(sys.prefix, "side", f"pretend_gpu_{key:x}.so")
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # Two processes may start at once.
        compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", source]
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *compiling, *linking, "-o", unfinished], check=True)
        unfinished.rename(library)
    ctypes.CDLL(str(library))


def main():
    # Once it sees a GPU, transformers would download CUDA kernels, which cannot run here.
    os.environ.update(USE_HUB_KERNELS="NO", HF_HUB_OFFLINE="1")
    sm, sys.argv = (
        (int(sys.argv[2]), sys.argv[3:]) if sys.argv[1] == "--sm" else (None, sys.argv[1:])
    )
    if sm:
        sys.path.append(str(Path(sys.prefix, "side", "triton")))  # torch looks for it only once.
        cache = tempfile.TemporaryDirectory()  # Each card's kernels are compiled anew.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache.name, TRITON_CACHE_DIR=cache.name)
    load_device_hooks()
    from tests.pretend_gpu import runtime

    runtime.install()
    if sm:
        from tests.pretend_gpu import triton_driver

        triton_driver.install(sm)
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
