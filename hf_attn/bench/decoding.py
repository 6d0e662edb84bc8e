"""Decoding, and a left-padded prefill of uneven prompts, against stock SDPA."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from hf_attn.bench.measure import Work, race
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table

UNEVEN = (512, 40, 200, 90)
STEPS = 8


@torch.no_grad()
def run(setup: Setup) -> Iterator[Table]:
    # One model for both: two copies of the weights differ in speed by where they lie in memory.
    model, uneven = setup.base, tuple(map(setup.scaled, UNEVEN))

    def using(attention: str, work: Work) -> None:
        before, model.config._attn_implementation = model.config._attn_implementation, attention
        work()
        model.config._attn_implementation = before

    def measure(title: str, work: Work, rounds: int) -> Table:
        return race(title, {x: partial(using, x, work) for x in ("sdpa", "hf_attn")}, rounds)

    for lengths in ((setup.scaled(128),), uneven):
        mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
        mask = mask.to(setup.device)
        title = f"decoding {STEPS} tokens after prompts of {lengths}"
        yield measure(title, partial(_decode, model, mask, _prefill(model, mask)), 5 * setup.rounds)
    yield measure(f"left-padded prefill of {uneven}", partial(_prefill, model, mask), setup.rounds)


def _prefill(model: PreTrainedModel, mask: Tensor) -> Any:
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    output = model(positions % 100, attention_mask=mask, position_ids=positions, logits_to_keep=1)
    return next(value for value in output.values() if hasattr(value, "crop"))


def _decode(model: PreTrainedModel, mask: Tensor, cache: Cache) -> None:
    for _ in range(STEPS):
        positions = mask.sum(dim=1, keepdim=True)
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        model(positions % 100, attention_mask=mask, position_ids=positions, past_key_values=cache)
    cache.crop(-STEPS)
