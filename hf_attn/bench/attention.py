"""Attention forward and backward over packs, against SDPA with transformers' stock mask."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn import AttentionContext, SeqInfo, run_attention, select_attention_backend
from hf_attn.bench.measure import race
from hf_attn.bench.rivals import gpu_rivals
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table
from hf_attn.checks.conformance import TOLERANCES
from hf_attn.checks.reference import relative_error

HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64  # SmolLM2-135M's
Steps = dict[str, Callable[[], object]]


def run(setup: Setup) -> Iterator[Table]:
    rng, tokens = random.Random(0), setup.scaled(4096 if setup.device.type == "cpu" else 16384)
    short = [rng.randint(4, 24) for _ in range(tokens)]
    # Many packs, since one's time depends on whether it drew the longest sample.
    given = _packs([len(row["labels"]) for row in setup.rows], tokens)[: 32 if setup.data else 4]
    workloads = {
        setup.data or "generated chats": given,
        "4 to 24 tokens": _packs(short, tokens)[:1],
    }
    for title, packs in workloads.items():
        steps = [_steps(lengths, setup.device, setup.dtype) for lengths in packs]
        yield race(
            f"attention, {title}: {sum(map(len, packs))} samples in {len(packs)} x {tokens:,}",
            {name: partial(_run_all, steps, name) for name in steps[0]},
            setup.rounds * (1 if setup.device.type == "cpu" else 5),
        )


def _packs(lengths: list[int], tokens: int) -> list[list[int]]:
    packs: list[list[int]] = [[]]
    for length in lengths:
        if packs[-1] and sum(packs[-1]) + length > tokens:
            packs.append([])
        packs[-1].append(length)
    return packs


def _run_all(steps: list[Steps], name: str) -> None:
    for contenders in steps:
        contenders[name]()


def _steps(lengths: list[int], device: torch.device, dtype: torch.dtype) -> Steps:
    """Each contender's forward and backward on one pack, checked to give the same results."""
    tokens = sum(lengths)
    q, k, v = (
        torch.randn(1, tokens, heads, HEAD_DIM, device=device, dtype=dtype)
        .transpose(1, 2)
        .requires_grad_()
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    grad = torch.randn(1, tokens, HEADS, HEAD_DIM, device=device, dtype=dtype)
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
    mask = (sample[:, None] == sample).tril()[None, None]
    context = AttentionContext(seq_info=(seq_info := SeqInfo.from_lengths(lengths).to(device)))

    def stock() -> Tensor:  # With a mask, transformers repeats K and V.
        keys, values = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
        return F.scaled_dot_product_attention(q, keys, values, mask).transpose(1, 2)

    def step(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        return (out := forward()), *torch.autograd.grad(out, (q, k, v), grad)

    backend = select_attention_backend(q, k, v, context=context)
    forwards: dict[str, Callable[[], Tensor]] = {
        "SDPA, stock mask": stock,
        f"hf_attn ({backend})": partial(run_attention, q, k, v, context=context),
    }
    rivals = gpu_rivals(q, k, v, seq_info, sample) if device.type == "cuda" else {}
    expected = step(stock)
    for name, forward in (forwards | rivals).items():
        try:
            error = max(map(relative_error, step(forward), expected))
        except (RuntimeError, TypeError, ImportError) as failure:
            if name not in rivals:
                raise
            print(f"{name} does not run here: {str(failure).splitlines()[0]}")
            continue
        if error > 2 * TOLERANCES[dtype]:
            raise SystemExit(f"{name} differs from SDPA by {error:.1e}")
        forwards[name] = forward
    return {name: partial(step, forward) for name, forward in forwards.items()}
