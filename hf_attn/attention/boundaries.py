"""Reading sample boundaries out of positions and masks on the host, and sending indices back."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hf_attn.errors import InputError

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
T = TypeVar("T")

BUILD_BEFOREHAND = (
    "Reading sample boundaries out of a tensor cannot be part of a compiled graph. Build the "
    "SeqInfo beforehand, outside torch.compile, and pass it as `seq_info` (PackingCollator does)."
)


class SharedByLayers:
    """A description of a batch, which keeps what one layer derives from it for the others."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The result of `compute`, which only the first layer to ask for `key` runs."""
        if key not in self._cache:
            with torch.inference_mode(False):  # a later training forward may save these tensors
                self._cache[key] = compute()
        result: T = self._cache[key]
        return result


def to_host(values: Any) -> NDArray[Any]:
    """A tensor, array or sequence as an array. This is where the host waits for the device."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if torch.compiler.is_compiling():
        raise InputError(BUILD_BEFOREHAND)
    values = values.detach().cpu()
    return np.asarray((values.float() if values.dtype == torch.bfloat16 else values).numpy())


def read_integers(values: ArrayLike | Tensor, name: str) -> Ints:
    array = to_host(values)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must hold integers, got {array.dtype} values {preview(array)}")
    return array.astype(np.int64, copy=False)


def read_mask(mask: ArrayLike | Tensor) -> Ints:
    """A 2-D mask as integers: 0 for padding, else 1 or the token's segment number."""
    array = to_host(mask)
    if array.ndim != 2:
        raise InputError(f"attention_mask must be [batch, length], got shape {array.shape}")
    if (bad := ~np.isfinite(array) | (array < 0) | (array != np.floor(array))).any():
        raise InputError(
            "a 2-D attention_mask holds 0 for padding and 1 for tokens, got "
            f"{preview(array[bad])}. Give an additive mask four dimensions."
        )
    return array.astype(np.int64)


def read_positions(position_ids: ArrayLike | Tensor) -> Ints:
    """Positions as [axes, B, T]. Of Qwen-VL's four axes, the first counts tokens and suffices."""
    given = to_host(position_ids)
    whole = given.astype(np.int64)  # Qwen3-Omni holds its positions as floats.
    positions = whole if np.array_equal(whole, given) else read_integers(given, "position_ids")
    if not 1 <= positions.ndim <= 3:
        raise InputError(
            "position_ids must be [length], [batch, length] or [axes, batch, length], "
            f"got shape {positions.shape}"
        )
    positions = positions.reshape((1,) * (3 - positions.ndim) + positions.shape)
    return positions[:1] if len(positions) == 4 else positions


def segment_lengths(numbers: Ints, positions: Ints | None = None) -> Ints:
    """The lengths of the samples among the real tokens of `numbers` [B, T], row after row.

    A sample starts with each row, where the mask's number changes, and where a position is not
    the previous one plus 1. Across padding, positions may count the padding or skip it. Image
    positions repeat and jump, so with several axes only a return to the origin starts a sample.
    """
    row, column = np.nonzero(numbers)
    starts = np.ones(len(row), dtype=bool)
    starts[1:] = (np.diff(row) != 0) | (np.diff(numbers[row, column]) != 0)
    if positions is not None:
        real = np.broadcast_to(positions, (len(positions), *numbers.shape))[:, row, column]
        if len(real) > 1:
            starts |= ~real.any(axis=0)
        else:
            step = np.diff(real[0])
            starts[1:] |= (step != 1) & (step != np.diff(column))
    return np.diff(np.flatnonzero(starts), append=len(row))


def positions_within(lengths: Ints) -> Ints:
    """Each token's index in its segment: lengths [2, 3] give [0, 1, 0, 1, 2]."""
    index: Ints = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return index


def jumps(previous: Ints) -> Ints:
    """The tokens whose predecessor, as `previous` gives it, is not the one beside them."""
    return np.flatnonzero(previous != np.arange(len(previous)) - 1)


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """The array on the device. Only CUDA can copy it without making the host wait."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def varying(tensor: Tensor) -> Tensor:
    """Tell torch.compile that the last size varies, before it learns that by recompiling."""
    if not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(tensor, tensor.ndim - 1)
    return tensor


def restrict(mask: Tensor, allowed: Tensor) -> Tensor:
    """A boolean or additive mask that also hides whatever `allowed` does not allow."""
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)


def preview(values: ArrayLike | Tensor) -> str:
    """The first few values, for an error message."""
    items = np.asarray(values).ravel()[:9].tolist()
    return str(items) if len(items) < 9 else f"{str(items[:8])[:-1]}, ...]"
