"""A linear layer with its LoRA update, and SwiGLU before one, each as one autograd step.

The update is added inside a product, so it takes no pass over the output, and SwiGLU keeps two
tensors for backward where autograd would keep four. Inputs are [N, in], in the weights' dtype.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_attn.layers.products import linear

Grads = tuple[Tensor | None, ...]


class Weights(NamedTuple):
    """x @ (weight + scale * up @ down).T + bias"""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None  # LoRA's A, [rank, in]
    up: Tensor | None = None  # LoRA's B, [out, rank]
    scale: float = 1.0


def project(x: Tensor, weights: Weights) -> Tensor:
    out = _Projection.apply(x.flatten(0, -2).to(weights.weight.dtype), *weights)
    return torch.unflatten(out, 0, x.shape[:-1])


def project_swiglu(gate: Tensor, value: Tensor, weights: Weights) -> Tensor:
    """`project(silu(gate) * value)`"""
    flat = (x.flatten(0, -2).to(weights.weight.dtype) for x in (gate, value))
    return torch.unflatten(_SwiGLUProjection.apply(*flat, *weights), 0, gate.shape[:-1])


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *given: Any) -> Tensor:
        out, low = _forward(x, Weights(*given))
        ctx.scale = given[-1]
        ctx.save_for_backward(x if _needs_input(ctx) else None, low, *given[:-1])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, low, *tensors = ctx.saved_tensors
        return _backward(ctx, grad, x, low, tensors)


class _SwiGLUProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, value: Tensor, *given: Any) -> Tensor:
        out, low = _forward(F.silu(gate).mul_(value), Weights(*given))
        ctx.scale = given[-1]
        ctx.save_for_backward(gate, value, low, *given[:-1])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Grads:
        gate, value, low, *tensors = ctx.saved_tensors
        active = F.silu(gate)
        x = active * value if _needs_input(ctx) else None
        inner, *others = _backward(ctx, grad, x, low, tensors)
        if inner is None:
            return None, None, *others
        active.mul_(inner)
        torch.ops.aten.silu_backward.grad_input(inner.mul_(value), gate, grad_input=inner)
        return inner, active, *others


def _forward(x: Tensor, weights: Weights) -> tuple[Tensor, Tensor | None]:
    out = linear(x, weights.weight, weights.bias)
    if weights.down is None or weights.up is None:
        return out, None
    low = linear(x, weights.down).mul_(weights.scale)
    return out.addmm_(low, weights.up.T), low


def _needs_input(ctx: Any) -> bool:
    weight, _, down, _, _ = ctx.needs_input_grad[-5:]
    return bool(weight or down)


def _backward(ctx: Any, grad: Tensor, x: Any, low: Any, tensors: list[Any]) -> Grads:
    """The gradients of x and of each of `Weights`."""
    (weight, _, down, up), grad = tensors, grad.contiguous()
    *inputs, for_weight, for_bias, for_down, for_up, _ = ctx.needs_input_grad
    with torch.autocast(grad.device.type, enabled=False):
        of_x = linear(grad, weight.T) if any(inputs) else None
        of_low: Any = None if up is None else linear(grad, up.T).mul_(ctx.scale)
        return (
            of_x if of_x is None or of_low is None else of_x.addmm_(of_low, down),
            linear(grad.T, x.T) if for_weight else None,
            grad.sum(dim=0) if for_bias else None,
            linear(of_low.T, x.T) if for_down else None,
            linear(low.T, grad.T).T if for_up else None,
            None,
        )
