"""`Step`: one optimizer step, as this rank runs it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate.utils import send_to_device
from torch import nn
from torch.distributed.fsdp import FSDPModule

from hf_attn.attention.boundaries import Ints
from hf_attn.integration.keywords import DP_METADATA
from hf_attn.packing.collator import filler_part, join
from hf_attn.packing.planner import Budget, Split, split_sorted_step, split_step
from hf_attn.packing.prefix_tree import PrefixTree, common_prefix, sort_by_prefix
from hf_attn.parallel.metadata import DPMetadata
from hf_attn.training.rows import Item, size
from hf_attn.training.sources import Draw

Batch = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Forward:
    batch: Batch
    places: list[int]  # its items' places in the step. With none, it is idle.
    count: int  # what its loss is a mean over: targets, or samples


class Step:
    """This rank's forwards, and in `metadata` what all ranks hold."""

    def __init__(
        self, forwards: list[Forward], metadata: DPMetadata, total: int, accelerator: Any
    ) -> None:
        self.metadata, self._forwards, self._total = metadata, forwards, total
        self._accelerator = accelerator

    def accumulate(self, model: nn.Module) -> Iterator[tuple[Batch, float]]:
        """Each batch, and the weight of its loss. Gradients are synchronised after the last.

        `model` is the one that is called, as `accelerator.prepare` returned it.
        """
        settings = self._accelerator.gradient_state.plugin_kwargs
        for forward in self._forwards:
            sync = forward is self._forwards[-1] or settings.get("sync_each_batch")
            weight = len(self.metadata.tokens) * forward.count / self._total
            with nullcontext() if sync else _unsynchronised(model, self._accelerator):
                yield self._on_device(forward), weight

    def _on_device(self, forward: Forward) -> Batch:
        batch = send_to_device(forward.batch, self._accelerator.device, non_blocking=True)
        return {**batch, "use_cache": False, DP_METADATA: self.metadata}


@contextmanager
def _unsynchronised(model: nn.Module, accelerator: Any) -> Iterator[None]:
    # accelerate does not know of a model that transformers has sharded.
    sharded = next((module for module in model.modules() if isinstance(module, FSDPModule)), None)
    accelerator.sync_gradients = False
    try:
        if sharded is not None:
            sharded.set_requires_gradient_sync(False)
        with accelerator.no_sync(model) if sharded is None else nullcontext():
            yield
    finally:
        accelerator.sync_gradients = True
        if sharded is not None:
            sharded.set_requires_gradient_sync(True)


def split_draw(draw: Draw, budget: Budget, *, share_prefixes: bool) -> Split:
    if not share_prefixes:
        return split_step(draw.lengths, budget)
    items = [draw.fetch(place) for place in range(len(draw.lengths))]
    order, shared = sort_by_prefix([item[0].ids for item in items])
    lengths = np.array([_distinct(items[place]) for place in order])
    split = split_sorted_step(lengths, shared, budget)
    return [[order[run].tolist() if run else [] for run in share] for share in split]


def _distinct(item: Item) -> int:
    return size(item) - sum(common_prefix(item[0].ids, part.ids) for part in item[1:])


def collate(items: list[Item], *, share_prefixes: bool) -> Batch:
    if not items:  # It has a target so that its loss is finite, and its weight is 0.
        return join([filler_part(2, 0, label=0)], filler=2)
    return join([part for item in items for part in item], share_prefixes=share_prefixes)


def cost_of(batch: Batch, budget: Budget) -> float:
    """As the planner reckons it. A shared token counts for the first sample that has it."""
    if not isinstance(tree := batch["position_ids"], PrefixTree):
        lengths: Ints = np.array(batch["seq_info"].lengths)
        return float(budget.cost(lengths).sum())
    return float((budget.cost(tree.kv_lengths) - budget.cost(tree.kv_lengths - tree.lengths)).sum())
