"""Gives every aten op a CUDA kernel: its CPU kernel, or a stand-in where only CUDA has one."""

import warnings
from functools import partial

import torch

from tests import stand_ins
from tests.pretend_gpu import launches
from tests.pretend_gpu.memory import CPU_KEYS

aten = torch.ops.aten
# These only describe memory, so their CPU kernels work on any device.
METADATA = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to set_"


def product_with_dtype(*tensors_and_dtype, out=None, **scales):
    """`mm`, `bmm` or `addmm` of half-precision inputs, with a result in fp32."""
    *added, left, right, dtype = tensors_and_dtype
    result = scales.get("alpha", 1) * left.float() @ right.float()
    if added and scales.get("beta", 1):  # With a beta of 0 it is not read, and may hold NaNs.
        result += scales.get("beta", 1) * added[0]
    return result.to(dtype) if out is None else out.copy_(result)


def rms_norm(x, shape, weight, eps):
    axes = tuple(range(-len(shape), 0))
    scale = (x.float().square().mean(axes, keepdim=True) + (eps or 2**-23)).rsqrt()
    return (x * scale * (1 if weight is None else weight)).to(x.dtype), scale


def rms_norm_backward(grad, x, shape, scale, weight, needed):
    axes, normed = tuple(range(-len(shape), 0)), x * scale
    inner = grad.float() * (1 if weight is None else weight)
    grad_x = scale * (inner - normed * (inner * normed).mean(axes, keepdim=True))
    grad_weight = (grad * normed).sum_to_size(shape).to(weight.dtype) if needed[1] else None
    return grad_x.to(x.dtype), grad_weight


def integer_histogram(values, *args, **kwargs):
    return torch.histc(values.float(), *args, **kwargs).to(values.dtype)


def sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One launch and linear memory, as on a GPU, wherever the CPU's fused kernel can stand in."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype)
    plain = all(x.ndim == 4 and x.numel() and x.stride(-1) == 1 for x in (q, k, v))
    fixed_mask = attn_mask is None or (attn_mask.ndim in (2, 4) and not attn_mask.requires_grad)
    if plain and fixed_mask and not dropout_p and q.shape[-1] == v.shape[-1]:
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(q, k, v, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    unfused = partial(aten._scaled_dot_product_attention_math, scale=scale, enable_gqa=enable_gqa)
    return unfused(q, k, v, attn_mask, dropout_p, is_causal)[0]


STAND_INS = {
    "_flash_attention_forward": stand_ins.aten_flash,
    "_flash_attention_backward": stand_ins.aten_flash_backward,
    "_efficient_attention_forward": stand_ins.aten_efficient,
    "_efficient_attention_backward": stand_ins.aten_efficient_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "histc": integer_histogram,
    "_grouped_mm": None,  # in one launch
    **dict.fromkeys(["convolution", "convolution_backward"]),  # which would look for cuDNN
    **{
        f"{product}.{overload}": product_with_dtype
        for product in ("mm", "bmm", "addmm")
        for overload in ("dtype", "dtype_out")
    },
}


def register():
    """The registrations last for as long as the returned library does."""
    kernels = {}
    for name in {*_ops_with_cpu_kernels(), *STAND_INS} - {"_fused_sdp_choice"}:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        if packet in METADATA.split():
            kernels[name] = partial(op.redispatch, CPU_KEYS)
        else:
            kernels[name] = launches.cuda_kernel(op, STAND_INS.get(name))
    kernels |= {
        "resize_": launches.resize,
        "copy_": launches.copy,
        "_copy_from": lambda source, target, *more: launches.copy(target, source, *more),
        "record_stream": lambda tensor, stream: None,
    }
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CUDA")
        library.impl("scaled_dot_product_attention", sdpa, "AutogradCUDA")
    return library


def _ops_with_cpu_kernels():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CPU"
        ):
            yield name.removeprefix("aten::")
