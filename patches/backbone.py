"""The backbone's forward: pack a padded batch on the way in, and pad it on the way out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from hf_attn.patches.family import Settings
from hf_attn.patches.loss import JOB, wants_dict
from torch import Tensor
from transformers import DynamicCache

from hf_attn.attention import boundaries
from hf_attn.attention.layout import Tokens, real_tokens, upload
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.integration import families, guards
from hf_attn.integration.attention import NAME
from hf_attn.integration.callers import model_calls
from hf_attn.integration.keywords import MEMO, PREPARED
from hf_attn.integration.reader import explicit_boundaries

REPLACED = (
    "attention_mask",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "seq_idx",
)


@dataclass(frozen=True, kw_only=True)
class Pack:
    """Where the real tokens of a [B, T] batch are, and the samples that they form."""

    rows: int
    width: int
    index: Tensor
    seq_info: SeqInfo

    def gather(self, padded: Tensor) -> Tensor:
        """[B, T, ...] to [1, real, ...]."""
        return padded.flatten(0, 1).index_select(0, self.index.to(padded.device))[None]

    def scatter(self, tokens: Tensor) -> Tensor:
        """[real, ...] to [B, T, ...], with zeros for the padding."""
        padded = tokens.new_zeros(self.rows, self.width, *tokens.shape[1:])
        padded.flatten(0, 1).index_copy_(0, self.index.to(tokens.device), tokens)
        return padded  # not a view, which FSDP warns of


def forward(
    backbone: Any, original: Callable[..., Any], settings: Settings, /, **kwargs: Any
) -> Any:
    job, config = kwargs.pop(JOB, None), backbone.config
    cached = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    if "read_index" in kwargs:  # A paged cache comes without a mask, where layers could share.
        kwargs[MEMO] = {}
    if backbone.training and not cached and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False
    pack = None
    if not cached and config._attn_implementation == NAME and _may_need_packing(settings, kwargs):
        pack = _plan(config, settings, kwargs)
    output = (
        original(**kwargs)
        if pack is None
        else _run_packed(config, original, settings, pack, kwargs)
    )
    if job is not None:
        job.hidden = output[0]
    return output


def _may_need_packing(settings: Settings, kwargs: dict[str, Any]) -> bool:
    mask = kwargs.get("attention_mask")
    if settings.family is None or not (
        mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    ):
        return False
    return settings.family.recurrent or (settings.unpad and mask is not None)


def _wants_cache(config: Any, kwargs: dict[str, Any]) -> bool:
    wanted = kwargs.get("use_cache")
    return bool(getattr(config, "use_cache", False) if wanted is None else wanted)


@torch.compiler.disable(reason=boundaries.BUILD_BEFOREHAND)
def _plan(config: Any, settings: Settings, kwargs: dict[str, Any]) -> Pack | None:
    """None where packing would save nothing, or change the result."""
    inputs = (
        kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
    )
    if inputs is None or (tokens := _read_tokens(inputs.shape[:2], kwargs)) is None:
        return None  # The model or the router will say what is wrong.
    index, recurrent = np.flatnonzero(tokens.q_real), settings.family and settings.family.recurrent
    if not (recurrent and guards.is_packed(tokens)):
        if not settings.unpad or len(index) in (0, tokens.q_real.size):
            return None
        if (recurrent or guards.is_packed(tokens)) and _wants_cache(config, kwargs):
            return None
        for module, arguments in model_calls():  # Some adapters treat each row differently.
            if guards.uses_activated_lora(module) or "adapter_names" in arguments:
                return None
        if not recurrent and families.why_not_packed(config, len(index), stateful=False):
            return None
        # Windows and recurrent state count the padding between tokens, and a pack would not.
        gaps = (np.diff(tokens.q_real.astype(int), prepend=0) == 1).sum(axis=1).max() > 1
        local = any(
            getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")
        )
        if gaps and (local or recurrent):
            return None
    seq_info = SeqInfo.from_lengths(tokens.lengths[tokens.lengths > 0]).to(
        inputs.device, non_blocking=True
    )
    rows, width = tokens.q_real.shape
    return Pack(rows=rows, width=width, index=upload(index, inputs.device), seq_info=seq_info)


def _read_tokens(shape: tuple[int, ...], kwargs: dict[str, Any]) -> Tokens | None:
    mask, position_ids = kwargs.get("attention_mask"), kwargs.get("position_ids")
    numbers = np.ones(shape, np.int64) if mask is None else boundaries.read_mask(mask)
    if numbers.shape != shape or (position_ids is not None and position_ids.shape[-1] != shape[1]):
        return None
    if (seq_info := explicit_boundaries(kwargs)) is None:
        positions = None if position_ids is None else boundaries.read_positions(position_ids)
        seq_info = SeqInfo.from_lengths(boundaries.segment_lengths(numbers, positions))
    return real_tokens(numbers > 0, numbers > 0, seq_info)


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
    recurrent = settings.family is not None and settings.family.recurrent
    keep_cache = _wants_cache(config, kwargs) and not recurrent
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
    if given is None:
        return (pack.index % pack.width)[None]
    if given.ndim == 3:
        return torch.stack([pack.gather(axis.expand(pack.rows, -1)) for axis in given])
    return pack.gather(given.expand(pack.rows, -1))


def _padded_cache(config: Any, pack: Pack, packed: Any) -> DynamicCache:
    cache = DynamicCache(config=config)
    for number, layer in enumerate(packed.layers):
        keys, values = (
            pack.scatter(x[0].transpose(0, 1)).transpose(1, 2) for x in (layer.keys, layer.values)
        )
        cache.update(keys, values, number)
    return cache
