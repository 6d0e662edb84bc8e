"""Trainers as contenders: ours, transformers' and TRL's, each timed over one epoch of LoRA."""

import contextlib
import gc
import importlib.util
import io
import math
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments

from hf_attn.attention.backends import common, flash
from hf_attn.bench.measure import (
    OwnTiming,
    Table,
    Work,
    add_memory,
    device_time,
    race,
    require_agreement,
)
from hf_attn.bench.setup import Row, Setup, padded_batch
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.objectives.base import Objective
from hf_attn.training.trainer import PackedTrainer

CommonArguments = dict[str, Any]  # the training arguments that all contenders are given
TrainerFactory = Callable[[Setup, CommonArguments], Trainer]
WITHOUT_ONEDNN = "without oneDNN"  # A contender whose name ends so multiplies as stock torch does.


def race_trainers(
    title: str,
    setup: Setup,
    builders: Mapping[str, TrainerFactory],
    lengths: list[int],
    against: str = "TRL, ",
) -> Table:
    """Time one epoch of each trainer over samples of these lengths, once they are shown to agree.

    The warm-up takes all the samples as one step, whose loss and gradient norm must be the same.
    """
    steps, agreed, notes = math.ceil(len(lengths) / setup.batch_size), {}, []
    for name, build in builders.items():
        try:
            _, log = _epoch(setup, name, build, gradient_accumulation_steps=steps, logging_steps=1)
        except torch.OutOfMemoryError:
            notes.append(f"{name} runs out of memory")
            continue
        agreed[name] = {"loss": log["loss"], "gradient norm": log["grad_norm"]}
        for what, expected in next(iter(agreed.values())).items():
            error = abs(agreed[name][what] / expected - 1)
            require_agreement(f"the {what} of {name}", error, setup.tolerance)
    contenders = {name: partial(_prepare_epoch, setup, name, builders[name]) for name in agreed}
    works = {name: prepare() for name, prepare in contenders.items()}
    title = f"{title}: LoRA, {len(lengths)} samples, {sum(lengths):,} tokens"
    table = race(title, works, setup.rounds, warm=True, against=against)
    for name, row in table.rows.items():
        row |= {"tokens/s": sum(lengths) / row["seconds"], **agreed[name]}
    table.notes += notes
    if setup.memory:  # It costs each contender another epoch, so only three are asked.
        first, *_, last = contenders
        add_memory(table, {x: contenders[x] for x in (first, table.baseline, last)}, setup.device)
    return table


def _prepare_epoch(setup: Setup, name: str, build: TrainerFactory) -> Work:
    setup.base  # noqa: B018 (loading is no part of the work)
    return lambda: _epoch(setup, name, build)[0]


def _epoch(
    setup: Setup, name: str, build: TrainerFactory, **changes: object
) -> tuple[OwnTiming, dict[str, float]]:
    """The time of one epoch, without building the trainer, and the first entry of its log."""
    marks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            marks.append(device_time())

        on_epoch_end = on_train_begin

    if setup.device.type == "cuda":
        gc.collect()  # The last contender's optimizer would count as taken memory.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        torch.backends.mkldnn.flags(enabled=not name.endswith(WITHOUT_ONEDNN), allow_tf32=None),
    ):
        arguments = {
            "output_dir": folder,
            "per_device_train_batch_size": setup.batch_size,
            # On a GPU an epoch is short beside compiling and allocating, so the second is timed.
            "num_train_epochs": 1 if setup.device.type == "cpu" else 2,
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
    return OwnTiming(marks[-1] - marks[-2]), trainer.state.log_history[0]


def in_batches_of(size: int, arguments: CommonArguments) -> CommonArguments:
    """The arguments with this batch size, and accumulation that keeps the samples in a step."""
    batches = arguments.get("gradient_accumulation_steps", 1)
    batches = math.ceil(batches * arguments["per_device_train_batch_size"] / size)
    return arguments | {"per_device_train_batch_size": size, "gradient_accumulation_steps": batches}


def packed_trainer(
    samples: list[Row],
    setup: Setup,
    arguments: CommonArguments,
    objective: Objective | None = None,
    **own: Any,
) -> PackedTrainer:
    """Our trainer, with `own` as further arguments."""
    if setup.max_tokens and "gradient_accumulation_steps" not in arguments:
        own = {"tokens_per_step": int(0.95 * setup.max_tokens)} | own  # one forward a step
    own.setdefault("max_tokens", setup.max_tokens)
    args = PackedTrainingArguments(**arguments, **own)
    return PackedTrainer(setup.with_lora(), args, None, samples, objective=objective)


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


def best_stock_flash(device: torch.device) -> str | None:
    """The `attn_implementation` that gives transformers the flash kernel that hf_attn would use."""
    if (card := common.capability(device)) is not None:
        for build in flash.BUILDS:
            if flash.why_unusable(build, card) is None:
                return build.repository or f"flash_attention_{build.version}"
    return None


def trl_contenders(samples: list[Row], *packs: int | None) -> dict[str, TrainerFactory]:
    """`SFTTrainer` with packs of at least each length, or for None with one sample at a time."""
    if not importlib.util.find_spec("trl"):
        return {}
    rows = [
        {"input_ids": x["input_ids"], "completion_mask": [y != IGNORE_INDEX for y in x["labels"]]}
        for x in samples
    ]
    longest, builders = max(len(x["labels"]) for x in samples), dict[str, TrainerFactory]()
    for pack in packs:
        length = pack and 128 * math.ceil(max(pack, longest) / 128)  # It cuts no sample.
        name = f"TRL, packing to {length}" if length else "TRL, one sample at a time"
        builders[name] = partial(trl_trainer, rows, max_length=length)
    return builders


def trl_trainer(
    rows: list[Row],
    setup: Setup,
    arguments: CommonArguments,
    size: int = 1,
    max_length: int | None = None,
    processor: Any = None,
) -> Trainer:
    """`SFTTrainer` on batches of `size`. With `max_length` it packs."""
    from datasets import Dataset, Image, List, disable_progress_bars
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    args = SFTConfig(
        **in_batches_of(size, arguments),
        packing=max_length is not None,
        max_length=max_length,
        completion_only_loss=True,
        gradient_checkpointing=False,
    )
    data = Dataset.from_list(rows)
    data = data.cast_column("images", List(Image())) if processor else data
    reader = processor or setup.tokenizer
    return SFTTrainer(setup.with_lora(), args, train_dataset=data, processing_class=reader)
