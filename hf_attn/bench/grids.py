"""Local windows on a pack of three grids, forward and backward, against masked SDPA on each."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from hf_attn.attention.config import AttentionConfig
from hf_attn.bench.measure import add_memory, race
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table
from hf_attn.checks.conformance import TOLERANCES
from hf_attn.checks.grids import GridPack, dense_masks, masked_sdpa
from hf_attn.checks.reference import relative_error
from hf_attn.grids import flex, tiles
from hf_attn.grids.attention import neighborhood_attention
from hf_attn.grids.info import GridInfo

WINDOW, HEADS, HEAD_DIM = 7, 8, 64
Shapes = list[tuple[int, ...]]
SHAPES: Shapes = [(64, 64), (48, 80), (32, 32)]
# Ten times the tokens in as many grids. Thirty small grids would hide a cost quadratic in one.
LARGER: Shapes = [(160, 256), (160, 240), (80, 128)]


def run(setup: Setup) -> Iterator[Table]:
    contenders = _contenders(setup)
    expected, *others = (step() for step in contenders.values())
    for name, results in zip(list(contenders)[1:], others, strict=True):
        error = max(relative_error(*pair) for pair in zip(results, expected, strict=True))
        if not error < 2 * TOLERANCES[expected[0].dtype]:  # Both sides round.
            raise SystemExit(f"{name} differs from masked SDPA by {error:.1e}")
    title = f"window {WINDOW}x{WINDOW}, {HEADS} heads of {HEAD_DIM}"
    yield race(f"grids {SHAPES}, {title}", contenders, 2 * setup.rounds)
    sizes = {f"{_tokens(x):,} tokens": partial(_prepare, x, setup) for x in (SHAPES, LARGER)}
    if setup.memory:
        yield add_memory(Table(f"hf_attn on grids, {title}"), sizes, setup.device)


def _contenders(setup: Setup) -> dict[str, Callable[[], list[Tensor]]]:
    q, k, v, _ = inputs = _inputs(SHAPES, setup)
    ones, window = [(1, 1)] * len(SHAPES), [(WINDOW,) * 2] * len(SHAPES)
    pack = GridPack(SHAPES, list(window), list(ones), list(ones), (False, False))
    info = GridInfo.from_shapes(*pack)
    # Additive and built beforehand, which is SDPA's best case.
    masks = [torch.where(x, 0.0, -torch.inf).to(q.dtype) for x in dense_masks(pack, q.device)]
    ways: dict[str, Callable[[], Tensor]] = {
        "masked SDPA, each sample": lambda: masked_sdpa(q, k, v, masks),
        "hf_attn": lambda: neighborhood_attention(q, k, v, info),
        "hf_attn, with a new GridInfo": lambda: neighborhood_attention(
            q, k, v, GridInfo.from_shapes(*pack)
        ),
    }
    if flex.supports(q, v):  # to show whether it is the right choice
        groups, config = tiles.plan(info._grids, q.device), AttentionConfig(causal=False)
        ways["hf_attn's SDPA tiles"] = lambda: tiles.attend(
            q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1), groups, config
        )[None]
    return {name: partial(_step, way, inputs) for name, way in ways.items()}


def _prepare(shapes: Shapes, setup: Setup) -> Callable[[], object]:
    q, k, v, _ = inputs = _inputs(shapes, setup)
    info = GridInfo.from_shapes(shapes, WINDOW)
    return partial(_step, partial(neighborhood_attention, q, k, v, info), inputs)


def _step(forward: Callable[[], Tensor], inputs: list[Tensor]) -> list[Tensor]:
    out = forward()
    return [out, *torch.autograd.grad(out, inputs[:3], inputs[3].transpose(1, 2))]


def _inputs(shapes: Shapes, setup: Setup) -> list[Tensor]:
    """q, k, v and the output's gradient, token-major as a linear layer leaves them."""
    size = (1, _tokens(shapes), HEADS, HEAD_DIM)
    return [
        torch.randn(size, dtype=setup.dtype, device=setup.device)
        .transpose(1, 2)
        .requires_grad_(n < 3)
        for n in range(4)
    ]


def _tokens(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
