"""LoRA training: `PackedTrainer` against the best that Trainer and TRL can do, and the floor."""

import importlib.util
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments
from transformers.utils.import_utils import is_flash_attn_2_available

from hf_attn.bench.measure import now
from hf_attn.bench.setup import Sample, Setup, count_tokens
from hf_attn.bench.table import Table
from hf_attn.bench.trainers import Build, CommonArguments, in_batches_of, packed, race_trainers
from hf_attn.layers.products import linear
from hf_attn.loss.chunked import IGNORE_INDEX


def run(setup: Setup) -> Iterator[Table]:
    samples = [{key: x[key] for key in ("input_ids", "labels")} for x in setup.typical]
    tokens = count_tokens(samples)
    # With max_tokens, those that pack get forwards of that size too.
    flat = round(setup.max_tokens * len(samples) / tokens) if setup.max_tokens else setup.batch_size
    stock = partial(stock_trainer, samples)
    builders: dict[str, Build] = {
        f"Trainer, padded, batch {setup.batch_size}": stock,
        "Trainer, group_by_length": partial(stock, strategy="group_by_length"),
        "Trainer, batch_rebalance": partial(
            stock, strategy="batch_rebalance", size=max(1, setup.batch_size // 4)
        ),
        "Trainer, one sample at a time": partial(stock, size=1),
        "Trainer, flattening on SDPA": partial(stock, size=flat, flatten="sdpa"),
    }
    if setup.device.type == "cuda" and is_flash_attn_2_available():
        flash = partial(stock, size=flat, flatten="flash_attention_2")
        builders["Trainer, flattening on flash-attn"] = flash
    if importlib.util.find_spec("trl"):
        builders["TRL, one sample at a time"] = partial(_trl, samples, max_length=None)
        shortest = 128 * math.ceil(max(len(x["labels"]) for x in samples) / 128)  # cuts nothing
        for length in sorted({shortest, max(shortest, setup.max_tokens or 1024)}):
            builders[f"TRL, packing to {length}"] = partial(_trl, samples, max_length=length)
    builders["hf_attn"] = partial(packed, samples)
    builders["hf_attn, share_prefixes"] = partial(packed, samples, share_prefixes=True)

    rate = _best_rate(setup)
    table = race_trainers("training", setup, builders, len(samples), tokens)
    rate = max(rate, _best_rate(setup))
    floor = _needed_operations(setup, samples) / rate
    for name, row in table.rows.items():
        row |= {} if "share_prefixes" in name else {"of floor": floor / row["seconds"]}
    table.notes.append(
        f"The floor is {floor:.3g} s: the needed products at this machine's best rate, "
        f'{rate / 1e9:,.0f} GFLOP/s. So "of floor" is the model-FLOP utilisation.'
    )
    yield table


def pad(samples: list[Sample]) -> dict[str, torch.Tensor]:
    ids, labels = ([torch.tensor(x[key]) for x in samples] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, True),
        "labels": pad_sequence(labels, True, IGNORE_INDEX),
        "attention_mask": pad_sequence([torch.ones_like(x) for x in ids], True),
    }


def stock_trainer(
    samples: list[Sample],
    setup: Setup,
    arguments: CommonArguments,
    strategy: str = "sequential",  # They are drawn at random, in an order with typical padding.
    size: int | None = None,
    flatten: str | None = None,
) -> Trainer:
    arguments = in_batches_of(size or setup.batch_size, arguments)
    args = TrainingArguments(**arguments, train_sampling_strategy=strategy)
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=flatten != "sdpa")
    return Trainer(setup.with_lora(flatten or "sdpa"), args, collator if flatten else pad, samples)


def _trl(
    samples: list[Sample], setup: Setup, arguments: CommonArguments, max_length: int | None
) -> Trainer:
    from datasets import Dataset, disable_progress_bars
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    rows = [
        {
            "input_ids": x["input_ids"],
            "completion_mask": [int(y != IGNORE_INDEX) for y in x["labels"]],
        }
        for x in samples
    ]
    args = SFTConfig(
        **in_batches_of(1, arguments),
        packing=max_length is not None,
        max_length=max_length,
        completion_only_loss=True,
        gradient_checkpointing=False,
    )
    model, data = setup.with_lora(), Dataset.from_list(rows)
    return SFTTrainer(model, args, train_dataset=data, processing_class=setup.tokenizer)


def _needed_operations(setup: Setup, samples: list[Sample]) -> float:
    """Frozen weights take part in two products, adapters and causal attention in three."""
    model, config = setup.with_lora(), setup.config
    head = model.get_output_embeddings().weight.numel()
    layers = [x for name, x in model.named_parameters() if "layers" in name and x.ndim > 1]
    # Experts' weights are stacked, and a token meets only some of them.
    used = [x.numel() * (config.num_experts_per_tok / len(x) if x.ndim == 3 else 1) for x in layers]
    token = sum(count * (2 + x.requires_grad) for count, x in zip(used, layers, strict=True))
    targets = sum(label != IGNORE_INDEX for x in samples for label in x["labels"][1:])
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = config.num_hidden_layers * config.num_attention_heads * head_dim
    attention = 3 * width * sum(len(x["labels"]) ** 2 for x in samples)
    return float(2 * (token * count_tokens(samples) + 2 * head * targets + attention))


def _best_rate(setup: Setup) -> float:
    """Operations a second in the fastest of many large products, by any library that torch has."""
    rates = []
    for size in (1000, 2000) if setup.device.type == "cpu" else (4096, 8192):
        x = torch.randn(size, size, dtype=setup.dtype, device=setup.device)
        for product in (torch.mm, linear) * 5:
            start = now()
            product(x, x)
            rates.append(2 * size**3 / (now() - start))
    return max(rates)
