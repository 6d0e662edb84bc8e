"""The model types that the sweep covers, and a tiny saved model of each."""

import re
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as COMPOSITE,
)

from hf_attn.checks.tiny import random_model, shrink
from hf_attn.models.families import FAMILIES
from hf_attn.models.parts import auto_class

# A composite that `AutoModelForCausalLM` loads without its vision tower is also swept with it.
WITH_VISION = "+vision"
COMPOSITE_FAMILIES = re.compile(r"llama|qwen|mistral|gemma|^llava$")
# Each type is also swept with the settings changed that do nothing by default, or too little.
VARIED = "+varied"
FACTORS = re.compile(r".*(_multipliers?|logits_scaling|_scale|_scaling_factor)")
CAPS = re.compile(r".*(softcapping|soft_cap|clip_qkv)")
LOSS_WEIGHTS = re.compile(r".*(aux_loss_coef|z_loss_coefficient)")
THRESHOLDS = ("floor_scale", "log_scaling_n_floor")  # positions from which queries are scaled
SWITCHES = """
    attention_bias attention_k_eq_v lm_head_bias mlp_bias conv_bias mamba_proj_bias
    mup_enabled new_decoder_architecture norm_topk_prob qk_layernorm scale_attn_by_inverse_layer_idx
    scale_embedding use_bias use_double_wide_mlp use_parallel_residual use_qk_norm use_qkv_bias
    """.split()
MOST_PARAMETERS = 60_000_000  # More means that shrinking missed a size.


def all_names() -> list[str]:
    composites = [name for name in COMPOSITE if COMPOSITE_FAMILIES.search(name) or name in FAMILIES]
    both_ways = [name for name in composites if CAUSAL.get(name) not in (None, COMPOSITE[name])]
    names = {*CAUSAL, *composites, *(name + WITH_VISION for name in both_ways)}
    return sorted(name + variant for name in names for variant in ("", VARIED))


def model_type(name: str) -> str:
    return name.partition("+")[0]


def save_tiny_model(name: str, folder: str) -> type[PreTrainedModel]:
    """Saves a model with random weights, and returns its class."""
    config = shrink(AutoConfig.for_model(model_type(name)))
    config = varied(config) if VARIED in name else config
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    auto = AutoModelForImageTextToText if WITH_VISION in name else auto_class(config)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size:,} parameters after shrinking")
    model = random_model(config, "eager", auto)
    model.save_pretrained(folder)
    return type(model)


def varied(config: PreTrainedConfig) -> PreTrainedConfig:
    """The configuration with scales, caps, windows and switches that show in a tiny model."""
    settings = config.to_dict()
    text = settings.get("text_config") or settings
    text.update({name: _varied_value(name, value) for name, value in text.items()})
    rope = text.get("rope_parameters") or {}
    if rope.get("llama_4_scaling_beta"):
        rope["original_max_position_embeddings"] = 4
    if "sliding_window" in text and not text["sliding_window"]:
        text["sliding_window"] = 4
    if "use_sliding_window" in text:
        text.update(use_sliding_window=True, max_window_layers=1)
        if set(text.get("layer_types") or ()) == {"full_attention"}:
            text["layer_types"][0] = "sliding_attention"
    return type(config).from_dict(settings)


def _varied_value(name: str, value: Any) -> Any:
    if name in SWITCHES and value is False:
        return True
    if name in THRESHOLDS:
        return 4
    if CAPS.fullmatch(name):
        return 2.0
    if LOSS_WEIGHTS.fullmatch(name):
        return 0.5
    if FACTORS.fullmatch(name) and isinstance(value, list):
        return [_varied_value(name, each) for each in value]
    is_neutral = value is None or (value == 1 and not isinstance(value, bool))
    return 0.7 if FACTORS.fullmatch(name) and is_neutral else value
