"""Mistral and Mixtral."""

from hf_attn.patches.family import Family

FAMILIES = {
    "mistral": Family(attention="MistralAttention", mlp="MistralMLP"),
    "ministral": Family(attention="MinistralAttention", mlp="MinistralMLP"),
    "mixtral": Family(attention="MixtralAttention"),
    "ministral3": Family(),
    "mistral4": Family(),
}
