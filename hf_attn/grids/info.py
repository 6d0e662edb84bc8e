"""`GridInfo`: the shapes and windows of a pack of token grids, and which keys each query sees.

Dilation d splits an axis into d interleaved groups that never meet. Within a group, a token's
place is its *index*, and a window is a run of indices. A window on a grid is one such run an axis.
"""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.boundaries import Ints, SharedByLayers
from hf_attn.attention.seq_info import INT32_MAX
from hf_attn.errors import InputError

PerAxis = int | Sequence[int | None] | None
Setting = PerAxis | Sequence[PerAxis]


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
    """The internal side of a `GridInfo`.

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


class GridInfo:
    """Immutable shapes and windows for grids of tokens, each row-major, laid end to end.

    Build one a batch with `from_shapes`, and give it to every layer, on any device:

    >>> GridInfo.from_shapes([(8, 8), (6, 12)], window=(3, 5))
    GridInfo(shapes=[(8, 8), (6, 12)])
    """

    # Neither a tuple nor a dataclass: Trainer and FSDP take those apart and rebuild them.
    layout: GridLayout  # not part of the public interface

    def __init__(self, grids: tuple[Grid, ...]):
        vars(self).update(layout=GridLayout(grids))

    @classmethod
    @torch.compiler.disable(reason="Build the GridInfo beforehand, outside torch.compile.")
    def from_shapes(
        cls,
        shapes: Sequence[Sequence[int]] | Tensor,
        window: Setting = None,
        stride: Setting = None,
        dilation: Setting = None,
        causal: bool | Sequence[bool] = False,
    ) -> "GridInfo":
        """`window`, `stride` and `dilation` are each a tuple for all samples, or a list of tuples.

        An integer stands for the same value on every axis.

        Args:
            shapes: Each sample's size along 1, 2 or 3 axes.
            window: How many keys a query sees along each axis. -1 or None is the whole axis.
            stride: This many neighbouring queries share one window. None is 1.
            dilation: A window takes every n-th token. None is 1.
            causal: Whether a query sees only the keys up to itself: on all axes, or for each.
        """
        sizes = _read_shapes(_plain(shapes))
        count, rank = len(sizes), len(sizes[0])
        settings = [
            _for_each_sample(_plain(value), name, count, rank)
            for name, value in (("window", window), ("stride", stride), ("dilation", dilation))
        ]
        flags = _read_causal(_plain(causal), rank)
        return cls(
            tuple(
                tuple(
                    _axis(f"axis {number} of sample {index}, {sample[0]}", *values)
                    for number, values in enumerate(zip(*sample, flags, strict=True))
                )
                for index, sample in enumerate(zip(sizes, *settings, strict=True))
            )
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"GridInfo is immutable: build a new one instead of setting {name}")

    def __reduce__(self) -> tuple[object, ...]:
        return GridInfo, (self.layout.grids,)

    def __repr__(self) -> str:
        grids = self.layout.grids
        shapes = [str(tuple(axis.length for axis in grid)) for grid in grids[:8]]
        return f"GridInfo(shapes=[{', '.join(shapes)}{', ...' * (len(grids) > 8)}])"


def _plain(value: object) -> Any:
    """With tensors, arrays and their scalars as Python's own types."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list)


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _read_shapes(shapes: Any) -> list[tuple[int, ...]]:
    if not _is_sequence(shapes) or not shapes:
        raise InputError(f"shapes must be a list with a shape for each sample, got {shapes!r}")
    for index, shape in enumerate(shapes):
        if not (
            _is_sequence(shape)
            and 1 <= len(shape) <= 3
            and all(_is_integer(length) and length > 0 for length in shape)
        ):
            raise InputError(
                f"the shape of sample {index} must be 1, 2 or 3 positive integers, got {shape!r}. "
                "Write one image as [(height, width)], and one sequence as [(length,)]."
            )
        if len(shape) != len(shapes[0]):
            raise InputError(
                f"all shapes need the same number of axes, but sample 0 is {shapes[0]} and sample "
                f"{index} is {shape}. Give the shorter one leading axes of length 1."
            )
    if (total := sum(np.prod(shapes, axis=1, dtype=object))) > INT32_MAX:
        raise InputError(
            f"the shapes hold {total} tokens, but kernels count in int32 (at most {INT32_MAX}). "
            "Split the pack."
        )
    return [tuple(shape) for shape in shapes]


def _for_each_sample(value: Any, name: str, count: int, rank: int) -> list[tuple[Any, ...]]:
    nested = _is_sequence(value) and any(map(_is_sequence, value))
    if not nested and not isinstance(value, list):
        return [_for_each_axis(value, name, rank)] * count
    if rank > 1 and not nested and any(item is not None for item in value):
        raise InputError(
            f"{name}={value} could be one value an axis or one a sample. Pass a tuple for all "
            "samples, or a list with a tuple for each."
        )
    if len(value) != count:
        raise InputError(
            f"{name} lists {len(value)} samples, but shapes lists {count}. Pass a tuple for all "
            "samples, or a list with a tuple for each."
        )
    return [_for_each_axis(item, f"{name} of sample {n}", rank) for n, item in enumerate(value)]


def _for_each_axis(value: Any, name: str, rank: int) -> tuple[Any, ...]:
    if not _is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise InputError(f"{name} needs one value for each of the shapes' {rank} axes, got {value}")
    return tuple(value)


def _read_causal(causal: object, rank: int) -> tuple[bool, ...]:
    flags = _for_each_axis(causal, "causal", rank)
    if not all(isinstance(flag, bool) for flag in flags):
        raise InputError(f"causal must be True or False, or one of them an axis, got {causal!r}")
    return flags


def _axis(where: str, length: int, window: Any, stride: Any, dilation: Any, causal: bool) -> Axis:
    window = length if window is None or (_is_integer(window) and window == -1) else window
    stride, dilation = (1 if value is None else value for value in (stride, dilation))
    for name, value in (("window", window), ("stride", stride), ("dilation", dilation)):
        if not _is_integer(value) or value < 1:
            default = "-1 or None for the whole axis" if name == "window" else "None for 1"
            raise InputError(
                f"{name} must be a positive integer, or {default}, got {value!r} on {where}"
            )
    if window * dilation > length:
        raise InputError(
            f"a window of {window} with dilation {dilation} needs {window * dilation} tokens, and "
            f"does not fit {where}. Lower one of them; a list gives each sample its own."
        )
    if stride > window:
        raise InputError(
            f"a stride of {stride} is more than the window of {window} on {where}, so some tokens "
            "would not see themselves. Lower the stride."
        )
    return Axis(length, window, stride, dilation, causal and length > 1)
