"""The backbone's forward: pack a padded batch on the way in, and pad it on the way out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from hf_attn.integration.attention import NAME
from hf_attn.integration.keywords import MEMO, PREPARED, SHARED_KEYS
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.patches.family import Settings
from hf_attn.patches.loss import JOB, wants_dict
from hf_attn.patches.pack import Pack, plan, wants_cache

REPLACED = (
    "attention_mask",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "seq_idx",
)


def forward(
    backbone: Any, original: Callable[..., Any], settings: Settings, /, **kwargs: Any
) -> Any:
    job, config = kwargs.pop(JOB, None), backbone.config
    cached = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    if "read_index" in kwargs:  # A paged cache comes without a mask, where layers could share.
        kwargs[MEMO] = {}
    if backbone.training and not cached and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False
    if isinstance(kwargs.get("position_ids"), PrefixTree):  # A pack's cache cannot be continued.
        kwargs["use_cache"] = False
    ours = not cached and config._attn_implementation == NAME
    pack = plan(backbone, settings, kwargs) if ours else None
    output = (
        original(**kwargs)
        if pack is None
        else _run_packed(config, original, settings, pack, kwargs)
    )
    if job is not None:
        job.hidden = output[0]
    return output


def _run_packed(
    config: Any,
    original: Callable[..., Any],
    settings: Settings,
    pack: Pack,
    kwargs: dict[str, Any],
) -> Any:
    packed = {name: value for name, value in kwargs.items() if name not in REPLACED}
    for name in ("input_ids", "inputs_embeds", "token_type_ids"):
        if kwargs.get(name) is not None:
            packed[name] = pack.gather(kwargs[name])
    packed |= {"position_ids": _positions(pack, kwargs), "seq_info": pack.seq_info, PREPARED: True}
    if pack.keys is not None:
        packed[SHARED_KEYS] = pack.keys
    recurrent = settings.family is not None and settings.family.recurrent
    keep_cache = wants_cache(config, kwargs) and not recurrent
    packed.pop("cache", None)
    packed.pop("past_key_values", None)
    packed |= {"use_cache": keep_cache, "return_dict": True}
    if keep_cache:  # one that forgets nothing, since a sliding one would keep only the pack's end
        packed[settings.cache_name] = DynamicCache()

    output = original(**packed)
    output.last_hidden_state = pack.scatter(output.last_hidden_state[0])
    if output.get("hidden_states") is not None:
        output.hidden_states = tuple(
            None if x is None else pack.scatter(x[0]) for x in output.hidden_states
        )
    if output.get("router_logits") is not None:
        output.router_logits = tuple(pack.scatter(x).flatten(0, 1) for x in output.router_logits)
    if keep_cache:
        setattr(
            output, settings.cache_name, _padded_cache(config, pack, packed[settings.cache_name])
        )
    return output if wants_dict(config, kwargs) else output.to_tuple()


def _positions(pack: Pack, kwargs: dict[str, Any]) -> Tensor:
    """Each real token keeps the position that it had in the padded batch."""
    given = kwargs.get("position_ids")
    rows, width = pack.shape
    if pack.positions is not None:
        return pack.positions
    if given is None:
        given = torch.arange(width, device=pack.seq_info.cu_seqlens_q.device)
    if given.ndim == 3:
        return torch.stack([pack.gather(axis.expand(rows, -1)) for axis in given])
    return pack.gather(given.expand(rows, -1))


def _padded_cache(config: Any, pack: Pack, packed: Any) -> DynamicCache:
    cache = DynamicCache(config=config)
    for number, layer in enumerate(packed.layers):
        keys, values = (
            pack.scatter(x[0].transpose(0, 1)).transpose(1, 2) for x in (layer.keys, layer.values)
        )
        cache.update(keys, values, number)
    return cache
