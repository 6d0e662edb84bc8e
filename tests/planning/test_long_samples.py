"""Cutting samples over the ranks."""

import numpy as np
import pytest

from hf_attn.planning.cost import Budget
from hf_attn.planning.long_samples import round_costs, slice_step

SEEDS = range(60)


def tokens(spans):
    return sum(span.stop - span.start for span in spans)


@pytest.mark.parametrize("seed", SEEDS)
def test_slices_cover_each_sample_once_in_one_round_under_the_cap(seed):
    rng = np.random.default_rng(seed)
    ranks, cap = int(rng.integers(2, 9)), int(rng.choice([1, 3, 16, 50, 400]))
    budget = Budget(ranks=ranks, max_tokens=cap, attention=rng.choice([0, 0.002, 0.1]))
    edge = ranks * cap + rng.integers(-1, 2)
    drawn = 1 + rng.lognormal(2.5, 1.3, rng.integers(0, 40)).astype(np.int64)
    lengths = np.append(drawn, max(edge, cap + 1))
    found = {}
    for number, forwards in enumerate(slice_step(lengths, budget)):
        assert len(forwards) == ranks
        sizes = [tokens(spans) for spans in forwards]
        spans = [span for own in forwards for span in own]
        if max(sizes) > cap:
            (alone,) = {span.sample for span in spans}
            assert lengths[alone] > ranks * cap and max(sizes) - min(sizes) <= 1
        for sample, start, stop in spans:
            found.setdefault(sample, []).append((start, stop, number))
    assert sorted(found) == list(range(len(lengths)))
    for sample, pieces in found.items():
        starts, stops, rounds = zip(*sorted(pieces), strict=True)
        assert (*starts, lengths[sample]) == (0, *stops) and len(set(rounds)) == 1
        assert all(start < stop for start, stop in zip(starts, stops, strict=True))


@pytest.mark.parametrize("ranks", [16, 128, 1024])
def test_heavy_tailed_lengths_are_balanced_within_five_percent(ranks):
    rng, cap = np.random.default_rng(ranks), 8192
    lengths = (300 * (1 + rng.pareto(1.1, 8 * ranks))).clip(max=16 * cap).astype(np.int64)
    lengths[0] = 16 * cap
    rounds = slice_step(lengths, budget := Budget(ranks=ranks, max_tokens=cap, attention=2e-5))
    mean = (lengths + 2e-5 * lengths**2.0).sum() / ranks
    assert mean <= round_costs(rounds, budget).max(axis=1).sum() < 1.05 * mean
    cut = {span.sample for forwards in rounds for own in forwards for span in own if span.start}
    assert len(cut) < len(lengths) / 10


def test_a_sample_that_fits_is_cut_only_if_others_would_wait_for_it():
    budget = Budget(ranks=2, max_tokens=4096, attention=1e-4)
    assert slice_step(np.array([2000, 1000, 1100]), budget) is None
    assert slice_step(np.array([90, 5]), budget) is None
    assert slice_step(np.array([9000]), Budget(ranks=1, max_tokens=4096)) is None
    (forwards,) = slice_step(np.array([4000, 50, 50]), budget)
    assert [tokens(spans) for spans in forwards] == [2050, 2050]
