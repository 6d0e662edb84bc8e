"""Benchmarks of training: on chats, shared prefixes, episodes, experts, images and pairs."""

import importlib.util
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer

from hf_attn.bench.measure import Table, device_time
from hf_attn.bench.operators import EXPERT_STACKS, bench_expert_layer, mixture_sizes
from hf_attn.bench.setup import SMOLLM, Row, Setup, lengths_of, make_row
from hf_attn.bench.trainer_race import (
    WITHOUT_ONEDNN,
    CommonArguments,
    TrainerFactory,
    best_stock_flash,
    in_batches_of,
    packed_trainer,
    race_trainers,
    stock_trainer,
    trl_contenders,
    trl_trainer,
)
from hf_attn.errors import InputError, as_input_error
from hf_attn.layers.linear import linear
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.models.parts import model_parts
from hf_attn.patches.apply import patch
from hf_attn.training.objectives.preference import DPO

SHARING = "hf_attn, share_prefixes"
LAYERS = 4  # of the random models. Every fourth layer of Qwen3.5 has attention.
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def bench_training(setup: Setup) -> Iterator[Table]:
    """Chats, against the best that Trainer and TRL can do, and against the floor."""
    samples = [{key: x[key] for key in ("input_ids", "labels")} for x in setup.typical_rows]
    lengths, stock = lengths_of(samples), partial(stock_trainer, samples)
    builders: dict[str, TrainerFactory] = {
        f"Trainer, padded, batch {setup.batch_size}": stock,
        "Trainer, batch_rebalance": partial(
            stock, strategy="batch_rebalance", size=max(1, setup.batch_size // 4)
        ),
    }
    if flash := best_stock_flash(setup.device):
        size = setup.max_tokens and round(setup.max_tokens * len(lengths) / sum(lengths))
        builders["Trainer, flattening on flash-attn"] = partial(stock, size=size, flatten=flash)
    # On SDPA, TRL pays for a mask over the whole pack, so short packs are its fastest.
    builders |= trl_contenders(samples, None, setup.max_tokens or 1)
    for name, share in (("hf_attn", False), (SHARING, True)):
        ours = partial(packed_trainer, samples, share_prefixes=share)
        builders |= {f"{name}, {WITHOUT_ONEDNN}": ours} if setup.device.type == "cpu" else {}
        builders[name] = ours

    before = _product_rates(setup)
    table = race_trainers(f"{Path(setup.model).name} on {setup.source}", setup, builders, lengths)
    stock_rate, our_rate = map(max, before, _product_rates(setup))
    operations, best_rate = needed_operations(setup, samples), max(stock_rate, our_rate)
    for name, row in table.rows.items():
        if not name.startswith(SHARING):  # which does with fewer products
            rate = best_rate if name == "hf_attn" else stock_rate
            row["of floor"] = operations / rate / row["seconds"]
    table.notes.append(
        f"A floor is the time of the needed products, {operations / 1e9:,.0f} GFLOP, at the best "
        f"rate measured here: {best_rate / 1e9:,.0f} GFLOP/s for hf_attn, and with torch's default "
        f"library {stock_rate / 1e9:,.0f} for the other rows."
    )
    yield replace(table, label="chats")


def needed_operations(setup: Setup, samples: list[Row]) -> float:
    """Frozen weights take part in two products, adapters and causal attention in three."""
    model, config, lengths = setup.with_lora(), setup.config, lengths_of(samples)
    head = model.get_output_embeddings().weight.numel()
    layers = [x for name, x in model.named_parameters() if "layers" in name and x.ndim > 1]
    # Experts' weights are stacked, and a token meets only some of them.
    used = [x.numel() * (config.num_experts_per_tok / len(x) if x.ndim == 3 else 1) for x in layers]
    token = sum(count * (2 + x.requires_grad) for count, x in zip(used, layers, strict=True))
    targets = sum(label != IGNORE_INDEX for x in samples for label in x["labels"][1:])
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = config.num_hidden_layers * config.num_attention_heads * head_dim
    attention = 3 * width * sum(length**2 for length in lengths)
    return float(2 * (token * sum(lengths) + 2 * head * targets + attention))


def _product_rates(setup: Setup) -> list[float]:
    """Operations a second in the fastest of many large products: torch's default, and ours."""
    products: dict[Callable[..., object], float] = {torch.mm: 0, linear: 0}
    for size in ((1000, 2000) if setup.device.type == "cpu" else (4096, 8192)) * 4:
        x = torch.randn(2 * [setup.scaled(size)], dtype=setup.dtype, device=setup.device)
        for product, best in products.items():
            start = device_time()
            product(x, x)
            products[product] = max(best, 2 * len(x) ** 3 / (device_time() - start))
    return list(products.values())


def bench_prefixes(setup: Setup) -> Iterator[Table]:
    """`share_prefixes` against our own packing without it. Generated samples get few layers."""
    if setup.data:
        whole, column = replace(setup, memory=False), setup.group_column
        yield _race_sharing(setup.source, whole, setup.typical_rows, group_column=column)
    thin, rng = setup.thinned(LAYERS), random.Random(0)
    text = partial(thin.random_text, rng)
    yield _race_sharing("nothing shared", thin, [make_row(text(64), text(64)) for _ in range(16)])
    prompt = text(1024)
    group = [make_row(prompt, text(32)) for _ in range(48)]
    title = f"{LAYERS} layers on answers to one prompt of {len(prompt):,} tokens"
    one_step = thin.using(thin.base, batch_size=len(group), max_tokens=2 * len(prompt))
    yield _race_sharing(title, one_step, group, tokens_per_step=None)

    for model_type in ("llama", "qwen3_5_text"):
        thin, turns = _episode(setup, model_type, setup.samples)
        limit = setup.scaled(512)
        builders = trl_contenders(turns, None)
        builders["packing"] = partial(packed_trainer, turns)
        builders[SHARING] = partial(packed_trainer, turns, share_prefixes=True, max_tokens=limit)
        title = f"{LAYERS} layers of {model_type} on an episode, sharing at max_tokens={limit}"
        yield race_trainers(title, thin, builders, lengths_of(turns), against="packing")


def _race_sharing(title: str, setup: Setup, samples: list[Row], **settings: Any) -> Table:
    ours = partial(packed_trainer, samples, **settings)
    builders = {"packing": ours, SHARING: partial(ours, share_prefixes=True)}
    return race_trainers(title, setup, builders, lengths_of(samples))


def bench_episodes(setup: Setup) -> Iterator[Table]:
    """An agent's episode against TRL, whose packing would gain nothing on samples this long."""
    _require_trl()
    thin, turns = _episode(setup, "llama", 16)
    builders = trl_contenders(turns, None)
    builders[SHARING] = partial(packed_trainer, turns, share_prefixes=True)
    title = f"{LAYERS} random Llama layers on each turn of an episode with reasoning"
    yield replace(race_trainers(title, thin, builders, lengths_of(turns)), label="episodes")


def _episode(setup: Setup, model_type: str, count: int) -> tuple[Setup, list[Row]]:
    """One step of what `train_on="each_turn"` makes of a chat: past turns lose their reasoning."""
    thin = setup.thinned(LAYERS, model_type)
    thin.batch_size, thin.max_tokens = count, None
    text = partial(thin.random_text, random.Random(0))
    history, turns = text(512), []
    for _ in range(count):
        question, reasoning, answer = text(48), text(64), text(16)
        turns.append(make_row(history + question, reasoning + answer))
        history += question + answer
    return thin, turns


def bench_experts(setup: Setup) -> Iterator[Table]:
    """LoRA on a mixture's attention and experts: one layer against peft, and chats against TRL."""
    yield from bench_expert_layer(setup)
    if not importlib.util.find_spec("trl"):
        return
    sizes = mixture_sizes(setup) | {"num_attention_heads": 8, "num_key_value_heads": 4}
    thin = setup.thinned(LAYERS, "qwen3_moe", **sizes, router_aux_loss_coef=0.0)
    thin.lora_targets = {"target_modules": r".*\.[qkvo]_proj", "target_parameters": EXPERT_STACKS}

    def fitted(ids: list[int]) -> list[int]:  # to the smaller vocabulary
        return [x if x == IGNORE_INDEX else x % thin.config.vocab_size for x in ids]

    samples = [{key: fitted(x[key]) for key in ("input_ids", "labels")} for x in setup.typical_rows]
    lengths = lengths_of(samples)
    # peft copies all experts in each forward, so here TRL gains from long packs.
    step = sum(lengths) * min(setup.batch_size, len(lengths)) // len(lengths)
    builders = trl_contenders(samples, step // 2 + 1, step)
    builders[SHARING] = partial(packed_trainer, samples, share_prefixes=True)
    title = f"{LAYERS} random Qwen3-MoE layers of {sizes['num_experts']} experts on {setup.source}"
    yield replace(race_trainers(title, thin, builders, lengths), label="experts")


def bench_images(setup: Setup) -> Iterator[Table]:
    """LoRA on the decoder of a model that sees, against TRL on the same files."""
    from datasets import Dataset

    from hf_attn.data.load import load_samples

    _require_trl()
    name = SMOLVLM if setup.model == SMOLLM else setup.model
    with as_input_error(f"cannot load {name} with images", OSError, ValueError, ImportError):
        processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
        model: Any = AutoModelForImageTextToText.from_pretrained(name, dtype=setup.dtype)
    decoder = {x for x in model_parts(model)[1].modules() if isinstance(x, torch.nn.Linear)}
    targets = {"target_modules": [path for path, x in model.named_modules() if x in decoder]}
    for pictures, questions, label in ((2, 1, "1 question"), (1, 5, "5 questions")):
        with TemporaryDirectory() as folder:
            chats = _chats_about_pictures(Path(folder), setup.scaled(pictures), questions)
            rows = list(load_samples(Dataset.from_list(chats), processor, streaming=True))
            for row in rows:  # TRL also learns what the template writes after the end of the turn.
                first = next(n for n, label in enumerate(row["labels"]) if label != IGNORE_INDEX)
                row["labels"] = row["labels"][:first] + row["input_ids"][first:]
            builders: dict[str, TrainerFactory] = {
                f"TRL, batch {size}": partial(trl_trainer, chats, size=size, processor=processor)
                for size in (1, len(chats))
            }
            builders[SHARING] = partial(packed_trainer, rows, share_prefixes=True)
            seeing = setup.using(model, batch_size=len(chats), lora_targets=targets)
            title = f"{Path(name).name} on {label} about each image of one tile"
            table = race_trainers(title, seeing, builders, lengths_of(rows))
            yield replace(table, label=f"images, {label} each")


def _chats_about_pictures(folder: Path, pictures: int, questions: int) -> list[Row]:
    import PIL.Image

    rng, chats = np.random.default_rng(0), []
    for picture in range(pictures):
        file = folder / f"{picture}.png"
        PIL.Image.fromarray(rng.integers(0, 256, (512, 512, 3), np.uint8)).save(file)
        for number in range(questions):
            question = {"role": "user", "content": f"How many dots are in row {number}?"}
            answer = {"role": "assistant", "content": f"There are {rng.integers(512)} of them."}
            chats.append({"prompt": [question], "completion": [answer], "images": [str(file)]})
    return chats


def bench_dpo(setup: Setup) -> Iterator[Table]:
    """DPO against TRL's `DPOTrainer`, on the same tokens."""
    from hf_attn.data.load import load_pairs

    _require_trl()
    if setup.data is None:
        raise InputError("the dpo benchmark needs --data with prompt, chosen and rejected")
    rows = list(load_pairs(setup.data, setup.tokenizer))
    pairs = random.Random(0).sample(rows, min(setup.samples, len(rows)))
    trl, size = partial(_trl_dpo_trainer, pairs), setup.batch_size
    builders: dict[str, TrainerFactory] = {
        f"TRL, {size} pairs a batch": partial(trl, size=size),
        "TRL, one pair at a time": partial(trl, size=1),
        "TRL with hf_attn.patch": partial(trl, size=size, patched=True),
        "hf_attn": partial(_packed_dpo_trainer, pairs),
    }
    lengths = [sum(len(pair[f"{side}_labels"]) for side in DPO.sides) for pair in pairs]
    title = f"DPO of {Path(setup.model).name} on {setup.source}"
    yield race_trainers(title, setup, builders, lengths)


def _packed_dpo_trainer(pairs: list[Row], setup: Setup, arguments: CommonArguments) -> Trainer:
    """An objective keeps state, so each trainer gets its own."""
    return packed_trainer(pairs, setup, arguments, DPO(), share_prefixes=True, tokens_per_step=None)


def _trl_dpo_trainer(
    pairs: list[Row], setup: Setup, arguments: CommonArguments, size: int, patched: bool = False
) -> Trainer:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class WithReadyTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: object, **__: object) -> Dataset:
            return dataset

    rows = []
    for pair in pairs:
        start = min(pair[f"{side}_labels"].count(IGNORE_INDEX) for side in DPO.sides)
        answers = {f"{side}_ids": pair[f"{side}_input_ids"][start:] for side in DPO.sides}
        rows.append({"prompt_ids": pair["chosen_input_ids"][:start], **answers})
    arguments = in_batches_of(size, arguments)
    args = DPOConfig(**arguments, max_length=None, gradient_checkpointing=False)
    model = patch(setup.with_lora(), share_prefixes=True) if patched else setup.with_lora()
    data = Dataset.from_list(rows)
    return WithReadyTokens(model, args=args, train_dataset=data, processing_class=setup.tokenizer)


def _require_trl() -> None:
    if not importlib.util.find_spec("trl"):
        raise InputError("this benchmark compares with TRL: pip install trl")
