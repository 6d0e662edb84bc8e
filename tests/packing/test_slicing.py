"""The planners that cut samples: over the ranks, and into a trunk and its branches."""

import numpy as np
import pytest

from hf_attn.packing.carrying import plan_carry
from hf_attn.packing.planner import Budget, split_sorted_step
from hf_attn.packing.prefix_tree import sort_by_prefix
from hf_attn.packing.slicing import round_costs, slice_step
from tests.parallel.trees import deep_tree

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


def carry(samples, max_tokens):
    order, shared = sort_by_prefix([np.array(ids) for ids in samples])
    samples = [samples[index] for index in order]
    lengths, copies = np.array([len(ids) for ids in samples]), np.ones(len(samples), np.int64)
    (runs,) = split_sorted_step(lengths, shared, Budget(ranks=1, max_tokens=max_tokens), copies)
    return samples, runs, plan_carry(runs, lengths, shared, copies, max_tokens)


def nodes(ids, start, stop):
    return {tuple(ids[: end + 1]) for end in range(start, stop)}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_carry_keeps_to_the_cap_and_computes_no_more(seed):
    max_tokens = 5 + 2 * seed
    samples, runs, groups = carry(deep_tree(seed, count=3 + seed // 2), max_tokens)
    forwards = [forward for group in groups for forward in group.forwards]
    assert [index for forward in forwards for index in forward] == list(range(len(samples)))
    computed = 0
    for group in groups:
        trunk = set().union(*(nodes(samples[n], 0, cut) for n, cut in group.carried.items()))
        assert len(trunk) <= max(max_tokens, *map(len, samples))
        computed += len(trunk)
        for forward in group.forwards:
            own = [nodes(samples[n], group.carried.get(n, 0), len(samples[n])) for n in forward]
            distinct = set().union(*own)
            assert all(own) and (len(distinct) <= max_tokens or len(forward) == 1)
            computed += len(distinct)
    without = [set().union(*(nodes(samples[n], 0, len(samples[n])) for n in run)) for run in runs]
    assert computed <= sum(map(len, without))


def test_each_prompt_is_computed_once_whatever_its_answers_need():
    prompts = [[first] * 1024 for first in (1, 2, 3)]
    samples = [prompt + [answer] * 32 for prompt in prompts for answer in range(48)]
    _, runs, groups = carry(samples, 2048)
    assert len(runs) == 6
    assert [cut for group in groups for cut in group.carried.values()] == [1023] * 144
    assert all(len(group.carried) % 48 == 0 for group in groups)
    assert sum(len(group.forwards) for group in groups) == 3


def test_a_short_prefix_is_repeated_rather_than_carried():
    _, runs, groups = carry([[7] * 24 + [first] * 500 for first in range(40)], 2048)
    assert [group.forwards for group in groups] == [[run] for run in runs]
