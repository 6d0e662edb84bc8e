"""`Layout`: a call's boundaries, padding and chunks, reduced to what every kernel can run.

Kernels get segments that are not empty and in which each query sees a key. Padding is gathered
away, and a chunk is simply one more segment, so no backend knows of either.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hf_attn.attention.boundaries import Bools, Ints, positions_within
from hf_attn.attention.config import AttentionConfig, visible
from hf_attn.attention.seq_info import SeqInfo


@dataclass(frozen=True, kw_only=True)
class Layout:
    """With no field set, each row is one sample."""

    seq_info: SeqInfo | None = None
    q_index: Tensor | None = None  # the queries that seq_info covers, in the flattened rows
    kv_index: Tensor | None = None
    mask: Tensor | None = None  # [B, 1 or H, T, S]: replaces all the above, causality and window


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The real tokens of a batch, on the host, and how they divide into samples."""

    q_real: Bools  # [B, T]
    kv_real: Bools  # [B, S]
    lengths: Ints  # real queries in each sample
    kv_lengths: Ints
    evicted: Ints | int = 0  # each sample's earlier keys that a sliding cache has let go
    keys: Ints | None = None  # if samples share keys: where each of kv_real's lies in the row


def real_tokens(q_real: Bools, kv_real: Bools, seq_info: SeqInfo | None) -> Tokens:
    """Without `seq_info` a row is a sample. With it, segments may count the padding or skip it."""
    if seq_info is None:
        lengths, kv_lengths = q_real.sum(axis=1), kv_real.sum(axis=1)
    elif seq_info._totals == (q_real.sum(), kv_real.sum()):
        lengths, kv_lengths = _ints(seq_info.lengths), _ints(seq_info.kv_lengths)
    else:
        check_totals(seq_info, q_real.size, kv_real.size)
        lengths = _count_within(q_real, seq_info.lengths)
        kv_lengths = _count_within(kv_real, seq_info.kv_lengths)
    return Tokens(q_real=q_real, kv_real=kv_real, lengths=lengths, kv_lengths=kv_lengths)


def check_totals(seq_info: SeqInfo, queries: int, keys: int) -> None:
    if seq_info._totals != (queries, keys):
        raise ValueError(
            f"the sample boundaries cover {seq_info._totals[0]} queries and {seq_info._totals[1]} "
            f"keys, but the input has {queries} queries and {keys} keys. Build them from the same "
            "batch, and give kv_lengths when keys are cached."
        )


def build_layout(tokens: Tokens, config: AttentionConfig, device: torch.device) -> Layout:
    q_index, kv_index = np.flatnonzero(tokens.q_real), np.flatnonzero(tokens.kv_real)
    lengths, kv_lengths = tokens.lengths, tokens.kv_lengths
    if _padding_within_reach(kv_index, kv_lengths, config):
        return Layout(mask=dense_mask(tokens, config, device))

    # Queries align with the end of the keys, so surplus ones at the start may see nothing.
    if config.causal or config.chunk_size is not None:
        seeing = np.minimum(lengths, kv_lengths)
    elif config.sliding_window is not None:
        seeing = np.minimum(lengths, kv_lengths + config.sliding_window - 1) * (kv_lengths > 0)
    else:
        seeing = lengths * (kv_lengths > 0)
    q_index, lengths = (
        q_index[positions_within(lengths) >= np.repeat(lengths - seeing, lengths)],
        seeing,
    )

    if config.chunk_size is not None:
        lengths, kv_lengths = _chunks(lengths, kv_lengths, tokens.evicted, config.chunk_size)
    used = lengths > 0
    kv_index = kv_index[np.repeat(used, kv_lengths)]
    lengths, kv_lengths = lengths[used], kv_lengths[used]

    if tokens.keys is not None:
        if config.sliding_window is not None:  # Keys out of every query's reach are not copied.
            unseen = (kv_lengths - lengths - config.sliding_window + 1).clip(min=0)
            kv_index = kv_index[positions_within(kv_lengths) >= np.repeat(unseen, kv_lengths)]
            kv_lengths = kv_lengths - unseen
        kv_index = tokens.keys[kv_index]
    # Every key is there, so if none is repeated they are all in their own places.
    in_place = len(kv_index) == (tokens.kv_real if tokens.keys is None else tokens.q_real).size

    rows, width = tokens.q_real.shape
    whole_rows = (lengths == width).all() and (kv_lengths == tokens.kv_real.shape[1]).all()
    if whole_rows and len(lengths) == rows > 0:
        return Layout()
    seq_info = SeqInfo(tuple(lengths.tolist()), tuple(kv_lengths.tolist()))
    return Layout(
        seq_info=seq_info.to(device, non_blocking=True),
        q_index=None if len(q_index) == tokens.q_real.size else upload(q_index, device),
        kv_index=None if in_place else upload(kv_index, device),
    )


def same_sample(tokens: Tokens, device: torch.device) -> Tensor:
    """[B, 1, T, S]: whether a query and a key are real tokens of one sample."""
    query, key = np.full(tokens.q_real.shape, -1), np.full(tokens.kv_real.shape, -2)
    query[tokens.q_real] = np.repeat(np.arange(len(tokens.lengths)), tokens.lengths)
    key[tokens.kv_real] = np.repeat(np.arange(len(tokens.lengths)), tokens.kv_lengths)
    return upload(query, device)[:, None, :, None] == upload(key, device)[:, None, None, :]


def restrict(mask: Tensor, allowed: Tensor) -> Tensor:
    """A boolean or additive mask that also hides whatever `allowed` does not allow."""
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)


def dense_mask(tokens: Tokens, config: AttentionConfig, device: torch.device) -> Tensor:
    """[B, 1, T, S]: everything a layout says, with distances that count padding as eager does."""
    kv_index = np.flatnonzero(tokens.kv_real)
    place = kv_index - kv_index[np.arange(len(kv_index)) - positions_within(tokens.kv_lengths)]
    place += np.repeat(tokens.evicted + 0 * tokens.kv_lengths, tokens.kv_lengths)
    own_key = np.repeat(tokens.kv_lengths.cumsum() - tokens.lengths, tokens.lengths)
    query, key = np.zeros(tokens.q_real.shape, np.int64), np.zeros(tokens.kv_real.shape, np.int64)
    query[tokens.q_real] = place[own_key + positions_within(tokens.lengths)]
    key[tokens.kv_real] = place
    seen = visible(config, upload(query, device)[:, :, None], upload(key, device)[:, None, :])
    return seen[:, None] & same_sample(tokens, device)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def _padding_within_reach(kv_index: Ints, kv_lengths: Ints, config: AttentionConfig) -> bool:
    """Whether closing up the padding inside a sample would move a window's or a chunk's edge."""
    sizes = [size for size in (config.sliding_window, config.chunk_size) if size is not None]
    if not sizes:
        return False
    lengths = kv_lengths[kv_lengths > 0]
    ends = lengths.cumsum()
    spans = kv_index[ends - 1] - kv_index[ends - lengths] + 1
    return bool(((spans > lengths) & (spans > min(sizes))).any())


def _chunks(lengths: Ints, kv_lengths: Ints, evicted: Ints | int, size: int) -> tuple[Ints, Ints]:
    """The query and key counts of every chunk of every sample."""
    position = positions_within(kv_lengths) + np.repeat(evicted + 0 * kv_lengths, kv_lengths)
    starts = np.flatnonzero((position % size == 0) | (positions_within(kv_lengths) == 0))
    chunk_lengths = np.diff(starts, append=len(position))
    has_query = positions_within(kv_lengths) >= np.repeat(kv_lengths - lengths, kv_lengths)
    return _count_within(has_query, chunk_lengths), chunk_lengths


def _ints(values: tuple[int, ...]) -> Ints:
    return np.array(values, dtype=np.int64)


def _count_within(flags: Bools, lengths: Ints | tuple[int, ...]) -> Ints:
    running = np.concatenate([[0], flags.ravel().cumsum()])
    counts: Ints = np.diff(running[np.cumsum([0, *lengths])])
    return counts
