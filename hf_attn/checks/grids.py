"""The reference for `neighborhood_attention`: SDPA under a dense mask, a sample at a time.

The mask is written out token by token, and shares no code with `hf_attn.grids`.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Numbers = tuple[int, ...]


class GridPack(NamedTuple):
    """`GridInfo.from_shapes`' arguments, with nothing left to a default."""

    shapes: list[Numbers]
    window: list[Numbers]
    stride: list[Numbers]
    dilation: list[Numbers]
    causal: tuple[bool, ...]


def masked_sdpa(
    q: Tensor, k: Tensor, v: Tensor, masks: Sequence[Tensor], scale: float | None = None
) -> Tensor:
    """One call for each sample of a pack, in `neighborhood_attention`'s layouts."""
    samples = (x.split([len(mask) for mask in masks], dim=2) for x in (q, k, v))
    grouped = q.shape[1] > k.shape[1]
    outputs = [
        F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=grouped)
        for queries, keys, values, mask in zip(*samples, masks, strict=True)
    ]
    return torch.cat(outputs, dim=2).transpose(1, 2)


def dense_masks(pack: GridPack, device: torch.device) -> list[Tensor]:
    """For each sample, [tokens, tokens]: whether a query sees a key."""
    return [
        reduce(torch.kron, map(_axis_mask, *sample, pack.causal)).to(device)
        for sample in zip(*pack[:4], strict=True)
    ]


def _axis_mask(length: int, window: int, stride: int, dilation: int, causal: bool) -> Tensor:
    mask = torch.zeros(length, length, dtype=torch.bool)
    for offset in range(dilation):
        line = list(range(offset, length, dilation))
        for start in range(0, len(line), stride):
            sharing = line[start : start + stride]
            if causal:
                keys = line[: start + len(sharing)][-window:]
            else:
                middle = start + min(stride // 2, len(sharing) - 1)
                keys = line[max(0, middle - window // 2) :][:window]
                keys = keys if len(keys) == window else line[-window:]
            for query in sharing:
                mask[query, keys] = True
    return mask.tril() if causal else mask
