"""This process's place among the ranks, and how a model is laid out over them."""

import os
from functools import cache
from typing import TypeVar, cast

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hf_attn.errors import InputError

T = TypeVar("T")


class Ranks:
    """The data-parallel ranks: `count` of them, of which this process is number `index`.

    Neighbouring processes form a tensor-parallel group, which shares its batch and is one rank.
    """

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
        self.group = _new_group(dist.group.WORLD, tp_size, "data") if tp_size > 1 else None

    def exchange_group(self) -> dist.ProcessGroup:
        """A second group of the same ranks. All processes must make their first call together.

        Gradients are reduced while the backward runs, and collectives of ours in the same group
        might not pair up with the other ranks'.
        """
        return _new_group(dist.group.WORLD, self.tp_size, "exchange")


def is_sharded(model: nn.Module) -> bool:
    """Whether a rank holds only part of some weight: by FSDP, tensor or expert parallelism."""
    return any(isinstance(weight, DTensor) for weight in model.parameters())


def fsdp_units(model: nn.Module) -> list[FSDPModule]:
    """The modules whose weights FSDP gathers for each forward, the outermost first."""
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def tensor_parallel_size(model: nn.Module, accelerator: object) -> int:
    layout = getattr(accelerator, "parallelism_config", None)
    size: int = getattr(model, "_tp_size", None) or getattr(layout, "tp_size", 1)
    return size


@cache
def _new_group(world: dist.ProcessGroup, tp_size: int, purpose: str) -> dist.ProcessGroup:
    members = [list(range(first, world.size(), tp_size)) for first in range(tp_size)]
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(members, group_desc=purpose)[0]
    return group


def from_all(value: T) -> list[T]:
    """Every process's `value`. For use at the start of a run, not in each step."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return cast(list[T], values)
