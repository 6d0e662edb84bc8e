"""RMSNorm, the rotary embedding and SwiGLU, each as one autograd step of few passes over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.attention.first_order import first_order_only


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The norm over the last dimension, in the wider of x's and the weight's dtypes.

    >>> rms_norm(torch.full((4,), 2.0), torch.arange(4.0), eps=0.0)
    tensor([0., 1., 2., 3.])
    """
    dtype = torch.promote_types(x.dtype, weight.dtype)
    if x.is_cpu and dtype.itemsize >= 4:
        result: Tensor = _NormOnCpu.apply(x.to(dtype), weight.to(dtype), eps)
        return result
    # Autocast would copy x to fp32, although the kernel sums in fp32 by itself.
    with torch.autocast(x.device.type, enabled=False):
        result = F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), eps)
    return result


class _NormOnCpu(torch.autograd.Function):
    """torch has no fused RMSNorm for CPUs, but LayerNorm's backward differs only in one term."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale: Tensor = length.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        grad, scale = grad.contiguous(), scale.contiguous()
        mean, wanted = torch.zeros_like(scale), [True, ctx.needs_input_grad[1], False]
        with torch.autocast("cpu", enabled=False):
            of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
                grad, x, weight.shape, mean, scale, weight, None, wanted
            )
            # LayerNorm has subtracted the gradient's mean, as its forward subtracts the input's.
            return of_x.add_((grad @ weight)[..., None] * scale / len(weight)), of_weight, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + rotate_half(x) * sin`, in x's dtype and with no rotated copy.

    The tables get no gradient.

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


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. A later step gets the result in backward through `recomputer`.

    >>> swiglu(torch.tensor([0.0, 100.0]), torch.tensor([2.0, 2.0]))
    tensor([  0., 200.])
    """
    if gate.dtype != up.dtype or gate.shape != up.shape:
        return F.silu(gate) * up
    result: Tensor = _SwiGLU.apply(gate, up)
    return result


class _SwiGLU(torch.autograd.Function):
    """It keeps only its inputs, and reuses its buffers in backward."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.recompute, ctx.recomputed = _swiglu_again, None
        return F.silu(gate).mul_(up)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        if ctx.recomputed is None:
            gate, up = ctx.saved_tensors
            active, spare = F.silu(gate), torch.empty_like(gate)
        else:  # All that use the result have run by now, so its buffer is free.
            (gate, up, active, spare), ctx.recomputed = ctx.recomputed, None
        torch.ops.aten.silu_backward.grad_input(
            torch.mul(grad, up, out=spare), gate, grad_input=spare
        )
        return spare, active.mul_(grad)


def _swiglu_again(ctx: Any) -> Tensor:
    if ctx.recomputed is None:  # A checkpoint hands each saved tensor out only once.
        gate, up = ctx.saved_tensors
        active = F.silu(gate)
        ctx.recomputed = gate, up, active, active * up
    result: Tensor = ctx.recomputed[-1]
    return result
