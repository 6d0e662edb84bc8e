"""This process's place among the data-parallel ranks."""

import os
from functools import cache
from typing import Any

import torch.distributed as dist

from hf_attn.errors import InputError


class Ranks:
    """Neighbouring processes form a tensor-parallel group, which shares its batch."""

    def __init__(self, processes: int, tp_size: int) -> None:
        launched = int(os.environ.get("WORLD_SIZE", 1))
        joined = dist.get_world_size() if dist.is_initialized() else 1
        if not max(launched, 1) <= joined == processes:
            raise InputError(
                f"{max(launched, joined)} processes were launched, but accelerate has not joined "
                "them, so each would train a model of its own. On CPUs, set use_cpu=True in the "
                "training arguments, or use Accelerator(cpu=True)."
            )
        self.tp_size, self.count = tp_size, processes // tp_size
        self.index = dist.get_rank() // tp_size if processes > 1 else 0
        self.group = _data_parallel_group(dist.group.WORLD, tp_size) if tp_size > 1 else None


def tensor_parallel_size(model: Any, accelerator: Any) -> int:
    layout = getattr(accelerator, "parallelism_config", None)
    return getattr(model, "_tp_size", None) or getattr(layout, "tp_size", 1)


@cache
def _data_parallel_group(world: Any, tp_size: int) -> Any:
    groups = [list(range(first, world.size(), tp_size)) for first in range(tp_size)]
    return dist.new_subgroups_by_enumeration(groups)[0]


def from_all(value: Any) -> list[Any]:
    """Every process's `value`. For use at the start of a run, not in each step."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
