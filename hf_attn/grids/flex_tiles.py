"""Local windows on CUDA: flex attention, on tokens reordered so that each block is a tile.

In row-major order a block would be a thin strip, which reaches into many other blocks.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils._triton import has_triton

from hf_attn.attention.backends.flex import BLOCK, compiler_settings, listed_blocks
from hf_attn.attention.boundaries import Bools, Ints, upload
from hf_attn.attention.call import HALF
from hf_attn.attention.config import AttentionConfig
from hf_attn.grids._layout import Grid, reach, size
from hf_attn.grids.tiles import cheapest_sides, cut


class BlockPlan(NamedTuple):
    """The order of a pack's tokens in blocks. A *slot* is a place in that order, or padding."""

    tokens: Tensor  # [slots]: the token in each slot
    slots: Tensor  # [tokens]: the slot of each token
    block_mask: BlockMask


def supports(q: Tensor, v: Tensor) -> bool:
    """Whether flex attention has a kernel for these tensors."""
    sizes = q.shape[-1], v.shape[-1]
    fits = q.dtype in (*HALF, torch.float32) and all(16 <= dim <= 128 for dim in sizes)
    return fits and _has_kernels(q.device)


def _has_kernels(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and has_triton()


def attend(q: Tensor, k: Tensor, v: Tensor, plan: BlockPlan, config: AttentionConfig) -> Tensor:
    """Tensors are [tokens, heads, dim]."""
    q, k, v = (x.index_select(0, plan.tokens)[None].transpose(1, 2) for x in (q, k, v))
    with compiler_settings():
        out: Tensor = _compiled()(q, k, v, plan.block_mask, config.scale)
    return out.transpose(1, 2).squeeze(0).index_select(0, plan.slots)


@cache
def _compiled() -> Callable[..., Any]:
    """Uncompiled, flex attention builds all scores. `fullgraph` makes that an error."""
    return torch.compile(_kernel, fullgraph=True, dynamic=False)


def _kernel(q: Tensor, k: Tensor, v: Tensor, block_mask: BlockMask, scale: float | None) -> Any:
    grouped = q.shape[1] != k.shape[1]
    return flex_attention(q, k, v, block_mask=block_mask, scale=scale, enable_gqa=grouped)


def plan(grids: Sequence[Grid], device: torch.device) -> BlockPlan:
    """Lay the grids' tiles out in blocks, and list the pairs of blocks that see each other."""
    *starts, total = accumulate(map(size, grids), initial=0)
    # Tile volumes are powers of two, so with the largest first no tile straddles two blocks.
    samples = sorted(zip(grids, starts, strict=True), key=lambda x: -math.prod(_sides(x[0])))
    slots, tokens, bounds, pairs, used = np.empty(total, np.int64), [], [], [], 0
    for grid, start in samples:
        tiles = cut(grid, _sides(grid), start)
        own = used + np.arange(tiles.queries.size).reshape(tiles.queries.shape)
        slots[tiles.queries[tiles.real]] = own[tiles.real]
        tokens.append(tiles.queries.ravel())
        bounds.append(_bounds(grid, tokens[-1] - start, tiles.real.ravel(), start))
        pairs.append(np.unique((own[:, :1] // BLOCK << 32) + slots[tiles.keys] // BLOCK))
        used += own.size
    blocks = _rounded(-(-used // BLOCK))
    tokens.append(np.arange(blocks * BLOCK - used) % total)
    bounds.append(np.tile(_NOWHERE, (len(grids[0]), 1, len(tokens[-1]))))
    rows, columns = np.divmod(np.unique(np.concatenate(pairs)), 2**32)
    block_mask = listed_blocks(
        (rows, columns), (blocks, blocks), _rule(np.concatenate(bounds, axis=-1), device), device
    )
    return BlockPlan(upload(np.concatenate(tokens), device), upload(slots, device), block_mask)


@lru_cache(maxsize=1024)
def _sides(grid: Grid) -> tuple[int, ...]:
    """Powers of two that fill a block, unless the grid is smaller."""
    exponents = [(min(axis.longest_group, BLOCK) - 1).bit_length() for axis in grid]
    volume = min(2 ** sum(exponents), BLOCK)
    options = [[2**n for n in range(most + 1)] for most in exponents]
    return cheapest_sides(grid, options, range(volume, volume + 1))


_NOWHERE = np.array([[-1], [1], [0]])  # the bounds of padding, which neither sees nor is seen


def _bounds(grid: Grid, tokens: Ints, real: Bools, start: int) -> Ints:
    """[axes, 3, slots]: a number for each slot, and the first and last number that it sees.

    The numbers run through one dilation group after another, and one sample after another.
    """
    bounds = []
    coordinates = np.unravel_index(tokens, [axis.length for axis in grid])
    for axis, coordinate in zip(grid, coordinates, strict=True):
        index, group = np.divmod(coordinate, axis.dilation)
        shortest, longer = divmod(axis.length, axis.dilation)
        before = start + group * shortest + np.minimum(group, longer)
        bounds.append(before + np.stack([index, *reach(axis, coordinate)]))
    return np.where(real, np.stack(bounds), _NOWHERE)


def _rule(bounds: Ints, device: torch.device) -> Callable[..., Tensor]:
    axes = [[upload(row.astype(np.int32), device) for row in axis] for axis in bounds]

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen, *others = [
            (first[query] <= number[key]) & (number[key] <= last[query])
            for number, first, last in axes
        ]
        for other in others:
            seen = seen & other
        return seen

    return sees


def _rounded(blocks: int) -> int:
    """Up to one of four sizes for each doubling, so that packs share compiled kernels."""
    step = 2 ** max(0, blocks.bit_length() - 3)
    return int(-(-blocks // step) * step)
