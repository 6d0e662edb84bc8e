"""Racing trainers over one epoch of the same samples, once they are shown to agree."""

import contextlib
import gc
import io
import math
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from hf_attn.bench.measure import Seconds, Work, add_memory, now, race
from hf_attn.bench.setup import Sample, Setup
from hf_attn.bench.table import Table
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.trainer import PackedTrainer

CommonArguments = dict[str, Any]  # the training arguments that all contenders are given
Build = Callable[[Setup, CommonArguments], Trainer]
AGREEMENT = {torch.float32: 1e-3, torch.bfloat16: 5e-2, torch.float16: 5e-2}


def packed(
    samples: list[Sample], setup: Setup, arguments: CommonArguments, **own: Any
) -> PackedTrainer:
    if setup.max_tokens and "gradient_accumulation_steps" not in arguments:
        own = {"tokens_per_step": int(0.95 * setup.max_tokens)} | own  # one forward a step
    args = PackedTrainingArguments(**arguments, max_tokens=setup.max_tokens, **own)
    return PackedTrainer(setup.with_lora(), args, train_dataset=samples)


def in_batches_of(size: int, arguments: CommonArguments) -> CommonArguments:
    """As many samples a step as before, where they divide."""
    step = arguments["per_device_train_batch_size"] * arguments.get(
        "gradient_accumulation_steps", 1
    )
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": -(-step // size)}
    return arguments | sizes


def race_trainers(
    title: str, setup: Setup, builders: Mapping[str, Build], samples: int, tokens: int
) -> Table:
    """The warm-up takes all the samples as one step, whose loss and gradient must be the same."""
    agreed, notes = {}, []
    for name, build in builders.items():
        steps = math.ceil(samples / setup.batch_size)
        try:
            log = _train(setup, build, gradient_accumulation_steps=steps, logging_steps=1)[1][0]
        except torch.OutOfMemoryError:
            notes.append(f"{name} runs out of memory")
            continue
        agreed[name] = {"loss": log["loss"], "gradient norm": log["grad_norm"]}
        for what, expected in next(iter(agreed.values())).items():
            if not math.isclose(agreed[name][what], expected, rel_tol=AGREEMENT[setup.dtype]):
                raise SystemExit(f"{name} has a {what} of {agreed[name][what]}, not {expected}")
    contenders = {name: partial(_prepare, setup, builders[name]) for name in agreed}
    works = {name: prepare() for name, prepare in contenders.items()}
    table = race(f"{title}: {samples} samples, {tokens:,} tokens", works, setup.rounds, warm=True)
    for name, row in table.rows.items():
        row |= {"tokens/s": tokens / row["seconds"], **agreed[name]}
    table.notes += notes
    return add_memory(table, contenders, setup.device) if setup.memory else table


def _prepare(setup: Setup, build: Build) -> Work:
    setup.base  # noqa: B018 (loading is no part of the work)
    return lambda: _train(setup, build)[0]


def _train(setup: Setup, build: Build, **changes: object) -> tuple[Seconds, list[dict[str, float]]]:
    marks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            marks.append(now())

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
    return Seconds(marks[-1] - marks[0]), trainer.state.log_history
