"""One long sample on two CPU processes: cut over both, against one of them idle."""

import copy
import math
import os
import random
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.multiprocessing.spawn import spawn
from transformers import AutoModelForCausalLM, PreTrainedModel

from hf_attn.bench.measure import race
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table
from hf_attn.bench.trainers import AGREEMENT
from hf_attn.parallel.ranks import from_all
from hf_attn.patches.apply import patch
from hf_attn.training.loader import PackedLoader

RANKS, LAYERS, TOKENS = 2, 2, 8192


def run(setup: Setup) -> Iterator[Table]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        spawn(_run_rank, (setup, store, results), RANKS)
    yield results.get()


def _run_rank(rank: int, setup: Setup, store: str, results: "SimpleQueue[Table]") -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    os.environ.update({name: str(value) for name, value in place.items()}, OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    accelerator = Accelerator(cpu=True)
    torch.set_num_threads(1)
    thin = _thin_model(setup)
    ids = random.Random(0).choices(range(thin.config.vocab_size), k=setup.scaled(TOKENS))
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
    title = f"one sample of {len(ids):,} tokens on {RANKS} processes of one thread, {LAYERS} layers"
    table = race(title, {name: partial(step, name, ids) for name in names}, setup.rounds, warm=True)
    whole, sliced = (figures[name]["gradient norm"] for name in names)
    if not math.isclose(sliced, whole, rel_tol=AGREEMENT[torch.float32]):
        raise SystemExit(f"{names[1]} has a gradient norm of {sliced}, not {whole}")
    for name in names:
        table.add(name, figures[name])
    if rank == 0:
        results.put(table)
    dist.destroy_process_group()


def _thin_model(setup: Setup) -> PreTrainedModel:
    """The model's first layers with random weights, and as large a share of its vocabulary."""
    config = copy.deepcopy(setup.config)
    config.vocab_size = config.vocab_size * LAYERS // config.num_hidden_layers
    config.num_hidden_layers, config.pad_token_id = LAYERS, None
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:LAYERS]
    torch.manual_seed(0)
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    patch(model).train()
    return model
