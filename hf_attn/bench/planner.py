"""The planner's cost on millions of samples, and its balance beside Trainer's samplers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.trainer_pt_utils import BatchRebalanceSampler

from hf_attn.attention.boundaries import Ints
from hf_attn.bench.measure import Work, add_memory, now
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table
from hf_attn.packing.planner import Budget, StepSize, plan_epoch, split_step
from hf_attn.training.options import attention_cost

RANK_TOKENS, STEPS = 8192, 3


def run(setup: Setup) -> Iterator[Table]:
    lengths = np.array([len(row["labels"]) for row in setup.rows])
    budget = partial(Budget, max_tokens=RANK_TOKENS, attention=attention_cost(setup.config))
    table = Table(f"planning and splitting an epoch for 64 ranks of {RANK_TOKENS:,} tokens")
    sizes = {
        f"{count:,} samples": partial(_prepare, lengths, count, budget(ranks=64))
        for count in map(setup.scaled, (10**6, 10**7))
    }
    for name, prepare in sizes.items():
        work, start = prepare(), now()
        work()
        table.add(name, {"seconds": now() - start})
    yield add_memory(table, sizes, torch.device("cpu")) if setup.memory else table

    table = Table(f"the costliest rank above the mean, and its cost in tokens, over {STEPS} steps")
    for ranks in (8, 64, setup.scaled(1024)):
        for name, costs in _costs(lengths, budget(ranks=ranks)).items():
            highest = np.max(costs, axis=1).mean()
            figures = {"imbalance": highest / np.mean(costs) - 1, "cost": highest}
            table.add(f"{ranks} ranks, {name}", figures)
    table.notes.append("Trainer's samplers pad, and the padding counts in their cost.")
    yield table


def _prepare(lengths: Ints, count: int, budget: Budget) -> Work:
    drawn = np.random.default_rng(0).choice(lengths, count)
    size = StepSize(tokens=budget.ranks * RANK_TOKENS, samples=0)
    return lambda: sum(len(split_step(drawn[x], budget)) for x in plan_epoch(drawn, size, seed=0))


def _costs(lengths: Ints, budget: Budget) -> dict[str, Any]:
    """For each way, [steps, ranks]."""
    ranks, batch = budget.ranks, max(1, round(RANK_TOKENS / lengths.mean()))
    drawn = np.random.default_rng(0).choice(lengths, (STEPS, ranks * batch))
    rebalancer = BatchRebalanceSampler([], ranks * batch, ranks, grad_accum=1)

    def padded(samples: Ints) -> Any:
        return len(samples) * budget.cost(samples).max()

    def rebalanced(step: Ints) -> list[Any]:
        shares = rebalancer._assign(list(range(len(step))), step.tolist())
        return [padded(step[forward]) for (forward,) in shares]

    def ours(step: Ints) -> list[Any]:
        return [
            sum(budget.cost(step[x]).sum() for x in share) for share in split_step(step, budget)
        ]

    return {
        "random": [[padded(x) for x in np.split(step, ranks)] for step in drawn],
        "batch_rebalance": [rebalanced(step) for step in drawn],
        "hf_attn": [ours(step) for step in drawn],
    }
