"""The registered attention function: a layer's call in, `run_attention` out.

The entry has read the samples already. Windows, overlays and a cache's offsets show only in each
layer's mask, so what depends on those is worked out here, by the first layer that gets the mask.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.sdpa_blocks import attend_one_query, chosen_mask
from hf_attn.attention.boundaries import preview, restrict, to_host
from hf_attn.attention.dispatch import SlicedContext, run_attention
from hf_attn.attention.selection import requested_backend
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.integration import entry, guards, indexers, per_sample, reading, vision
from hf_attn.integration.layout import NAME, Arguments, BatchLayout, layout_in, once
from hf_attn.integration.mask_function import LazyMask, Rule, make_mask
from hf_attn.models.capabilities import has_cross_attention, reads_its_mask

Mask = LazyMask | Tensor | None


class Visibility(NamedTuple):
    """Which keys each query sees: those of its slice that the rule allows, or what a mask says."""

    rule: Rule
    slices: Slices | None = None
    mask: Tensor | None = None


def register() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    entry.attach_to_new_models()


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Causality and windows follow the mask, as in eager attention: some models tell only it."""
    softcap, sinks = kwargs.get("softcap") or None, kwargs.get("s_aux", kwargs.get("sinks"))
    guards.check_attention_options(kwargs, sinks)
    if kwargs.get("cache") is not None and "read_index" in kwargs:
        key, value = _update_paged_cache(module, key, value, kwargs)
        attention_mask = None
    elif kwargs.get("block_table") is not None:
        key, value = _append_to_blocks(key, value, kwargs)
    if isinstance(attention_mask, LazyMask):
        query = per_sample.rescale_queries(module, query, attention_mask)
    layout = layout_in(kwargs)
    q, k = query.transpose(1, 2), key.transpose(1, 2)

    indices = None
    if layout is not None and indexers.is_folded(kwargs.get("indices"), layout):
        indices = indexers.unfolded(kwargs["indices"], q.shape[1])
        seen = Visibility(Rule(causal=True), layout.slices, layout.unread_mask)
    elif attention_mask is None and vision.is_tower_attention(module):
        seen = Visibility(Rule(), vision.receive_slices(kwargs))
    elif not isinstance(attention_mask, LazyMask):
        if attention_mask is not None:
            attention_mask = _over_keys(attention_mask, key.shape[2], kwargs.get("indices"))
        seen = _under_tensor_mask(module, attention_mask, layout, q, k, kwargs)
    elif _is_plain_decoding(attention_mask, kwargs):
        mask = attention_mask.decode_mask
        seen = Visibility(Rule(), mask=None if mask is None else mask.to(query.device))
        if not dropout and softcap is None and sinks is None and "position_bias" not in kwargs:
            # One query is so little work that even choosing a kernel would show in the time.
            return attend_one_query(query, key, value, seen.mask, scaling), None
    else:
        layout = attention_mask.layout if layout is None else layout
        seen = _under_lazy_mask(attention_mask, layout, q, k, kwargs)
    if layout is not None and not torch.compiler.is_compiling():
        layout.memo[guards.REACHED_ATTENTION] = True
    if kwargs.get("position_bias") is not None:
        seen = _with_bias(seen, attention_mask, layout, kwargs["position_bias"])

    config = AttentionConfig(
        causal=seen.rule.causal,
        sliding_window=seen.rule.sliding_window,
        chunk_size=seen.rule.chunk_size,
        scale=scaling,
        softcap=softcap,
        dropout=dropout,
    )
    context = SlicedContext(
        attention_mask=seen.mask, sinks=sinks, indices=indices, slices=seen.slices
    )
    if layout is not None and layout.request.remote is not None:
        out = layout.request.remote.attend(module, query, key, value, config, context)
    else:
        out = run_attention(query, key, value, config=config, context=context)
    if layout is not None and (redo := (layout.image_attention or {}).get(config.sliding_window)):
        out = redo(out, query, key, value, config)
    return out.contiguous(), None  # Models `view` the result, as they can eager's.


def _is_plain_decoding(mask: LazyMask, kwargs: Arguments) -> bool:
    """Whether each row has one query, under a mask that is only [B, 1, 1, S]."""
    explicit = kwargs.get("seq_info") is not None or kwargs.get("cu_seq_lens_q") is not None
    return mask.decoding and not explicit and requested_backend("auto") in ("auto", "sdpa")


def _under_lazy_mask(
    mask: LazyMask, layout: BatchLayout | None, q: Tensor, k: Tensor, kwargs: Arguments
) -> Visibility:
    """For a layer whose mask our mask function made. q is [B, T, H, D], and k [B, S, Hkv, D]."""
    asked = mask.arguments["q_length"], mask.arguments["kv_length"]
    if asked != (q.shape[1], k.shape[1]):
        raise InputError(
            f"the attention mask is for {asked[0]} queries and {asked[1]} keys, but the layer has "
            f"{q.shape[1]} and {k.shape[1]}. Give attention_mask a column for each token."
        )
    square = q.shape[1] == k.shape[1]
    rule = mask.rule(has_media=layout is not None and layout.request.outer.has_media)
    if rule == Rule() and not (square and _is_text_alone(mask.config)):
        if mask.padding is None:
            return Visibility(rule)
        return Visibility(rule, once(mask.memo, ("keys", q.device), _real_keys, mask, q, k))

    if layout is not None and layout.shape == (q.shape[0], q.shape[1]):
        slices, from_rows = layout.slices, layout.has_past
    else:  # The entry has not read these tokens: they are audio, say. Each row is one sample.
        once(mask.memo, "unread", guards.check_unread_tokens, mask.config, layout, kwargs)
        layout, slices, from_rows = None, None, True
    if from_rows or not square:
        slices = once(mask.memo, ("rows", q.device), _slices_of_rows, mask, slices, q, k)
    if rule is not None:
        if slices is not None and slices.has_gaps:
            once(mask.memo, "gaps", _warn_of_gaps, slices, rule)
        return Visibility(rule, slices, None if layout is None else layout.unread_mask)
    if layout is not None and layout.shares_prefixes:
        raise UnsupportedError("this model's mask cannot follow shared prefixes: switch them off")
    guards.warn_of_general_mask()
    if layout is None or not layout.is_packed:
        return Visibility(Rule(), mask=mask.dense().to(q.device))
    return Visibility(Rule(), mask=once(mask.memo, q.device, _within_samples, mask, slices, q, k))


def _under_tensor_mask(
    module: nn.Module,
    mask: Tensor | None,
    layout: BatchLayout | None,
    q: Tensor,
    k: Tensor,
    kwargs: Arguments,
) -> Visibility:
    """For a mask from the caller or the model, or none, as with a paged cache or an encoder."""
    rule, config = _rule_of_module(module, kwargs), getattr(module, "config", None)
    if layout is None and config is not None and mask is not None and reads_its_mask(config):
        raise UnsupportedError(guards.PAST_THE_ENTRY)
    if mask is not None and mask.ndim == 4:
        guards.warn_of_general_mask()
    read = layout is not None and layout.shape == (q.shape[0], q.shape[1])
    if layout is not None and read and layout.slices is not None and _is_text_alone(config):
        if mask is not None and layout.is_packed:
            guards.check_no_leak(layout.slices, mask, q, k, getattr(config, "model_type", ""))
        if mask is not None or not layout.has_past:
            return Visibility(rule, layout.slices if mask is None else None, mask)
    if not reading.has_explicit_boundaries(kwargs):
        return Visibility(rule, mask=mask)
    memo, key = {} if layout is None else layout.memo, (q.device, k.shape[1], rule)
    return Visibility(rule, once(memo, key, _explicit_slices, kwargs, q, k), mask)


def _with_bias(
    seen: Visibility, mask: Mask, layout: BatchLayout | None, bias: Tensor
) -> Visibility:
    """A learned bias on the scores, as T5's, makes any mask a general one."""
    guards.warn_of_general_mask()
    if layout is not None and layout.is_packed:
        raise UnsupportedError(
            f"this model's position bias runs over the whole row. {guards.PAD_INSTEAD}"
        )
    dense = mask.dense() if isinstance(mask, LazyMask) else mask
    if dense is None and seen.rule.causal:
        queries, keys = bias.shape[-2:]
        dense = bias.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
    if dense is not None:
        bias = restrict(bias, dense) if dense.dtype == torch.bool else bias + dense
    return Visibility(seen.rule, mask=bias)


def _over_keys(mask: Tensor, keys: int, indices: Tensor | None) -> Tensor:
    """The mask over the layer's keys, or over those that each query has chosen, [B, T, k]."""
    if indices is None:
        return mask[..., :keys]
    chosen = chosen_mask(indices, keys)
    return restrict(mask[..., :keys], chosen[:, None] if chosen.ndim == 3 else chosen)


def _slices_of_rows(mask: LazyMask, new: Slices | None, q: Tensor, k: Tensor) -> Slices:
    """The queries are each row's newest tokens, and the keys a stretch of all its tokens so far."""
    (rows, queries), keys = q.shape[:2], k.shape[1]
    past, start = int(mask.arguments["q_offset"]), int(mask.arguments["kv_offset"])
    real = reading.sample_numbers(mask.padding, rows, past + queries) > 0
    kv_real = np.pad(real[:, start:], ((0, 0), (0, keys)))[:, :keys]
    if new is not None and not (past and new.seq_info.segments.is_square):
        return Slices.of_rows(real[:, past:], kv_real, new.seq_info, q.device)
    first_kept = np.where(kv_real.any(axis=1), kv_real.argmax(axis=1) + start, 0)
    return Slices.of_rows(real[:, past:], kv_real, None, q.device, first_kept - real.argmax(axis=1))


def _warn_of_gaps(slices: Slices, rule: Rule) -> None:
    if slices.needs_dense_mask(AttentionConfig(**vars(rule))):
        guards.warn_of_general_mask()


def _real_keys(mask: LazyMask, q: Tensor, k: Tensor) -> Slices:
    """In cross-attention the mask marks the keys alone."""
    padding = to_host(mask.padding)[:, int(mask.arguments["kv_offset"]) :]
    kv_real = np.pad(padding, ((0, 0), (0, k.shape[1])))[:, : k.shape[1]].astype(bool)
    return Slices.of_rows(np.ones(q.shape[:2], bool), kv_real, None, q.device)


def _within_samples(mask: LazyMask, slices: Slices, q: Tensor, k: Tensor) -> Tensor:
    return restrict(mask.dense().to(q.device), slices.same_slice(q, k))


def _explicit_slices(kwargs: Arguments, q: Tensor, k: Tensor) -> Slices:
    everything = np.ones(q.shape[:2], bool), np.ones(k.shape[:2], bool)
    return Slices.of_rows(*everything, reading.explicit_boundaries(kwargs), q.device)


def _is_text_alone(config: PreTrainedConfig | None) -> bool:
    """Whether every attention call of this model is among the tokens that the entry has read."""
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


# Paged caches leave it to the attention function to store and gather keys and values.


@torch.compiler.disable
def _append_to_blocks(key: Tensor, value: Tensor, kwargs: Arguments) -> tuple[Tensor, Tensor]:
    """Store each sample's new K and V, and return all of them, packed as [1, Hkv, tokens, D].

    `k_cache` and `v_cache` are [blocks, block size, Hkv, D]; `block_table` is [samples, blocks].
    """
    seq_info = SeqInfo.from_cu_seqlens(kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"])
    if seq_info.lengths != (1,) * key.shape[2]:
        raise UnsupportedError(
            f"block tables need one new token a sample, got {preview(seq_info.lengths)}"
        )
    tables, size = kwargs["block_table"][: key.shape[2]].long(), kwargs["k_cache"].shape[1]
    slots = (tables[:, :, None] * size + torch.arange(size, device=tables.device)).flatten(1)
    ends = seq_info.cu_seqlens_k.long()
    used = slots[torch.arange(slots.shape[1], device=tables.device) < ends.diff()[:, None]]
    gathered = []
    for new, cache in ((key, kwargs["k_cache"]), (value, kwargs["v_cache"])):
        tokens = cache.view(-1, *cache.shape[2:])
        tokens[used[ends[1:] - 1]] = new[0].transpose(0, 1)
        gathered.append(tokens[used].transpose(0, 1)[None])
    return gathered[0], gathered[1]


def _update_paged_cache(
    module: nn.Module, key: Tensor, value: Tensor, kwargs: Arguments
) -> tuple[Tensor, Tensor]:
    """As transformers 5.17 expects. Also picks this layer's key lengths, in `kwargs`."""
    cache, layer = kwargs["cache"], module.layer_idx
    if isinstance(by_kind := kwargs["cu_seq_lens_k"], dict):
        sliding = cache.sliding_windows[layer] > 1
        kwargs["cu_seq_lens_k"] = by_kind["sliding_attention" if sliding else "full_attention"]
    key, value = cache.update(key, value, layer, kwargs["read_index"], kwargs["write_index"])
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None]
