"""The rewritten forward of the attention layer that Llama, Qwen, Mistral and others share.

It computes the three projections in one step and fuses the rotation. Where it steps aside, the
stock forward still reaches the rewritten projections and norms, and keeps no more for backward.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from hf_attn.integration.forward_context import NAME
from hf_attn.layers.rotary import rotate
from hf_attn.patches.projections import call_all, is_plain
from hf_attn.patches.stock import forward_of, is_like, origin, undecorated

# These differ only in whether they pass on a window, which our attention reads from the mask.
PLAIN = (
    "llama.LlamaAttention.forward",
    "qwen2.Qwen2Attention.forward",
    "mistral.MistralAttention.forward",
)
WITH_HEAD_NORMS = "qwen3.Qwen3Attention.forward"


def is_attention(module: nn.Module) -> bool:
    method = forward_of(module) if hasattr(module, "q_proj") else None
    return any(is_like(method, reference) for reference in (*PLAIN, WITH_HEAD_NORMS))


def forward(module: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _to_compile(module, original)(*args, **kwargs)
    if args or (method := _known_method(module, kwargs)) is None:
        return original(*args, **kwargs)
    hidden, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
    cos, sin = (table.unsqueeze(2) for table in kwargs.pop("position_embeddings"))
    # [B, T, heads, D] throughout. The head count is left open: tensor parallelism divides it.
    q, k, v = (
        x.unflatten(-1, (-1, module.head_dim))
        for x in call_all([module.q_proj, module.k_proj, module.v_proj], hidden)
    )
    if is_like(method, WITH_HEAD_NORMS):
        q, k = module.q_norm(q), module.k_norm(k)
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    out, weights = method.__globals__["ALL_ATTENTION_FUNCTIONS"][NAME](
        module,
        *(x.transpose(1, 2) for x in (q, k, v)),
        mask,
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        **kwargs,
    )
    return call_all([module.o_proj], out.flatten(2))[0], weights


def _to_compile(module: nn.Module, original: Callable[..., Any]) -> Callable[..., Any]:
    """The stock forward, without the kernels package's wrapper while that has no kernel to offer.

    The wrapper sets a global variable, which breaks the graph of a checkpointed layer.
    """
    method = forward_of(module)
    if method is None or not origin(method).startswith("kernels.") or _has_hub_kernel(module):
        return original
    return partial(method.__wrapped__, module)  # type: ignore[attr-defined]


def _has_hub_kernel(module: nn.Module) -> bool:
    return any("forward" in vars(each) for each in getattr(module, "_kernel_funcs", {}).values())


def _known_method(module: Any, kwargs: dict[str, Any]) -> Any:
    """The stock forward that this call would run, if the rewritten one computes the same."""
    hidden, tables = kwargs.get("hidden_states"), kwargs.get("position_embeddings")
    cached = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    if cached or tables is None or not is_plain(hidden):
        return None
    plain_tables = all(
        table.shape[-1] == module.head_dim
        and table.device == hidden.device
        and not table.requires_grad
        for table in tables
    )
    method = forward_of(module, hidden.device)
    if not plain_tables or method is None or module.config._attn_implementation != NAME:
        return None
    method = undecorated(method)
    return method if is_attention(module) and _rotates_as_stock(module, method) else None


def _rotates_as_stock(module: nn.Module, method: Callable[..., Any]) -> bool:
    function = method.__globals__["apply_rotary_pos_emb"]
    if isinstance(function, nn.Module):  # So the kernels package wraps what it may replace.
        if "forward" in vars(function) or _has_hub_kernel(module):
            return False
        function = _wrapped_by(type(function).forward)
    return is_like(function, "llama.apply_rotary_pos_emb") and is_like(
        function.__globals__.get("rotate_half"), "llama.rotate_half"
    )


@cache
def _wrapped_by(wrapper: Callable[..., Any]) -> object:
    return inspect.getclosurevars(wrapper).nonlocals.get("func")
