"""Top-k sparse attention: of the keys that it may see, each query attends to those that it chose.

A sample whose queries have all chosen every visible key is ordinary attention, and runs on the
usual kernel. The others run a block of queries at a time, under a mask that only that block holds.
"""

from itertools import compress

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig, visible
from hf_attn.attention.backends.sdpa_blocks import attend_in_blocks, chosen_mask
from hf_attn.attention.boundaries import Bools, positions_within, to_host, upload
from hf_attn.attention.selection import on_best_kernel, select
from hf_attn.attention.seq_info import SeqInfo, shared_seq_info
from hf_attn.attention.slices import Slices

CHECKED_AT_ONCE = 2**20  # indices


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    seq_info: SeqInfo,
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    """Attention over one packed row [1, length, heads, dim], whose keys `indices` point into."""
    ordinary = _chooses_all_it_sees(indices[0], seq_info, config)
    if ordinary.all():
        return on_best_kernel(q, k, v, seq_info, config, sinks)
    select(q, k, v, seq_info, config, sinks, masked=True)  # refuses a backend that takes no mask
    queries, chosen = (x.split(seq_info.lengths, dim=1) for x in (q, indices))
    keys, values = (x.split(seq_info.kv_lengths, dim=1) for x in (k, v))

    outputs: dict[int, Tensor] = {}
    if ordinary.any():
        lengths = (tuple(compress(x, ordinary)) for x in (seq_info.lengths, seq_info.kv_lengths))
        together = shared_seq_info(q.device, *lengths)
        q, k, v = (torch.cat([*compress(x, ordinary)], dim=1) for x in (queries, keys, values))
        results = on_best_kernel(q, k, v, together, config, sinks).split(together.lengths, dim=1)
        outputs.update(zip(np.flatnonzero(ordinary).tolist(), results, strict=True))
    starts = np.cumsum([0, *seq_info.kv_lengths]).tolist()
    for n in np.flatnonzero(~ordinary).tolist():
        sample = queries[n], keys[n], values[n]
        outputs[n] = attend_in_blocks(*sample, config, sinks, chosen[n], starts[n])
    return torch.cat([outputs[n] for n in sorted(outputs)], dim=1)


def packed_indices(indices: Tensor, slices: Slices, keys: int) -> Tensor:
    """From indices [B, T, k] into rows of `keys` keys, to [1, queries, k] into the slices' keys."""
    rows, device = indices.shape[0], indices.device
    if rows > 1 or slices.kv_index is not None:
        starts = torch.arange(rows, device=device)[:, None, None] * keys
        indices = torch.where((indices >= 0) & (indices < keys), indices + starts, -1)
    if slices.kv_index is not None:  # The table's spare last place is the one that -1 names.
        table = torch.full((rows * keys + 1,), -1, device=device)
        numbers = torch.arange(slices.kv_index.shape[0], device=device)
        indices = table.index_copy(0, slices.kv_index.to(device), numbers)[indices]
    indices = indices.flatten(0, 1)
    return (indices if slices.q_index is None else indices[slices.q_index.to(device)])[None]


def whole_trees(tree: SeqInfo) -> SeqInfo:
    """One segment for each run of a prefix tree's segments that continues no earlier run.

    A query chooses among its ancestors, which lie before it. So its indices, and causality along
    the row, say all that it sees.
    """

    def merged() -> SeqInfo:
        keys, parents = np.array(tree.kv_lengths), np.array(tree.segments.parents)
        starts = keys.cumsum() - keys
        lowest = np.minimum.accumulate(np.where(parents < 0, starts, parents)[::-1])[::-1]
        roots = np.union1d(0, np.flatnonzero((lowest >= starts) & (starts > 0)))
        queries, keys = (np.add.reduceat(x, roots) for x in (tree.lengths, keys))
        return SeqInfo.from_lengths(queries, keys).to(tree.cu_seqlens_q.device, non_blocking=True)

    return tree.segments.cached(("whole trees", tree.cu_seqlens_q.device), merged)


def _chooses_all_it_sees(indices: Tensor, seq_info: SeqInfo, config: AttentionConfig) -> Bools:
    """For each segment, whether all its queries have chosen every key that they see.

    Only a segment with at most k keys is looked at. If there is one, the host waits for the device.
    """
    lengths, kv_lengths = np.array(seq_info.lengths), np.array(seq_info.kv_lengths)
    short = kv_lengths <= indices.shape[1]
    if not short.any():
        return short

    def describe_queries() -> Tensor:
        counts = kv_lengths.repeat(lengths)
        position = counts - lengths.repeat(lengths) + positions_within(lengths)
        first_key = (kv_lengths.cumsum() - kv_lengths).repeat(lengths)
        columns = np.stack([np.arange(len(counts)), first_key, counts, position], axis=1)
        return upload(columns[short.repeat(lengths)], indices.device)

    queries = seq_info.segments.cached(
        ("short", indices.shape[1], indices.device), describe_queries
    )
    places, misses = torch.arange(int(kv_lengths[short].max()), device=indices.device), []
    for block in queries.split(max(1, CHECKED_AT_ONCE // indices.shape[1])):
        number, first_key, count, position = block.split(1, dim=1)
        chosen = chosen_mask(indices[number.squeeze(1)] - first_key, len(places))
        misses.append((visible(config, position, places) & (places < count) & ~chosen).any(dim=1))
    starts = lengths[short].cumsum() - lengths[short]
    ordinary = short.copy()
    ordinary[short] = ~np.logical_or.reduceat(to_host(torch.cat(misses)), starts)
    return ordinary
