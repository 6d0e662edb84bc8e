"""The registered attention function: transformers' arguments in, `run_attention` out."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_attn.attention.backends.sdpa_blocks import attend_one_query
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext, run_attention
from hf_attn.attention.layout import restrict
from hf_attn.integration import families, guards, paged, towers
from hf_attn.integration.mask import MaskRequest, make_mask
from hf_attn.integration.reader import Mask, Route
from hf_attn.integration.router import route

NAME = "hf_attn"


def register() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    nn.modules.module.register_module_module_registration_hook(families.refuse_if_never_called)
    nn.modules.module.register_module_module_registration_hook(towers.hook_if_tower)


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
        raise ValueError('hf_attn keeps no attention weights: use "eager" for output_attentions')
    if kwargs.get("block_indices") is not None:
        raise ValueError('hf_attn has no block-sparse attention: load this model with "eager"')
    if kwargs.get("cache") is not None and "read_index" in kwargs:
        key, value = paged.update_cache(module, key, value, kwargs)
        attention_mask = None
    elif kwargs.get("block_table") is not None:
        key, value = paged.append_and_gather(key, value, kwargs)
    if isinstance(attention_mask, Tensor):
        attention_mask = attention_mask[..., : key.shape[2]]
        if kwargs.get("indices") is not None:
            attention_mask = restrict(attention_mask, _selected(kwargs["indices"], key.shape[2]))
    found = route(module, query, key, attention_mask, kwargs)
    if kwargs.get("position_bias") is not None:
        found = _with_bias(found, attention_mask, kwargs["position_bias"])
    softcap, sinks = kwargs.get("softcap") or None, kwargs.get("s_aux", kwargs.get("sinks"))
    if found.decoding and not dropout and softcap is None and sinks is None:
        # One query is so little work that even choosing a kernel would show in the time.
        return attend_one_query(query, key, value, found.mask, scaling), None
    config = AttentionConfig(
        causal=found.rule.causal,
        sliding_window=found.rule.sliding_window,
        chunk_size=found.rule.chunk_size,
        scale=scaling,
        softcap=softcap,
        dropout=dropout,
    )
    context = AttentionContext(
        seq_info=found.seq_info,
        attention_mask=found.mask,
        sinks=sinks,
        _layout=found.layout,
    )
    # Models `view` the result, as they can eager's.
    return run_attention(query, key, value, config=config, context=context).contiguous(), None


def _with_bias(found: Route, mask: Mask, bias: Tensor) -> Route:
    """A learned bias on the scores, as T5's, makes any mask a general one."""
    guards.warn_general_mask()
    if found.packed:
        raise ValueError(
            f"this model's position bias runs over the whole row. {guards.PAD_INSTEAD}"
        )
    dense = mask.dense() if isinstance(mask, MaskRequest) else mask
    if dense is None and found.rule.causal:
        queries, keys = bias.shape[-2:]
        dense = bias.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
    if dense is not None:
        bias = restrict(bias, dense) if dense.dtype == torch.bool else bias + dense
    return Route(rule=found.rule, mask=bias)


def _selected(indices: Tensor, keys: int) -> Tensor:
    """[B, 1, T, S], from each query's chosen keys [B, T, k]. Those out of range choose nothing."""
    indices = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    chosen = chosen.scatter(-1, indices, True)[..., :keys]
    return chosen[:, None] if chosen.ndim == 3 else chosen
