"""Rotary position embedding, as one autograd step that builds no rotated copy of its input."""

from typing import Any

import torch
from torch import Tensor

from hf_attn.attention.first_order import first_order_only


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + rotate_half(x) * sin`, in x's dtype. The tables get no gradient.

    >>> rotate(torch.tensor([1.0, 2.0]), cos=torch.zeros(2), sin=torch.ones(2))
    tensor([-2.,  1.])
    """
    result: Tensor = _Rotate.apply(x, cos, sin)
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, dim=-1)
        return _turned(x, cos, first, second, sign=1)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, dim=-1)
        return _turned(grad, cos, second, first, sign=-1), None, None


def _turned(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int) -> Tensor:
    out = torch.mul(x, cos, out=x.new_empty(x.shape))
    (first, second), (first_out, second_out) = x.chunk(2, dim=-1), out.chunk(2, dim=-1)
    first_out.addcmul_(second, first_sin, value=-sign)
    second_out.addcmul_(first, second_sin, value=sign)
    return out
