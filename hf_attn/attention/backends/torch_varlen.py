"""The CUDA varlen kernels that ship with PyTorch: flash, and memory-efficient for the rest.

Both are called as aten ops. The public `varlen_attn` wraps the same flash op, but has no dropout,
and its GQA argument differs between torch 2.11 and 2.13.
"""

from typing import Any

import torch
from torch import Tensor

from hf_attn.attention.call import HALF, Call, Kernel, flash_window, needs_gpu, repeat_heads
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.seq_info import SeqInfo

NO_MASK, CAUSAL_BOTTOM_RIGHT = 0, 2  # the memory-efficient op's custom_mask_type


def _lacks_option(call: Call) -> str | None:
    if call.softcap:
        return "has no softcap"
    if call.sinks:
        return "has no attention sinks"
    return None


def _flash_unsupported(call: Call) -> str | None:
    if reason := needs_gpu(call, (8, 0)) or _lacks_option(call):
        return reason
    if not torch.backends.cuda.is_flash_attention_available():
        return "is not part of this build of torch"
    if call.dtype not in HALF:
        return f"needs fp16 or bf16, got {call.dtype}"
    if call.head_dim != call.v_head_dim:
        return f"needs equal head sizes for K and V, got {call.head_dim} and {call.v_head_dim}"
    if call.head_dim > 256 or call.head_dim % 8:
        return f"needs a head size that is a multiple of 8, up to 256, got {call.head_dim}"
    if call.backward and call.head_dim > 192 and call.capability not in ((8, 0), (9, 0)):
        return f"trains head sizes above 192 only on A100 and H100, got {call.head_dim}"
    if call.window and call.surplus_queries:
        return "cannot place a window when there are more queries than keys"
    return None


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    bounds: tuple[Any, ...] = (None, None, q.shape[1], k.shape[1])
    if seq_info is not None:
        q, k, v, bounds = q.squeeze(0), k.squeeze(0), v.squeeze(0), seq_info._kernel_arguments()
    left, right = flash_window(config) or (None, None)
    out: Tensor = torch.ops.aten._flash_attention_forward(
        *(q, k, v, *bounds, config.dropout, config.causal, False),
        scale=config.scale,
        window_size_left=left,
        window_size_right=right,
    )[0]
    return out if seq_info is None else out.unsqueeze(0)


def _efficient_unsupported(call: Call) -> str | None:
    oldest = (8, 0) if call.dtype == torch.bfloat16 else (5, 0)
    if reason := needs_gpu(call, oldest) or _lacks_option(call):
        return reason
    if call.dtype not in (*HALF, torch.float32):
        return f"needs fp32, fp16 or bf16, got {call.dtype}"
    step = 16 // call.dtype.itemsize
    if call.head_dim % step or call.v_head_dim % step:
        return (
            f"needs head sizes that are multiples of {step}, got {call.head_dim}, {call.v_head_dim}"
        )
    if call.dropout and call.packed:
        return "is not known to replay dropout in the backward pass of a pack"
    if call.window and not call.causal:
        return "has no bidirectional window"
    if call.window and call.backward and not call.square:
        return "cannot train a window when query and key lengths differ"
    return None


class _Efficient(torch.autograd.Function):
    """The op's own autograd formula forgets the window, and so gives wrong gradients."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[Any, ...], config: AttentionConfig
    ) -> Any:
        ctx.mask_type = CAUSAL_BOTTOM_RIGHT if config.causal else NO_MASK
        ctx.bounds, ctx.dropout = bounds, config.dropout
        ctx.options = {"scale": config.scale, "window_size": config.sliding_window}
        out, lse, seed, offset, _, _ = torch.ops.aten._efficient_attention_forward(
            *(q, k, v, None, *bounds, ctx.dropout, ctx.mask_type, any(ctx.needs_input_grad)),
            **ctx.options,
        )
        ctx.save_for_backward(q, k, v, out, lse, seed, offset)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, seed, offset = ctx.saved_tensors
        grads = torch.ops.aten._efficient_attention_backward(
            *(grad.contiguous(), q, k, v, None, out, *ctx.bounds, lse),
            *(ctx.dropout, seed, offset, ctx.mask_type, False),
            **ctx.options,
        )
        return *grads[:3], None, None


def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    rows = (None, None, q.shape[1], k.shape[1])
    bounds = rows if seq_info is None else seq_info._kernel_arguments()
    k, v = repeat_heads(k, q.shape[2]), repeat_heads(v, q.shape[2])
    out: Tensor = _Efficient.apply(q, k, v, bounds, config)
    return out


KERNELS = (
    Kernel(name="torch flash", unsupported=_flash_unsupported, attend=_flash, traceable=True),
    Kernel(name="torch memory-efficient", unsupported=_efficient_unsupported, attend=_efficient),
)
