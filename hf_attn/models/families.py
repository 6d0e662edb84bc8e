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
        recurrent: It has gated delta-rule layers, as `linear_attn`, and may have n-gram
            layers, as `ple`.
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
_QWEN4 = Family(recurrent=True, top_k="groups")


def _composite(name: str, family: Family) -> dict[str, Family]:
    """A model with a vision tower, and its text decoder."""
    return {name: family, f"{name}_text": family}


# By `model_type`. The layers are those of the decoder's entry, and the logits those of the model's.
FAMILIES = {
    # Llama
    "diffllama": _PLAIN,
    "llama": _PLAIN,
    **_composite("llama4", _PLAIN),
    "video_llama_3": _PLAIN,
    # Qwen
    "qwen2": _PLAIN,
    "qwen2_moe": _PLAIN,
    **_composite("qwen2_vl", _PLAIN),
    **_composite("qwen2_5_vl", _PLAIN),
    "qwen3": _PLAIN,
    "qwen3_asr": _PLAIN,
    "qwen3_moe": _PLAIN,
    "qwen3_next": _RECURRENT,
    **_composite("qwen3_vl", _PLAIN),
    **_composite("qwen3_vl_moe", _PLAIN),
    **_composite("qwen3_5", _RECURRENT),
    **_composite("qwen3_5_moe", _RECURRENT),
    **_composite("qwen4", _QWEN4),
    **_composite("qwen4_exp", _QWEN4),
    **_composite("qwen4_moe", _QWEN4),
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
    **_composite("gemma4", _CAPPED),
    **_composite("gemma4_unified", _CAPPED),
    "glm_moe_dsa": Family(top_k="tokens"),
    "gpt2": _PLAIN,
    "gpt_oss": _PLAIN,
    "granite": Family(logit_divisor="logits_scaling"),
    "phi3": _PLAIN,
    "smollm3": _PLAIN,
}

# The Llama, Qwen and Mistral types that cannot be declared, by the start of their `model_type`.
_UNDECLARED = {
    "mllama": "Llama 3.2 Vision reads images through cross-attention, whose masks go by rows",
    "qwen2_audio": "Qwen2-Audio has a loss of its own, and may stretch its text around the audio",
    "qwen2_5_omni": "Qwen-Omni always computes all its logits, and feeds its states to a talker",
}
_UNDECLARED["qwen3_omni"] = _UNDECLARED["qwen2_5_omni"]


def why_undeclared(model_type: str) -> str | None:
    """Why this type is not in `FAMILIES`, if there is more to it than that nobody has added it."""
    return next((why for start, why in _UNDECLARED.items() if model_type.startswith(start)), None)
