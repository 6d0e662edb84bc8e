"""Refusals and warnings, for what attention alone cannot make exact."""

import warnings
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from hf_attn.attention.slices import Slices
from hf_attn.errors import UnsupportedError
from hf_attn.integration.forward_context import Arguments, ForwardContext
from hf_attn.integration.reading import cache_of
from hf_attn.models.capabilities import Capabilities, reuses_keys

PAD_INSTEAD = "Use a padded batch, one sample a row."
HOLDS_PACK = "_hf_attn_holds_pack"  # the mark on a cache that a packed batch has filled


def check_call(can: Capabilities, context: ForwardContext, arguments: Arguments) -> None:
    """Refuse a call that this model cannot run exactly, and warn where it may not."""
    name, slices = can.model_type, context._slices
    if not can.checked:
        warn(
            f"hf_attn is not known to be exact for {name}. Run `hf-attn check MODEL --tiny` to "
            "compare it with eager attention."
        )
    if context._has_past and getattr(cache_of(arguments), HOLDS_PACK, False):
        raise UnsupportedError(
            "this cache was filled by a packed batch, and cannot be continued. To generate, pad "
            "the prompts on the left, one a row."
        )
    if slices is None or context._shape is None:
        return
    rows, width = context._shape
    if slices.seq_info._longest[1] > can.rope_limit:
        _warn_if_rope_couples(can, slices)
    if can.minds_any_padding and slices.q_index is not None:
        raise UnsupportedError(
            f"{name} lets padding on either side change which keys it chooses. Run one sample at "
            "a time, as PackedTrainer does."
        )
    minded = can.minds_left_padding and slices.q_index is not None
    if minded and not np.isin(np.arange(rows) * width, slices.places()[0]).all():
        raise UnsupportedError(
            f"{name} lets padding on the left change its positions or its state. Pad on the "
            "right, and generate one prompt at a time."
        )
    if (reason := _why_not_this_pack(can, context, arguments)) and context._is_packed:
        raise UnsupportedError(reason)


def _why_not_this_pack(
    can: Capabilities, context: ForwardContext, arguments: Arguments
) -> str | None:
    assert context._slices is not None and context._shape is not None
    if can.why_not_pack:
        return f"{can.why_not_pack}. {PAD_INSTEAD}"
    if context._shape[1] > can.max_row_tokens:
        return (
            f"{can.model_type} scales queries by their place in the row from floor_scale="
            f"{can.max_row_tokens + 1} tokens on, and this pack is as long. Keep packs shorter."
        )
    if arguments.get("position_ids") is None and not can.relative_positions:
        return (
            f"{can.model_type} depends on absolute positions, and this packed batch has no "
            "position_ids. Pass position_ids that restart with each sample, as the collator does."
        )
    if context._has_past and context._slices.seq_info._square:
        return (
            "this batch is packed, but its cache already holds tokens, and nothing says which "
            "sample they belong to. Start from an empty cache, or pass a seq_info with kv_lengths."
        )
    return None


def why_not_replicated(module: nn.Module) -> str | None:
    if not getattr(module, "_is_replica", False):
        return None
    return (
        "nn.DataParallel cannot split a pack, and Trainer would still scale its loss by the "
        "number of GPUs. Launch with torchrun or accelerate, or show the process one GPU."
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


def mark_cache(cache: Cache, context: ForwardContext) -> None:
    """A cache keeps no boundaries, so after a pack the next token would see every sample."""
    if not context._has_past:
        setattr(cache, HOLDS_PACK, context._repacking is None and context._is_packed)


def check_arrival(backbone: nn.Module, context: ForwardContext) -> None:
    """After a forward. Compiled layers cannot say that they got the context, and are trusted."""
    if context._reached_attention or torch.compiler.is_compiling() or not context._is_packed:
        return
    if not any(x._compiled_call_impl or hasattr(x, "_orig_mod") for x in backbone.modules()):
        raise UnsupportedError(
            f"{type(backbone).__name__} does not pass its keywords on to attention, so the samples "
            f"of this pack could see each other. {PAD_INSTEAD}"
        )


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


def warn_general_mask() -> None:
    warn(
        "This attention mask is more than sample boundaries, causality and a window, so hf_attn "
        "applies it in full. The result is exact, but time and memory grow with the length squared."
    )


def _warn_if_rope_couples(can: Capabilities, slices: Slices) -> None:
    if not torch.compiler.is_compiling():  # which must not read the lengths, and warns anyway
        info = slices.seq_info
        lengths = [n for n in info._path_lengths[: len(info.lengths) - bool(info._filler)] if n]
        alike = min(lengths) > can.rope_limit if can.rope == "longrope" else len(set(lengths)) < 2
        if max(lengths) <= can.rope_limit or alike:
            return
    warn(
        f"With {can.rope} RoPE, a sample longer than {can.rope_limit} tokens changes the rotary "
        "frequencies of its whole batch, so the other samples differ from running alone. Batch "
        "long samples apart."
    )


@torch.compiler.assume_constant_result  # so that compiled code warns while it is traced
def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
