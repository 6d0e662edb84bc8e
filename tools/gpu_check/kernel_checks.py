"""Checks of the attention kernels by themselves, on packs and on grids."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from hf_attn import (
    AttentionConfig,
    AttentionContext,
    GridInfo,
    SeqInfo,
    neighborhood_attention,
    run_attention,
)
from hf_attn.attention.selection import BACKENDS
from hf_attn.checks.conformance import (
    TOLERANCES,
    GridPack,
    dense_masks,
    masked_sdpa,
    only_kernel,
    relative_error,
)
from hf_attn.cli import doctor
from tools.gpu_check.small_model import half_precision

GRID_PACKS = {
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


def kernels_match_the_reference(device: torch.device) -> None:
    """Its output also names the GPU and the libraries' versions."""
    if doctor.main([]):
        raise AssertionError("a kernel is wrong: see the table above")


def dropout_is_replayed_in_backward(device: torch.device) -> None:
    """One-hot values show the weights that forward kept. The values' gradient must use the same."""
    context = AttentionContext(seq_info=SeqInfo.from_lengths([24, 40]).to(device))
    q = torch.zeros(1, 1, 64, 64, device=device, dtype=torch.float16)
    for backend, kernels in list(BACKENDS.items()):
        config = AttentionConfig(backend=backend, causal=False, dropout=0.25)
        for kernel, boundaries in product(kernels, (context, None)):
            v = torch.eye(64).to(q)[None, None].requires_grad_()
            with only_kernel(backend, kernel):
                try:
                    weights = run_attention(q, q, v, config=config, context=boundaries)[0, :, 0]
                except ValueError:  # It declines.
                    continue
            (grad,) = torch.autograd.grad(weights, v, upstream := torch.randn_like(weights))
            kept = weights[:24, :24].count_nonzero().item() / 24**2
            error = relative_error(grad[0, 0], weights.float().T @ upstream.float())
            print(f"{backend}, {kernel.name}: kept {kept:.2f}, gradient off by {error:.1e}")
            if not (0.65 < kept < 0.85 and error < TOLERANCES[torch.float16]):
                raise AssertionError(f"dropout is wrong in {kernel.name}")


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
        error = worst_grid_error(GRID_PACKS[name], attend, device, dtype, dim)
        case = f"{name}, {dtype}, heads of {dim}{', compiled' * compiled}"
        print(f"{case}: off by {error:.1e}", flush=True)
        if not error < TOLERANCES[dtype]:
            raise AssertionError(f"neighborhood_attention is wrong on {case}")


def worst_grid_error(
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
