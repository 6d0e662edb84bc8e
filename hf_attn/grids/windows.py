"""Which keys each query of a grid sees, and how a grid is cut into tiles. All on the host.

Dilation d splits an axis into d interleaved groups that never meet. Within a group, a token's
place is its *index*, and a window is a run of indices. A window on a grid is one such run an axis.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from hf_attn.attention.boundaries import Bools, Ints

# Fetching a key for a tile, and adding its gradient back, costs about this many scores.
KEY_COST = 16


class Axis(NamedTuple):
    length: int
    window: int
    stride: int
    dilation: int
    causal: bool

    @property
    def longest_group(self) -> int:
        return -(-self.length // self.dilation)


Grid = tuple[Axis, ...]


class Tiles(NamedTuple):
    """N boxes of Q queries, each with the box of K keys that its windows cover.

    A box that is too small for its row repeats its last entries along each axis.
    """

    queries: Ints  # [N, Q], as places in the pack
    real: Bools  # [N, Q], false for the repeats
    keys: Ints  # [N, K]
    reach: list[Ints]  # for each axis [N, side, 2]: a query's first and last key in the box
    key_sides: tuple[int, ...]


def size(grid: Grid) -> int:
    return math.prod(axis.length for axis in grid)


def reach(axis: Axis, coordinate: Ints) -> tuple[Ints, Ints]:
    """The index of the first and of the last key that each coordinate sees.

    `stride` neighbours share the window of one of them: the middle one, or the last if causal.

    >>> reach(Axis(length=6, window=3, stride=1, dilation=1, causal=False), np.arange(6))
    (array([0, 0, 1, 2, 3, 3]), array([2, 2, 3, 4, 5, 5]))
    """
    index, group = np.divmod(coordinate, axis.dilation)
    end = (axis.length - 1 - group) // axis.dilation
    ahead = axis.stride - 1 if axis.causal else axis.stride // 2
    owner = np.minimum(index - index % axis.stride + ahead, end)
    if axis.causal:
        return np.maximum(owner + 1 - axis.window, 0), index
    first = np.clip(owner - axis.window // 2, 0, end + 1 - axis.window)
    return first, first + axis.window - 1


def cheapest_sides(grid: Grid, sides: Sequence[Iterable[int]], volumes: range) -> tuple[int, ...]:
    """Of the tiles with these sides and one of these volumes, the one that makes least work."""

    def work(tile: tuple[int, ...]) -> int:
        keys = math.prod(map(_keys_fetched, grid, tile))
        return keys * (math.prod(tile) + KEY_COST)

    return min((tile for tile in product(*sides) if math.prod(tile) in volumes), key=work)


def cut(grid: Grid, sides: tuple[int, ...], start: int) -> Tiles:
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
