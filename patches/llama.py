"""Llama."""

from hf_attn.patches.family import Family

FAMILIES = {
    "llama": Family(attention="LlamaAttention", mlp="LlamaMLP"),
    "llama4_text": Family(),
}
