"""The router: from whatever a call carries to a layout, worked out by the first layer only.

Boundaries come from `seq_info`, else `cu_seq_lens_q/k` or `seq_idx`, else positions and the mask.
"""

from typing import Any

import torch
from torch import Tensor

from hf_attn.attention.boundaries import BUILD_BEFOREHAND
from hf_attn.attention.selection import requested_backend
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.integration import guards, towers
from hf_attn.integration.closures import Rule
from hf_attn.integration.keywords import MEMO, PREPARED, SHARED_KEYS
from hf_attn.integration.mask import MaskRequest
from hf_attn.integration.reader import Mask, Reader, Route


def route(module: Any, q: Tensor, k: Tensor, mask: Mask, kwargs: dict[str, Any]) -> Route:
    """q is [B, H, T, D] and k is [B, Hkv, S, D]."""
    if mask is None and towers.is_tower_attention(module):
        return Route(rule=Rule(), seq_info=towers.own_boundaries(kwargs))
    compiling = torch.compiler.is_compiling()
    known = _compiled(q, mask, kwargs) if compiling else _remembered(mask, q, k)
    return known or _uncompiled(module, q, k, mask, kwargs)


def _remembered(mask: Mask, q: Tensor, k: Tensor) -> Route | None:
    if not isinstance(mask, MaskRequest) or mask.forward is None:
        return None
    return mask.forward.memo.get((q.device, q.shape[2], k.shape[2]))


def _compiled(q: Tensor, mask: Mask, kwargs: dict[str, Any]) -> Route | None:
    """The routes that need neither a tensor's values nor a memo, and so fit in one graph."""
    seq_info = kwargs.get("seq_info")
    if not isinstance(mask, MaskRequest) or SHARED_KEYS in kwargs:
        return None
    if _decodes(mask, kwargs):
        return Route(rule=Rule(), mask=mask.decode_mask, decoding=True)
    if not isinstance(seq_info, SeqInfo) or (rule := mask.rule_from_arguments()) is None:
        return None
    if not kwargs.get(PREPARED):
        guards.check_compiled(
            mask.arguments["config"], seq_info, q.shape[0], q.shape[2], kwargs.get("position_ids")
        )
    return Route(rule=rule, seq_info=seq_info, mask=mask.padding, packed=True)


def _decodes(mask: MaskRequest, kwargs: dict[str, Any]) -> bool:
    """Whether the short path applies: one query a row, under a mask that is only [B, 1, 1, S]."""
    explicit = kwargs.get("seq_info") is not None or kwargs.get("cu_seq_lens_q") is not None
    return mask.decoding and not explicit and requested_backend("auto") in ("auto", "sdpa")


@torch.compiler.disable(reason=BUILD_BEFOREHAND)
def _uncompiled(module: Any, q: Tensor, k: Tensor, mask: Mask, kwargs: dict[str, Any]) -> Route:
    if not isinstance(mask, MaskRequest):
        memo, key = kwargs.get(MEMO, {}), (q.device, k.shape[2], _module_rule(module, kwargs))
        if mask is not None or key not in memo:
            memo[key] = Reader(module, q, k, mask, kwargs).without_request(mask, key[2])
        shared: Route = memo[key]
        return shared
    if found := _remembered(mask, q, k):
        return found
    asked = mask.arguments["q_length"], mask.arguments["kv_length"]
    if asked != (q.shape[2], k.shape[2]):
        raise ValueError(
            f"the attention mask is for {asked[0]} queries and {asked[1]} keys, but the layer has "
            f"{q.shape[2]} and {k.shape[2]}. Give attention_mask a column for each token."
        )
    reader = Reader(module, q, k, mask, kwargs)
    found = reader.decode(mask) if _decodes(mask, kwargs) else reader.extend(mask)
    mask.forward = mask.forward or reader.forward
    mask.forward.memo[q.device, q.shape[2], k.shape[2]] = found
    return found


def _module_rule(module: Any, kwargs: dict[str, Any]) -> Rule:
    """The rule where no mask states one. Not every model passes its window on."""
    causal, config = kwargs.get("is_causal"), getattr(module, "config", None)
    kinds, layer = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    kind = kinds[layer] if kinds and layer is not None and layer < len(kinds) else None
    window = kwargs.get("sliding_window")
    if window is None and (kind == "sliding_attention" or not kinds):
        window = getattr(config, "sliding_window", None)
    return Rule(
        causal=bool(getattr(module, "is_causal", False) if causal is None else causal),
        sliding_window=window or None,
        chunk_size=getattr(config, "attention_chunk_size", None)
        if kind == "chunked_attention"
        else None,
    )
