"""SwiGLU as one autograd step that keeps only its inputs, and reuses its buffers in backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.attention.first_order import first_order_only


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
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.recompute, ctx.recomputed = _result, None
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


def _result(ctx: Any) -> Tensor:
    if ctx.recomputed is None:  # A checkpoint hands each saved tensor out only once.
        gate, up = ctx.saved_tensors
        active = F.silu(gate)
        ctx.recomputed = gate, up, active, active * up
    result: Tensor = ctx.recomputed[-1]
    return result
