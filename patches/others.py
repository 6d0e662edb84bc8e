"""Families outside the main three. Their attention goes through the registered interface."""

from hf_attn.patches.family import Family

FAMILIES = {
    "cohere": Family(logit_scale="logit_scale"),
    "gemma2": Family(logit_softcap="final_logit_softcapping"),
    "gemma3_text": Family(logit_softcap="final_logit_softcapping"),
    "gpt2": Family(),
    "gpt_oss": Family(),
    "granite": Family(logit_divisor="logits_scaling"),
    "phi3": Family(),
}
