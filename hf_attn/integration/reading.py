"""Reading the samples out of a model's arguments.

Boundaries come from `seq_info`, else from `cu_seq_lens_q/k` or `seq_idx`, else from the positions
and the mask.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices, check_totals
from hf_attn.errors import InputError
from hf_attn.integration.forward_context import Arguments, ForwardContext
from hf_attn.integration.mask import requests_in

BOUNDARY_TENSORS = ("attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx")


def read_call(context: ForwardContext, arguments: Arguments, device: torch.device) -> None:
    """Fill in the slices of the new tokens. `context._shape` says how many there are."""
    assert context._shape is not None
    rows, width = context._shape
    mask, seq_info = padding_mask(context, arguments), explicit_boundaries(arguments)
    if mask is not None and mask.ndim != 2:  # A caller's own mask overrules the positions.
        return
    cache = cache_of(arguments)
    if (seq_info is not None and not seq_info._square) or (cache is not None and width == 1):
        # Which keys the cache holds shows only in each layer. Decoding must not wait for that.
        context._has_past = True
        context._slices = None if seq_info is None else Slices(seq_info)
        return
    past = 0 if cache is None else int(cache.get_seq_length())
    context._has_past = past > 0
    if seq_info is not None and torch.compiler.is_compiling():
        if mask is None:
            check_totals(seq_info, rows * width, rows * width)
        context._slices, context._unread_mask = Slices(seq_info), mask
    elif seq_info is not None and mask is None:
        check_totals(seq_info, rows * width, rows * width)
        context._slices = Slices(seq_info, device=device)
    elif mask is not None or arguments.get("position_ids") is not None:
        numbers = sample_numbers(mask, rows, past + width)[:, past:]
        if seq_info is None:
            positions = _positions(arguments.get("position_ids"), rows, width)
            seq_info = SeqInfo.from_lengths(boundaries.segment_lengths(numbers, positions))
        if not numbers.all() or seq_info.lengths != (width,) * rows:
            context._slices = Slices.of_rows(numbers > 0, numbers > 0, seq_info, device)


def reads_tensors(context: ForwardContext, arguments: Arguments) -> bool:
    """Whether `read_call` needs a tensor's values, which no compiled graph can give."""
    decoding = cache_of(arguments) is not None and (context._shape or (0, 0))[1] == 1
    if decoding or arguments.get("seq_info") is not None:
        return False
    mask, *others = padding_mask(context, arguments), *map(arguments.get, BOUNDARY_TENSORS[1:])
    return mask.ndim == 2 if mask is not None else any(x is not None for x in others)


def tokens_of(arguments: Arguments) -> Tensor | None:
    """The ids [B, T] or the embeddings [B, T, width], if the call has either."""
    embedded, ids = arguments.get("inputs_embeds"), arguments.get("input_ids")
    if isinstance(embedded, Tensor) and embedded.ndim == 3:
        return embedded
    return ids if isinstance(ids, Tensor) and ids.ndim == 2 else None


def cache_of(arguments: Mapping[str, Any]) -> Cache | None:
    """transformers has renamed `past_key_values` to `cache`, and takes both."""
    for name in ("cache", "past_key_values"):
        if isinstance(cache := arguments.get(name), Cache):
            return cache
    return None


def is_paged(arguments: Arguments) -> bool:
    """Whether this is continuous batching, where each layer's call brings its own key lengths."""
    return "read_index" in arguments or "block_table" in arguments


def padding_mask(context: ForwardContext, arguments: Arguments) -> Tensor | None:
    """The mask as the caller gave it, also where the backbone gets its masks ready-made."""
    mask = arguments.get("attention_mask")
    if mask is None or isinstance(mask, Tensor):
        return mask
    if context._outer_mask is not None:
        return context._outer_mask
    if requests := requests_in(mask):
        return requests[0].padding
    tensors = mask.values() if isinstance(mask, dict) else ()
    return next((each for each in tensors if isinstance(each, Tensor)), None)


def explicit_boundaries(arguments: Mapping[str, Any]) -> SeqInfo | None:
    seq_info, cumulative = arguments.get("seq_info"), arguments.get("cu_seq_lens_q")
    if seq_info is None and cumulative is not None:
        return SeqInfo.from_cu_seqlens(cumulative, arguments.get("cu_seq_lens_k"))
    if seq_info is None and arguments.get("seq_idx") is not None:
        numbers = np.atleast_2d(boundaries.read_integers(arguments["seq_idx"], "seq_idx"))
        return SeqInfo.from_lengths(boundaries.segment_lengths(numbers - numbers.min() + 1))
    if seq_info is not None and not isinstance(seq_info, SeqInfo):
        raise InputError(f"seq_info must be a SeqInfo, got {type(seq_info).__name__}")
    return seq_info


def sample_numbers(mask: Tensor | None, rows: int, total: int) -> Ints:
    """[rows, total] over all tokens so far: 0 at padding, else 1 or the mask's own number."""
    if mask is None:
        return np.ones((rows, total), np.int64)
    numbers = boundaries.read_mask(mask)
    if len(numbers) not in (1, rows) or numbers.shape[1] < total:
        raise InputError(
            f"attention_mask has shape {numbers.shape}, but there are {rows} rows of {total} "
            "tokens, the cached ones included. Give it a column for each."
        )
    return np.broadcast_to(numbers[:, :total], (rows, total))


def _positions(position_ids: Tensor | None, rows: int, width: int) -> Ints | None:
    if position_ids is None:
        return None
    positions = boundaries.read_positions(position_ids)
    if positions.shape[1] not in (1, rows) or positions.shape[2] != width:
        raise InputError(
            f"position_ids has shape {tuple(position_ids.shape)}, but the input has {rows} rows "
            f"of {width} tokens"
        )
    return positions
