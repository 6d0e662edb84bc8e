"""Attention over a tree of shared prefixes, as kernel calls whose results merge.

Each segment continues the path that ends at its parent key. The keys between two forks are a run,
which every segment below it sees in full:

    prompt ─┬─ answer 1      part 1, causal:    prompt + answer 1 | answer 2 | answer 3
            ├─ answer 2      part 2, unmasked:  answers 2 and 3 on the prompt's keys
            └─ answer 3

A run that is short beside the segments below it is copied in front of each one's own keys instead,
and so are the keys that a window only partly shows. A call holds a bounded number of copies, and
backward keeps those of at most one call, so memory follows the distinct tokens.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.boundaries import positions_within, upload
from hf_attn.attention.lse_merge import Index, Part
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import UnsupportedError

# A call of its own costs a few passes over the queries. A run gets one if that saves more than this
# many copied keys for each query.
WORTHWHILE_COPIES = 2
MOST_KEYS = 2  # in one call, for each distinct key


class Branch(NamedTuple):
    """A segment of the tree."""

    queries: range
    keys: range  # its own, of which the last belong to its queries
    parent: int  # the key before them on its path, or -1
    depth: int  # the number of keys before them on its path


class Reading(NamedTuple):
    """One segment of a kernel call: some queries, and the keys that they read."""

    queries: Sequence[range]
    keys: Sequence[range]


def plan(seq_info: SeqInfo, config: AttentionConfig, device: torch.device) -> list[Part]:
    """The kernel calls for a tree. All layers of one kind share the result.

    With dropout every run is copied, so that each query is in one call: GPU kernels cannot merge.
    """
    if not config.causal:
        raise UnsupportedError("shared prefixes need causal attention: switch them off")
    key = ("tree", config.sliding_window, config.chunk_size, config.dropout > 0, device)
    return seq_info.segments.cached(key, lambda: _plan(seq_info, config, device))


def _plan(seq_info: SeqInfo, config: AttentionConfig, device: torch.device) -> list[Part]:
    branches = _branches(seq_info)
    if config.chunk_size is not None:
        branches = [piece for branch in branches for piece in _chunks(branch, config.chunk_size)]
    pasts, window = _pasts(branches), config.sliding_window
    asking = [branch for branch in branches if branch.queries]

    viewers = defaultdict(list)  # for each run, the queries of each branch that sees all of it
    for branch in asking:
        if window is not None and branch.depth + len(branch.keys) > window:
            own_past = len(branch.keys) - len(branch.queries)
            pasts[branch] = _last_keys(pasts[branch], window - 1 - own_past)
        elif not config.dropout:
            for run in pasts[branch]:
                viewers[run].append(branch.queries)
    shared = {run: set(rows) for run, rows in viewers.items() if _is_worth_a_call(run, rows)}

    # Runs with equally many shared runs above them have no query in common, so they share a call.
    levels: dict[int, dict[range, Reading]] = defaultdict(dict)
    own = []
    for branch in asking:
        apart = [run for run in pasts[branch] if branch.queries in shared.get(run, ())]
        for level, run in enumerate(apart):
            levels[level].setdefault(run, Reading(viewers[run], [run]))
        copied = [run for run in pasts[branch] if run not in apart]
        own.append(Reading([branch.queries], [*copied, branch.keys]))

    most = MOST_KEYS * seq_info.segments.totals[1]
    return [
        *(_part(batch, seq_info, device, unmasked=False) for batch in _batches(own, most)),
        *(_part([*level.values()], seq_info, device, unmasked=True) for level in levels.values()),
    ]


def _branches(seq_info: SeqInfo) -> list[Branch]:
    queries, keys = (
        [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        for lengths in (seq_info.lengths, seq_info.kv_lengths)
    )
    fields = zip(
        queries, keys, seq_info.segments.parents, seq_info.segments.path_lengths, strict=True
    )
    return [Branch(rows, own, parent, path - len(own)) for rows, own, parent, path in fields if own]


def _chunks(branch: Branch, size: int) -> Iterator[Branch]:
    """A branch in pieces, of which each that starts a chunk is the root of a new tree."""
    keys, queries = branch.keys, branch.queries
    edges = sorted({0, *range(-branch.depth % size, len(keys), size), len(keys)})
    idle = len(keys) - len(queries)
    for start, stop in pairwise(edges):
        depth = (branch.depth + start) % size
        own_queries = queries[max(0, start - idle) : max(0, stop - idle)]
        yield Branch(own_queries, keys[start:stop], branch.parent if depth else -1, depth)


def _pasts(branches: Sequence[Branch]) -> dict[Branch, list[range]]:
    """For each branch, the runs of keys that lead to it, from the root on."""
    edges = sorted({edge for branch in branches for edge in (branch.keys.start, branch.parent + 1)})
    edges.append(branches[-1].keys.stop if branches else 0)
    starts = [branch.keys.start for branch in branches]
    pasts: dict[Branch, list[range]] = {}
    for branch in branches:
        pasts[branch] = []
        if branch.parent >= 0:
            above = branches[bisect_right(starts, branch.parent) - 1]
            first, last = (bisect_right(edges, key) for key in (above.keys.start, branch.parent))
            runs = [range(*ends) for ends in pairwise(edges[first - 1 : last + 1])]
            pasts[branch] = pasts[above] + runs
    return pasts


def _last_keys(runs: Sequence[range], count: int) -> list[range]:
    kept = []
    for run in reversed(runs):
        if count <= 0:
            break
        kept.append(run[-count:])
        count -= len(run)
    return kept[::-1]


def _is_worth_a_call(run: range, viewers: Sequence[range]) -> bool:
    return len(run) * (len(viewers) - 1) > WORTHWHILE_COPIES * _count(viewers)


def _batches(readings: Sequence[Reading], most_keys: int) -> list[list[Reading]]:
    batches: list[list[Reading]] = []
    total = 0
    for reading in readings:
        total += _count(reading.keys)
        if not batches or total > most_keys:
            batches.append([])
            total = _count(reading.keys)
        batches[-1].append(reading)
    return batches


def _part(
    readings: Sequence[Reading], tree: SeqInfo, device: torch.device, *, unmasked: bool
) -> Part:
    queries, keys = zip(*readings, strict=True)
    seq_info = SeqInfo(tuple(map(_count, queries)), tuple(map(_count, keys)))
    return Part(
        seq_info=seq_info.to(device, non_blocking=True),
        q_index=_index([run for runs in queries for run in runs], tree.segments.totals[0], device),
        kv_index=_index([run for runs in keys for run in runs], tree.segments.totals[1], device),
        unmasked=unmasked,
    )


def _index(runs: Sequence[range], total: int, device: torch.device) -> Index:
    """The tokens of the runs. Adjacent runs need no copy."""
    if all(run.stop == following.start for run, following in pairwise(runs)):
        return None if _count(runs) == total else slice(runs[0].start, runs[-1].stop)
    starts, lengths = np.array([(run.start, len(run)) for run in runs]).T
    return upload(starts.repeat(lengths) + positions_within(lengths), device)


def _count(runs: Sequence[range]) -> int:
    return sum(map(len, runs))
