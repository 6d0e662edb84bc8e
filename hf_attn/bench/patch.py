"""One LoRA training loop over padded batches, stock and with `hf_attn.patch`."""

from collections.abc import Iterator
from functools import partial

import torch

from hf_attn import patch
from hf_attn.bench.measure import Work, add_memory, race
from hf_attn.bench.setup import Setup, count_tokens
from hf_attn.bench.table import Table
from hf_attn.bench.trainers import AGREEMENT
from hf_attn.bench.training import pad


def run(setup: Setup) -> Iterator[Table]:
    losses: dict[str, list[float]] = {"stock": [], "hf_attn.patch": []}
    contenders = {way: partial(_prepare, setup, way != "stock", losses[way]) for way in losses}
    title = f"padded batches of {setup.batch_size}, {count_tokens(setup.typical):,} real tokens"
    table = race(title, {way: prepare() for way, prepare in contenders.items()}, setup.rounds)
    difference = max(abs(a / b - 1) for a, b in zip(*losses.values(), strict=True))
    if not difference < AGREEMENT[setup.dtype]:
        raise SystemExit(f"the losses differ by {difference:.1e}")
    table.notes.append(f"The losses of all steps agree within {difference:.1e}.")
    yield add_memory(table, contenders, setup.device) if setup.memory else table


def _prepare(setup: Setup, patched: bool, losses: list[float]) -> Work:
    model, size = setup.with_lora().train(), setup.batch_size
    model = patch(model) if patched else model
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=2e-4)
    batches = [pad(setup.typical[n : n + size]) for n in range(0, len(setup.typical), size)]

    def work() -> None:
        for batch in batches:
            loss = model(**{k: x.to(setup.device) for k, x in batch.items()}, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    return work
