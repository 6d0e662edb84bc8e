"""One LoRA training loop over padded batches, stock and with `hf_attn.patch`.

python -m hf_attn.bench.training --data FILE [--model NAME] [--batches 4]
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from hf_attn import patch
from hf_attn.bench.memory import compare_memory
from hf_attn.bench.timing import race
from hf_attn.data.records import read_records
from hf_attn.data.samples import to_sample

BATCH_SIZE = 8
Batch = dict[str, torch.Tensor]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a file as `train` reads it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args(argv)
    batches = _typical_batches(options)
    real = sum(int(batch["attention_mask"].sum()) for batch in batches)
    padded = sum(batch["input_ids"].numel() for batch in batches)
    title = f"{len(batches)} batches of {BATCH_SIZE}: {real:,} real tokens, {padded:,} padded"
    losses: dict[str, list[float]] = {"stock": [], "patched": []}
    contenders = {way: partial(_prepare, way, options, batches, losses[way]) for way in losses}
    race(title, {way: prepare() for way, prepare in contenders.items()}, options.rounds)
    difference = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    print(f"  the losses differ by at most {difference:.1e}")
    compare_memory(title, dict(contenders), options.device)


def _typical_batches(options: argparse.Namespace) -> list[Batch]:
    """Of many random draws, the one whose padding is most like that of a whole shuffled epoch."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    samples = [to_sample(record, tokenizer) for record in read_records(options.data)]
    rng = random.Random(0)
    draws = [[rng.sample(samples, BATCH_SIZE) for _ in range(options.batches)] for _ in range(200)]
    lengths = torch.tensor(
        [[[len(s["input_ids"]) for s in batch] for batch in draw] for draw in draws]
    )
    sizes = torch.stack([lengths.sum(dim=(1, 2)), lengths.amax(dim=2).sum(dim=1)], dim=1).float()
    typical = draws[int((sizes / sizes.mean(dim=0) - 1).norm(dim=1).argmin())]
    return [dict(DataCollatorForSeq2Seq(tokenizer)(batch)) for batch in typical]


def _prepare(
    way: str, options: argparse.Namespace, batches: list[Batch], losses: list[float]
) -> Callable[[], object]:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = (
        get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
        .to(options.device)
        .train()
    )
    if way == "patched":
        patch(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)

    def work() -> None:
        for batch in batches:
            loss = model(
                **{key: x.to(options.device) for key, x in batch.items()}, use_cache=False
            ).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    return work


if __name__ == "__main__":
    main()
