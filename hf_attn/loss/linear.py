"""Cross-entropy through a plain linear head, with the gradients found while the logits are at hand.

Each chunk of rows takes one product for its logits and one for each gradient, which is the least
possible. Under `torch.compile` the loop over the chunks is one opaque op, so that a new number of
rows is no new graph.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._triton import has_triton

from hf_attn.attention.first_order import first_order_only
from hf_attn.layers.products import compute_dtype, linear
from hf_attn.loss import softmax

IGNORE_INDEX = -100  # the label of a token that is no target


def linear_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    rows: int,
    scale: float,
    softcap: float | None,
    summed: bool,
    compiled: bool,
) -> Tensor:
    """Each row's loss in fp32, or their sum, computed `rows` rows at a time.

    `compiled` has Inductor fuse the softmax on a GPU.
    """
    hidden, training = hidden.to(compute_dtype(weight)), torch.is_grad_enabled()
    wanted = [training and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    settings = rows, scale, softcap, compiled
    losses: Tensor = _LinearLoss.apply(hidden, weight, bias, targets, wanted, summed, settings)
    return losses


class _LinearLoss(torch.autograd.Function):
    """Backward only scales the gradients that forward found.

    The exception is a trained head whose rows get different upstream gradients: its gradient is a
    sum weighted by them, so backward computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        wanted: list[bool],
        summed: bool,
        settings: tuple[int, float, float | None, bool],
    ) -> Tensor:
        ctx.wanted, ctx.settings = wanted, settings
        inputs = zip((hidden, weight, bias), wanted, strict=True)
        ctx.dtypes = [x.dtype for x, flag in inputs if x is not None and flag]
        ctx.deferred = not summed and any(wanted[1:])
        now = [False] * 3 if ctx.deferred else wanted
        losses, *grads = _run(hidden, weight, bias, targets, None, now, *settings)
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.deferred else grads))
        return losses.sum() if summed else losses

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.deferred:
            _, *found = _run(*ctx.saved_tensors, upstream, ctx.wanted, *ctx.settings)
            grads = [grad.to(dtype) for grad, dtype in zip(found, ctx.dtypes, strict=True)]
        else:
            pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
            grads = [_scaled(grad, upstream, dtype) for grad, dtype in pairs]
        return *(grads.pop(0) if flag else None for flag in ctx.wanted), None, None, None, None


def _scaled(grad: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
    # A factor without dimensions would be rounded to the gradient's dtype first.
    factor = upstream.reshape(upstream.numel(), *[1] * (grad.ndim - 1))
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


def _losses_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    upstream: Tensor | None,
    wanted: list[bool],
    rows: int,
    scale: float,
    softcap: float | None,
    compiled: bool,
) -> list[Tensor]:
    """Each row's loss, and then the wanted ones of the gradients of hidden, weight and bias.

    They are the gradients of the losses' sum, with each loss weighted by `upstream` if it is given.
    """
    losses, *grads = results = _allocate(hidden, weight, bias, targets, upstream, wanted)
    hidden_grad, weight_grad, bias_grad = (grads.pop(0) if flag else None for flag in wanted)
    dtype, ignored = hidden.dtype, (targets == IGNORE_INDEX)[:, None]
    weight, labels = weight.to(dtype), targets[:, None].masked_fill(ignored, 0)
    factors = torch.where(ignored, 0.0, scale if upstream is None else upstream[:, None] * scale)
    fused = compiled and hidden.is_cuda and has_triton()
    losses_of = softmax.compiled if fused else softmax.in_place

    def add_chunk(at: slice) -> None:
        states = hidden[at].masked_fill(ignored[at], 0)
        scores = linear(states, weight) if fused else _wide_product(states, weight)
        losses[at], grad = losses_of(scores, bias, labels[at], scale, softcap, dtype, any(wanted))
        if hidden_grad is not None:
            torch.mul(linear(grad, weight.T), factors[at], out=hidden_grad[at])
        if weight_grad is not None:
            _add_product(weight_grad, grad.T, (states * factors[at]).to(dtype), first=not at.start)
        if bias_grad is not None:
            bias_grad.add_((grad * factors[at]).sum(dim=0))

    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, max(1, len(hidden)), rows):
            add_chunk(slice(start, start + rows))
    losses.masked_fill_(ignored.squeeze(1), 0)
    return results


def _allocate(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    upstream: Tensor | None,
    wanted: list[bool],
    *settings: object,
) -> list[Tensor]:
    exact = torch.promote_types(hidden.dtype, torch.float32)
    results = [hidden.new_empty(hidden.shape[0], dtype=torch.float32)]
    if wanted[0]:
        results.append(hidden.new_empty(hidden.shape))
    if wanted[1]:
        results.append(hidden.new_empty(weight.shape, dtype=exact))
    if wanted[2]:
        results.append(hidden.new_zeros(weight.shape[0], dtype=exact))
    return results


_opaque = torch.library.custom_op("hf_attn::linear_losses", _losses_and_gradients, mutates_args=())
_opaque.register_fake(_allocate)


def _run(*arguments: Any) -> list[Tensor]:
    function = _opaque if torch.compiler.is_compiling() else _losses_and_gradients
    results: list[Tensor] = function(*arguments)
    return results


def _wide_product(states: Tensor, weight: Tensor) -> Tensor:
    """The logits, straight in fp32 where the device can, which saves a pass over them."""
    if _has_wide_products(states.device, states.dtype):
        return torch.mm(states, weight.T, out_dtype=torch.float32)
    return linear(states, weight)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """`total += left @ right`, summed in the precision of `total`, which is unset at `first`."""
    beta = 0 if first else 1
    if _has_wide_products(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)
    elif left.dtype == torch.bfloat16:
        (total.copy_ if first else total.add_)(left @ right)
    else:  # In fp16 the product of a whole chunk could overflow.
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


@cache
def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device can write a product of half-precision matrices in fp32. Few can."""
    if dtype not in (torch.float16, torch.bfloat16):
        return False
    half, total = (torch.zeros(8, 8, device=device, dtype=kind) for kind in (dtype, torch.float32))
    try:
        torch.mm(half, half, out_dtype=torch.float32)
        torch.addmm(total, half, half, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return True
