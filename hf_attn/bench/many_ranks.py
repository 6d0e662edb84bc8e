"""Benchmarks of how work is divided among ranks: the planner, and one long sample."""

import os
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.multiprocessing.spawn import spawn
from transformers.trainer_pt_utils import BatchRebalanceSampler

from hf_attn.attention.boundaries import Ints
from hf_attn.bench.measure import Table, Work, add_memory, device_time, race, require_agreement
from hf_attn.bench.setup import Setup, lengths_of
from hf_attn.patches.apply import patch
from hf_attn.planning.cost import Budget
from hf_attn.planning.epoch import StepSize, plan_epoch
from hf_attn.planning.long_samples import round_costs, slice_step
from hf_attn.planning.packs import split_step
from hf_attn.training.loader import PackedLoader
from hf_attn.training.step_source import attention_cost

RANK_TOKENS, STEPS = 8192, 3
LONGEST = 16 * RANK_TOKENS

PROCESSES, THIN_LAYERS, LONG_TOKENS = 2, 2, 8192


def bench_planner(setup: Setup) -> Iterator[Table]:
    """The planner's cost on millions of samples, and how evenly it loads the ranks."""
    lengths = np.array(lengths_of(setup.rows))
    budget = partial(Budget, max_tokens=RANK_TOKENS, attention=attention_cost(setup.config))
    table = Table(f"planning and splitting an epoch for 64 ranks of {RANK_TOKENS:,} tokens")
    sizes = {
        f"{count:,} samples": partial(_prepare_planning, lengths, count, budget(ranks=64))
        for count in map(setup.scaled, (10**6, 10**7))
    }
    for name, prepare in sizes.items():
        work, start = prepare(), device_time()
        work()
        table.add(name, {"seconds": device_time() - start})
    yield add_memory(table, sizes, torch.device("cpu")) if setup.memory else table

    table = Table(f"the costliest rank above the mean, and its cost in tokens, over {STEPS} steps")
    for ranks in (8, 64, setup.scaled(1024)):
        for name, costs in _costs_by_sampler(lengths, budget(ranks=ranks)).items():
            highest = np.max(costs, axis=1).mean()
            figures = {"imbalance": highest / np.mean(costs) - 1, "cost": highest}
            table.add(f"{ranks} ranks, {name}", figures)
    table.notes.append("Trainer's samplers pad, and the padding counts in their cost.")
    yield table
    yield _long_samples_table(setup)


def _prepare_planning(lengths: Ints, count: int, budget: Budget) -> Work:
    drawn = np.random.default_rng(0).choice(lengths, count)
    size = StepSize(tokens=budget.ranks * RANK_TOKENS, samples=0)
    return lambda: sum(len(split_step(drawn[x], budget)) for x in plan_epoch(drawn, size, seed=0))


def _costs_by_sampler(lengths: Ints, budget: Budget) -> dict[str, list[list[float]]]:
    """For each way to divide samples among ranks, the costs as [steps, ranks]."""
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
        "hf_attn": [_costs_of_whole_samples(step, budget) for step in drawn],
    }


def _costs_of_whole_samples(step: Ints, budget: Budget) -> list[float]:
    return [sum(budget.cost(step[x]).sum() for x in share) for share in split_step(step, budget)]


def _long_samples_table(setup: Setup) -> Table:
    table = Table(f"the same for heavy-tailed lengths of up to {LONGEST:,} tokens")
    rng, attention = np.random.default_rng(0), attention_cost(setup.config)
    for ranks in sorted({16, *(max(16, setup.scaled(count)) for count in (64, 256, 1024))}):
        budget = Budget(ranks=ranks, max_tokens=RANK_TOKENS, attention=attention)
        steps = [_heavy_tailed(rng, 2 * ranks * RANK_TOKENS) for _ in range(STEPS)]
        mean = fmean(budget.cost(step).sum() / ranks for step in steps)
        whole = fmean(max(_costs_of_whole_samples(step, budget)) for step in steps)
        rounds = [round_costs(slice_step(step, budget) or [], budget) for step in steps]
        sliced = fmean(costs.max(axis=1).sum() for costs in rounds)
        for name, cost in (("whole samples", whole), ("context_parallel", sliced)):
            table.add(f"{ranks} ranks, {name}", {"imbalance": cost / mean - 1, "cost": cost})
    table.notes.append("With context_parallel, the cost sums each round's costliest forward.")
    return table


def _heavy_tailed(rng: np.random.Generator, tokens: int) -> Ints:
    """One longest sample, and then lengths from a Pareto distribution until the step is full."""
    drawn = (256 * (1 + rng.pareto(1.1, tokens // 256))).clip(max=LONGEST).astype(np.int64)
    lengths = np.append(LONGEST, drawn)
    return lengths[lengths.cumsum() <= tokens]


def bench_long(setup: Setup) -> Iterator[Table]:
    """One long sample on two CPU processes: cut over both, against one of them idle."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        spawn(_run_rank, (setup, store, results), PROCESSES)
    yield results.get()


def _run_rank(rank: int, setup: Setup, store: str, results: "SimpleQueue[Table]") -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=str(PROCESSES), LOCAL_WORLD_SIZE=str(PROCESSES))
    dist.init_process_group("gloo", store, rank=rank, world_size=PROCESSES)
    accelerator = Accelerator(cpu=True)
    torch.set_num_threads(1)
    thin = patch(setup.thinned(THIN_LAYERS).base).requires_grad_().train()
    ids = random.Random(0).choices(range(thin.config.vocab_size), k=setup.scaled(LONG_TOKENS))
    model, norms = accelerator.prepare(thin), {}

    def step(name: str, sample: list[int]) -> None:
        limits = dict.fromkeys(("tokens_per_step", "max_tokens", "max_length"), len(sample))
        sliced = "context_parallel" in name
        (own,) = PackedLoader([sample], model, accelerator, context_parallel=sliced, **limits)
        model.zero_grad()
        for batch, weight in own.accumulate(model):
            accelerator.backward(model(**batch).loss * weight)
        norms[name] = nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()

    names = ("one process idle", "hf_attn, context_parallel")
    for name in names:  # a short warm-up
        step(name, ids[:512])
    title = f"{THIN_LAYERS} layers on one sample of {len(ids):,} tokens, on {PROCESSES} processes"
    table = race(title, {name: partial(step, name, ids) for name in names}, setup.rounds, warm=True)
    whole, sliced = norms.values()
    require_agreement("the gradient norm of the slices", abs(sliced / whole - 1), setup.tolerance)
    if rank == 0:
        results.put(table)
    dist.barrier()
    os._exit(0)  # gloo's threads may abort a Python that ends just after a collective.
