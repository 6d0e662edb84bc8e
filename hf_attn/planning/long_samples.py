"""Cutting long samples over the ranks, in rounds: forwards that all ranks run together.

A sample is cut when it is longer than a forward, or when it would keep the other ranks waiting.
All its slices are in one round. Later tokens attend to more, so each rank takes as much from the
end as from the start, and every share then costs the same for each token:

    tokens   0 1 2 3 4 5 6 7 8 9 10 11
    rank     0 0 1 1 2 2 2 2 1 1 0  0
"""

import heapq
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hf_attn.attention.boundaries import Ints
from hf_attn.planning.cost import Budget, Costs
from hf_attn.planning.packs import fill_bins, split_step

TOLERANCE = 0.02  # how far a rank may be above the mean cost before a sample is cut for balance
LEAST_GAIN = 128  # Saving fewer tokens than this does not pay for an exchange.


class Span(NamedTuple):
    """The tokens from `start` to `stop` of the step's sample number `sample`."""

    sample: int
    start: int
    stop: int


Round = list[list[Span]]  # each rank's forward


def slice_step(lengths: Ints, budget: Budget) -> list[Round] | None:
    """A step's rounds, or None if it is best left to `split_step`, with every sample whole.

    No forward exceeds `max_tokens`, except that a sample above `ranks * max_tokens` is cut evenly
    over all ranks, and runs alone.

    >>> (forwards,) = slice_step(np.array([12, 2, 2]), Budget(ranks=2, max_tokens=8))
    >>> [[tuple(span) for span in spans] for spans in forwards]
    [[(0, 0, 3), (0, 9, 12), (1, 0, 2)], [(0, 3, 9), (2, 0, 2)]]
    """
    if budget.ranks == 1:
        return None
    if lengths.max() > budget.max_tokens:
        return _plan_rounds(lengths, budget)
    costs = budget.cost(lengths)
    shares = split_step(lengths, budget)
    whole = max(sum(costs[forward].sum() for forward in share) for share in shares)
    mean = costs.sum() / budget.ranks
    to_beat = whole - _margin(mean, budget)
    if to_beat <= mean:
        return None
    rounds = _plan_rounds(lengths, budget)
    is_cut = any(span.start for forwards in rounds for spans in forwards for span in spans)
    return rounds if is_cut and round_costs(rounds, budget).max(axis=1).sum() < to_beat else None


def round_costs(rounds: list[Round], budget: Budget) -> Costs:
    """What each forward costs, as [rounds, ranks]."""
    costs = np.zeros((len(rounds), budget.ranks))
    for total, forwards in zip(costs, rounds, strict=True):
        _, starts, stops = np.array([span for spans in forwards for span in spans]).T
        ranks = np.repeat(np.arange(budget.ranks), [len(spans) for spans in forwards])
        np.add.at(total, ranks, budget.cost(stops) - budget.cost(starts))
    return costs


def _plan_rounds(lengths: Ints, budget: Budget) -> list[Round]:
    """As few rounds as keep every forward under `max_tokens` once each round is balanced."""
    sizes, costs = lengths.tolist(), budget.cost(lengths).tolist()
    capacity = budget.ranks * budget.max_tokens
    longest_first = np.argsort(-lengths, kind="stable").tolist()
    alone = [_balance([x], sizes, costs, budget) for x in longest_first if sizes[x] > capacity]
    others = longest_first[len(alone) :]
    count = -(-sum(sizes[sample] for sample in others) // capacity)
    while True:  # It ends at the latest when each sample has a round to itself.
        groups = [group for group in fill_bins(others, costs, count, np.inf) if group]
        rounds = []
        for group in sorted(groups, key=len, reverse=True):  # Short samples overflow first.
            rounds.append(_balance(group, sizes, costs, budget))
            if max(map(_tokens, rounds[-1])) > budget.max_tokens:
                break
        else:
            return alone + rounds
        count += 1 + count // 4


def _balance(samples: list[int], sizes: list[int], costs: list[float], budget: Budget) -> Round:
    """Give each sample in turn to the rank with the least work, or else cut it over several."""
    mean = sum(costs[sample] for sample in samples) / budget.ranks
    limit = mean + _margin(mean, budget)
    forwards: Round = [[] for _ in range(budget.ranks)]
    loads = [(0.0, rank) for rank in range(budget.ranks)]
    for sample in samples:
        size, cost = sizes[sample], costs[sample]
        if size <= budget.max_tokens and loads[0][0] + cost <= limit:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost, rank))
            forwards[rank].append(Span(sample, 0, size))
            continue
        taken: list[tuple[float, int]] = []
        total = cost
        while loads and (total > len(taken) * mean or size > len(taken) * budget.max_tokens):
            taken.append(heapq.heappop(loads))
            total += taken[-1][0]
        room = list(accumulate(max(total / len(taken) - load, 0) for load, _ in taken))
        shares = [b - a for a, b in pairwise([0, *(int(x / room[-1] * size + 0.5) for x in room)])]
        for (load, rank), spans in zip(taken, _zigzag(sample, shares), strict=True):
            heapq.heappush(loads, (load + cost * _tokens(spans) / size, rank))
            forwards[rank] += spans
    return forwards


def _zigzag(sample: int, shares: list[int]) -> Iterator[list[Span]]:
    """Each share's slices: half of it from the front of what is left, and half from the back."""
    front, back = 0, sum(shares)
    for share in shares:
        head = share if share == back - front else share // 2  # The last one's halves would meet.
        spans = Span(sample, front, front + head), Span(sample, back - (share - head), back)
        yield [span for span in spans if span.start < span.stop]
        front, back = spans[0].stop, spans[1].start


def _margin(mean: float, budget: Budget) -> float:
    return max(TOLERANCE * mean, min(LEAST_GAIN, budget.max_tokens / 8))


def _tokens(spans: list[Span]) -> int:
    return sum(span.stop - span.start for span in spans)
