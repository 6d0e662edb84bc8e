"""Timing contenders side by side."""

import statistics
import time
from collections.abc import Callable

import torch


def race(title: str, contenders: dict[str, Callable[[], object]], rounds: int) -> None:
    """Warm up, run the contenders in turns, and print their speed against the first."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            start = _now()
            run()
            times[name].append(_now() - start)
    baseline = next(iter(times.values()))[1:]
    print(f"\n{title}")
    for name, (_, *seconds) in times.items():
        ratios = [theirs / ours for theirs, ours in zip(baseline, seconds, strict=True)]
        print(
            f"  {name:28} {statistics.median(seconds) * 1e3:10.2f} ms "
            f"{statistics.median(ratios):7.2f}x  ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
