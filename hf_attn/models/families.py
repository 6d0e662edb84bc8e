"""One declaration for each model family that `patch` knows beyond its attention.

Declaring a family says two things, and the tests check both on every entry: its layers treat each
token by itself, apart from attention and the recurrent layers declared here, and its loss is the
usual one, on the logits of a single head.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a family differs from Llama.

    Attributes:
        recurrent: It has gated delta-rule layers, as `linear_attn`.
        top_k: Its attention layers have an `indexer`, which chooses each query's keys one by one,
            or in groups of neighbours.
        logit_scale, logit_divisor, logit_softcap: The settings of its text configuration that
            multiply, divide and cap the head's output.
    """

    recurrent: bool = False
    top_k: Literal["tokens", "groups"] | None = None
    logit_scale: str | None = None
    logit_divisor: str | None = None
    logit_softcap: str | None = None


_PLAIN, _RECURRENT = Family(), Family(recurrent=True)
_CAPPED = Family(logit_softcap="final_logit_softcapping")

# By `model_type`. A composite, which has a vision tower too, is listed beside its text decoder.
FAMILIES = {
    # Llama
    "llama": _PLAIN,
    "llama4": _PLAIN,
    "llama4_text": _PLAIN,
    # Qwen
    "qwen2": _PLAIN,
    "qwen2_moe": _PLAIN,
    "qwen3": _PLAIN,
    "qwen3_moe": _PLAIN,
    "qwen3_next": _RECURRENT,
    "qwen3_5": _RECURRENT,
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe": _RECURRENT,
    "qwen3_5_moe_text": _RECURRENT,
    # Mistral
    "ministral": _PLAIN,
    "ministral3": _PLAIN,
    "mistral": _PLAIN,
    "mistral3": _PLAIN,
    "mistral4": _PLAIN,
    "mistral_large4": Family(top_k="tokens", logit_softcap="final_logit_softcapping"),
    "mistral_large4_text": Family(top_k="tokens"),
    "mixtral": _PLAIN,
    # Others
    "cohere": Family(logit_scale="logit_scale"),
    "deepseek_v32": Family(top_k="tokens"),
    "deepseek_v4": _PLAIN,  # Its compressed keys cannot be packed, so it gets the fused loss alone.
    "gemma2": _CAPPED,
    "gemma3": _PLAIN,  # It ignores its text decoder's cap.
    "gemma3_text": _CAPPED,
    "glm_moe_dsa": Family(top_k="tokens"),
    "gpt2": _PLAIN,
    "gpt_oss": _PLAIN,
    "granite": Family(logit_divisor="logits_scaling"),
    "phi3": _PLAIN,
    "smollm3": _PLAIN,
}
