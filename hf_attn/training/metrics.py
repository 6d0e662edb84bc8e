"""What the logs gain: speed, balance, memory and the objective's metrics."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from hf_attn.parallel.metadata import Work


@dataclass(kw_only=True)
class Totals:
    """Over all ranks and some steps."""

    seconds: float = 0  # of the steps alone, without the evaluations and saves between them
    samples: int = 0
    tokens: int = 0
    computed: int = 0
    mean_cost: float = 0
    highest_cost: float = 0
    memory: int = 0


class Meter:
    """Adds steps up: for the whole `run`, and for those since the last log."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.run, self._recent = Totals(), Totals()
        self._metric_sums: dict[str, Tensor] = {}
        self._loss_count = 0

    def add_step(self, work: Sequence[Work], seconds: float) -> None:
        for totals in (self.run, self._recent):
            totals.seconds += seconds
            totals.samples += sum(own.samples for own in work)
            totals.tokens += sum(sum(own.lengths) for own in work)
            totals.computed += sum(own.computed for own in work)
            totals.mean_cost += sum(own.cost for own in work) / len(work)
            totals.highest_cost += max(own.cost for own in work)
            totals.memory = max(own.memory for own in work)

    def add_metrics(self, by_pass: Sequence[Mapping[str, Tensor]], loss_count: int) -> None:
        """This rank's sums in one step. They stay on the device until they are read."""
        self._loss_count += loss_count
        for sums in by_pass:
            for name, value in sums.items():
                self._metric_sums[name] = self._metric_sums.get(name, 0) + value

    def read_metrics(self, ranks: int) -> dict[str, float]:
        """Their means over all data-parallel `ranks`, since the last reading."""
        sums, count = self._metric_sums, self._loss_count
        self._metric_sums, self._loss_count = {}, 0
        if not sums:
            return {}
        own = torch.stack([value.to(self.accelerator.device).float() for value in sums.values()])
        means = (self.accelerator.reduce(own, "mean") * ranks / count).tolist()
        return dict(zip(sums, means, strict=True))

    def read_speed(self, *, whole_run: bool) -> dict[str, float]:
        """For the run, or for the steps since the last reading."""
        totals, self._recent = self.run if whole_run else self._recent, Totals()
        if not totals.seconds:
            return {}
        memory = max(totals.memory, peak_memory(self.accelerator.device.type))
        return {
            "tokens_per_second": totals.tokens / totals.seconds,
            "imbalance": totals.highest_cost / totals.mean_cost - 1,
            "peak_memory_gib": memory / 2**30,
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
