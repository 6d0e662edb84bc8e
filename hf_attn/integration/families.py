"""What is known about model families. `python -m hf_attn.checks.sweep` keeps this honest."""

import math
import re
import sys
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel, masking_utils

ATTENTION_LAYERS = (
    "attention",
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "indexed_attention",
    "deepseek_sparse_attention",
)
NO_ATTENTION = {"linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"}
# These ignore position_ids, or do not count them from 0.
OWN_POSITIONS = re.compile(
    r"m?bart|plbart|bigbird_pegasus|blenderbot.*|marian|pegasus|.*roberta.*|camembert|data2vec-text|xmod"
)
# The attention module computes with the mask itself, so it must be a real tensor.
READS_MASK = ("doge",)
SPARSE = ("index_topk", "indexer_budget")  # settings of the top-k indexers, which do so too


def reads_its_mask(config: Any) -> bool:
    return config.model_type in READS_MASK or any(hasattr(config, name) for name in SPARSE)


def minds_left_padding(config: Any) -> bool:
    name = getattr(config, "model_type", "")
    if name == "deepseek_v4":  # Before this function came, it compressed the padding too.
        return not hasattr(masking_utils, "create_compression_mask")
    return bool(OWN_POSITIONS.fullmatch(name)) or name in ("recurrent_gemma", "whisper")


def why_not_packed(config: Any, width: int, *, stateful: bool) -> str | None:
    """Why rows of `width` tokens with several samples in them cannot be exact, or None."""
    name = getattr(config, "model_type", "this model")
    kinds = _layer_kinds(config)
    others = sorted({kind for kind in kinds if kind not in ATTENTION_LAYERS})
    if others or stateful:
        layers = " and ".join(others) or "recurrent or convolutional"
        return (
            f"{name} has {layers} layers, which carry state from one packed sample to the next. "
            "hf_attn.patch(model) keeps them apart in Qwen3-Next and Qwen3.5. Or else:"
        )
    if getattr(config, "is_encoder_decoder", False) or getattr(
        config, "add_cross_attention", False
    ):
        return f"{name} has cross-attention, which does not know the samples of a pack."
    if OWN_POSITIONS.fullmatch(name):
        return (
            f"{name} numbers its positions in its own way, so they cannot restart with each sample."
        )
    if getattr(config, "attn_temperature_tuning", False) and width >= config.floor_scale:
        return (
            f"{name} scales queries by their place in the row from "
            f"floor_scale={config.floor_scale} tokens on, and this pack has {width}. Keep packs "
            "shorter than that. Or else:"
        )
    return None


def length_dependent_rope(config: Any) -> tuple[str, float]:
    """The kind of RoPE, and the length past which its frequencies follow the longest sample."""
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            return "longrope", rope["original_max_position_embeddings"]
        if rope.get("rope_type") == "dynamic":
            return "dynamic", config.max_position_embeddings
    return "fixed", math.inf


def only_distances_matter(config: Any) -> bool:
    """Whether a sample gives the same result wherever its positions start."""
    ropes = _ropes(config)
    scaled = any(rope.get("llama_4_scaling_beta") for rope in ropes)
    return bool(ropes) and not scaled and length_dependent_rope(config)[0] == "fixed"


def _ropes(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return by_layer_type or ([rope] if rope else [])


def refuse_if_never_called(model: nn.Module, name: str, child: nn.Module | None) -> None:
    """Stop a language model that takes the flag but would never call hf_attn, as it is built.

    It would accept a packed batch and mix the samples, with nothing of ours there to notice.
    """
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        return
    config, cls = model.config, type(model)
    if config._attn_implementation != "hf_attn" or not cls.__module__.startswith("transformers"):
        return
    if config.get_text_config() is not config:  # Its text model comes from another file.
        return
    if problem := why_never_called(model):
        raise ValueError(
            f'{cls.__name__} {problem}, so attn_implementation="hf_attn" would do nothing and '
            "packed samples would see each other. Load it without the flag, and do not pack."
        )


def why_never_called(model: PreTrainedModel) -> str | None:
    bases = type(model).__mro__[: type(model).__mro__.index(PreTrainedModel)]
    if not any(
        hasattr(sys.modules.get(base.__module__), "ALL_ATTENTION_FUNCTIONS") for base in bases
    ):
        return "does not use transformers' attention interface"
    kinds = _layer_kinds(model.config)
    return "has no attention layer" if kinds and set(kinds) <= NO_ATTENTION else None


def _layer_kinds(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or []
