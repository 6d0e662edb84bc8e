"""`GridLayout`: the internal side of a `GridInfo`, and which keys each query of a grid sees.

Dilation d splits an axis into d interleaved groups that never meet. Within a group, a token's
place is its *index*, and a window is a run of indices. A window on a grid is one such run an axis.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from hf_attn.attention.boundaries import Ints, SharedByLayers


class Axis(NamedTuple):
    """One axis of one sample's grid, with its window."""

    length: int
    window: int
    stride: int
    dilation: int
    causal: bool

    @property
    def longest_group(self) -> int:
        return -(-self.length // self.dilation)


Grid = tuple[Axis, ...]


class GridLayout(SharedByLayers):
    """The grids of a pack.

    Attributes:
        grids: Each sample's axes.
        table: The same as [samples, axes, 5] on the CPU, as compiled code passes only tensors on.
        tokens: The number of tokens in all grids.
    """

    def __init__(self, grids: tuple[Grid, ...]) -> None:
        super().__init__()
        self.grids = grids
        self.table = torch.tensor(grids, dtype=torch.int64, device="cpu")
        torch._dynamo.maybe_mark_dynamic(self.table, 0)
        self.tokens = sum(map(size, grids))


def size(grid: Grid) -> int:
    """The number of tokens."""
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
