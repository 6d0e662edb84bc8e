"""Refusing what cannot be exact, and warning of what is slow."""

import warnings
from functools import partial
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel

from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices
from hf_attn.errors import UnsupportedError
from hf_attn.integration import reading
from hf_attn.integration.layout import Arguments, BatchLayout
from hf_attn.models.capabilities import (
    Capabilities,
    depends_on_first_forward,
    reuses_keys,
    why_mixes_tokens,
)
from hf_attn.models.families import family_of

PAD_INSTEAD = "Use a padded batch, one sample a row."
PAST_THE_ENTRY = (
    "this call reached attention without what hf_attn reads as the model is called, so its samples "
    "are not known. Call the model or its backbone itself, not the backbone's `forward`. Choose "
    'hf_attn with attn_implementation="hf_attn", set_attn_implementation or hf_attn.patch, not by '
    "assigning to the configuration. If the model does not pass its keywords on to attention, "
    'load it with "sdpa".'
)
HOLDS_PACK = "_hf_attn_holds_pack"  # the mark on a cache that a packed batch has filled
REACHED_ATTENTION = "reached attention"  # the mark in a layout's memo


class Unavailable:
    """An output that was not computed. It stands where the tensor would, and says why if used."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(vars(self).get("reason", name))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(self.reason)

    __getitem__ = __iter__ = __len__ = __array__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = _refuse

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: tuple[object, ...] = (), kwargs: object = None
    ) -> NoReturn:
        reasons = (argument.reason for argument in args if isinstance(argument, cls))
        raise UnsupportedError(next(reasons, "this output was not computed: print it to see why"))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{self.reason}>"


def check_call(can: Capabilities, layout: BatchLayout, arguments: Arguments) -> None:
    """Refuse a batch that this model cannot run exactly."""
    name, slices = can.model_type, layout.slices
    if not can.checked:
        warn(
            f"hf_attn is not known to be exact for {name}. Run `hf-attn check MODEL --tiny` to "
            "compare it with eager attention."
        )
    if layout.has_past and getattr(reading.cache_of(arguments), HOLDS_PACK, False):
        raise UnsupportedError(
            "this cache was filled by a packed batch, and cannot be continued. To generate, pad "
            "the prompts on the left, one a row."
        )
    if slices is None or layout.shape is None:
        return
    rows, width = layout.shape
    if can.minds_any_padding and slices.q_index is not None:
        raise UnsupportedError(
            f"{name} lets padding on either side change its results. Run one sample at a time, "
            "as PackedTrainer does."
        )
    minded = slices.q_index is not None and width > can.max_left_padded_tokens
    if minded and not np.isin(np.arange(rows) * width, slices.places()[0]).all():
        raise UnsupportedError(
            f"{name} lets padding on the left change its positions or its state. Pad on the "
            "right, and generate one prompt at a time."
        )
    if (reason := _why_not_this_pack(can, layout, arguments)) and layout.is_packed:
        raise UnsupportedError(reason)


def _why_not_this_pack(can: Capabilities, layout: BatchLayout, arguments: Arguments) -> str | None:
    assert layout.slices is not None and layout.shape is not None
    if can.why_not_pack:
        return f"{can.why_not_pack}. {PAD_INSTEAD}"
    if layout.shape[1] > can.max_row_tokens:
        return (
            f"{can.model_type} scales queries by their place in the row from floor_scale="
            f"{can.max_row_tokens + 1} tokens on, and this pack is as long. Keep packs shorter."
        )
    if arguments.get("position_ids") is None and not can.relative_positions:
        return (
            f"{can.model_type} depends on absolute positions, and this packed batch has no "
            "position_ids. Pass position_ids that restart with each sample, as the collator does."
        )
    if layout.has_past and layout.slices.seq_info.segments.is_square:
        return (
            "this batch is packed, but its cache already holds tokens, and nothing says which "
            "sample they belong to. Start from an empty cache, or pass a seq_info with kv_lengths."
        )
    return None


def why_not_replicated(module: nn.Module) -> str | None:
    """Why a pack cannot run on this module, if it is one of `nn.DataParallel`'s copies."""
    if not getattr(module, "_is_replica", False):
        return None
    return (
        "nn.DataParallel cannot split a pack, and Trainer would still scale its loss by the "
        "number of GPUs. Launch with torchrun or accelerate, or show the process one GPU."
    )


def check_one_sample_a_row(arguments: Arguments, reason: str) -> None:
    """Refuse, for `reason`, a row with several samples or with the collator's filler."""
    if (layout := reading.peek(arguments)) is None:
        return
    info = arguments.get("seq_info")
    filled = info is not None and info.segments.filler > 0 and len(info.lengths) > 1
    if layout.request.tree is not None or layout.is_packed or filled:
        raise UnsupportedError(reason)


def check_adapters(model: nn.Module, arguments: Arguments) -> None:
    """Under an adapter that mixes a forward's tokens, they must all be one sample's."""
    reason = why_mixes_tokens(model, training=model.training and torch.is_grad_enabled())
    if reason is None or (layout := reading.peek(arguments)) is None:
        return
    if layout.request.dp_metadata is not None and depends_on_first_forward(model):
        raise UnsupportedError(
            'with init_type="batch_average_once", VeLoRA would depend on which sample each rank '
            'happens to run first. Use "batch_average" or "random".'
        )
    info = None if layout.slices is None else layout.slices.seq_info
    padded = layout.slices is not None and layout.slices.q_index is not None
    several = layout.request.tree is not None or (info is not None and len(info.lengths) > 1)
    if padded or several or (layout.shape is not None and layout.shape[0] > 1):
        raise UnsupportedError(
            f"{reason}, so this batch's samples and padding would affect each other. Run one "
            "sample at a time, as PackedTrainer does."
        )


def check_shifts_labels(model: nn.Module, backbone: PreTrainedModel) -> None:
    """For a call with the collator's labels, which are those of a causal model."""
    if family_of(backbone.config.model_type).unshifted_loss and isinstance(model, GenerationMixin):
        raise UnsupportedError(
            f"{type(model).__name__} compares each position with its own label, but a packed "
            "batch's labels are those of a causal model, which takes the next. Leave the labels "
            "out of the call, and use hf_attn.token_logprobs(model, batch)."
        )


def check_checkpointing(backbone: PreTrainedModel) -> None:
    """Reentrant checkpointing cuts the gradients of keys that one layer hands to another."""
    if not (backbone.training and torch.is_grad_enabled() and reuses_keys(backbone.config)):
        return
    for layer in getattr(backbone, "layers", ()):
        if not getattr(layer, "gradient_checkpointing", False):
            continue
        function = layer._gradient_checkpointing_func
        if isinstance(function, partial) and function.keywords.get("use_reentrant") is not False:
            raise UnsupportedError(
                f"{backbone.config.model_type} has layers that reuse the keys and values of "
                "earlier ones, and reentrant checkpointing would lose their gradients. Enable "
                "gradient checkpointing with use_reentrant=False."
            )


def mark_cache(cache: Cache, layout: BatchLayout) -> None:
    """A cache keeps no boundaries, so after a pack the next token would see every sample."""
    if not layout.has_past:
        setattr(cache, HOLDS_PACK, layout.is_packed)


def check_reached_attention(backbone: nn.Module, layout: BatchLayout) -> None:
    """After a forward. Compiled layers cannot say that they got the layout, and are trusted."""
    if torch.compiler.is_compiling() or REACHED_ATTENTION in layout.memo or not layout.is_packed:
        return
    if not any(x._compiled_call_impl or hasattr(x, "_orig_mod") for x in backbone.modules()):
        raise UnsupportedError(
            f"{type(backbone).__name__} does not pass its keywords on to attention, so the samples "
            f"of this pack could see each other. {PAD_INSTEAD}"
        )


def check_attention_options(kwargs: Arguments, sinks: Tensor | None) -> None:
    if kwargs.get("output_attentions"):
        raise UnsupportedError(
            'hf_attn keeps no attention weights: use "eager" for output_attentions'
        )
    if kwargs.get("block_indices") is not None:
        raise UnsupportedError(
            'hf_attn has no block-sparse attention: load this model with "eager"'
        )
    if sinks is not None and sinks.ndim != 1:
        raise UnsupportedError(
            'hf_attn has one attention sink a head, not one a query: load this model with "eager"'
        )


def check_unread_tokens(
    config: PreTrainedConfig, layout: BatchLayout | None, kwargs: Arguments
) -> None:
    """For attention over other tokens than the entry has read, where each row must be a sample."""
    if layout is not None and layout.is_packed:
        raise UnsupportedError(
            f"{config.model_type} changes the length of its input, so the boundaries of a pack no "
            f"longer hold. {PAD_INSTEAD}"
        )
    if layout is not None and layout.shape is not None:
        return
    takes_ids = hasattr(config, "vocab_size") and _main_input(config) == "input_ids"
    if layout is None and takes_ids and not getattr(config, "is_encoder_decoder", False):
        raise UnsupportedError(PAST_THE_ENTRY)
    positions = kwargs.get("position_ids") if takes_ids else None
    restart = positions is not None and (
        len(SeqInfo.from_position_ids(positions).lengths) > positions.shape[-2]
    )
    if restart or reading.has_explicit_boundaries(kwargs):
        raise UnsupportedError(
            f"hf_attn finds samples only in a text model's ids or embeddings, so "
            f"{config.model_type} cannot take this packed batch. {PAD_INSTEAD}"
        )


def _main_input(config: PreTrainedConfig) -> str:
    """Speech models have a vocabulary too, for their outputs."""
    return getattr(MODEL_MAPPING.get(type(config), None), "main_input_name", "input_ids")


@torch.compiler.disable
def check_no_leak(slices: Slices, mask: Tensor, q: Tensor, k: Tensor, model_type: str) -> None:
    """A model that makes its own mask may have let it cross the samples, and used it already."""
    if mask.ndim == 4 and mask.shape[-1] == k.shape[1] == q.shape[1]:
        seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
        allowed = slices.same_slice(q, k)
        if not (seen & ~allowed & allowed.any(dim=-1, keepdim=True)).any():
            return
    raise UnsupportedError(
        f"{model_type} chooses what to attend to by itself, and did so across the samples of this "
        "pack. Pass cu_seq_lens_q and cu_seq_lens_k, which some such models honour, with "
        f"DataCollatorWithFlattening(return_flash_attn_kwargs=True). Or else: {PAD_INSTEAD}"
    )


def warn_of_general_mask() -> None:
    warn(
        "This attention mask is more than sample boundaries, causality and a window, so hf_attn "
        "applies it in full. The result is exact, but time and memory grow with the length squared."
    )


@torch.compiler.assume_constant_result  # so that compiled code warns while it is traced
def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
