"""From a layer's mask and the forward's context to what `run_attention` is told.

The entry has read the samples already. Windows, overlays and a cache's offsets show only in each
mask, so what depends on those is worked out here, by the first layer that gets the mask.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_attn.attention.boundaries import restrict, to_host
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.slices import Slices
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.integration import guards, reading, towers
from hf_attn.integration.closures import Rule
from hf_attn.integration.forward_context import Arguments, ForwardContext, once
from hf_attn.integration.mask import MaskRequest
from hf_attn.models.capabilities import has_cross_attention, of_backbone, reads_its_mask

BYPASSED = (
    "This call did not pass hf_attn's entry, so it is read from attention's own arguments. Those "
    "do not show a mask that numbers its samples, a head that takes a row for a sample, or a cache "
    "that a pack has filled. Call the model itself, not its backbone's `forward`, and choose "
    'hf_attn with attn_implementation="hf_attn" or set_attn_implementation.'
)


class Visibility(NamedTuple):
    """Which keys each query sees: those of its slice that the rule allows, or what a mask says."""

    rule: Rule
    slices: Slices | None = None
    mask: Tensor | None = None


def under_request(
    request: MaskRequest, context: ForwardContext | None, q: Tensor, k: Tensor, kwargs: Arguments
) -> Visibility:
    """For a layer whose mask our mask function made. q is [B, T, H, D], and k [B, S, Hkv, D]."""
    asked = request.arguments["q_length"], request.arguments["kv_length"]
    if asked != (q.shape[1], k.shape[1]):
        raise InputError(
            f"the attention mask is for {asked[0]} queries and {asked[1]} keys, but the layer has "
            f"{q.shape[1]} and {k.shape[1]}. Give attention_mask a column for each token."
        )
    rule = request.rule(has_media=context is not None and context._has_media)
    if rule == Rule() and not (q.shape[1] == k.shape[1] and _is_text_alone(request.config)):
        if request.padding is None:
            return Visibility(rule)
        return Visibility(rule, once(request.memo, ("keys", q.device), _real_keys, request, q, k))

    if context is None or context._shape != (q.shape[0], q.shape[1]):
        context = _without_entry(request, context, q, kwargs)
    slices = context._slices
    if context._has_past or q.shape[1] != k.shape[1]:
        slices = once(request.memo, ("cache", q.device), _on_cache, request, slices, q, k)
    if rule is not None:
        if slices is not None and slices.has_gaps:
            once(request.memo, "gaps", _warn_of_gaps, slices, rule)
        return Visibility(rule, slices, context._unread_mask)
    if context._repacking is not None and context._repacking.path is not None:
        raise UnsupportedError("this model's mask cannot follow shared prefixes: switch them off")
    guards.warn_general_mask()
    if not context._is_packed:
        return Visibility(Rule(), mask=request.dense().to(q.device))
    return Visibility(Rule(), mask=once(request.memo, q.device, _overlaid, request, slices, q, k))


def without_request(
    module: nn.Module,
    mask: Tensor | None,
    context: ForwardContext | None,
    q: Tensor,
    k: Tensor,
    kwargs: Arguments,
) -> Visibility:
    """For no mask (a paged cache, an image encoder), or a tensor from the caller or the model."""
    if mask is None and towers.is_tower_attention(module):
        return Visibility(Rule(), towers.own_slices(context))
    rule, config = _rule_of_module(module, kwargs), getattr(module, "config", None)
    if context is None and config is not None and mask is not None and reads_its_mask(config):
        guards.warn(BYPASSED)
        context = once({}, None, _read_own, config, q, {**kwargs, "attention_mask": None})
    if mask is not None and mask.ndim == 4:
        guards.warn_general_mask()
    read = context is not None and context._shape == (q.shape[0], q.shape[1])
    if context is not None and read and context._slices is not None and _is_text_alone(config):
        if mask is not None and context._is_packed:
            guards.check_no_leak(context._slices, mask, q, k, getattr(config, "model_type", ""))
        if mask is not None or not context._has_past:
            return Visibility(rule, context._slices if mask is None else None, mask)
    if not any(kwargs.get(name) is not None for name in ("seq_info", "cu_seq_lens_q", "seq_idx")):
        return Visibility(rule, mask=mask)
    memo, key = {} if context is None else context.memo, (q.device, k.shape[1], rule)
    return Visibility(rule, once(memo, key, _explicit, kwargs, q, k), mask)


def _without_entry(
    request: MaskRequest, context: ForwardContext | None, q: Tensor, kwargs: Arguments
) -> ForwardContext:
    """The context for a call that came past the hooks, or whose length the backbone changed."""
    if context is not None and context._is_packed:
        raise UnsupportedError(
            f"{request.config.model_type} changes the length of its input, so the boundaries of a "
            f"pack no longer hold. {guards.PAD_INSTEAD}"
        )
    if context is None and _is_text_alone(request.config):
        guards.warn(BYPASSED)
    if torch.compiler.is_compiling() and kwargs.get("seq_info") is not None:
        return _read(request, q, kwargs)
    found: ForwardContext = once(request.memo, "context", _read, request, q, kwargs)
    return found


def _read(request: MaskRequest, q: Tensor, kwargs: Arguments) -> ForwardContext:
    past = int(request.arguments["q_offset"])
    mask = None if request.padding is None else request.padding[:, past:]
    return _read_own(request.config, q, {**kwargs, "attention_mask": mask}, past)


def _read_own(
    config: PreTrainedConfig, q: Tensor, kwargs: Arguments, past: int = 0
) -> ForwardContext:
    """What the entry does, on an attention call's arguments."""
    context = ForwardContext()
    context._shape = q.shape[0], q.shape[1]
    arguments = {**kwargs, "cache": None, "past_key_values": None}
    if not hasattr(config, "vocab_size"):  # An image's positions are no boundaries.
        arguments["position_ids"] = None
    reading.read_call(context, arguments, q.device)
    context._has_past = context._has_past or past > 0
    guards.check_call(of_backbone(config, None, patched=False), context, arguments)
    return context


def _on_cache(request: MaskRequest, new: Slices | None, q: Tensor, k: Tensor) -> Slices:
    """The queries are the newest tokens, and the keys a stretch of all the tokens so far."""
    (rows, queries), keys = q.shape[:2], k.shape[1]
    past, start = int(request.arguments["q_offset"]), int(request.arguments["kv_offset"])
    real = reading.sample_numbers(request.padding, rows, past + queries) > 0
    kv_real = np.pad(real[:, start:], ((0, 0), (0, keys)))[:, :keys]
    if new is not None and not (past and new.seq_info._square):
        return Slices.of_rows(real[:, past:], kv_real, new.seq_info, q.device)
    first_kept = np.where(kv_real.any(axis=1), kv_real.argmax(axis=1) + start, 0)
    return Slices.of_rows(real[:, past:], kv_real, None, q.device, first_kept - real.argmax(axis=1))


def _warn_of_gaps(slices: Slices, rule: Rule) -> None:
    if slices.needs_dense_mask(AttentionConfig(**vars(rule))):
        guards.warn_general_mask()


def _real_keys(request: MaskRequest, q: Tensor, k: Tensor) -> Slices:
    """In cross-attention the mask marks the keys alone."""
    padding = to_host(request.padding)[:, int(request.arguments["kv_offset"]) :]
    kv_real = np.pad(padding, ((0, 0), (0, k.shape[1])))[:, : k.shape[1]].astype(bool)
    return Slices.of_rows(np.ones(q.shape[:2], bool), kv_real, None, q.device)


def _overlaid(request: MaskRequest, slices: Slices, q: Tensor, k: Tensor) -> Tensor:
    return restrict(request.dense().to(q.device), slices.same_slice(q, k))


def _explicit(kwargs: Arguments, q: Tensor, k: Tensor) -> Slices:
    everything = np.ones(q.shape[:2], bool), np.ones(k.shape[:2], bool)
    return Slices.of_rows(*everything, reading.explicit_boundaries(kwargs), q.device)


def _is_text_alone(config: PreTrainedConfig | None) -> bool:
    return config is not None and hasattr(config, "vocab_size") and not has_cross_attention(config)


def _rule_of_module(module: nn.Module, kwargs: Arguments) -> Rule:
    """The rule where no mask states one. Not every model passes its window on."""
    causal, config = kwargs.get("is_causal"), getattr(module, "config", None)
    kinds, layer = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    kind = kinds[layer] if kinds and layer is not None and layer < len(kinds) else None
    window = kwargs.get("sliding_window")
    if window is None and (kind == "sliding_attention" or not kinds):
        window = getattr(config, "sliding_window", None)
    chunk = getattr(config, "attention_chunk_size", None) if kind == "chunked_attention" else None
    return Rule(
        causal=bool(getattr(module, "is_causal", False) if causal is None else causal),
        sliding_window=window or None,
        chunk_size=chunk,
    )
