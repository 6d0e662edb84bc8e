"""Mistral and Mixtral."""

from hf_attn.patches.family import Family

FAMILIES = {
    "mistral": Family(attention="MistralAttention"),
    "ministral": Family(attention="MinistralAttention"),
    "mixtral": Family(attention="MixtralAttention"),
    "ministral3": Family(),
    "mistral4": Family(),
}
