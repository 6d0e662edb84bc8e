"""Keeping the ranks in step under FSDP when only some of them have an image or a video.

A sharded vision tower gathers its weights and reduces its gradients on all ranks at once. So a rank
with nothing to show it runs it on a blank image, whose features add 0 to the text's embeddings.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from hf_attn.packing.sample import PIXELS
from hf_attn.training.batches import MicroBatch


def vision_tower(model: nn.Module) -> PreTrainedModel | None:
    """The tower of a model whose images `PackingCollator` can pack."""
    owners = (module for module in model.modules() if hasattr(type(module), "get_rope_index"))
    towers = (getattr(owner, "visual", None) for owner in owners)
    return next((tower for tower in towers if tower is not None), None)


def with_idle_calls(
    micro_batches: list[MicroBatch], tower: PreTrainedModel, device: torch.device
) -> list[MicroBatch]:
    """Every rank calls this. Each forward then runs the tower as often as any other rank's does."""
    own = [sum(name in batch.inputs for name in PIXELS) for batch in micro_batches]
    most = torch.tensor(own, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return [
        replace(batch, idle_tower=partial(_run_idle, tower, needed - calls))
        if needed > calls
        else batch
        for batch, calls, needed in zip(micro_batches, own, most.tolist(), strict=True)
    ]


def _run_idle(tower: PreTrainedModel, calls: int, embeddings: Tensor) -> Tensor:
    """The same embeddings, now with the tower's backward pass behind them."""
    config, side = tower.config, tower.config.spatial_merge_size
    patch = config.in_channels * config.temporal_patch_size * config.patch_size**2
    pixels = torch.zeros(side * side, patch, dtype=tower.dtype, device=embeddings.device)
    grid = torch.tensor([[1, side, side]], device=embeddings.device)
    for _ in range(calls):
        output = tower(pixels, grid_thw=grid, return_dict=True)
        for features in tree_leaves([output.pooler_output, output.get("deepstack_features", [])]):
            embeddings = embeddings + features[:0].sum().to(embeddings)
    return embeddings
