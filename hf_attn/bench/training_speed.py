"""Benchmarks of trainers: each runs one epoch of LoRA on the same samples."""

import contextlib
import gc
import importlib.util
import io
import math
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments

from hf_attn.attention.backends import common, flash
from hf_attn.bench.measure import OwnTiming, Table, Work, add_memory, device_time, race
from hf_attn.bench.setup import LOSS_TOLERANCES, Row, Setup, count_tokens, make_row, padded_batch
from hf_attn.errors import InputError
from hf_attn.layers.products import linear
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.prefix_tree import sort_by_prefix
from hf_attn.patches.apply import patch
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.objectives.preference import DPO
from hf_attn.training.trainer import PackedTrainer

SHARING = "hf_attn, share_prefixes"
TURNS = 8
EPISODE_TURNS, EPISODE_LAYERS = 32, 4  # Every fourth layer of Qwen3.5 has attention.

CommonArguments = dict[str, Any]  # the training arguments that all contenders are given
TrainerFactory = Callable[[Setup, CommonArguments], Trainer]


def bench_training(setup: Setup) -> Iterator[Table]:
    """LoRA training against the best that Trainer and TRL can do, and against the floor."""
    samples = [{key: x[key] for key in ("input_ids", "labels")} for x in setup.typical_rows]
    tokens = count_tokens(samples)
    # With max_tokens, those that pack get forwards of that size too.
    flat = round(setup.max_tokens * len(samples) / tokens) if setup.max_tokens else setup.batch_size
    stock = partial(stock_trainer, samples)
    builders: dict[str, TrainerFactory] = {
        f"Trainer, padded, batch {setup.batch_size}": stock,
        "Trainer, group_by_length": partial(stock, strategy="group_by_length"),
        "Trainer, batch_rebalance": partial(
            stock, strategy="batch_rebalance", size=max(1, setup.batch_size // 4)
        ),
        "Trainer, one sample at a time": partial(stock, size=1),
        "Trainer, flattening on SDPA": partial(stock, size=flat, flatten="sdpa"),
    }
    if attention := best_stock_flash(setup.device):
        builders["Trainer, flattening on flash-attn"] = partial(stock, size=flat, flatten=attention)
    if importlib.util.find_spec("trl"):
        builders["TRL, one sample at a time"] = partial(_trl_sft_trainer, samples, max_length=None)
        shortest = 128 * math.ceil(max(len(x["labels"]) for x in samples) / 128)  # cuts nothing
        for length in sorted({shortest, max(shortest, setup.max_tokens or 1024)}):
            builders[f"TRL, packing to {length}"] = partial(
                _trl_sft_trainer, samples, max_length=length
            )
    builders["hf_attn"] = partial(packed_trainer, samples)
    builders["hf_attn, share_prefixes"] = partial(packed_trainer, samples, share_prefixes=True)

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


def best_stock_flash(device: torch.device) -> str | None:
    """The `attn_implementation` that gives transformers the flash kernel that hf_attn would use."""
    if (card := common.capability(device)) is not None:
        for build in flash.BUILDS:
            if flash.why_unusable(build, card) is None:
                return build.repository or f"flash_attention_{build.version}"
    return None


def stock_trainer(
    samples: list[Row],
    setup: Setup,
    arguments: CommonArguments,
    strategy: str = "sequential",  # They are drawn at random, in an order with typical padding.
    size: int | None = None,
    flatten: str | None = None,
) -> Trainer:
    """Trainer on padded batches of `size`, or on flattened ones with the attention `flatten`."""
    arguments = in_batches_of(size or setup.batch_size, arguments)
    args = TrainingArguments(**arguments, train_sampling_strategy=strategy)
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=flatten != "sdpa")
    return Trainer(
        setup.with_lora(flatten or "sdpa"), args, collator if flatten else padded_batch, samples
    )


def _trl_sft_trainer(
    samples: list[Row], setup: Setup, arguments: CommonArguments, max_length: int | None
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


def _needed_operations(setup: Setup, samples: list[Row]) -> float:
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
            start = device_time()
            product(x, x)
            rates.append(2 * size**3 / (device_time() - start))
    return max(rates)


def bench_prefixes(setup: Setup) -> Iterator[Table]:
    """`share_prefixes` against our own packing without it."""
    rng, setup = random.Random(0), replace(setup, memory=False)

    def text(length: int) -> list[int]:
        return setup.random_ids(setup.scaled(length), rng)

    prompt = text(1024)

    def answers(count: int, length: int) -> tuple[str, list[Row]]:
        title = f"{count} answers of {setup.scaled(length)} tokens to a prompt of {len(prompt):,}"
        return title, [make_row(prompt, text(length)) for _ in range(count)]

    if setup.data:
        yield _race_sharing(setup, setup.data, setup.typical_rows, group_column=setup.group_column)
    yield _race_sharing(setup, *answers(8, 64))
    yield _race_sharing(setup, "nothing shared", [make_row(text(64), text(64)) for _ in range(16)])

    # What train_on="each_turn" makes of a chat: earlier turns keep their answers alone.
    history, turns = text(24), []
    for _ in range(TURNS):
        question, reasoning, answer = text(48), text(128), text(48)
        turns.append(make_row(history + question, reasoning + answer))
        history += question + answer
    yield _race_sharing(
        replace(setup, batch_size=TURNS), f"each of {TURNS} turns, with reasoning", turns
    )

    title, group = answers(48, 32)
    limit = setup.max_tokens or 2 * len(prompt)
    one_step = replace(setup, batch_size=len(group), max_tokens=limit)
    yield _race_sharing(one_step, f"{title}, at max_tokens={limit}", group, tokens_per_step=None)
    for model_type in ("llama", "qwen3_5_text"):
        yield _race_episode(setup, model_type)


def _race_episode(setup: Setup, model_type: str) -> Table:
    """An agent's episode as one step. Without sharing, each of its samples runs whole."""
    thin, rng = setup.thinned(EPISODE_LAYERS, model_type), random.Random(0)

    def text(length: int) -> list[int]:
        return thin.random_ids(setup.scaled(length), rng)

    history, turns = text(512), []
    for _ in range(EPISODE_TURNS):
        question, reasoning, answer = text(48), text(64), text(16)
        turns.append(make_row(history + question, reasoning + answer))
        history += question + answer
    thin.batch_size, thin.max_tokens, limit = len(turns), None, setup.scaled(512)
    title = f"{len(turns)} turns, {EPISODE_LAYERS} layers of {model_type}, max_tokens={limit}"
    rivals = {}
    if importlib.util.find_spec("trl"):
        rivals["TRL, one sample at a time"] = partial(_trl_sft_trainer, turns, max_length=None)
    return _race_sharing(thin, title, turns, rivals, sharing_max_tokens=limit)


def _race_sharing(
    setup: Setup,
    title: str,
    samples: list[Row],
    rivals: Mapping[str, TrainerFactory] = {},
    sharing_max_tokens: int | None = None,
    **settings: object,
) -> Table:
    computed: dict[str, Counter[str]] = {}

    def build(name: str, setup: Setup, arguments: CommonArguments) -> PackedTrainer:
        share = name == SHARING
        trainer: PackedTrainer = packed_trainer(
            samples, setup, arguments, share_prefixes=share, **settings
        )
        if share and sharing_max_tokens:
            trainer.args.max_tokens = sharing_max_tokens
        counts = computed[name] = Counter(computed=0, previewed=0)

        def count(_: nn.Module, given: tuple[Tensor]) -> None:
            counts["computed" if torch.is_grad_enabled() else "previewed"] += given[0].numel()

        trainer.model.get_input_embeddings().register_forward_pre_hook(count)
        return trainer

    builders = {name: partial(build, name) for name in ("packing", SHARING)}
    tokens = count_tokens(samples)
    table = race_trainers(title, setup, {**builders, **rivals}, len(samples), tokens)
    for name in builders.keys() & table.rows.keys():
        table.add(name, dict(computed[name]))
    distinct = tokens - sort_by_prefix([np.array(row["input_ids"]) for row in samples])[1].sum()
    table.notes.append(f"{distinct:,} tokens are distinct, which allows {tokens / distinct:.2f}x")
    return table


def bench_dpo(setup: Setup) -> Iterator[Table]:
    """DPO against TRL's `DPOTrainer`, on the same tokens."""
    from hf_attn.data.load import load_pairs  # Only a file needs the data libraries.

    if setup.data is None:
        raise InputError("the dpo benchmark needs --data with prompt, chosen and rejected")
    rows = list(load_pairs(setup.data, setup.tokenizer))
    pairs = random.Random(0).sample(rows, min(setup.samples, len(rows)))
    builders: dict[str, TrainerFactory] = {
        f"TRL, {setup.batch_size} pairs a batch": partial(_trl_dpo_trainer, pairs),
        "TRL, one pair at a time": partial(_trl_dpo_trainer, pairs, single=True),
        "TRL with hf_attn.patch": partial(_trl_dpo_trainer, pairs, patched=True),
        "hf_attn": partial(_packed_dpo_trainer, pairs),
    }
    tokens = sum(len(pair[f"{side}_labels"]) for pair in pairs for side in DPO.sides)
    yield race_trainers("DPO", setup, builders, len(pairs), tokens)


def _packed_dpo_trainer(
    pairs: list[Row], setup: Setup, arguments: CommonArguments
) -> PackedTrainer:
    args = PackedTrainingArguments(**arguments, max_tokens=setup.max_tokens, share_prefixes=True)
    return PackedTrainer(setup.with_lora(), args, None, pairs, objective=DPO(beta=0.1))


def _trl_dpo_trainer(
    pairs: list[Row],
    setup: Setup,
    arguments: CommonArguments,
    single: bool = False,
    patched: bool = False,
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
    arguments = in_batches_of(1, arguments) if single else arguments
    args = DPOConfig(**arguments, max_length=None, gradient_checkpointing=False)
    model = patch(setup.with_lora(), share_prefixes=True) if patched else setup.with_lora()
    data = Dataset.from_list(rows)
    return WithReadyTokens(model, args=args, train_dataset=data, processing_class=setup.tokenizer)


def packed_trainer(
    samples: list[Row], setup: Setup, arguments: CommonArguments, **own: Any
) -> PackedTrainer:
    """Our trainer, with `own` as further arguments."""
    if setup.max_tokens and "gradient_accumulation_steps" not in arguments:
        own = {"tokens_per_step": int(0.95 * setup.max_tokens)} | own  # one forward a step
    args = PackedTrainingArguments(**arguments, max_tokens=setup.max_tokens, **own)
    return PackedTrainer(setup.with_lora(), args, train_dataset=samples)


def in_batches_of(size: int, arguments: CommonArguments) -> CommonArguments:
    """The arguments with this batch size, and accumulation that keeps the samples in a step."""
    step = arguments["per_device_train_batch_size"] * arguments.get(
        "gradient_accumulation_steps", 1
    )
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": -(-step // size)}
    return arguments | sizes


def race_trainers(
    title: str, setup: Setup, builders: Mapping[str, TrainerFactory], samples: int, tokens: int
) -> Table:
    """Time one epoch of each trainer, once they are shown to agree.

    The warm-up takes all the samples as one step, whose loss and gradient norm must be the same.
    """
    agreed, notes = {}, []
    for name, build in builders.items():
        steps = math.ceil(samples / setup.batch_size)
        try:
            log = _train_epoch(setup, build, gradient_accumulation_steps=steps, logging_steps=1)[1][
                0
            ]
        except torch.OutOfMemoryError:
            notes.append(f"{name} runs out of memory")
            continue
        agreed[name] = {"loss": log["loss"], "gradient norm": log["grad_norm"]}
        for what, expected in next(iter(agreed.values())).items():
            if not math.isclose(agreed[name][what], expected, rel_tol=LOSS_TOLERANCES[setup.dtype]):
                raise SystemExit(f"{name} has a {what} of {agreed[name][what]}, not {expected}")
    contenders = {name: partial(_prepare_epoch, setup, builders[name]) for name in agreed}
    works = {name: prepare() for name, prepare in contenders.items()}
    table = race(f"{title}: {samples} samples, {tokens:,} tokens", works, setup.rounds, warm=True)
    for name, row in table.rows.items():
        row |= {"tokens/s": tokens / row["seconds"], **agreed[name]}
    table.notes += notes
    return add_memory(table, contenders, setup.device) if setup.memory else table


def _prepare_epoch(setup: Setup, build: TrainerFactory) -> Work:
    setup.base  # noqa: B018 (loading is no part of the work)
    return lambda: _train_epoch(setup, build)[0]


def _train_epoch(
    setup: Setup, build: TrainerFactory, **changes: object
) -> tuple[OwnTiming, list[dict[str, float]]]:
    """The time of one epoch, without building the trainer, and its log."""
    marks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            marks.append(device_time())

        on_epoch_end = on_train_begin

    gc.collect()  # the last contender's optimizer
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = {
            "output_dir": folder,
            "per_device_train_batch_size": setup.batch_size,
            "num_train_epochs": 1,
            "learning_rate": 2e-4,
            "use_cpu": setup.device.type == "cpu",
            "bf16": setup.dtype == torch.bfloat16,
            "fp16": setup.dtype == torch.float16,
            "dataloader_pin_memory": setup.device.type == "cuda",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        trainer = build(setup, arguments | changes)
        trainer.args._n_gpu = min(trainer.args.n_gpu, 1)
        trainer.add_callback(Clock())
        trainer.train()
    return OwnTiming(marks[-1] - marks[0]), trainer.state.log_history
