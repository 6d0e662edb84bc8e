"""The fused loss against transformers' own, on one head, forward and backward.

python -m hf_attn.bench.loss [--targets 8192 --vocabulary 151936 --width 896]
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_attn.bench.memory import compare_memory
from hf_attn.bench.timing import race
from hf_attn.loss.chunked import Logits, summed_loss

WAYS = ("stock", "fused, bare head", "fused, any head")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=int, default=8192)
    parser.add_argument("--vocabulary", type=int, default=151936)  # Qwen2.5-0.5B's, as is the width
    parser.add_argument("--width", type=int, default=896)
    parser.add_argument("--train_head", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=0, help="also time them, this many times")
    options = parser.parse_args(argv)
    contenders = {way: partial(_prepare, way, options) for way in WAYS}
    title = f"{options.targets:,} targets, vocabulary {options.vocabulary:,}, width {options.width}"
    if options.rounds:
        race(title, {way: prepare() for way, prepare in contenders.items()}, options.rounds)
    compare_memory(title, dict(contenders), options.device)


def _prepare(way: str, options: argparse.Namespace) -> Callable[[], object]:
    vocabulary = options.vocabulary
    with torch.device(options.device):
        linear = nn.Linear(options.width, vocabulary, bias=False).requires_grad_(options.train_head)
        hidden = torch.randn(options.targets, options.width, requires_grad=True)
        targets = torch.randint(vocabulary, (options.targets,))
    head = nn.Sequential(linear) if way == "fused, any head" else linear

    def work() -> None:
        if way == "stock":
            ForCausalLMLoss(head(hidden), targets, vocabulary, shift_labels=targets).backward()
        else:
            (
                summed_loss(head, hidden, targets, Logits(vocabulary=vocabulary)) / len(targets)
            ).backward()

    return work


if __name__ == "__main__":
    main()
