"""Timing contenders side by side, and finding their peak memory."""

import ctypes
import gc
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch

from hf_attn.bench.table import Table
from hf_attn.training.meter import peak_memory

T = TypeVar("T")
Work = Callable[[], object]
Prepare = Callable[[], Work]  # sets up, and returns the work to measure


class Seconds(float):
    """Work returns this if it has timed itself, to leave its set-up out."""


def race(title: str, contenders: Mapping[str, Work], rounds: int, *, warm: bool = False) -> Table:
    """Warm up, run the contenders in turns, and compare each with the first, round by round."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + (not warm)):
        for name, work in contenders.items():
            start = now()
            result = work()
            times[name].append(result if isinstance(result, Seconds) else now() - start)
    table, baseline = Table(title), next(iter(times.values()))[-rounds:]
    for name, seconds in times.items():
        ratios = [theirs / ours for theirs, ours in zip(baseline, seconds[-rounds:], strict=True)]
        median, speedup = statistics.median(seconds[-rounds:]), statistics.median(ratios)
        spread = {"lowest": min(ratios), "highest": max(ratios)}
        table.add(name, {"seconds": median, "speedup": speedup, **spread})
    return table


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def add_memory(table: Table, contenders: Mapping[str, Prepare], device: torch.device) -> Table:
    """Each one's peak, and how far the work raised it, also as shares of the first one's."""
    first = None
    for name, prepare in contenders.items():
        # Only a tensor allocator's peak can be reset.
        found = (
            apart(_memory, prepare, device) if device.type == "cpu" else _memory(prepare, device)
        )
        (peak, added), first = found, first or found
        table.add(name, {"peak MiB": peak / 2**20, "peak share": peak / first[0]})
        table.add(name, {"added MiB": added / 2**20, "added share": added / max(first[1], 1)})
    return table


def apart(function: Callable[..., T], *arguments: object) -> T:
    """In a process of its own."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # It keeps freed gigabytes that the other process needs.
        ctypes.CDLL(None).malloc_trim(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _memory(prepare: Prepare, device: torch.device) -> tuple[int, int]:
    work = prepare()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = peak_memory(device.type)
    work()
    return peak_memory(device.type), peak_memory(device.type) - before
