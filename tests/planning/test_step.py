"""Properties of `plan_step`, which needs no model."""

from collections import Counter

import numpy as np
import pytest

from hf_attn.planning.cost import Budget
from hf_attn.planning.passes import EarlierPasses, GlobalBatch, Purpose, Rules
from hf_attn.planning.step import plan_step
from hf_attn.training.micro_batch import collate_pass
from hf_attn.training.rows import RowReader
from tests.parallel.steps import with_labels
from tests.parallel.trees import deep_tree, distinct_tokens, episode, tree_of_pairs

CHUNKS = {"share_prefixes": True, "chunk_trees": True, "chunk_samples": True}


def batch_of(rows, sides=("sample",)):
    reader = RowReader(max_length=None, overlong="error", vocabulary=999, sides=sides)
    examples = [reader.read(row, "a row") for row in rows]
    lengths = np.array([sum(map(len, example)) for example in examples])
    return GlobalBatch(lengths=lengths, fetch=examples.__getitem__)


def computed(batch, passes, rules, purpose=Purpose.LOSS):
    """The tokens of each pass with this purpose."""
    return [
        collate_pass(batch, x, rules).tokens for x in passes if x.pieces and x.purpose is purpose
    ]


@pytest.mark.parametrize("seed", range(90))
def test_every_target_counts_once_and_every_pass_finds_its_past(seed):
    sides, cap = 1 + seed % 2, 2 + seed % 37
    rows = (
        tree_of_pairs(seed, 9) if sides == 2 else with_labels(deep_tree(seed, 3 + seed // 3), seed)
    )
    batch = batch_of(rows, ("chosen", "rejected") if sides == 2 else ("sample",))
    rules = Rules(
        **CHUNKS | {"share_prefixes": seed % 5 > 0},
        sides=sides,
        backward=seed % 7 > 0,
        costly_copies=seed % 3 == 0,
    )
    plan = plan_step(batch, Budget(ranks=1 + seed % 3, max_tokens=cap), rules)
    assert len({tuple(one.purpose for one in passes) for passes in plan}) == 1
    targets, counted = Counter(), []
    for passes in plan:
        paths, seen = {None: []}, set()  # the tokens up to the end of each chunk that is held
        for one in (one for one in passes if one.pieces):
            path = paths[one.past.parent] if one.past else []
            if one.chunk is not None:  # Its first piece is the whole of it.
                example, side, start, stop = one.pieces[0]
                assert start == len(path)
                path = path + batch.fetch(example)[side].ids[start:stop].tolist()
            for example, side, start, stop in one.pieces:
                sample, known = batch.fetch(example)[side], start if one.chunk is None else stop
                assert sample.ids[:known].tolist() == path[:known]
                places = np.arange(start + 1, min((stop or len(sample)) + 1, len(sample)))
                own = [(example, side, x) for x in places if sample.labels[x] != -100]
                seen.update(own)
                targets.update(own if one.purpose is Purpose.LOSS else ())
            assert collate_pass(batch, one, rules).tokens <= cap
            if one.purpose is Purpose.LOSS:
                counted += one.examples
                needed = {piece.example for piece in one.pieces} if rules.backward else one.examples
                for example in needed if sides == 2 else ():  # A pair's loss needs all its sums.
                    known = sum(key[0] == example for key in seen)
                    assert known == sum(side.targets for side in batch.fetch(example))
            if one.chunk is not None and rules.backward and one.purpose is Purpose.LOSS:
                del paths[one.chunk]
            elif one.chunk is not None:
                paths[one.chunk] = path
    assert sorted(counted) == list(range(len(rows))) and set(targets.values()) == {1}
    assert len(targets) == sum(x.targets for n in range(len(rows)) for x in batch.fetch(n))


@pytest.mark.parametrize("seed", range(30))
def test_each_distinct_token_has_gradients_once_and_a_preview_at_most_once(seed):
    samples, rules = deep_tree(seed, 5 + seed), Rules(**CHUNKS)
    batch = batch_of(with_labels(samples, seed))
    (passes,) = plan_step(batch, Budget(ranks=1, max_tokens=3 + seed // 2), rules)
    assert sum(computed(batch, passes, rules)) == distinct_tokens(samples)
    assert sum(computed(batch, passes, rules, Purpose.PREVIEW)) < distinct_tokens(samples)


def test_only_the_path_from_the_root_is_held():
    rows = [row for seed in range(8) for row in episode(20, seed)]
    rows = [{key: [5] * 30 + row[key] for key in row} for row in rows]
    (passes,) = plan_step(batch_of(rows), Budget(ranks=1, max_tokens=32), Rules(**CHUNKS))
    held = most = 0
    for one in (one for one in passes if one.chunk is not None):
        tokens = max(piece.stop - piece.start for piece in one.pieces)
        held += tokens if one.purpose is Purpose.PREVIEW else -tokens
        most = max(most, held)
    assert 100 < most <= max(len(row["labels"]) for row in rows)


def test_each_prompt_is_computed_once_whatever_its_answers_need():
    prompts, rules = [[first] * 1024 for first in (1, 2, 3)], Rules(**CHUNKS)
    rows = [
        {"input_ids": prompt + [answer] * 32, "labels": [-100] * 1024 + [answer] * 32}
        for prompt in prompts
        for answer in range(10, 58)
    ]
    (passes,) = plan_step(batch := batch_of(rows), Budget(ranks=1, max_tokens=2048), rules)
    assert computed(batch, passes, rules) == [48 * 32, 1024] * 3


def test_a_short_prefix_is_repeated_rather_than_carried():
    batch = batch_of([[7] * 24 + [first] * 500 for first in range(10, 50)])
    (passes,) = plan_step(batch, Budget(ranks=1, max_tokens=2048), Rules(**CHUNKS))
    assert len(passes) == 10 and not any(isinstance(one.past, EarlierPasses) for one in passes)


def test_a_step_that_shares_nothing_is_planned_without_reading_a_sample():
    batch = GlobalBatch(lengths=np.arange(1, 40), fetch=None)
    rules = Rules(chunk_trees=True, chunk_samples=True, reference=True)
    for passes in plan_step(batch, Budget(ranks=3, max_tokens=64), rules):
        half = len(passes) // 2
        assert [one.purpose for one in passes] == [Purpose.REFERENCE] * half + [Purpose.LOSS] * half
        assert [one.pieces for one in passes[:half]] == [one.pieces for one in passes[half:]]


@pytest.mark.parametrize(("turns", "divided"), [((20, 17), False), ((20, 1), True)])
def test_an_episode_is_divided_over_the_ranks_only_where_that_pays(turns, divided):
    episodes = [episode(count, seed, reasoned=20) for seed, count in enumerate(turns)]
    batch, rules = batch_of(episodes[0] + episodes[1]), Rules(**CHUNKS)
    plan = plan_step(batch, Budget(ranks=2, max_tokens=8, attention=0.01), rules)
    distinct = distinct_tokens([row["input_ids"] for row in episodes[0]])
    busiest = max(sum(computed(batch, passes, rules)) for passes in plan)
    assert busiest < 0.85 * distinct if divided else busiest == distinct
