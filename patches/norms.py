"""The rewritten forward of an RMSNorm, which keeps only its input and is fused where known."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_attn.layers.norm import rms_norm
from hf_attn.layers.products import has_hooks
from hf_attn.layers.recompute import in_tiles, recomputed
from hf_attn.patches.long_samples import needs_tiles
from hf_attn.patches.projections import sole_input
from hf_attn.patches.stock import forward_of, is_like

Norm = Callable[[Tensor], Tensor]


def is_norm(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__ and forward_of(module) is not None


def forward(norm: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Someone else's kernel still computes the norm, and runs once more in backward."""
    x = None if torch.compiler.is_compiling() else sole_input(args, kwargs)
    method = None if x is None else forward_of(norm, x.device)
    if x is None or method is None or type(getattr(norm, "weight", None)) is not nn.Parameter:
        return original(*args, **kwargs)
    compute = _fused(norm, method) or partial(method, norm)
    if has_hooks(norm):  # They may be FSDP's, which take the weight away until the norm's backward.
        return compute(x)
    return recomputed(partial(in_tiles, compute) if needs_tiles(norm, x) else compute, x)


def _fused(norm: Any, method: Callable[..., Any]) -> Norm | None:
    if norm.weight.ndim != 1:
        return None
    if is_like(method, "llama.LlamaRMSNorm.forward"):
        return partial(rms_norm, weight=norm.weight, eps=norm.variance_epsilon)
    if is_like(method, "gemma.GemmaRMSNorm.forward") and is_like(
        getattr(norm._norm, "__func__", None), "gemma.GemmaRMSNorm._norm"
    ):
        return partial(_zero_centered, weight=norm.weight, eps=norm.eps)
    return None


def _zero_centered(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's and Qwen3.5's form. Half precision would round a small weight away in the sum."""
    return rms_norm(x, weight.float() + 1, eps).to(x.dtype)
