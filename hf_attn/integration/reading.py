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
from hf_attn.attention.boundaries import BUILD_BEFOREHAND, Ints
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices, check_totals
from hf_attn.errors import InputError
from hf_attn.integration.layout import CONTEXT, Arguments, BatchLayout, request_in
from hf_attn.integration.mask_function import lazy_masks_in
from hf_attn.packing.prefix_tree import PrefixTree

EXPLICIT_BOUNDARIES = ("seq_info", "cu_seq_lens_q", "seq_idx")


def read_layout(arguments: Mapping[str, Any], tokens: Tensor) -> BatchLayout:
    """The layout of a call, whose new tokens have the rows, width and device of `tokens`."""
    rows, width = tokens.shape[0], tokens.shape[1]
    layout = BatchLayout(request=request_in(arguments), memo={}, shape=(rows, width))
    if layout.request.tree is not None:  # Its slices come with it.
        return layout
    mask, seq_info = padding_mask(arguments), explicit_boundaries(arguments)
    if mask is not None and mask.ndim != 2:  # A caller's own mask overrules the positions.
        return layout
    cache = cache_of(arguments)
    more_keys = seq_info is not None and not seq_info.segments.is_square
    if more_keys or (cache is not None and width == 1):
        # Which keys the cache holds shows only in each layer. Decoding must not wait for that.
        return layout.replace(has_past=True, slices=None if seq_info is None else Slices(seq_info))
    past = 0 if cache is None else int(cache.get_seq_length())
    layout = layout.replace(has_past=past > 0)
    if seq_info is not None and mask is None:
        check_totals(seq_info, rows * width, rows * width)
        device = None if torch.compiler.is_compiling() else tokens.device
        return layout.replace(slices=Slices(seq_info, device=device))
    if seq_info is not None and torch.compiler.is_compiling():
        return layout.replace(slices=Slices(seq_info), unread_mask=mask)
    if mask is None and arguments.get("position_ids") is None:
        return layout
    numbers = sample_numbers(mask, rows, past + width)[:, past:]
    if seq_info is None:
        positions = _positions(arguments.get("position_ids"), rows, width)
        seq_info = SeqInfo.from_lengths(boundaries.segment_lengths(numbers, positions))
    if numbers.all() and seq_info.lengths == (width,) * rows:
        return layout
    return layout.replace(slices=Slices.of_rows(numbers > 0, numbers > 0, seq_info, tokens.device))


_read_on_host = torch.compiler.disable(read_layout, reason=BUILD_BEFOREHAND)


def peek(arguments: Arguments) -> BatchLayout | None:
    """The layout of a call that stays as it is, or None if the call has no tokens."""
    if (tokens := tokens_of(arguments)) is None:
        return None
    arguments = dict(arguments)
    take_tree(arguments)
    read = _read_on_host if needs_host(arguments, tokens) else read_layout
    layout: BatchLayout = read(arguments, tokens)
    return layout


def take_tree(arguments: Arguments) -> None:
    """Move the collator's prefix tree, which stands in for `position_ids`, to the request."""
    if isinstance(tree := arguments.get("position_ids"), PrefixTree):
        tokens, positions = tokens_of(arguments), tree.repacking.positions
        assert tokens is not None and positions is not None
        if tokens.shape[:2] != positions.shape[-2:] or arguments.get("attention_mask") is not None:
            raise InputError(
                f"this batch is a tree of {positions.shape[-1]} tokens: pass its input_ids as the "
                f"collator made them, and no attention_mask. Got shape {tuple(tokens.shape)}."
            )
        arguments[CONTEXT] = request_in(arguments).replace(tree=tree)
        arguments["position_ids"] = positions.to(tokens.device)


def needs_host(arguments: Mapping[str, Any], tokens: Tensor) -> bool:
    """Whether `read_layout` needs a tensor's values, which no compiled graph can give."""
    decoding = cache_of(arguments) is not None and tokens.shape[1] == 1
    if decoding or arguments.get("seq_info") is not None or request_in(arguments).tree is not None:
        return False
    if (mask := padding_mask(arguments)) is not None:
        return mask.ndim == 2
    return any(arguments.get(name) is not None for name in ("position_ids", *EXPLICIT_BOUNDARIES))


def tokens_of(arguments: Mapping[str, Any]) -> Tensor | None:
    """The ids [B, T] or the embeddings [B, T, width], if the call has either."""
    embedded, ids = arguments.get("inputs_embeds"), arguments.get("input_ids")
    if isinstance(embedded, Tensor) and embedded.ndim == 3:
        return embedded
    return ids if isinstance(ids, Tensor) and ids.ndim == 2 else None


def cache_of(arguments: Mapping[str, Any]) -> Cache | None:
    """The call's cache. transformers has renamed `past_key_values` to `cache`, and takes both."""
    for name in ("cache", "past_key_values"):
        if isinstance(cache := arguments.get(name), Cache):
            return cache
    return None


def is_paged(arguments: Mapping[str, Any]) -> bool:
    """Whether this is continuous batching, where each layer's call brings its own key lengths."""
    return "read_index" in arguments or "block_table" in arguments


def padding_mask(arguments: Mapping[str, Any]) -> Tensor | None:
    """The mask as the caller gave it, also where the backbone gets its masks ready-made."""
    mask = arguments.get("attention_mask")
    if mask is None or isinstance(mask, Tensor):
        return mask
    if (outer := request_in(arguments).outer.mask) is not None:
        return outer
    if lazy := lazy_masks_in(mask):
        return lazy[0].padding
    tensors = mask.values() if isinstance(mask, dict) else ()
    return next((each for each in tensors if isinstance(each, Tensor)), None)


def has_explicit_boundaries(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in EXPLICIT_BOUNDARIES)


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
