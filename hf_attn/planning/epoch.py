"""Cutting an epoch into optimizer steps. Stored runs rest on this giving the same steps."""

from dataclasses import dataclass

import numpy as np

from hf_attn.attention.boundaries import Ints


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """About `tokens` tokens if that is set, and else `samples` samples."""

    tokens: int | None
    samples: int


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
