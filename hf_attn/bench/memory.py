"""Peak memory, each contender in a process of its own."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

Prepare = Callable[[], Callable[[], object]]  # sets up, and returns the work to measure


def compare_memory(title: str, contenders: dict[str, Prepare], device: str) -> None:
    """Print each one's peak, and how far the work raised it, as shares of the first one's."""
    print(f"\n{title}")
    first = None
    for name, prepare in contenders.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak, extra = process.submit(_measure, prepare, device).result()
        first = first or (peak, max(extra, 1))
        print(
            f"  {name:28} peak {peak / 2**20:8,.0f} MiB {peak / first[0]:5.0%},"
            f" of which the work adds {extra / 2**20:8,.0f} MiB {extra / first[1]:5.0%}",
            flush=True,
        )


def _measure(prepare: Prepare, device: str) -> tuple[int, int]:
    work = prepare()
    before = _peak(device)
    work()
    return _peak(device), _peak(device) - before


def _peak(device: str) -> int:
    if device != "cpu":
        return torch.accelerator.max_memory_allocated()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss would start from the parent process's peak.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
