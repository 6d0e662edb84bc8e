"""Shrinking a model's configuration, so that it keeps its structure and runs in milliseconds."""

from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

VOCABULARY = 128
# Whatever a configuration has of these is replaced. Windows and chunks are short enough to matter.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    24: "index_n_heads indexer_n_heads",  # with few, top-k scores tie at 0, and ties are broken arbitrarily
    64: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim lru_width",
    32: "intermediate_size intermediate_size_mlp moe_intermediate_size ffn_dim decoder_ffn_dim "
    "encoder_ffn_dim n_inner shared_expert_intermediate_size shared_intermediate_size dff "
    "ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size mlp_intermediate_size "
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size",
    16: "head_dim v_head_dim qk_head_dim global_head_dim swa_head_dim kv_lora_rank q_lora_rank "
    "o_lora_rank indexer_head_dim index_head_dim linear_key_head_dim linear_value_head_dim kv_channels "
    "hidden_size_per_layer_input query_pre_attn_scalar mamba_d_state ssm_state_size "
    "mamba_chunk_size mamba_d_head mamba_head_dim linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk indexer_budget mamba_n_heads mamba_num_heads",
    6: "attention_chunk_size",
    4: "num_attention_heads n_head num_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window "
    "linear_num_value_heads linear_num_heads swa_num_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "linear_num_key_heads num_global_key_value_heads swa_num_key_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups",
}
# Some default configurations leave these open, though their models need them.
UNSET = dict.fromkeys(
    (
        "head_dim",
        "num_key_value_heads",
        "num_experts_per_tok",
        "n_routed_experts",
        "n_shared_experts",
        "indexer_n_heads",
        "indexer_kv_heads",
        "indexer_head_dim",
        "indexer_budget",
        "indexer_compress_ratio",
    ),
    1,
)
# Hybrids get an attention layer among their first two.
SECOND_LAYER_ATTENDS = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "attn_layer_indices": [1],
    "block_types": ["recurrent", "attention"],
}
DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "decoder_layers", "encoder_layers", "depth")


def shrink(config: PreTrainedConfig, **overrides: Any) -> PreTrainedConfig:
    """A small configuration of the same architecture, with each kind of layer that it has."""
    settings = _shrunk(config)
    settings.update(overrides)
    return type(config)(**settings)


def _shrunk(config: PreTrainedConfig) -> dict[str, Any]:
    settings = config.to_dict()
    for name in ("model_type", "quantization_config", "dtype", "transformers_version"):
        settings.pop(name, None)
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            settings[name] = {**_shrunk(inner), "model_type": inner.model_type}
    heads = settings.get("num_attention_heads")
    ungrouped = heads is not None and settings.get("num_key_value_heads") == heads
    for name, value in UNSET.items():
        if name in settings and settings[name] is None:
            settings[name] = value
    _resized(settings)
    if ungrouped:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if settings.get("qk_rope_head_dim") and "head_dim" in settings:
        rotary_only = config.head_dim == config.qk_rope_head_dim
        settings["head_dim"] = 8 if rotary_only else 16
    for name, value in settings.items():
        if name.endswith("token_id") and value is not None:
            settings[name] = 0
        elif "drop" in name and isinstance(value, float):
            settings[name] = 0.0
        elif name in ("initializer_range", "init_std"):
            settings[name] = 0.2  # with the usual 0.02, errors vanish in rounding
    settings.update(
        {name: value for name, value in SECOND_LAYER_ATTENDS.items() if name in settings}
    )
    if (rope := settings.get("rope_parameters")) and "mrope_section" in rope:
        pairs = (
            int(settings["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
            if "head_dim" in settings
            else 8
        )
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    _keep_few_layers(settings)
    return settings


def _resized(settings: dict[str, Any]) -> dict[str, Any]:
    for size, names in SIZES.items():
        for name in names.split():
            if isinstance(settings.get(name), int) and settings[name] > 0:
                settings[name] = size
    return settings


def _keep_few_layers(settings: dict[str, Any]) -> None:
    depth = next((settings[name] for name in DEPTHS if isinstance(settings.get(name), int)), 0)
    by_layer = {
        name: values
        for name, values in settings.items()
        if isinstance(values, list) and len(values) == depth and name != "architectures"
    }
    kinds = {name: values for name, values in by_layer.items() if "type" in name or "rope" in name}
    first_of_kind: dict[str, int] = {}
    for layer in range(depth):
        first_of_kind.setdefault(str([values[layer] for values in kinds.values()]), layer)
    kept = sorted({*first_of_kind.values(), *range(min(depth, 2))})
    settings.update({name: [values[layer] for layer in kept] for name, values in by_layer.items()})
    settings.update({name: len(kept) for name in DEPTHS if isinstance(settings.get(name), int)})
    if per_layer := settings.get("per_layer_config"):
        settings["per_layer_config"] = {
            kept.index(int(layer)): _resized(dict(own))
            for layer, own in per_layer.items()
            if int(layer) in kept
        }
    for name, most in (("first_k_dense_replace", 1), ("num_kv_shared_layers", 0)):
        if isinstance(settings.get(name), int):
            settings[name] = min(settings[name], most)


def auto_class(config: PreTrainedConfig) -> Any:
    """Some text decoders, such as Mistral 4's, are listed only with the multimodal models."""
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def random_model(config: PreTrainedConfig, attention: str) -> Any:
    """An fp32 model in eval mode. The weights depend on the configuration alone."""
    config = type(config).from_dict(config.to_dict())  # a model writes its attention into it
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class(config).from_config(
            config, attn_implementation=attention, dtype=torch.float32
        )
        # Gates and convolutions that start at 0 would hide whatever flows through them.
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.is_floating_point():
                    parameter += (parameter == 0) * torch.randn_like(parameter) * 0.05
    return model.eval()
