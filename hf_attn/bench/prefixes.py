"""`share_prefixes` against our own packing without it."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hf_attn.bench.setup import Sample, Setup, count_tokens, sample
from hf_attn.bench.table import Table
from hf_attn.bench.trainers import packed, race_trainers


def run(setup: Setup) -> Iterator[Table]:
    rng, setup = random.Random(0), replace(setup, memory=False)
    prompt, answer = setup.tokens(setup.scaled(1024), rng), setup.scaled(64)
    answers = [sample(prompt, setup.tokens(answer, rng)) for _ in range(8)]
    strangers = [sample(setup.tokens(answer, rng), setup.tokens(answer, rng)) for _ in range(16)]
    if setup.data:
        yield _race(setup.data, setup, setup.typical, setup.group_column)
    yield _race(f"8 answers of {answer} tokens to a prompt of {len(prompt):,}", setup, answers)
    yield _race("nothing shared", setup, strangers)


def _race(title: str, setup: Setup, samples: list[Sample], groups: str | None = None) -> Table:
    builders = {
        name: partial(packed, samples, share_prefixes=share, group_column=groups)
        for name, share in (("packing", False), ("hf_attn, share_prefixes", True))
    }
    return race_trainers(title, setup, builders, len(samples), count_tokens(samples))
