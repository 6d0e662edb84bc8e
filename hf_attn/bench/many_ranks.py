"""Benchmarks of how work is divided among ranks: the planner, and one long sample."""

import math
import os
import random
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.multiprocessing.spawn import spawn
from transformers.trainer_pt_utils import BatchRebalanceSampler

from hf_attn.attention.boundaries import Ints
from hf_attn.bench.measure import Table, Work, add_memory, device_time, race
from hf_attn.bench.setup import LOSS_TOLERANCES, Setup
from hf_attn.parallel.ranks import from_all
from hf_attn.patches.apply import patch
from hf_attn.planning.cost import Budget
from hf_attn.planning.epoch import StepSize, plan_epoch
from hf_attn.planning.long_samples import Round, round_costs, slice_step
from hf_attn.planning.packs import split_step
from hf_attn.training.loader import PackedLoader
from hf_attn.training.step_source import attention_cost

RANK_TOKENS, STEPS = 8192, 3
LONGEST = 16 * RANK_TOKENS

PROCESSES, THIN_LAYERS, LONG_TOKENS = 2, 2, 8192


def bench_planner(setup: Setup) -> Iterator[Table]:
    """The planner's cost on millions of samples, and how evenly it loads the ranks."""
    lengths = np.array([len(row["labels"]) for row in setup.rows])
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
            start, rounds, stop = device_time(), slice_step(step, budget) or [], device_time()
            mean, whole = (
                budget.cost(step).sum() / ranks,
                max(_costs_of_whole_samples(step, budget)),
            )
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


def bench_long(setup: Setup) -> Iterator[Table]:
    """One long sample on two CPU processes: cut over both, against one of them idle."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        spawn(_run_rank, (setup, store, results), PROCESSES)
    yield results.get()


def _run_rank(rank: int, setup: Setup, store: str, results: "SimpleQueue[Table]") -> None:
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": PROCESSES,
        "LOCAL_WORLD_SIZE": PROCESSES,
    }
    os.environ.update({name: str(value) for name, value in place.items()}, OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", store, rank=rank, world_size=PROCESSES)
    accelerator = Accelerator(cpu=True)
    torch.set_num_threads(1)
    thin = patch(setup.thinned(THIN_LAYERS).base).requires_grad_().train()
    ids = random.Random(0).choices(range(thin.config.vocab_size), k=setup.scaled(LONG_TOKENS))
    model, figures = accelerator.prepare(thin), {}

    def step(name: str, sample: list[int]) -> None:
        limits = dict.fromkeys(("tokens_per_step", "max_tokens", "max_length"), len(sample))
        sliced = "context_parallel" in name
        (own,) = PackedLoader([sample], model, accelerator, context_parallel=sliced, **limits)
        model.zero_grad()
        start = time.process_time()
        for batch, weight in own.accumulate(model):
            accelerator.backward(model(**batch).loss * weight)
        busiest = max(from_all(time.process_time() - start))
        norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()
        figures[name] = {"CPU ms of the busier": 1000 * busiest, "gradient norm": norm}

    names = ("one process idle", "hf_attn, context_parallel")
    for name in names:  # a short warm-up
        step(name, ids[:512])
    title = (
        f"one sample of {len(ids):,} tokens on {PROCESSES} processes of one thread, "
        f"{THIN_LAYERS} layers"
    )
    table = race(title, {name: partial(step, name, ids) for name in names}, setup.rounds, warm=True)
    whole, sliced = (figures[name]["gradient norm"] for name in names)
    if not math.isclose(sliced, whole, rel_tol=LOSS_TOLERANCES[torch.float32]):
        raise SystemExit(f"{names[1]} has a gradient norm of {sliced}, not {whole}")
    for name in names:
        table.add(name, figures[name])
    if rank == 0:
        results.put(table)
    dist.destroy_process_group()
