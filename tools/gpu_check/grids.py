"""Compares `neighborhood_attention` with its float64 reference, on each path that a GPU takes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hf_attn import GridInfo, neighborhood_attention
from hf_attn.checks.conformance import TOLERANCES
from hf_attn.checks.grids import GridPack, dense_masks, masked_sdpa
from hf_attn.checks.reference import relative_error
from tools.gpu_check.small_model import half_precision

PACKS = {
    "sequences": GridPack([(300,), (45,)], [(32,), (45,)], [(3,), (1,)], [(2,), (1,)], (True,)),
    "images": GridPack(
        shapes=[(21, 35), (6, 5), (9, 4), (16, 16)],
        window=[(7, 7), (6, 5), (4, 3), (4, 5)],
        stride=[(1, 1), (1, 1), (2, 1), (4, 2)],
        dilation=[(1, 1), (1, 1), (1, 1), (3, 2)],
        causal=(False, False),
    ),
    "clips": GridPack(
        shapes=[(5, 9, 12), (3, 6, 6)],
        window=[(2, 3, 6), (3, 6, 6)],
        stride=[(1, 1, 2), (1, 1, 1)],
        dilation=[(2, 1, 1), (1, 1, 1)],
        causal=(True, False, False),
    ),
}


def grids_match_the_reference(device: torch.device) -> None:
    """On a GPU, heads of 64 take flex attention, which compiles, and heads of 8 take SDPA tiles."""
    half = half_precision(device)
    cases = [
        ("sequences", torch.float16, 64, False),
        ("images", half, 64, False),
        ("images", half, 64, True),
        ("clips", torch.float32, 64, False),
        ("images", half, 8, False),
        ("clips", torch.float32, 8, False),
    ]
    for name, dtype, dim, compiled in cases:
        attend: Callable[..., Tensor] = neighborhood_attention
        if compiled:
            attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
        error = worst_error(PACKS[name], attend, device, dtype, dim)
        case = f"{name}, {dtype}, heads of {dim}{', compiled' * compiled}"
        print(f"{case}: off by {error:.1e}", flush=True)
        if not error < TOLERANCES[dtype]:
            raise AssertionError(f"neighborhood_attention is wrong on {case}")


def worst_error(
    pack: GridPack,
    attend: Callable[..., Tensor],
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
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
