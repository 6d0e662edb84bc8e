"""All-gather and reduce-scatter along dimension 0, for ranks with unequal counts.

Each is the other's gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Counts = tuple[int, ...]
Group = dist.ProcessGroup | None  # None is all processes
Gradients = tuple[Tensor, None, None, None]


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Counts, width: int, group: Group) -> Tensor:
        """`width` is the count that every rank pads to."""
        ctx.arguments = counts, width, group
        gathered = rows.new_empty(len(counts) * width, *rows.shape[1:])
        dist.all_gather(list(gathered.chunk(len(counts))), _padded(rows, width), group)
        if min(counts) == width:
            return gathered
        parts = zip(gathered.chunk(len(counts)), counts, strict=True)
        return torch.cat([part[:count] for part, count in parts])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return ReduceScatter.apply(grad, *ctx.arguments), None, None, None


class ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Counts, width: int, group: Group) -> Tensor:
        ctx.arguments = counts, width, group
        own = rows.new_empty(width, *rows.shape[1:])
        dist.reduce_scatter(own, [_padded(x, width) for x in rows.split(counts)], group=group)
        return own[: counts[dist.get_rank(group)]].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return AllGather.apply(grad, *ctx.arguments), None, None, None


def _padded(rows: Tensor, width: int) -> Tensor:
    if len(rows) == width:
        return rows.contiguous()
    return torch.cat([rows, rows.new_zeros(width - len(rows), *rows.shape[1:])])
