"""`Capabilities`: what hf_attn can do with a model and stay exact, and why it cannot do the rest.

`make sweep` holds these rules to every model type in transformers.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.loss import loss_utils

from hf_attn.models import checked
from hf_attn.models.families import FAMILIES, Family, why_undeclared
from hf_attn.models.parts import is_stock, layer_kinds, model_parts

ATTENTION_LAYERS = (
    "attention",
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "indexed_attention",
    "deepseek_sparse_attention",
)
BART_LIKE = r"m?bart|plbart|bigbird_pegasus|blenderbot.*|marian|pegasus"
# These ignore position_ids, or do not count them from 0.
OWN_POSITIONS = re.compile(rf"{BART_LIKE}|.*roberta.*|camembert|data2vec-text|xmod")
# Their loss compares each position with its own label, where other causal models take the next.
UNSHIFTED_LOSS = re.compile(rf"{BART_LIKE}|whisper")
TOP_K_SETTINGS = ("index_topk", "indexer_budget")
ROW_WISE_HEADS = (
    "ForSequenceClassification",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
    "ForRewardModel",
    "DoubleHeadsModel",
)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a model gets. Each `why_not_*` is None where it can, and otherwise the reason.

    Attributes:
        family: Its text decoder's declaration, if it has one and runs transformers' own code.
        checked: Whether the sweep has cleared this model type.
        why_not_pack: Put several samples in one row.
        why_not_unpad: Turn a padded batch into such a row.
        why_not_share: Compute a prefix once for several samples.
        why_not_slice: Compute parts of one sample in different forward passes or on several ranks.
        why_not_fuse_loss: Compute the loss without holding all the logits.
        may_pack_by_cu_seq_lens: Only its indexer forbids packs, which may honour those lengths.
        max_row_tokens: The longest pack in which a sample's place does not matter.
        rope, rope_limit: The kind of RoPE, and the length from which a long sample changes the
            frequencies of its whole batch.
        relative_positions: A sample gives the same result wherever its positions start.
        own_positions: The model numbers positions in a way of its own.
        minds_left_padding, minds_any_padding: Such padding changes its results.
        unshifted_loss: Its loss takes labels that are shifted already.
    """

    model_type: str
    family: Family | None
    checked: bool
    why_not_pack: str | None
    why_not_unpad: str | None
    why_not_share: str | None
    why_not_slice: str | None
    why_not_fuse_loss: str | None
    may_pack_by_cu_seq_lens: bool
    max_row_tokens: float
    rope: str | None
    rope_limit: float
    relative_positions: bool
    own_positions: bool
    minds_left_padding: bool
    minds_any_padding: bool
    unshifted_loss: bool

    @property
    def max_pack_tokens(self) -> float:
        """The largest forward pass in which samples do not affect each other. 1 runs each alone."""
        return 1 if self.why_not_pack else min(self.max_row_tokens, self.rope_limit)


def capabilities(model: nn.Module) -> Capabilities:
    """What `model` gets under the patch, with its head and adapters. It may be on meta."""
    root, decoder = model_parts(model)
    found = of_backbone(decoder.config, type(decoder), patched=True)
    by_row = next(filter(None, map(why_row_wise, model.modules())), None)
    unknown = _why_unknown(root)
    noisy = None
    if neftune_embedding(decoder) is not None:
        noisy = "NEFTune scales a token's noise by the length of its sample"
    return replace(
        found,
        why_not_pack=found.why_not_pack or by_row,
        why_not_share=found.why_not_share or by_row or unknown or noisy,
        why_not_slice=found.why_not_slice or by_row or unknown or noisy,
        why_not_fuse_loss=found.why_not_fuse_loss or why_own_loss(root),
    )


def of_backbone(
    config: PreTrainedConfig, cls: type[PreTrainedModel] | None, *, patched: bool
) -> Capabilities:
    """What a text backbone of class `cls` gets, whatever head or adapter is around it."""
    name = config.model_type
    family = FAMILIES.get(name) if cls is not None and is_stock(cls.forward) else None
    unknown = None
    if family is None:
        unknown = why_undeclared(name) or f"hf_attn knows only the attention of {name}"
    recurrent = family is not None and family.recurrent
    stateful = bool(getattr(cls, "_is_stateful", False))
    unpackable = None if recurrent and patched else _why_not_pack(config, stateful=stateful)
    own_choice = has_top_k(config) and getattr(FAMILIES.get(name), "top_k", None) is None
    if own_choice := own_choice and not unpackable:
        unpackable = f"{name} chooses what to attend to by itself, among all the tokens of a row"
    # Before transformers had this function, Qwen4's layers did not pass their keywords on, and
    # DeepSeek-V4 compressed the padding too.
    early = not hasattr(masking_utils, "create_compression_mask")
    if early and family is not None and family.top_k == "groups":
        unpackable = f"{name} cannot tell its indexer of packed samples: upgrade transformers"

    ropes = _ropes(config)
    rope, rope_limit = _length_dependent_rope(config)
    scaled = any(each.get("llama_4_scaling_beta") for each in ropes)
    scaled = scaled or name == "mistral_large4_text"  # Both scale queries by their position.
    by_place = getattr(config, "attn_temperature_tuning", False)
    slicing = {
        "its recurrent layers carry a state along the sample": recurrent,
        "its top-k attention chooses among all of a sample's keys": has_top_k(config),
        f"its {rope} RoPE follows the length of the forward pass": rope_limit < math.inf,
        "it scales queries by their place in the row": by_place,
    }
    unsliceable = next((reason for reason, holds in slicing.items() if holds), None)
    own_positions = OWN_POSITIONS.fullmatch(name) is not None
    compresses = early and name == "deepseek_v4"
    return Capabilities(
        model_type=name,
        family=family,
        checked=name in checked.CHECKED,
        why_not_pack=unpackable,
        why_not_unpad=unknown or unpackable,
        why_not_share=unknown or _why_not_branch(config) or unpackable,
        why_not_slice=unsliceable or unknown or _why_not_branch(config) or unpackable,
        why_not_fuse_loss=unknown,
        may_pack_by_cu_seq_lens=own_choice,
        max_row_tokens=config.floor_scale - 1 if by_place else math.inf,
        rope=rope,
        rope_limit=rope_limit,
        relative_positions=rope == "fixed" and not scaled,
        own_positions=own_positions,
        minds_left_padding=own_positions or compresses or name in ("recurrent_gemma", "whisper"),
        minds_any_padding=name == "kolibri1_1",
        unshifted_loss=UNSHIFTED_LOSS.fullmatch(name) is not None,
    )


def why_row_wise(module: nn.Module) -> str | None:
    """Why this head or PEFT wrapper takes each row of a batch for one sample, or None."""
    if hasattr(type(module), "active_peft_config"):
        adapter = getattr(module, "active_peft_config", None)
        if getattr(adapter, "is_prompt_learning", False):
            return "prefix and prompt tuning put their virtual tokens once in front of each row"
        if getattr(adapter, "alora_invocation_tokens", None):
            return "activated LoRA switches on once a row, not once a sample"
    elif isinstance(module, PreTrainedModel):
        for cls in type(module).__mro__:
            if cls.__name__.endswith(ROW_WISE_HEADS):
                return f"{type(module).__name__} gives one result a row, not one a sample"
    return None


def why_own_loss(root: PreTrainedModel) -> str | None:
    """Why this model's loss is not transformers' usual causal one, or None."""
    name = type(root).__name__
    if not isinstance(root, GenerationMixin):
        return f"{name} has no language-model head"
    if unknown := _why_unknown(root):
        return unknown
    if not (is_stock(type(root).forward) and has_stock_loss(root)):
        return f"{name} keeps its own loss, which hf_attn does not know how to fuse"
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


def reuses_keys(config: PreTrainedConfig) -> bool:
    """Whether some layers attend to the keys and values of earlier ones, as in Gemma 4."""
    if modes := getattr(config, "kv_sharing_modes", None):
        return any(mode.startswith("reuse") for mode in modes if mode)
    return bool(getattr(config, "num_kv_shared_layers", 0))


def reads_its_mask(config: PreTrainedConfig) -> bool:
    """Whether its layers compute with the attention mask, which must then be a real tensor."""
    return config.model_type == "doge" or has_top_k(config)


def has_cross_attention(config: PreTrainedConfig) -> bool:
    settings = ("is_encoder_decoder", "add_cross_attention", "cross_attn_k")
    return any(getattr(config, name, False) for name in settings)


def _why_unknown(root: PreTrainedModel) -> str | None:
    if (name := root.config.model_type) in FAMILIES:
        return None
    return why_undeclared(name) or f"hf_attn does not know all of {type(root).__name__}"


def _why_not_branch(config: PreTrainedConfig) -> str | None:
    if has_top_k(config):
        return "top-k attention chooses its keys along one sample"
    two_way = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if two_way or not getattr(config, "is_causal", True):
        return "its attention is bidirectional, so a prefix depends on what follows it"
    return None


def _why_not_pack(config: PreTrainedConfig, *, stateful: bool) -> str | None:
    name = config.model_type
    others = sorted({kind for kind in layer_kinds(config) if kind not in ATTENTION_LAYERS})
    if others or stateful:
        layers = " and ".join(others) or "recurrent or convolutional"
        curable = name in FAMILIES and FAMILIES[name].recurrent
        cure = ", unless hf_attn.patch(model) keeps them apart" if curable else ""
        return f"{name} has {layers} layers, which carry state from one sample to the next{cure}"
    if has_cross_attention(config):
        return f"{name} has cross-attention, which does not know the samples of a pack"
    if OWN_POSITIONS.fullmatch(name):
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
