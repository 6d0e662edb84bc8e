"""The fused loss's memory against transformers' own, on one head, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_attn.bench.measure import Work, add_memory
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table
from hf_attn.loss.chunked import Logits, summed_loss

WAYS = ("stock", "hf_attn, frozen head", "hf_attn, trained head", "hf_attn, any head")
TARGETS, VOCABULARY, WIDTH = 8192, 151936, 896  # Qwen2.5-0.5B's head


def run(setup: Setup) -> Iterator[Table]:
    sizes = [setup.scaled(size) for size in (TARGETS, VOCABULARY, WIDTH)]
    table = Table("the loss of {:,} targets, vocabulary {:,}, width {}".format(*sizes))
    contenders = {way: partial(_prepare, way, setup.device, *sizes) for way in WAYS}
    yield add_memory(table, contenders, setup.device)


def _prepare(way: str, device: torch.device, count: int, vocabulary: int, width: int) -> Work:
    with device:
        linear = nn.Linear(width, vocabulary, bias=False).requires_grad_("trained" in way)
        hidden = torch.randn(count, width, requires_grad=True)
        targets = torch.randint(vocabulary, (count,))
    head = nn.Sequential(linear) if "any" in way else linear

    def work() -> None:
        if way == "stock":
            ForCausalLMLoss(head(hidden), targets, vocabulary, shift_labels=targets).backward()
        else:
            (summed_loss(head, hidden, targets, Logits(vocabulary=vocabulary)) / count).backward()

    return work
