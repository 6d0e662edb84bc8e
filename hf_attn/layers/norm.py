"""RMSNorm through torch's fused kernels."""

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
