"""The planner's cost on millions of samples, and how evenly it loads the ranks."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from transformers.trainer_pt_utils import BatchRebalanceSampler

from hf_attn.attention.boundaries import Ints
from hf_attn.bench.measure import Work, add_memory, now
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table
from hf_attn.packing.planner import Budget, StepSize, plan_epoch, split_step
from hf_attn.packing.slicing import Round, round_costs, slice_step
from hf_attn.training.options import attention_cost

RANK_TOKENS, STEPS = 8192, 3
LONGEST = 16 * RANK_TOKENS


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
    yield _long_samples(setup)


def _prepare(lengths: Ints, count: int, budget: Budget) -> Work:
    drawn = np.random.default_rng(0).choice(lengths, count)
    size = StepSize(tokens=budget.ranks * RANK_TOKENS, samples=0)
    return lambda: sum(len(split_step(drawn[x], budget)) for x in plan_epoch(drawn, size, seed=0))


def _costs(lengths: Ints, budget: Budget) -> dict[str, list[list[float]]]:
    """For each way, [steps, ranks]."""
    ranks, batch = budget.ranks, max(1, round(RANK_TOKENS / lengths.mean()))
    drawn = np.random.default_rng(0).choice(lengths, (STEPS, ranks * batch))
    rebalancer = BatchRebalanceSampler([], ranks * batch, ranks, grad_accum=1)

    def padded(samples: Ints) -> float:
        return len(samples) * float(budget.cost(samples).max())

    def rebalanced(step: Ints) -> list[float]:
        shares = rebalancer._assign(list(range(len(step))), step.tolist())
        return [padded(step[forward]) for (forward,) in shares]

    return {
        "random": [[padded(x) for x in np.split(step, ranks)] for step in drawn],
        "batch_rebalance": [rebalanced(step) for step in drawn],
        "hf_attn": [_whole_costs(step, budget) for step in drawn],
    }


def _whole_costs(step: Ints, budget: Budget) -> list[float]:
    return [sum(budget.cost(step[x]).sum() for x in share) for share in split_step(step, budget)]


def _long_samples(setup: Setup) -> Table:
    table = Table(f"heavy-tailed lengths up to {LONGEST:,} tokens, over {STEPS} steps")
    config, rng = setup.config, np.random.default_rng(0)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    token_mib = 2 * heads * width * torch.bfloat16.itemsize / 2**20
    for ranks in sorted({16, *(max(16, setup.scaled(count)) for count in (64, 256, 1024))}):
        budget = Budget(ranks=ranks, max_tokens=RANK_TOKENS, attention=attention_cost(config))
        sums = np.zeros(6)
        for _ in range(STEPS):
            step = _heavy_tailed(rng, 2 * ranks * RANK_TOKENS)
            start, rounds, stop = now(), slice_step(step, budget) or [], now()
            mean, whole = budget.cost(step).sum() / ranks, max(_whole_costs(step, budget))
            sliced = round_costs(rounds, budget).max(axis=1).sum()
            fetched, gathered = np.sum([_traffic(forwards) for forwards in rounds], axis=0)
            sums += mean, whole, sliced, fetched, gathered, stop - start
        mean, whole, sliced, fetched, gathered, seconds = sums / STEPS
        table.add(f"{ranks} ranks, whole samples", {"imbalance": whole / mean - 1, "cost": whole})
        figures = {
            "imbalance": sliced / mean - 1,
            "cost": sliced,
            "MiB fetched": fetched * token_mib,
            "MiB all-gathered": gathered * token_mib,
            "seconds": seconds,
        }
        table.add(f"{ranks} ranks, context_parallel", figures)
    table.notes += [
        "With context_parallel, the cost is the sum of each round's costliest forward.",
        "MiB are bf16 keys and values, over all ranks, in one layer's forward, with no window.",
    ]
    return table


def _heavy_tailed(rng: np.random.Generator, tokens: int) -> Ints:
    """One longest sample, and then lengths from a Pareto distribution until the step is full."""
    drawn = (256 * (1 + rng.pareto(1.1, tokens // 256))).clip(max=LONGEST).astype(np.int64)
    lengths = np.append(LONGEST, drawn)
    return lengths[lengths.cumsum() <= tokens]


def _traffic(forwards: Round) -> tuple[int, int]:
    """The tokens whose keys the ranks fetch, and what an all-gather of the round would bring."""
    fetched = held = 0
    for spans in forwards:
        own = sum(stop - start for _, start, stop in spans)
        seen = {sample: stop for sample, _, stop in sorted(spans)}
        fetched, held = fetched + sum(seen.values()) - own, held + own
    return fetched, held * (len(forwards) - 1) if fetched else 0
