"""Timing contenders side by side, finding their peak memory, and showing the results."""

import ctypes
import gc
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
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
    "peak share": ".0%",
    "added share": ".0%",
    "imbalance": ".1%",
}

T = TypeVar("T")
Work = Callable[[], object]
Prepare = Callable[[], Work]  # sets up, and returns the work to measure


@dataclass
class Table:
    """The results of one comparison. It prints as text."""

    title: str
    rows: dict[str, dict[str, float]] = field(default_factory=dict)  # by contender, then by column
    notes: list[str] = field(default_factory=list)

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


def race(title: str, contenders: Mapping[str, Work], rounds: int, *, warm: bool = False) -> Table:
    """Warm up, run the contenders in turns, and compare each with the first, round by round."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + (not warm)):
        for name, work in contenders.items():
            start = device_time()
            result = work()
            times[name].append(result if isinstance(result, OwnTiming) else device_time() - start)
    table, baseline = Table(title), next(iter(times.values()))[-rounds:]
    for name, seconds in times.items():
        ratios = [theirs / ours for theirs, ours in zip(baseline, seconds[-rounds:], strict=True)]
        median, speedup = statistics.median(seconds[-rounds:]), statistics.median(ratios)
        spread = {"lowest": min(ratios), "highest": max(ratios)}
        table.add(name, {"seconds": median, "speedup": speedup, **spread})
    return table


def device_time() -> float:
    """The time in seconds, once the device has finished its queued work."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def add_memory(table: Table, contenders: Mapping[str, Prepare], device: torch.device) -> Table:
    """Add each contender's peak memory and its rise, also as shares of the first one's."""
    first = None
    for name, prepare in contenders.items():
        # Only a tensor allocator's peak can be reset.
        if device.type == "cpu":
            peak, added = in_fresh_process(_memory, prepare, device)
        else:
            peak, added = _memory(prepare, device)
        first = first or (peak, added)
        table.add(name, {"peak MiB": peak / 2**20, "peak share": peak / first[0]})
        table.add(name, {"added MiB": added / 2**20, "added share": added / max(first[1], 1)})
    return table


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """Call the function in a new process, whose peak of memory is its own."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # It keeps freed gigabytes that the other process needs.
        ctypes.CDLL(None).malloc_trim(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _memory(prepare: Prepare, device: torch.device) -> tuple[int, int]:
    """The peak in bytes, and how far the work raised it."""
    work = prepare()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = peak_memory(device.type)
    work()
    return peak_memory(device.type), peak_memory(device.type) - before


def plot(tables: list[Table], file: Path) -> None:
    """A bar for each speedup, with its range."""
    from matplotlib.figure import Figure

    timed = {x.title: {n: row for n, row in x.rows.items() if "speedup" in row} for x in tables}
    timed = {title: rows for title, rows in timed.items() if rows}
    if not timed:
        raise InputError("these benchmarks have no speedups to plot")
    heights = [0.9 + 0.3 * len(rows) for rows in timed.values()]
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    panels = figure.subplots(len(timed), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, rows) in zip(panels, timed.items(), strict=True):
        speedups = [row["speedup"] for row in rows.values()]
        below = [row["speedup"] - row["lowest"] for row in rows.values()]
        above = [row["highest"] - row["speedup"] for row in rows.values()]
        colours = ["tab:orange" if "hf_attn" in name else "silver" for name in rows]
        bars = panel.barh(list(rows), speedups, xerr=[below, above], color=colours)
        panel.bar_label(bars, [f"{speedup:.1f}x" for speedup in speedups], padding=4)
        panel.set_title(title, fontsize=9, loc="right")
        panel.set_xlabel(f"speed against {next(iter(rows))}")
        panel.margins(x=0.1)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
