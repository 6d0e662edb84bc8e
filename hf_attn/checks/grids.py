"""`neighborhood_attention` against SDPA under a mask, in float64, a sample at a time.

The mask is written out token by token, and shares no code with `hf_attn.grids`.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.checks.conformance import TOLERANCES
from hf_attn.checks.reference import relative_error
from hf_attn.grids.attention import neighborhood_attention
from hf_attn.grids.info import GridInfo

Numbers = tuple[int, ...]


class Pack(NamedTuple):
    """`GridInfo.from_shapes`' arguments, with nothing left to a default."""

    shapes: list[Numbers]
    window: list[Numbers]
    stride: list[Numbers]
    dilation: list[Numbers]
    causal: tuple[bool, ...]


PACKS = {
    "sequences": Pack([(300,), (45,)], [(32,), (45,)], [(3,), (1,)], [(2,), (1,)], (True,)),
    "images": Pack(
        shapes=[(21, 35), (6, 5), (9, 4), (16, 16)],
        window=[(7, 7), (6, 5), (4, 3), (4, 5)],
        stride=[(1, 1), (1, 1), (2, 1), (4, 2)],
        dilation=[(1, 1), (1, 1), (1, 1), (3, 2)],
        causal=(False, False),
    ),
    "clips": Pack(
        shapes=[(5, 9, 12), (3, 6, 6)],
        window=[(2, 3, 6), (3, 6, 6)],
        stride=[(1, 1, 2), (1, 1, 1)],
        dilation=[(2, 1, 1), (1, 1, 1)],
        causal=(True, False, False),
    ),
}


def grids_match_the_reference(device: torch.device) -> None:
    """On a GPU, heads of 64 take flex attention, which compiles, and heads of 8 take SDPA tiles."""
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    half = torch.float16 if old_gpu else torch.bfloat16
    cases = [
        ("sequences", torch.float16, 64, False),
        ("images", half, 64, False),
        ("images", half, 64, True),
        ("clips", torch.float32, 64, False),
        ("images", half, 8, False),
        ("clips", torch.float32, 8, False),
    ]
    for name, dtype, dim, compiled in cases:
        attend: Any = neighborhood_attention
        if compiled:
            attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
        error = worst_error(PACKS[name], attend, device, dtype, dim)
        case = f"{name}, {dtype}, heads of {dim}{', compiled' * compiled}"
        print(f"{case}: off by {error:.1e}", flush=True)
        if not error < TOLERANCES[dtype]:
            raise AssertionError(f"neighborhood_attention is wrong on {case}")


def worst_error(
    pack: Pack, attend: Any, device: torch.device, dtype: torch.dtype, dim: int
) -> float:
    """The largest relative error of the output and the three gradients, with grouped heads."""
    generator, tokens = torch.Generator().manual_seed(0), sum(map(math.prod, pack.shapes))
    grad, *inputs = (
        torch.randn(1, heads, tokens, dim, generator=generator).to(device, dtype).requires_grad_()
        for heads in (4, 4, 2, 2)
    )
    q, k, v = (x.double() for x in inputs)
    expected = masked_sdpa(q, k, v, dense_masks(pack, device))
    ours, theirs = (
        (out, *torch.autograd.grad(out, inputs, grad.detach().transpose(1, 2).to(out.dtype)))
        for out in (attend(*inputs, GridInfo.from_shapes(*pack)), expected)
    )
    return max(relative_error(*pair) for pair in zip(ours, theirs, strict=True))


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


def dense_masks(pack: Pack, device: torch.device) -> list[Tensor]:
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
