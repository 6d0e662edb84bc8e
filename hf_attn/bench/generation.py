"""Decoding, and a left-padded prefill of uneven prompts, against stock SDPA.

python -m hf_attn.bench.generation [--model NAME] [--device cuda]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from hf_attn.bench.timing import race

UNEVEN = (512, 40, 200, 90)
STEPS = 8


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args(argv)
    dtype = torch.float32 if options.device == "cpu" else "auto"
    # One model for both: two copies of the weights differ in speed by where they lie in memory.
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model.to(options.device)

    def measure(title: str, work: Callable[[], object], rounds: int) -> None:
        def using(attention: str) -> None:
            model.config._attn_implementation = attention
            work()

        race(title, {name: partial(using, name) for name in ("sdpa", "hf_attn")}, rounds)

    for lengths in ((128,), UNEVEN):
        mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
        mask = mask.to(options.device)
        title = f"decoding {STEPS} tokens after prompts of {lengths}"
        measure(title, partial(_decode, model, mask, _prefill(model, mask)), options.rounds)
    measure(f"prefill of {UNEVEN}", partial(_prefill, model, mask), max(1, options.rounds // 3))


def _prefill(model: Any, mask: Tensor) -> Any:
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    output = model(positions % 100, attention_mask=mask, position_ids=positions, logits_to_keep=1)
    return next(value for value in output.values() if hasattr(value, "crop"))


def _decode(model: Any, mask: Tensor, cache: Any) -> None:
    for _ in range(STEPS):
        positions = mask.sum(dim=1, keepdim=True)
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        model(positions % 100, attention_mask=mask, position_ids=positions, past_key_values=cache)
    cache.crop(-STEPS)


if __name__ == "__main__":
    main()
