"""`share_prefixes` against our own packing without it."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from hf_attn.bench.setup import Sample, Setup, count_tokens, sample
from hf_attn.bench.table import Table
from hf_attn.bench.trainers import CommonArguments, packed, race_trainers
from hf_attn.packing.prefix_tree import sort_by_prefix
from hf_attn.training.trainer import PackedTrainer

SHARING = "hf_attn, share_prefixes"
TURNS = 8


def run(setup: Setup) -> Iterator[Table]:
    rng, setup = random.Random(0), replace(setup, memory=False)

    def text(length: int) -> list[int]:
        return setup.tokens(setup.scaled(length), rng)

    prompt = text(1024)

    def answers(count: int, length: int) -> tuple[str, list[Sample]]:
        title = f"{count} answers of {setup.scaled(length)} tokens to a prompt of {len(prompt):,}"
        return title, [sample(prompt, text(length)) for _ in range(count)]

    if setup.data:
        yield _race(setup, setup.data, setup.typical, group_column=setup.group_column)
    yield _race(setup, *answers(8, 64))
    yield _race(setup, "nothing shared", [sample(text(64), text(64)) for _ in range(16)])

    # What train_on="each_turn" makes of a chat: earlier turns keep their answers alone.
    history, turns = text(24), []
    for _ in range(TURNS):
        question, reasoning, answer = text(48), text(128), text(48)
        turns.append(sample(history + question, reasoning + answer))
        history += question + answer
    yield _race(replace(setup, batch_size=TURNS), f"each of {TURNS} turns, with reasoning", turns)

    title, group = answers(48, 32)
    limit = setup.max_tokens or 2 * len(prompt)
    one_step = replace(setup, batch_size=len(group), max_tokens=limit)
    yield _race(one_step, f"{title}, at max_tokens={limit}", group, tokens_per_step=None)


def _race(setup: Setup, title: str, samples: list[Sample], **settings: object) -> Table:
    computed: dict[str, Counter[str]] = {}

    def build(name: str, setup: Setup, arguments: CommonArguments) -> PackedTrainer:
        share = name == SHARING
        trainer: PackedTrainer = packed(samples, setup, arguments, share_prefixes=share, **settings)
        counts = computed[name] = Counter(computed=0, previewed=0)

        def count(_: nn.Module, given: tuple[Tensor]) -> None:
            counts["computed" if torch.is_grad_enabled() else "previewed"] += given[0].numel()

        trainer.model.get_input_embeddings().register_forward_pre_hook(count)
        return trainer

    builders = {name: partial(build, name) for name in ("packing", SHARING)}
    table = race_trainers(title, setup, builders, len(samples), tokens := count_tokens(samples))
    for name in table.rows:
        table.add(name, dict(computed[name]))
    distinct = tokens - sort_by_prefix([np.array(row["input_ids"]) for row in samples])[1].sum()
    table.notes.append(f"{distinct:,} tokens are distinct, which allows {tokens / distinct:.2f}x")
    return table
