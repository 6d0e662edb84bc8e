"""Attention forward and backward over one pack, against SDPA with transformers' stock mask.

python -m hf_attn.bench.attention [--data FILE] [--device cuda --tokens 16384]
"""

import argparse
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

from hf_attn import AttentionContext, SeqInfo, run_attention, select_attention_backend
from hf_attn.bench.rivals import gpu_rivals
from hf_attn.bench.timing import race
from hf_attn.checks.conformance import TOLERANCES
from hf_attn.checks.reference import relative_error
from hf_attn.data.records import read_records
from hf_attn.data.samples import to_sample

HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64  # SmolLM2-135M's


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="take lengths from this file, as `train` reads it"
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(argv)
    rng = random.Random(0)
    sources = {
        "log-normal lengths, median 124": iter(lambda: 1 + int(rng.lognormvariate(4.82, 0.6)), 0),
        "samples of 4 to 24 tokens": iter(lambda: rng.randint(4, 24), 0),
    }
    if options.data:
        tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
        lengths = [
            len(to_sample(row, tokenizer)["input_ids"]) for row in read_records(options.data)
        ]
        random.Random(0).shuffle(lengths)
        sources[f"lengths of {options.data.name}"] = cycle(lengths)
    for title, source in sources.items():
        _measure(title, _fill(source, options.tokens), options.device, options.rounds)


def _fill(source: Iterator[int], tokens: int) -> list[int]:
    lengths: list[int] = []
    while (room := tokens - sum(lengths)) > 0:
        lengths.append(min(next(source), room))
    return lengths


def _measure(title: str, lengths: list[int], device: torch.device, rounds: int) -> None:
    dtype, tokens = torch.float32, sum(lengths)
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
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
    title = f"{title}: {len(lengths)} samples, {tokens:,} tokens, {dtype} on {device}"
    race(title, {name: partial(step, forward) for name, forward in forwards.items()}, rounds)


if __name__ == "__main__":
    main()
