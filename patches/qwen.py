"""Qwen."""

from hf_attn.patches.family import Family

FAMILIES = {
    "qwen2": Family(attention="Qwen2Attention", mlp="Qwen2MLP"),
    "qwen2_moe": Family(attention="Qwen2MoeAttention"),
    "qwen3": Family(attention="Qwen3Attention", mlp="Qwen3MLP", qk_norm=True),
    "qwen3_moe": Family(attention="Qwen3MoeAttention", qk_norm=True),
    "qwen3_next": Family(recurrent=True),
    "qwen3_5_text": Family(recurrent=True),
    "qwen3_5_moe_text": Family(recurrent=True),
}
