"""One attention forward for Llama, Qwen, Mistral and their mixtures of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_attn.integration.attention import NAME, attention_forward
from hf_attn.patches import projections
from hf_attn.patches.family import Settings
from hf_attn.patches.mechanism import wrapped_before


def forward(module: Any, original: Callable[..., Any], settings: Settings, /, **kwargs: Any) -> Any:
    cached = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    cos, sin = kwargs["position_embeddings"]
    ours = module.config._attn_implementation == NAME and cos.shape[-1] == module.head_dim
    if cached or not ours or wrapped_before(module, "forward"):
        return original(**kwargs)
    hidden, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
    # [B, T, heads, D] throughout. The head count is left open: tensor parallelism divides it.
    q, k, v = (
        projections.call(project, hidden).unflatten(-1, (-1, module.head_dim))
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if settings.family is not None and settings.family.qk_norm:
        q, k = module.q_norm(q), module.k_norm(k)
    half = module.head_dim // 2
    cos, sin = cos.unsqueeze(2), torch.cat([-sin[..., :half], sin[..., half:]], dim=-1).unsqueeze(2)
    out, _ = attention_forward(
        module,
        _rotated(q, cos, sin).transpose(1, 2),
        _rotated(k, cos, sin).transpose(1, 2),
        v.transpose(1, 2),
        mask,
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        **kwargs,
    )
    return projections.call(module.o_proj, out.flatten(2)), None


def _rotated(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """With the sign moved into the small table, `rotate_half` is a roll: three passes, not five."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), signed_sin)
