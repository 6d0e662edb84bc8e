"""Timing contenders side by side, finding their peak memory, and showing the results."""

import ctypes
import gc
import multiprocessing
import platform
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch

from hf_attn.errors import InputError
from hf_attn.training.metrics import peak_memory

FORMATS = {  # by a column's name; any other is a count
    "seconds": ".4g",
    "speedup": ".2f",
    "lowest": ".2f",
    "highest": ".2f",
    "loss": ".5f",
    "gradient norm": ".5f",
    "time / frozen": ".2f",
    "kept / frozen": ".2f",
    "of floor": ".0%",
    "imbalance": ".1%",
}
INK, BAR = "#747d88", "#e8792b"  # Both show on a light page and on a dark one.

T = TypeVar("T")
Work = Callable[[], object]
Prepare = Callable[[], Work]  # sets up, and returns the work to measure


@dataclass
class Table:
    """The results of one comparison. It prints as text."""

    title: str
    rows: dict[str, dict[str, float]] = field(default_factory=dict)  # by contender, then by column
    notes: list[str] = field(default_factory=list)
    baseline: str = ""  # the contender that the speedups are against
    label: str = ""  # of its bar, if it belongs in the chart of the lead over TRL

    def add(self, name: str, figures: dict[str, float]) -> None:
        self.rows.setdefault(name, {}).update(figures)

    def __str__(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        cells = [["", *columns]] + [
            [name, *(format(row[x], FORMATS.get(x, ",.0f")) if x in row else "" for x in columns)]
            for name, row in self.rows.items()
        ]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = ["  ".join([x.ljust(first), *map(str.rjust, rest, widths)]) for x, *rest in cells]
        return "\n  ".join([self.title, *lines, *self.notes])


class OwnTiming(float):
    """Seconds that a piece of work has measured by itself, so as to leave its set-up out."""


def race(
    title: str, contenders: Mapping[str, Work], rounds: int, warm: bool = False, against: str = ""
) -> Table:
    """Warm up, run the contenders in turns, and compare each with a baseline, round by round.

    That is the fastest whose name starts with `against`, or else the first.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + (not warm)):
        for name, work in contenders.items():
            start = device_time()
            result = work()
            times[name].append(result if isinstance(result, OwnTiming) else device_time() - start)
    times = {name: seconds[-rounds:] for name, seconds in times.items()}
    rivals = [name for name in times if against and name.startswith(against)]
    baseline = min(rivals, key=lambda name: median(times[name]), default=next(iter(times)))
    table = Table(title, baseline=baseline)
    for name, seconds in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times[baseline], seconds, strict=True)]
        spread = {"lowest": min(ratios), "highest": max(ratios)}
        table.add(name, {"seconds": median(seconds), "speedup": median(ratios), **spread})
    return table


def require_agreement(what: str, error: float, tolerance: float) -> None:
    """A contender that computes something else is not timed."""
    if not error < tolerance:
        raise RuntimeError(f"{what} differs from the first contender's by {error:.1e}")


def device_time() -> float:
    """The time in seconds, once the device has finished its queued work."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def add_memory(table: Table, contenders: Mapping[str, Prepare], device: torch.device) -> Table:
    """Add each contender's peak memory, and how far its work raised the peak."""
    for name, prepare in contenders.items():
        measure = partial(_memory, prepare, device)  # Only a tensor allocator's peak can be reset.
        peak, added = in_fresh_process(measure) if device.type == "cpu" else measure()
        table.add(name, {"peak MiB": peak / 2**20, "added MiB": added / 2**20})
    return table


def in_fresh_process(function: Callable[[], T]) -> T:
    """Call the function in a new process, whose peak of memory is its own."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # It keeps freed gigabytes that the other process needs.
        ctypes.CDLL(None).malloc_trim(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function).result()


def _memory(prepare: Prepare, device: torch.device) -> tuple[int, int]:
    """The peak in bytes, and how far the work raised it."""
    work = prepare()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = peak_memory(device.type)
    work()
    return peak_memory(device.type), peak_memory(device.type) - before


def plot(tables: list[Table], conditions: str, file: Path) -> None:
    """A bar for each labelled table, or else for each race: the last contender's speedup."""
    from matplotlib.figure import Figure

    races = [x for x in tables if x.label] or [x for x in tables if x.baseline]
    if not races:
        raise InputError("these benchmarks have no speedups to plot")
    labels = [x.label or x.title.partition(":")[0] for x in races]
    rows = [[row for row in x.rows.values() if "speedup" in row][-1] for x in races]
    rival = "TRL's best" if all(x.baseline.startswith("TRL") for x in races) else "the baseline"
    caption = [f"{x.title}. Against {x.baseline}." for x in races] + [conditions]

    figure = Figure(figsize=(8, 1.2 + 0.55 * len(races)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(rows)), [x["speedup"] for x in rows], 0.62, tick_label=labels, color=BAR)
    for place, row in enumerate(rows):
        axes.hlines(place, row["lowest"], row["highest"], INK)
        text = f"  {row['speedup']:.1f}\N{MULTIPLICATION SIGN}"
        axes.text(row["highest"], place, text, va="center", color=INK, size=12, weight="bold")
    axes.axvline(1, color=INK, linestyle="--", linewidth=1)
    axes.set_xticks([1], [rival])
    axes.set_title(f"hf_attn's speed against {rival}", loc="left", color=INK, weight="bold")
    axes.tick_params(length=0, labelcolor=INK, labelsize=11)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    figure.supxlabel("\n".join(caption), x=0.01, ha="left", color=INK, size=7.5, linespacing=1.5)
    metadata = {"Date": None} if file.suffix == ".svg" else None
    figure.savefig(file, transparent=True, bbox_inches="tight", metadata=metadata)
