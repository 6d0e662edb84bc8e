"""Results that are cheaper to compute again in backward than to keep.

A norm's output and an MLP's gated activation take one pass over memory to compute, and only the
projection after them would keep them. Both functions here rest on torch's checkpointing, which
replays autocast and the random state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

TILE_TOKENS = 4096  # enough for products to run at full speed


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, of which only the inputs are kept for backward.

    A later step that needs the result in its own backward gets it through `recomputer`.

    >>> x = torch.ones(2, requires_grad=True)
    >>> recomputer(recomputed(torch.neg, x))().tolist()
    [-1.0, -1.0]
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    result: Tensor = checkpoint(partial(_marked, function), *inputs, use_reentrant=False)
    return result


def recomputer(x: Tensor) -> Callable[[], Tensor] | None:
    """A function that gives x's value in backward, if the step that made x offers one."""
    recompute = getattr(x.grad_fn, "recompute", None)
    return None if recompute is None else partial(recompute, x.grad_fn)


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)` for x [batch, tokens, width] and a function that treats each token by itself.

    What the function computes on its way exists for one tile at a time, in backward too.

    >>> in_tiles(torch.neg, torch.ones(1, 5000, 2)).shape
    torch.Size([1, 5000, 2])
    """
    tiles = x.split(max(TILE_TOKENS // len(x), 1), dim=1)
    return torch.cat([checkpoint(function, tile, use_reentrant=False) for tile in tiles], dim=1)


def _marked(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    result: Tensor = _Mark.apply(function(*inputs))
    return result


class _Mark(torch.autograd.Function):
    """Saves its input inside a checkpoint, so reading it back runs the recomputation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.recompute, ctx.recomputed = _value, None
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        ctx.recomputed = None  # All that use the result have run by now.
        return grad


def _value(mark: Any) -> Tensor:
    if mark.recomputed is None:  # A checkpoint hands each tensor out only once.
        mark.recomputed = mark.saved_tensors[0].detach()
    value: Tensor = mark.recomputed
    return value
