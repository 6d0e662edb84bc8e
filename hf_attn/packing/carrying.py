"""The planner for prefix trees that are larger than a forward.

Cutting a tree into forwards repeats, in each, the prefix that it shares with the one before. The
trunk is all those prefixes. It can be computed once instead, in a forward of its own, and its keys
and values carried to the forwards of the branches:

    without the carry    [prompt, a, b]  [prompt, c, d]  [prompt, e, f]
    with it              [prompt]  [a, b, c]  [d, e, f]
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hf_attn.attention.boundaries import Ints
from hf_attn.packing.planner import COPIES_PER_TOKEN, FORWARD_OVERHEAD, cheapest_runs

PREVIEW_COST = 1 / 3  # The trunk first runs without gradients, at a third of the price.
LEAST_SAVING = 0.03  # as a share of the tokens; a smaller one is not worth the extra forwards


@dataclass(frozen=True, kw_only=True)
class ForwardGroup:
    """Forwards that have one trunk in common, or a single forward that has none."""

    forwards: list[list[int]]  # the samples in each
    carried: dict[int, int]  # for each sample that begins in the trunk, its tokens there


def plan_carry(
    runs: list[list[int]], lengths: Ints, shared: Ints, copies: Ints, max_tokens: int
) -> list[ForwardGroup]:
    """Regroup one rank's forwards from `split_sorted_step`, with a trunk wherever that pays.

    A trunk is no larger than `max_tokens`, or than a sample that would exceed it anyway.

    >>> lengths, shared = np.full(4, 50), np.array([0, 40, 40, 40])
    >>> plan_carry([[0], [1], [2], [3]], lengths, shared, lengths, 50)
    [ForwardGroup(forwards=[[0, 1, 2, 3]], carried={0: 39, 1: 39, 2: 39, 3: 39})]
    """
    edges = [run[0] for run in runs if run]
    if not edges:
        return []
    edges.append(runs[len(edges) - 1][-1] + 1)
    groups = []
    for first, last in _worth_carrying(np.array(edges), lengths, shared, copies, max_tokens):
        if last == first + 1:
            groups.append(ForwardGroup(forwards=[runs[first]], carried={}))
            continue
        start, stop = edges[first], edges[last]
        own = slice(start, stop)
        cuts = _cuts(shared[own], {edge - start for edge in edges[first + 1 : last]})
        # Neighbours go on sharing in their forward if they leave the trunk at the same token.
        together = np.diff(cuts, prepend=-1) == 0
        still_shared = (shared[own] - cuts).clip(min=0) * together
        branches = cheapest_runs(lengths[own] - cuts, still_shared, copies[own], max_tokens)
        groups.append(
            ForwardGroup(
                forwards=[list(range(start + low, start + high)) for low, high in branches],
                carried={start + index: cut for index, cut in enumerate(cuts.tolist()) if cut},
            )
        )
    return groups


def _worth_carrying(
    edges: Ints, lengths: Ints, shared: Ints, copies: Ints, max_tokens: int
) -> list[tuple[int, int]]:
    """Ranges of forwards that save the most tokens if each range has one trunk.

    Forward number n holds the samples from `edges[n]` to `edges[n + 1]`.
    """
    repeated = shared[edges[:-1]]  # what each forward computes again
    # Of that, what the forward before it does not compute again as well.
    added = repeated - [0, *(shared[a : b + 1].min() for a, b in pairwise(edges[:-1]))]
    repeated_by, added_by = repeated.cumsum(), added.cumsum()
    new_by, copies_by = (np.append(0, x.cumsum())[edges] for x in (lengths - shared, copies))
    overhead = min(FORWARD_OVERHEAD, max_tokens / 8)
    best, first_of = np.zeros(len(edges)), np.arange(len(edges)) - 1
    for last in range(2, len(edges)):
        best[last], first = best[last - 1], np.arange(last - 1)
        trunk = repeated[first + 1] + added_by[last - 1] - added_by[first + 1]
        price = PREVIEW_COST * trunk + LEAST_SAVING * (new_by[last] - new_by[first])
        saved = repeated_by[last - 1] - repeated_by[first] - price - overhead
        fits = trunk <= np.maximum(max_tokens, lengths[edges[first + 1]])
        fits &= copies_by[last] - copies_by[first] <= COPIES_PER_TOKEN * max_tokens
        total = np.where(fits & (saved > 0), best[first] + saved, 0)
        if total.max() > best[last]:
            best[last], first_of[last] = total.max(), total.argmax()
    ranges, last = [], len(edges) - 1
    while last:
        ranges.append((int(first_of[last]), last))
        last = ranges[-1][0]
    return ranges[::-1]


def _cuts(shared: Ints, edges: set[int]) -> Ints:
    """Each sample's tokens in the trunk, which holds what the samples at `edges` share."""
    depth = np.zeros_like(shared)
    for index in range(1, len(shared)):
        depth[index] = shared[index] if index in edges else min(depth[index - 1], shared[index])
    for index in range(len(shared) - 1, 0, -1):
        depth[index - 1] = max(depth[index - 1], min(depth[index], shared[index]))
    # A prefix's last token predicts each branch's first, so it stays with the branches.
    return (depth - 1).clip(min=0)
