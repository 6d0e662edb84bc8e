"""Dealing whole samples to the ranks, and packing each rank's into forwards."""

import heapq
from collections.abc import Sequence

import numpy as np

from hf_attn.attention.boundaries import Ints
from hf_attn.planning.cost import COPIES_PER_TOKEN, FORWARD_OVERHEAD, Budget, Costs

WORTH_DIVIDING = 0.1  # the share of a step's time that dividing a large tree must save
Split = list[list[list[int]]]  # for each rank and each of its forwards, indices into the step
ImageCosts = tuple[Costs | float, Costs | float]  # of each sample's images, and its shared ones


def split_step(lengths: Ints, budget: Budget, images: Costs | float = 0.0) -> Split:
    """Balance a step over the ranks on cost, and each rank's share over its forwards on tokens.

    Every rank gets the same number of forwards, as FSDP needs. An empty one is idle. `images` is
    what each sample's images cost.
    """
    costs = budget.cost(lengths) + images
    sizes, cap = lengths.tolist(), budget.max_tokens
    costliest_first = np.argsort(-costs, kind="stable").tolist()
    shares = fill_bins(costliest_first, costs.tolist(), budget.ranks, np.inf)
    shares = [sorted(share, key=lambda index: -sizes[index]) for share in shares]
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
    lengths: Ints, shared: Ints, copies: Ints, budget: Budget, images: ImageCosts = (0.0, 0.0)
) -> Split:
    """`split_step` for samples that each share their first `shared` tokens with the one before.

    Ranks and forwards get runs of neighbours, and a run pays for a shared prefix once. `copies`
    counts the rows of logits or loss that each sample needs, whatever it shares.
    """
    starts = _first_of_each_rank(lengths, shared, budget, images)
    split: Split = [[] for _ in range(budget.ranks)]
    for forwards, start, stop in zip(split, starts, [*starts[1:], len(lengths)], strict=False):
        own = slice(start, stop)
        runs = _cheapest_runs(lengths[own], shared[own], copies[own], budget.max_tokens)
        forwards += [list(range(start + low, start + high)) for low, high in runs]
    return split


def _first_of_each_rank(
    lengths: Ints, shared: Ints, budget: Budget, images: ImageCosts
) -> list[int]:
    """Ranks that divide a tree each compute its trunk, so that must pay if it is large."""
    repeated = budget.cost(shared) + images[1]
    new = budget.cost(lengths) + images[0] - repeated
    anywhere, lowest = _balanced_runs(new, repeated, budget.ranks)
    cheap = np.flatnonzero(shared <= budget.max_tokens)
    if np.isin(anywhere, cheap).all():
        return anywhere
    starts, cost = _balanced_runs(np.add.reduceat(new, cheap), repeated[cheap], budget.ranks)
    return anywhere if lowest < (1 - WORTH_DIVIDING) * cost else cheap[starts].tolist()


def _balanced_runs(new: Costs, repeated: Costs, count: int) -> tuple[list[int], float]:
    """The starts of at most `count` runs, with the costliest as cheap as can be, and its cost."""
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
    found = starts(high)
    return found, float((np.add.reduceat(new, found) + repeated[found]).max())


def _cheapest_runs(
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
