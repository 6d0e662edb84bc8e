"""Local windows in tiles: cutting a grid into small boxes, each with the keys within its reach.

On SDPA, tiles run a batch at a time and backward redoes each batch, so nothing but the inputs is
kept. For flex attention, the tokens are reordered so that each of its blocks is a tile. Row by
row, a block would be a thin strip, which reaches into many other blocks.

Tensors are [tokens, heads, dim].
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._triton import has_triton

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.common import HALF, capability
from hf_attn.attention.backends.flex import BLOCK, attend_blocks, listed_blocks
from hf_attn.attention.backends.sdpa_blocks import attend_masked
from hf_attn.attention.boundaries import Bools, Ints, upload
from hf_attn.attention.first_order import first_order_only
from hf_attn.grids.info import Axis, Grid, reach, size

# Fetching a key for a tile, and adding its gradient back, costs about this many scores.
KEY_COST = 16
MOST_QUERIES = 256  # in one tile
# Elements of gathered keys and masks in one batch. A CPU wants them in its cache; an accelerator
# wants few launches.
CPU_BATCH, ACCELERATOR_BATCH = 2**20, 2**26


class Tiles(NamedTuple):
    """N boxes of Q queries, each with the box of K keys that its windows cover.

    A box that is too small for its row repeats its last entries along each axis.
    """

    queries: Ints  # [N, Q], as places in the pack
    real: Bools  # [N, Q], false for the repeats
    keys: Ints  # [N, K]
    reach: list[Ints]  # for each axis [N, side, 2]: a query's first and last key in the box
    key_sides: tuple[int, ...]


def _cheapest_sides(grid: Grid, sides: Sequence[Iterable[int]], volumes: range) -> tuple[int, ...]:
    """Of the tiles with these sides and one of these volumes, the one that makes least work."""

    def work(tile: tuple[int, ...]) -> int:
        keys = math.prod(map(_keys_fetched, grid, tile))
        return keys * (math.prod(tile) + KEY_COST)

    return min((tile for tile in product(*sides) if math.prod(tile) in volumes), key=work)


def _cut(grid: Grid, sides: tuple[int, ...], start: int) -> Tiles:
    """The tiles of a grid whose first token is at `start` in the pack."""
    origin = np.zeros((1, 1), np.int64)
    tiles = Tiles(origin, origin == 0, origin, [], ())
    for axis, side in zip(grid, sides, strict=True):
        line = _cut_axis(axis, side)
        tiles = Tiles(
            queries=_outer(np.add, tiles.queries * axis.length, line.queries),
            real=_outer(np.logical_and, tiles.real, line.real).astype(bool),
            keys=_outer(np.add, tiles.keys * axis.length, line.keys),
            reach=[
                *(earlier.repeat(len(line.keys), axis=0) for earlier in tiles.reach),
                np.tile(line.reach[0], (len(tiles.keys), 1, 1)),
            ],
            key_sides=tiles.key_sides + line.key_sides,
        )
    return tiles._replace(queries=tiles.queries + start, keys=tiles.keys + start)


def _outer(join: np.ufunc, outer: Ints | Bools, inner: Ints | Bools) -> Ints:
    """[N, A] and [M, B] give [N * M, A * B]."""
    joined: Ints = join(outer[:, None, :, None], inner[None, :, None, :])
    return joined.reshape(len(outer) * len(inner), -1)


@lru_cache(maxsize=4096)
def _keys_fetched(axis: Axis, side: int) -> int:
    first, last = reach(axis, _queries(axis, side)[0])
    return len(first) * (int((last[:, -1] - first[:, 0]).max()) + 1)


def _queries(axis: Axis, side: int) -> tuple[Ints, Bools]:
    """[tiles, side] coordinates, and which are not repeats. No tile spans two dilation groups."""
    step, coordinates = axis.dilation, np.arange(axis.length)
    starts = coordinates[coordinates // step % side == 0, None]
    wanted = starts + step * np.arange(side)
    queries = np.minimum(wanted, axis.length - 1 - (axis.length - 1 - starts) % step)
    return queries, queries == wanted


def _cut_axis(axis: Axis, side: int) -> Tiles:
    """The tiles of one axis, as if it were the whole grid."""
    queries, real = _queries(axis, side)
    first, last = reach(axis, queries)
    low, high = first[:, :1], last[:, -1:]
    key_side = int((high - low).max()) + 1
    indices = np.minimum(low + np.arange(key_side), high)
    keys = queries[:, :1] % axis.dilation + axis.dilation * indices
    return Tiles(queries, real, keys, [np.stack([first - low, last - low], axis=-1)], (key_side,))


class Group(NamedTuple):
    """`Tiles` on the device, for all the samples whose tiles have one shape."""

    queries: Tensor
    real: Tensor
    keys: Tensor
    reach: list[Tensor]
    key_sides: tuple[int, ...]


def plan_groups(grids: Sequence[Grid], device: torch.device) -> list[Group]:
    """The tiles of a pack of grids, grouped by shape."""
    alike, start = defaultdict(list), 0
    for grid in grids:
        sides = _sides(grid)
        tiles = _cut(grid, sides, start)
        alike[sides, tiles.key_sides].append((tiles.queries, tiles.real, tiles.keys, *tiles.reach))
        start += size(grid)
    groups = []
    for (_, key_sides), members in alike.items():
        columns = (upload(np.concatenate(x), device) for x in zip(*members, strict=True))
        queries, real, keys, *ends = columns
        groups.append(Group(queries, real, keys, ends, key_sides))
    return groups


def attend_on_sdpa(
    q: Tensor, k: Tensor, v: Tensor, groups: list[Group], config: AttentionConfig
) -> Tensor:
    """Local attention over the tiles that `plan_groups` gave."""
    out: Tensor = _Tiled.apply(q, k, v, groups, config)
    return out


@lru_cache(maxsize=1024)
def _sides(grid: Grid) -> tuple[int, ...]:
    options = [
        sorted({min(unit << n, axis.longest_group) for unit in (1, axis.stride) for n in range(9)})
        for axis in grid
    ]
    return _cheapest_sides(grid, options, range(1, MOST_QUERIES + 1))


def _batches(groups: list[Group], k: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Queries [N, Q], which of them are real [N, Q, 1, 1], keys [N, K] and a mask [N, 1, Q, K]."""
    budget = CPU_BATCH if k.device.type == "cpu" else ACCELERATOR_BATCH
    for queries, real, keys, reaches, key_sides in groups:
        step = max(1, budget // (keys.shape[1] * (k.shape[1] * k.shape[2] + queries.shape[1])))
        step = min(step, 2**15)  # CUDA launches take at most 65,535 rows.
        for start in range(0, len(queries), step):
            at = slice(start, start + step)
            mask = _mask([ends[at] for ends in reaches], key_sides, k.dtype)
            yield queries[at], real[at, :, None, None], keys[at], mask


def _mask(reaches: list[Tensor], key_sides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The sum of one additive mask for each axis."""
    mask = reaches[0].new_zeros((len(reaches[0]), 1, 1), dtype=dtype)
    for ends, side in zip(reaches, key_sides, strict=True):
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
    @first_order_only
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


class BlockPlan(NamedTuple):
    """The order of a pack's tokens in blocks. A *slot* is a place in that order, or padding."""

    tokens: Tensor  # [slots]: the token in each slot
    slots: Tensor  # [tokens]: the slot of each token
    block_mask: BlockMask


def flex_supports(q: Tensor, v: Tensor) -> bool:
    """Whether flex attention has a kernel for these tensors."""
    sizes = q.shape[-1], v.shape[-1]
    fits = q.dtype in (*HALF, torch.float32) and all(16 <= dim <= 128 for dim in sizes)
    return fits and _has_flex(q.device)


def _has_flex(device: torch.device) -> bool:
    return (capability(device) or (0, 0)) >= (8, 0) and has_triton()


def attend_on_flex(
    q: Tensor, k: Tensor, v: Tensor, plan: BlockPlan, config: AttentionConfig
) -> Tensor:
    """Local attention over the blocks that `plan_blocks` gave."""
    q, k, v = (x.index_select(0, plan.tokens) for x in (q, k, v))
    return attend_blocks(q, k, v, plan.block_mask, config)[0].index_select(0, plan.slots)


def plan_blocks(grids: Sequence[Grid], device: torch.device) -> BlockPlan:
    """Lay the grids' tiles out in blocks, and list the pairs of blocks that see each other."""
    *starts, total = accumulate(map(size, grids), initial=0)
    # Tile volumes are powers of two, so with the largest first no tile straddles two blocks.
    samples = sorted(zip(grids, starts, strict=True), key=lambda x: -math.prod(_block_sides(x[0])))
    slots, tokens, bounds, pairs, used = np.empty(total, np.int64), [], [], [], 0
    for grid, start in samples:
        tiles = _cut(grid, _block_sides(grid), start)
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
def _block_sides(grid: Grid) -> tuple[int, ...]:
    """Powers of two that fill a block, unless the grid is smaller."""
    exponents = [(min(axis.longest_group, BLOCK) - 1).bit_length() for axis in grid]
    volume = min(2 ** sum(exponents), BLOCK)
    options = [[2**n for n in range(most + 1)] for most in exponents]
    return _cheapest_sides(grid, options, range(volume, volume + 1))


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
