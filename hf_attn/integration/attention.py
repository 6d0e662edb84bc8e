"""The registered attention function: transformers' arguments in, `run_attention` out."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_attn.attention.backends.sdpa_blocks import attend_one_query, chosen_mask
from hf_attn.attention.boundaries import restrict
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext, run_attention
from hf_attn.attention.selection import requested_backend
from hf_attn.errors import UnsupportedError
from hf_attn.integration import guards, hooks, paged, router, top_k
from hf_attn.integration.closures import Rule
from hf_attn.integration.forward_context import CONTEXT, NAME, Arguments, ForwardContext
from hf_attn.integration.mask import MaskRequest, make_mask
from hf_attn.integration.router import Visibility

Mask = MaskRequest | Tensor | None


def register() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    hooks.attach_to_new_models()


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
    if kwargs.get("output_attentions"):
        raise UnsupportedError(
            'hf_attn keeps no attention weights: use "eager" for output_attentions'
        )
    if kwargs.get("block_indices") is not None:
        raise UnsupportedError(
            'hf_attn has no block-sparse attention: load this model with "eager"'
        )
    if kwargs.get("cache") is not None and "read_index" in kwargs:
        key, value = paged.update_cache(module, key, value, kwargs)
        attention_mask = None
    elif kwargs.get("block_table") is not None:
        key, value = paged.append_and_gather(key, value, kwargs)
    softcap, sinks = kwargs.get("softcap") or None, kwargs.get("s_aux", kwargs.get("sinks"))
    if sinks is not None and sinks.ndim != 1:
        raise UnsupportedError(
            'hf_attn has one attention sink a head, not one a query: load this model with "eager"'
        )
    context: ForwardContext | None = kwargs.get(CONTEXT)
    q, k = query.transpose(1, 2), key.transpose(1, 2)

    indices = None
    if context is not None and top_k.is_folded(kwargs.get("indices"), q.shape[1]):
        indices = top_k.unfolded(kwargs["indices"], q.shape[1])
        seen = Visibility(Rule(causal=True), context._slices, context._unread_mask)
    elif not isinstance(attention_mask, MaskRequest):
        if attention_mask is not None:
            attention_mask = _over_keys(attention_mask, key.shape[2], kwargs.get("indices"))
        seen = router.without_request(module, attention_mask, context, q, k, kwargs)
    elif _decodes(attention_mask, kwargs):
        mask = attention_mask.decode_mask
        seen = Visibility(Rule(), mask=None if mask is None else mask.to(query.device))
        if not dropout and softcap is None and sinks is None and "position_bias" not in kwargs:
            # One query is so little work that even choosing a kernel would show in the time.
            return attend_one_query(query, key, value, seen.mask, scaling), None
    else:
        context = attention_mask.context if context is None else context
        seen = router.under_request(attention_mask, context, q, k, kwargs)
    if context is not None and not torch.compiler.is_compiling():
        context._reached_attention = True
    if kwargs.get("position_bias") is not None:
        seen = _with_bias(seen, attention_mask, context, kwargs["position_bias"])

    config = AttentionConfig(
        causal=seen.rule.causal,
        sliding_window=seen.rule.sliding_window,
        chunk_size=seen.rule.chunk_size,
        scale=scaling,
        softcap=softcap,
        dropout=dropout,
    )
    local = AttentionContext(
        attention_mask=seen.mask, sinks=sinks, indices=indices, _slices=seen.slices
    )
    if context is not None and context._remote is not None:
        out = context._remote.attend(module, query, key, value, config, local)
    else:
        out = run_attention(query, key, value, config=config, context=local)
    return out.contiguous(), None  # Models `view` the result, as they can eager's.


def _decodes(request: MaskRequest, kwargs: Arguments) -> bool:
    """Whether the short path applies: one query a row, under a mask that is only [B, 1, 1, S]."""
    explicit = kwargs.get("seq_info") is not None or kwargs.get("cu_seq_lens_q") is not None
    return request.decoding and not explicit and requested_backend("auto") in ("auto", "sdpa")


def _with_bias(
    seen: Visibility, mask: Mask, context: ForwardContext | None, bias: Tensor
) -> Visibility:
    """A learned bias on the scores, as T5's, makes any mask a general one."""
    guards.warn_general_mask()
    if context is not None and context._is_packed:
        raise UnsupportedError(
            f"this model's position bias runs over the whole row. {guards.PAD_INSTEAD}"
        )
    dense = mask.dense() if isinstance(mask, MaskRequest) else mask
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
