"""The planner: which samples form a step, and only then, which rank and forward takes each.

Both are pure functions, so every rank works out the same plan without asking the others.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hf_attn.attention.boundaries import Ints

Costs = NDArray[np.float64]  # in tokens: what one token costs without its attention
Split = list[list[list[int]]]  # for each rank and each of its forwards, indices into the step
FORWARD_OVERHEAD = 64  # what one more forward costs, in tokens
# Shared tokens are computed once, but each copy gets its own logits or loss. A forward has at most
# this many such rows for each token of `max_tokens`.
COPIES_PER_TOKEN = 8


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """About `tokens` tokens if that is set, and else `samples` samples."""

    tokens: int | None
    samples: int


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The ranks that a step is divided over, and what a forward may hold and costs."""

    ranks: int
    max_tokens: int
    attention: float = 0.0  # a sample of n tokens costs n + attention * n**2

    def cost(self, lengths: Ints) -> Costs:
        return lengths + self.attention * lengths.astype(np.float64) ** 2


def plan_epoch(
    lengths: Ints, size: StepSize, *, seed: int | None, epoch: int = 0, groups: Ints | None = None
) -> list[Ints]:
    """Each step's samples. The number of steps is the same in every epoch.

    `groups` numbers the samples that must share a step, from 0. Without a seed, the order stays.

    >>> plan_epoch(np.array([5, 4, 9]), StepSize(tokens=9, samples=8), seed=None)
    [array([0, 1]), array([2])]
    """
    units = np.arange(len(lengths)) if groups is None else groups
    count = int(units.max()) + 1
    # RandomState, since numpy promises never to change its stream, and checkpoints rest on that.
    place = np.arange(count)
    if seed is not None:
        place = np.random.RandomState([seed % 2**32, epoch]).permutation(count)
    order = place[units].argsort(kind="stable")
    if size.tokens is None and groups is None:
        return np.split(order, range(size.samples, count, size.samples))
    members = np.bincount(place[units])
    if size.tokens is None:
        weights, steps = members, -(-len(lengths) // size.samples)
    else:
        weights = np.bincount(place[units], lengths).astype(np.int64)
        steps = max(1, round(int(lengths.sum()) / size.tokens))
    return np.split(order, members.cumsum()[_even_cuts(weights, min(steps, count)) - 1])


def _even_cuts(weights: Ints, parts: int) -> Ints:
    """Where to cut `weights` into runs of about equal sum, none of them empty."""
    number = np.arange(1, parts)
    cuts = np.searchsorted(weights.cumsum() - weights / 2, number * (weights.sum() / parts))
    spare: Ints = np.maximum.accumulate((cuts - number).clip(0, len(weights) - parts))
    return spare + number


def split_step(lengths: Ints, budget: Budget) -> Split:
    """Balance a step over the ranks on cost, and each rank's share over its forwards on tokens.

    Every rank gets the same number of forwards, as FSDP needs. An empty one is idle.
    """
    longest_first = np.argsort(-lengths, kind="stable").tolist()
    sizes, cap = lengths.tolist(), budget.max_tokens
    shares = fill_bins(longest_first, budget.cost(lengths).tolist(), budget.ranks, np.inf)
    needed = max(sum(min(sizes[index], cap) for index in share) for share in shares)
    forwards = -(-needed // cap)
    while True:
        split = [fill_bins(share, sizes, forwards, cap) for share in shares]
        if max(map(len, split)) == forwards:
            return split
        forwards = max(map(len, split))


def fill_bins(items: list[int], sizes: Sequence[float], count: int, cap: float) -> list[list[int]]:
    """Put each item in the emptiest of `count` bins, or in a new one if it does not fit there."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0.0, number) for number in range(count)]
    for item in items:
        load, number = loads[0]
        if load and load + sizes[item] > cap:
            heapq.heappush(loads, (sizes[item], len(bins)))
            bins.append([item])
        else:
            heapq.heapreplace(loads, (load + sizes[item], number))
            bins[number].append(item)
    return bins


def split_sorted_step(
    lengths: Ints, shared: Ints, budget: Budget, copies: Ints | None = None
) -> Split:
    """`split_step` for samples that each share their first `shared` tokens with the one before.

    Ranks and forwards get runs of neighbours. A run pays for a shared prefix once. `copies` counts
    the rows of logits or loss that each sample needs whatever it shares: by default, its length.
    """
    repeated, copies = budget.cost(shared), lengths if copies is None else copies
    starts = _balanced_runs(budget.cost(lengths) - repeated, repeated, budget.ranks)
    split = []
    for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=True):
        own = slice(start, stop)
        runs = cheapest_runs(lengths[own], shared[own], copies[own], budget.max_tokens)
        split.append([list(range(start + low, start + high)) for low, high in runs])
    forwards = max(map(len, split))
    split += [[] for _ in range(budget.ranks - len(split))]
    return [share + [[] for _ in range(forwards - len(share))] for share in split]


def _balanced_runs(new: Costs, repeated: Costs, count: int) -> list[int]:
    """The starts of at most `count` runs, with the costliest as cheap as can be."""
    before = np.concatenate([[0], new.cumsum()])

    def starts(limit: float) -> list[int]:
        found = [0]
        while len(found) <= count:
            reach = before[found[-1]] - repeated[found[-1]] + limit
            stop = max(found[-1] + 1, int(before.searchsorted(reach, side="right")) - 1)
            if stop == len(new):
                break
            found.append(stop)
        return found

    low, high = 0.0, float(before[-1] + repeated[0]) + 1
    while high - low > 0.5:
        middle = (low + high) / 2
        low, high = (low, middle) if len(starts(middle)) <= count else (middle, high)
    return starts(high)


def cheapest_runs(
    lengths: Ints, shared: Ints, copies: Ints, max_tokens: int
) -> list[tuple[int, int]]:
    """Runs of at most `max_tokens` distinct tokens, cut where the least has to be repeated."""
    before = np.concatenate([[0], (lengths - shared).cumsum()])
    copies, most = np.concatenate([[0], copies.cumsum()]), COPIES_PER_TOKEN * max_tokens
    best, start_of = np.zeros(len(before)), np.zeros(len(before), np.int64)
    for stop in range(1, len(before)):
        fits = before.searchsorted(before[stop] - max_tokens)
        first = min(stop - 1, int(max(fits, copies.searchsorted(copies[stop] - most))))
        tokens = before[stop] - before[first:stop] + shared[first:stop]
        # The square only breaks ties, in favour of runs of equal size.
        cost = best[first:stop] + tokens + FORWARD_OVERHEAD + (tokens / max_tokens) ** 2
        cost[:-1][tokens[:-1] > max_tokens] = np.inf
        best[stop], start_of[stop] = cost.min(), first + cost.argmin()
    runs, stop = [], len(lengths)
    while stop:
        runs.append((int(start_of[stop]), stop))
        stop = runs[-1][0]
    return runs[::-1]
