"""Local windows on any device: SDPA on small tiles, each with only the keys within its reach.

Tensors are [tokens, heads, dim]. Tiles run a batch at a time and backward redoes each batch, so
nothing but the inputs is kept.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.backends.sdpa_blocks import attend_masked
from hf_attn.attention.boundaries import upload
from hf_attn.attention.config import AttentionConfig
from hf_attn.grids import windows
from hf_attn.grids.windows import Grid

MOST_QUERIES = 256  # in one tile
# Elements of gathered keys and masks in one batch. A CPU wants them in its cache; an accelerator
# wants few launches.
CPU_BATCH, ACCELERATOR_BATCH = 2**20, 2**26


class Group(NamedTuple):
    """`windows.Tiles` on the device, for all the samples whose tiles have one shape."""

    queries: Tensor
    real: Tensor
    keys: Tensor
    reach: list[Tensor]
    key_sides: tuple[int, ...]


def plan(grids: Sequence[Grid], device: torch.device) -> list[Group]:
    alike, start = defaultdict(list), 0
    for grid in grids:
        sides = _sides(grid)
        tiles = windows.cut(grid, sides, start)
        alike[sides, tiles.key_sides].append((tiles.queries, tiles.real, tiles.keys, *tiles.reach))
        start += windows.size(grid)
    groups = []
    for (_, key_sides), members in alike.items():
        columns = (upload(np.concatenate(x), device) for x in zip(*members, strict=True))
        queries, real, keys, *reach = columns
        groups.append(Group(queries, real, keys, reach, key_sides))
    return groups


def attend(q: Tensor, k: Tensor, v: Tensor, groups: list[Group], config: AttentionConfig) -> Tensor:
    out: Tensor = _Tiled.apply(q, k, v, groups, config)
    return out


@lru_cache(maxsize=1024)
def _sides(grid: Grid) -> tuple[int, ...]:
    options = [
        sorted({min(unit << n, axis.longest_group) for unit in (1, axis.stride) for n in range(9)})
        for axis in grid
    ]
    return windows.cheapest_sides(grid, options, range(1, MOST_QUERIES + 1))


def _batches(groups: list[Group], k: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Queries [N, Q], which of them are real [N, Q, 1, 1], keys [N, K] and a mask [N, 1, Q, K]."""
    budget = CPU_BATCH if k.device.type == "cpu" else ACCELERATOR_BATCH
    for queries, real, keys, reach, key_sides in groups:
        step = max(1, budget // (keys.shape[1] * (k.shape[1] * k.shape[2] + queries.shape[1])))
        step = min(step, 2**15)  # CUDA launches take at most 65,535 rows.
        for start in range(0, len(queries), step):
            at = slice(start, start + step)
            mask = _mask([ends[at] for ends in reach], key_sides, k.dtype)
            yield queries[at], real[at, :, None, None], keys[at], mask


def _mask(reach: list[Tensor], key_sides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The sum of one additive mask for each axis."""
    mask = reach[0].new_zeros((len(reach[0]), 1, 1), dtype=dtype)
    for ends, side in zip(reach, key_sides, strict=True):
        key = torch.arange(side, device=ends.device)
        hidden = (key < ends[..., :1]) | (key > ends[..., 1:])
        line = mask.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        mask = (mask[:, :, None, :, None] + line[:, None, :, None, :]).flatten(3).flatten(1, 2)
    return mask[:, None]


def _gather(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.index_select(0, places.flatten()).view(*places.shape, *tokens.shape[1:])


def _add(total: Tensor, places: Tensor, tiles: Tensor) -> None:
    total.index_add_(0, places.flatten(), tiles.flatten(0, 1).to(total.dtype))


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, groups: list[Group], config: AttentionConfig
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.groups, ctx.config = groups, config
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = q.new_zeros(*q.shape[:-1], v.shape[-1])
        for queries, real, keys, mask in _batches(groups, k):
            tiles = _gather(q, queries), _gather(k, keys), _gather(v, keys)
            _add(out, queries, attend_masked(*tiles, mask, config, None) * real)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, *inputs = (x.contiguous() for x in (grad, *ctx.saved_tensors))
        exact = torch.promote_types(grad.dtype, torch.float32)  # Many tiles add to one key.
        totals = [torch.zeros_like(x, dtype=exact) for x in inputs]
        for queries, real, keys, mask in _batches(ctx.groups, inputs[1]):
            places = queries, keys, keys
            q, k, v = (_gather(*pair).requires_grad_() for pair in zip(inputs, places, strict=True))
            with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
                out = attend_masked(q, k, v, mask, ctx.config, None)
                grads = torch.autograd.grad(out, (q, k, v), _gather(grad, queries) * real)
            for total, at, part in zip(totals, places, grads, strict=True):
                _add(total, at, part)
        return *(total.to(grad.dtype) for total in totals), None, None
