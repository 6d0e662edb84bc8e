"""Speed, balance and memory, for the logs."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import TrainerCallback

from hf_attn.parallel.metadata import DPMetadata
from hf_attn.training.objective import Objective


@dataclass(kw_only=True)
class Totals:
    """Over all ranks and some steps."""

    seconds: float = 0
    samples: int = 0
    tokens: int = 0
    computed: int = 0
    mean_cost: float = 0
    highest_cost: float = 0
    memory: int = 0


class Meter(TrainerCallback):
    """Times the steps alone, without the evaluations and saves between them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.run, self.recent = Totals(), Totals()
        self.metric_sums: dict[str, Tensor] = {}
        self.loss_count = 0

    def start(self) -> None:
        self.started = time.perf_counter()

    def count(self, metadata: DPMetadata) -> None:
        work = metadata._work
        for totals in (self.run, self.recent):
            totals.samples += sum(metadata.samples)
            totals.tokens += sum(metadata.tokens)
            totals.computed += sum(own.computed for own in work)
            totals.mean_cost += sum(own.cost for own in work) / len(work)
            totals.highest_cost += max(own.cost for own in work)
            totals.memory = max(own.memory for own in work)

    def add_metrics(self, sums: Mapping[str, Tensor], count: int) -> None:
        """An objective's metrics in one forward. They stay on the device until they are read."""
        self.loss_count += count
        for name, value in sums.items():
            self.metric_sums[name] = self.metric_sums.get(name, 0) + value * bool(count)

    def read_metrics(self, accelerator: Accelerator, objective: Objective) -> dict[str, float]:
        """Their means over all ranks, since the last reading."""
        sums, count = self.metric_sums, self.loss_count
        self.metric_sums, self.loss_count = {}, 0
        if not sums:
            return {}
        own = torch.tensor([count, *map(float, sums.values())], device=accelerator.device)
        count, *totals = accelerator.reduce(own, "sum").tolist()
        return objective.report({name: x / count for name, x in zip(sums, totals, strict=True)})

    def on_step_end(self, *_: object, **__: object) -> None:
        for totals in (self.run, self.recent):
            totals.seconds += time.perf_counter() - self.started

    def read(self, device_type: str, *, whole_run: bool) -> dict[str, float]:
        """For the run, or for the steps since the last reading."""
        totals, self.recent = self.run if whole_run else self.recent, Totals()
        if not totals.seconds:
            return {}
        return {
            "tokens_per_second": totals.tokens / totals.seconds,
            "imbalance": totals.highest_cost / totals.mean_cost - 1,
            "peak_memory_gib": max(totals.memory, peak_memory(device_type)) / 2**30,
            "shared_tokens": totals.tokens - totals.computed,
        }


def peak_memory(device_type: str) -> int:
    """In bytes: of the accelerator's tensors, or of the whole process."""
    if device_type == "mps":
        return torch.mps.driver_allocated_memory()
    if device_type != "cpu":
        return torch.accelerator.max_memory_allocated()
    if sys.platform == "linux":  # Its ru_maxrss would start from the parent process's peak.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import psutil  # which accelerate brings

    memory = psutil.Process().memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
