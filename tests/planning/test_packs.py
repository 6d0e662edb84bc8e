import numpy as np
import pytest
import torch

from hf_attn import DPMetadata, ForwardMode
from hf_attn.packing.prefix_tree import sort_by_prefix
from hf_attn.parallel.metadata import Work
from hf_attn.planning.cost import COPIES_PER_TOKEN, Budget
from hf_attn.planning.epoch import StepSize, plan_epoch
from hf_attn.planning.packs import split_sorted_step, split_step
from tests.patches.test_prefixes import distinct, random_tree

SEEDS = range(40)


def random_lengths(rng):
    return 1 + rng.lognormal(3, 1, rng.integers(1, 200)).astype(np.int64)


def assert_is_a_split(split, count, budget, size):
    assert len(split) == budget.ranks
    forwards = [forward for share in split for forward in share]
    assert sorted(place for forward in forwards for place in forward) == list(range(count))
    assert all(len(forward) <= 1 or size(forward) <= budget.max_tokens for forward in forwards)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_epoch_has_each_sample_once_in_as_many_steps(seed):
    rng = np.random.default_rng(seed)
    lengths, tokens = random_lengths(rng), int(rng.integers(1, 600))
    size = StepSize(tokens=tokens if seed % 2 else None, samples=7)
    groups = np.unique(rng.integers(0, 30, len(lengths)), return_inverse=True)[1]
    groups = groups if seed % 4 < 2 else None
    epochs = [plan_epoch(lengths, size, seed=seed, epoch=n, groups=groups) for n in range(3)]
    assert len({len(steps) for steps in epochs}) == 1
    for steps in epochs:
        assert sorted(np.concatenate(steps)) == list(range(len(lengths))) and min(map(len, steps))
        if groups is not None:
            assert sum(len(set(groups[step])) for step in steps) == groups.max() + 1
        elif size.tokens is None:
            assert {len(step) for step in steps[:-1]} <= {7}
        else:
            assert max(lengths[step].sum() for step in steps) <= 1.5 * tokens + lengths.max()
    if len(lengths) > 20:
        assert np.concatenate(epochs[0]).tolist() != np.concatenate(epochs[1]).tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_is_split_evenly_under_the_cap(seed):
    rng = np.random.default_rng(seed)
    lengths, ranks = random_lengths(rng), int(rng.integers(1, 9))
    budget = Budget(ranks=ranks, max_tokens=int(rng.integers(1, 400)), attention=0.01)
    split = split_step(lengths, budget)
    assert_is_a_split(split, len(lengths), budget, lambda forward: lengths[forward].sum())
    costs = lengths + 0.01 * lengths**2
    loads = [sum(costs[forward].sum() for forward in share) for share in split]
    assert max(loads) <= max(costs.max(), min(loads) + costs.max()) + 1e-6


@pytest.mark.parametrize("seed", SEEDS)
def test_shared_prefixes_are_budgeted_once(seed):
    samples = random_tree(seed, count=1 + seed)
    order, shared = sort_by_prefix([ids.numpy() for ids in samples])
    samples = [samples[index] for index in order]
    lengths = np.array([len(ids) for ids in samples])
    budget = Budget(ranks=1 + seed % 3, max_tokens=5 + seed)
    split = split_sorted_step(lengths, shared, lengths, budget)
    assert_is_a_split(split, len(samples), budget, lambda run: distinct([samples[n] for n in run]))
    assert (lengths - shared).sum() == distinct(samples)


def test_groups_stay_in_one_forward_and_copies_are_capped():
    budget, lengths = Budget(ranks=1, max_tokens=300), np.full(8, 210)
    split = split_sorted_step(lengths, np.array([0, 200, 200, 200] * 2), lengths, budget)
    assert split == [[[0, 1, 2, 3], [4, 5, 6, 7]]]
    lengths = np.full(99, 210)
    (twins,) = split_sorted_step(lengths, np.array([0, *[210] * 98]), lengths, budget)
    assert 210 * max(map(len, twins)) <= COPIES_PER_TOKEN * 300


def metadata(*lengths, mode=ForwardMode.EXTEND):
    return DPMetadata(
        [Work(own, len(own), 0, mode if own else ForwardMode.IDLE) for own in lengths]
    )


def test_metadata_sizes_the_collectives():
    assert metadata([4], [1, 2]).splits(2) == (False, 4, (2, 2, 2, 1))
    assert metadata([4], [1, 3]).splits(2) == (True, 4, (2, 2, 2, 2))
    assert metadata([3], [3]).splits(2) == (False, 4, (2, 1, 2, 1))
    assert metadata([1], [], mode=ForwardMode.DECODE).all_decode_or_idle
    assert metadata([2], [3]).all_extend and not metadata([2], []).all_decode_or_idle
    own = metadata([2, 3])
    with pytest.raises(ValueError, match="expected 2 rows"), own.sized(own.samples):
        own.all_gather(torch.zeros(5))
    assert own.local_count == 5
