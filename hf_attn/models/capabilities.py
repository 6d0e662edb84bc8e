"""`Capabilities`: what hf_attn can do with a model and stay exact, and why it cannot do the rest.

`make sweep` holds these rules to every model type in transformers.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.loss import loss_utils

from hf_attn.models.families import FAMILIES, Family, family_of
from hf_attn.models.parts import is_peft_model, is_stock, layer_kinds, model_parts

ATTENTION_LAYERS = (
    "attention",
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "indexed_attention",
    "deepseek_sparse_attention",
)
# Before transformers had this function, Qwen4's layers did not pass their keywords on, and
# DeepSeek-V4 compressed the padding too.
PACKS_COMPRESSED_KEYS = hasattr(masking_utils, "create_compression_mask")
STATE_BIASES = ("mamba_proj_bias", "use_bias", "conv_bias", "add_bias_linear")
TOP_K_SETTINGS = ("index_topk", "indexer_budget")
ROW_WISE_HEADS = (
    "ForSequenceClassification",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
    "ForRewardModel",
    "DoubleHeadsModel",
)
# By `peft_type`. `why_row_wise` adds prompt learning and activated LoRA.
ROW_WISE_ADAPTERS = {
    "POLY": "Poly chooses its skills once a row",
    "SHADOW": "ShadowPEFT runs a network of its own on each row",
    "XLORA": "X-LoRA weighs its adapters by each token's place in the batch",
}
NEFTUNE = "NEFTune scales a token's noise by the length of its sample"


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a model gets. Each `why_not_*` is None where it can, and otherwise the reason.

    Attributes:
        family: Its text decoder's entry, if the patch may repack its batches: that takes a listed
            type, which runs transformers' own code.
        checked: Whether the sweep has cleared this model type.
        why_not_pack: Put several samples in one row.
        why_not_unpad: Turn a padded batch into such a row.
        why_not_share: Compute a prefix once for several samples.
        why_not_chunk: Compute parts of one sample in different forward passes.
        why_not_slice: Compute them on several ranks.
        why_not_fuse_loss: Compute the loss without holding all the logits.
        may_pack_by_cu_seq_lens: Only its indexer forbids packs, which may honour those lengths.
        max_row_tokens: The longest pack in which a sample's place does not matter.
        rope, rope_limit: The kind of RoPE, if any, and the length from which a long sample changes
            the frequencies of its whole batch.
        relative_positions: A sample gives the same result wherever its positions start.
        max_left_padded_tokens: The widest row in which padding on the left changes nothing.
        minds_any_padding: Padding on either side changes its results.
    """

    model_type: str
    family: Family | None
    checked: bool
    why_not_pack: str | None
    why_not_unpad: str | None
    why_not_share: str | None
    why_not_chunk: str | None
    why_not_slice: str | None
    why_not_fuse_loss: str | None
    may_pack_by_cu_seq_lens: bool
    max_row_tokens: float
    rope: str | None
    rope_limit: float
    relative_positions: bool
    max_left_padded_tokens: float
    minds_any_padding: bool

    @property
    def max_pack_tokens(self) -> float:
        """The largest forward pass in which samples do not affect each other. 1 runs each alone."""
        return 1 if self.why_not_pack else min(self.max_row_tokens, self.rope_limit)


def capabilities(model: nn.Module) -> Capabilities:
    """What `model` gets under the patch, with its head and adapters. It may be on meta."""
    root, decoder = model_parts(model)
    found = backbone_capabilities(decoder.config, type(decoder), patched=True)
    mixing = why_mixes_tokens(root, training=True)
    by_row = mixing or next(filter(None, map(why_row_wise, model.modules())), None)
    unchecked = None
    if not found.checked:
        unchecked = f"hf_attn does not know whether the layers of {found.model_type} mix tokens"
    unknown = _why_unknown(root)
    noisy = NEFTUNE if neftune_embedding(decoder) is not None else None
    return replace(
        found,
        why_not_pack=found.why_not_pack or by_row or unchecked,
        why_not_unpad=found.why_not_unpad or mixing,
        why_not_share=found.why_not_share or by_row or unknown or noisy,
        why_not_chunk=found.why_not_chunk or by_row or unknown or noisy,
        why_not_slice=found.why_not_slice or by_row or unknown or noisy,
        why_not_fuse_loss=found.why_not_fuse_loss or why_own_loss(root),
    )


def backbone_capabilities(
    config: PreTrainedConfig, cls: type[PreTrainedModel], *, patched: bool
) -> Capabilities:
    """What a text backbone of class `cls` gets, whatever head or adapter is around it."""
    name = config.model_type
    entry = family_of(name)
    unknown = entry.attention_only
    if unknown is None and not is_stock(cls.forward):
        unknown = f"hf_attn knows only the attention of this {name}, which has a forward of its own"
    family = None if unknown else entry
    recurrent = family is not None and family.recurrent

    unpackable = None if recurrent and patched else _why_not_pack(config, cls)
    unknown_indexer = has_top_k(config) and entry.top_k is None and not unpackable
    if unknown_indexer:
        unpackable = f"{name} chooses what to attend to by itself, among all the tokens of a row"
    if not PACKS_COMPRESSED_KEYS and family is not None and family.top_k == "groups":
        unpackable = f"{name} cannot tell its indexer of packed samples: upgrade transformers"
    unshareable = unknown or _why_prefix_varies(config) or unpackable

    rope, rope_limit = _length_dependent_rope(config)
    by_position = any(each.get("llama_4_scaling_beta") for each in _ropes(config))
    by_column = getattr(config, "attn_temperature_tuning", False)
    chunking = {
        f"its {rope} RoPE follows the length of the forward pass": rope_limit < math.inf,
        "it scales queries by their place in the row": by_column,
    }
    slicing = {
        "its recurrent layers carry a state along the sample": recurrent,
        "its top-k attention chooses among all of a sample's keys": has_top_k(config),
        **chunking,
    }
    has_z_loss = bool(getattr(config, "z_loss_coefficient", 0))  # a mean over all positions
    return Capabilities(
        model_type=name,
        family=family,
        checked=name in FAMILIES,
        why_not_pack=unpackable,
        why_not_unpad=unknown or unpackable,
        why_not_share=unshareable,
        why_not_chunk=_first_that_holds(chunking) or unshareable,
        why_not_slice=_first_that_holds(slicing) or unshareable,
        why_not_fuse_loss=unknown,
        may_pack_by_cu_seq_lens=unknown_indexer,
        max_row_tokens=config.floor_scale - 1 if by_column else math.inf,
        rope=rope,
        rope_limit=rope_limit,
        relative_positions=rope == "fixed" and not (entry.absolute_rope or by_position),
        max_left_padded_tokens=_max_left_padded_tokens(config, cls),
        minds_any_padding=entry.minds_padding == "any" or has_z_loss,
    )


def _first_that_holds(reasons: dict[str, bool]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _max_left_padded_tokens(config: PreTrainedConfig, cls: type[PreTrainedModel]) -> float:
    name = config.model_type
    # A bias turns padding into an input of state-space layers and convolutions.
    biases = (*STATE_BIASES, "attention_bias") if name == "zaya" else STATE_BIASES
    biased = _layers_with_state(config, cls) and any(getattr(config, x, False) for x in biases)
    compresses_padding = name == "deepseek_v4" and not PACKS_COMPRESSED_KEYS
    if family_of(name).minds_padding or biased or compresses_padding:
        return 0
    # Inkling scales its queries by their column from this one on.
    return getattr(config, "log_scaling_n_floor", None) or math.inf


def why_row_wise(module: nn.Module) -> str | None:
    """Why this head or PEFT wrapper takes each row of a batch for one sample, or None."""
    if is_peft_model(module):
        return _why_row_wise_adapter(getattr(module, "active_peft_config", None))
    if isinstance(module, PreTrainedModel):
        for cls in type(module).__mro__:
            if cls.__name__.endswith(ROW_WISE_HEADS):
                return f"{type(module).__name__} gives one result a row, not one a sample"
    return None


def _why_row_wise_adapter(adapter: object) -> str | None:
    if getattr(adapter, "is_prompt_learning", False):
        return "prefix and prompt tuning put their virtual tokens once in front of each row"
    if getattr(adapter, "alora_invocation_tokens", None):
        return "activated LoRA switches on once a row, not once a sample"
    return ROW_WISE_ADAPTERS.get(_method_of(adapter))


def why_mixes_tokens(model: nn.Module, *, training: bool) -> str | None:
    """Why an adapter in this model lets all the tokens of a forward affect each other, or None."""
    for adapter in _adapters_of(model):
        if _method_of(adapter) == "LILY":
            return "Lily averages its router's weights over all the tokens of a forward"
        if training and _velora_start(adapter) not in (None, "random"):
            return (
                "VeLoRA compresses its inputs along their mean over a forward, unless its "
                'init_type is "random"'
            )
    return None


def depends_on_first_forward(model: nn.Module) -> bool:
    """Whether an adapter in this model keeps for good what it finds in its first batch."""
    return any(_velora_start(adapter) == "batch_average_once" for adapter in _adapters_of(model))


def _adapters_of(model: nn.Module) -> list[object]:
    """PEFT leaves its configurations on the model, also where no `PeftModel` wraps that."""
    return list(getattr(model, "peft_config", {}).values())


def _method_of(adapter: object) -> str:
    method = getattr(adapter, "peft_type", "")
    return str(getattr(method, "value", method))


def _velora_start(adapter: object) -> str | None:
    return getattr(getattr(adapter, "velora_config", None), "init_type", None)


def why_own_loss(root: PreTrainedModel) -> str | None:
    """Why this model's loss is not transformers' usual causal one, or None."""
    name = type(root).__name__
    if not isinstance(root, GenerationMixin):
        return f"{name} has no language-model head"
    if reason := _why_unknown(root) or family_of(root.config.model_type).own_loss:
        return reason
    if not (is_stock(type(root).forward) and has_stock_loss(root)):
        return f"{name} keeps its own loss, which hf_attn does not know how to fuse"
    if type(root.get_output_embeddings()) is not nn.Linear:  # An adapter may be on it.
        by_row = next(filter(None, map(_why_row_wise_adapter, _adapters_of(root))), None)
        return by_row or why_mixes_tokens(root, training=True)
    return None


def has_stock_loss(root: PreTrainedModel) -> bool:
    """Whether its `loss_function` is the causal one, with none of its parts replaced."""
    causal = loss_utils.ForCausalLMLoss
    return (
        root.loss_function is causal
        and is_stock(causal)
        and is_stock(loss_utils.fixed_cross_entropy)
    )


def neftune_embedding(backbone: nn.Module) -> nn.Module | None:
    """The embedding that a trainer has made noisy, if there is one."""
    nested = getattr(backbone, "embeddings", backbone)  # as in BERT
    for child in (*backbone.children(), *nested.children()):
        if getattr(child, "neftune_noise_alpha", None):
            return child
    return None


def has_top_k(config: PreTrainedConfig) -> bool:
    return any(hasattr(config, name) for name in TOP_K_SETTINGS)


def has_local_attention(config: PreTrainedConfig) -> bool:
    """Whether any layer has a window or chunks."""
    by_layer = config.per_layer_attributes or ()
    names = ("sliding_window", "attention_chunk_size")
    return any(name in by_layer or getattr(config, name, None) for name in names)


def reuses_keys(config: PreTrainedConfig) -> bool:
    """Whether some layers attend to the keys and values of earlier ones, as in Gemma 4."""
    if modes := getattr(config, "kv_sharing_modes", None):
        return any(mode.startswith("reuse") for mode in modes if mode)
    return bool(getattr(config, "num_kv_shared_layers", 0))


def reads_its_mask(config: PreTrainedConfig) -> bool:
    """Whether its layers compute with the attention mask, which must then be a real tensor."""
    return family_of(config.model_type).reads_mask or has_top_k(config)


def has_cross_attention(config: PreTrainedConfig) -> bool:
    settings = ("is_encoder_decoder", "add_cross_attention", "cross_attn_k")
    return any(getattr(config, name, False) for name in settings)


def _why_unknown(root: PreTrainedModel) -> str | None:
    if (name := root.config.model_type) in FAMILIES:
        return FAMILIES[name].attention_only
    return f"hf_attn does not know all of {type(root).__name__}"


def _why_prefix_varies(config: PreTrainedConfig) -> str | None:
    two_way = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if two_way or not getattr(config, "is_causal", True):
        return "its attention is bidirectional, so a prefix depends on what follows it"
    return None


def _layers_with_state(config: PreTrainedConfig, cls: type[PreTrainedModel]) -> str | None:
    """In words, its kinds of layer other than attention that look at earlier tokens."""
    others = sorted({kind for kind in layer_kinds(config) if kind not in ATTENTION_LAYERS})
    stateful = getattr(cls, "_is_stateful", False)
    return " and ".join(others) or ("recurrent or convolutional" if stateful else None)


def _why_not_pack(config: PreTrainedConfig, cls: type[PreTrainedModel]) -> str | None:
    name = config.model_type
    if layers := _layers_with_state(config, cls):
        curable = family_of(name).recurrent
        cure = ", unless hf_attn.patch(model) keeps them apart" if curable else ""
        return f"{name} has {layers} layers, which carry state from one sample to the next{cure}"
    if getattr(config, "alibi", False):
        return f"{name} builds its ALiBi bias for whole rows"
    if has_cross_attention(config):
        return f"{name} has cross-attention, which does not know the samples of a pack"
    if family_of(name).positions == "own":
        return f"{name} numbers its positions in its own way, so they cannot restart with a sample"
    return None


def _length_dependent_rope(config: PreTrainedConfig) -> tuple[str | None, float]:
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            return "longrope", rope["original_max_position_embeddings"]
        if rope.get("rope_type") == "dynamic":
            return "dynamic", config.max_position_embeddings
    return "fixed" if _ropes(config) else None, math.inf


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The RoPE settings, of which some models have one set for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return by_layer_type or ([rope] if rope else [])
