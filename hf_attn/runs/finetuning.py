"""A run from start to end: check, load, train, measure and save."""

import logging
import math
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.errors import HfHubHTTPError
from transformers import PreTrainedTokenizerBase, PrinterCallback, ProgressCallback, TrainerCallback
from transformers.integrations.integration_utils import get_reporting_integration_callbacks

from hf_attn.errors import InputError, as_input_error
from hf_attn.runs import (
    adapters,
    card,
    features,
    files,
    inherited,
    inspection,
    loading,
    merging,
    stopping,
)
from hf_attn.runs.data import load_data
from hf_attn.runs.flags import FlagParser
from hf_attn.runs.folder import RunFolder
from hf_attn.runs.outcome import Outcome
from hf_attn.runs.ownership import MERGED
from hf_attn.runs.settings import RunSettings, Values, run_settings, training_arguments
from hf_attn.runs.tokenizer import load_tokenizer
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.compile import is_worth_compiling
from hf_attn.training.dataset import IndexedData
from hf_attn.training.finite import NonFiniteError
from hf_attn.training.trainer import PackedTrainer

MEASURED = 32  # training samples that the loss is measured on, when none is held out
logger = logging.getLogger("hf_attn")


class Interrupted(Exception):
    """A signal ended the run, after it saved a checkpoint. The message says how to go on."""


def fine_tune(values: Values, parser: FlagParser, progress: TrainerCallback) -> Outcome:
    """Every process calls this, with the values that `parser` read."""
    values = inherited.settle(values, parser.defaults())
    run = loading.with_base_model(run_settings(values))
    if run.lora_rank and not run.adapter:
        adapters.lora_config(run)  # A mistake in it should show before the model loads.
    args = training_arguments(values | {"save_total_limit": None})  # which the folder sees to
    if args.fsdp and args.world_size == 1:
        raise InputError("--fsdp needs several processes: launch with torchrun, or leave it out")
    folder = RunFolder(values | {"model": run.model}, parser)
    with folder.claimed(args):
        tokenizer = load_tokenizer(run)
        training, held_out = _surveyed_data(run, args, tokenizer)
        first_rows = _first_rows(training)
        model = loading.load_model(run, args, tokenizer)
        stopping.learn_to_stop(model, tokenizer, run, first_rows)
        if values["torch_compile"] is None and not args.torch_compile:
            tokens = _planned_tokens(args, training) / args.world_size
            args.torch_compile = is_worth_compiling(model, tokens, args.device)
        trainer = quiet_trainer(
            model,
            args,
            objective=loading.objective_of(run),
            train_dataset=training,
            eval_dataset=held_out,
            processing_class=tokenizer,
        )
        trainer.add_callback(folder)
        trainer.add_callback(progress)
        _announce(trainer, training)

        measured: Any = held_out or first_rows
        # accelerate's FSDP shards the model only as training starts.
        before = None if trainer.is_fsdp_enabled else trainer.evaluate(measured)["eval_loss"]
        metrics = _train(trainer, folder)
        _save(trainer, run, folder.path)
        after, totals = trainer.evaluate(measured), trainer.meter.run
        if not math.isfinite(after["eval_loss"]):  # No later step is there to notice.
            raise NonFiniteError(
                f"the loss after step {trainer.state.global_step}, the last, is NaN or infinite, "
                f"so the result in {folder.path} is broken. Lower learning_rate, or use bf16."
            )
        padding = inspection.padding_share(training, args) if not run.streaming else None
        outcome = Outcome(
            folder=folder.path,
            run=run,
            steps=trainer.state.global_step,
            measured=len(measured),
            loss_before=before,
            loss_after=after["eval_loss"],
            loss_by_source=loss_by_source(after, held_out) if held_out else {},
            computed_tokens=totals.computed,
            padded_tokens=None if padding is None else round(totals.tokens / (1 - padding)),
            batch_size=args.per_device_train_batch_size,
            tokens_per_second=metrics.get("tokens_per_second"),
            peak_memory_gib=metrics.get("peak_memory_gib"),
        )
        if args.should_save:
            card.write(outcome, trainer.state.log_history)
        if run.merge and args.should_save:
            merging.save_merged(replace(run, adapter=str(folder.path)), folder.path / MERGED)
        elif not run.merge and (folder.path / MERGED / "config.json").exists():
            stale = (
                f"hf_attn: {folder.path / MERGED} holds an earlier model, not this run's result."
            )
            warnings.warn(stale, stacklevel=1)
        if args.push_to_hub:
            trainer.push_to_hub(revision=args.hub_revision)
    return outcome


def quiet_trainer(model: Any, args: PackedTrainingArguments, **named: Any) -> PackedTrainer:
    """A trainer that prints nothing by itself."""
    with as_input_error("--report_to", ValueError, RuntimeError):  # if it is not installed
        for reporter in get_reporting_integration_callbacks(args.report_to):
            reporter()
    with as_input_error("--optim", ValueError, ImportError, NotImplementedError):
        PackedTrainer.get_optimizer_cls_and_kwargs(args, model)
    with as_input_error(
        "a setting needs a package, or access to the Hub", ImportError, HfHubHTTPError
    ):
        trainer = PackedTrainer(model, args, **named)
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    return trainer


def loss_by_source(metrics: dict[str, float], data: IndexedData) -> dict[str, float]:
    """Empty unless the data has several sources."""
    return {name: metrics[f"eval_{name}_loss"] for name in data.source_names if name is not None}


def _surveyed_data(
    run: RunSettings, args: PackedTrainingArguments, tokenizer: PreTrainedTokenizerBase
) -> tuple[Any, IndexedData | None]:
    """What is wrong with a row shows here, before the model loads."""
    reader = loading.row_reader(run, args, tokenizer)
    training, held_out = load_data(run, args, tokenizer, pairs=run.objective == "dpo")
    held_out = IndexedData(held_out, reader) if held_out else None
    return training if run.streaming else IndexedData(training, reader), held_out


def _first_rows(training: Any) -> list[Any]:
    if not isinstance(training, IndexedData):
        return list(islice(training, MEASURED))
    return [training[row] for row in dict.fromkeys(training.rows[:MEASURED].tolist())]


def _planned_tokens(args: PackedTrainingArguments, training: object) -> float:
    """About how many the whole run trains on. 0 for a stream whose steps are counted in samples."""
    lengths = training.lengths if isinstance(training, IndexedData) else np.zeros(1)
    if args.max_steps < 1:
        return float(args.num_train_epochs * lengths.sum())
    samples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return float(args.max_steps * (args.tokens_per_step or samples * lengths.mean()))


def _announce(trainer: PackedTrainer, training: object) -> None:
    args, size = trainer.args, "a stream"
    if isinstance(training, IndexedData):
        size = f"{len(training.lengths):,} samples, {training.lengths.sum():,} tokens"
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    logger.info(f"training on {size}, on {args.world_size} x {args.device.type} in {precision}")
    if args.torch_compile:
        logger.info("compiling in the first step; --torch_compile false skips that")
    if isinstance(training, IndexedData):
        for line in inspection.describe_sources(inspection.source_shares(training)):
            logger.info(line)
    for line in features.describe(features.features_of(trainer.model, args)):
        logger.info(line)


def _train(trainer: PackedTrainer, folder: RunFolder) -> dict[str, float]:
    with _stopping_on_signals(trainer):
        metrics: dict[str, float] = trainer.train(folder.checkpoint).metrics
    if (step := trainer.state.global_step) < trainer.state.max_steps:
        trainer.accelerator.wait_for_everyone()  # A launcher kills the rest once one has ended.
        raise Interrupted(f"stopped at step {step}. To go on: {folder.resume_command()}")
    return metrics


def _save(trainer: PackedTrainer, run: RunSettings, folder: Path) -> None:
    if trainer.is_fsdp_enabled:  # With sharded files, Trainer would save no result.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    with files.staged(folder) as staging:
        trainer.save_model(str(staging), _internal_call=True)  # which does not upload it
        (staging / card.NAME).unlink(missing_ok=True)  # peft's blank one
        if run.lora_rank and trainer.args.should_save:
            trainer.model.generation_config.to_json_file(staging / "generation_config.json")
        elif trainer.args.should_save:
            loading.copy_processor(run, staging)


@contextmanager
def _stopping_on_signals(trainer: PackedTrainer) -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        if trainer.stop_requested and number == signal.SIGINT and trainer.args.world_size == 1:
            raise KeyboardInterrupt
        trainer.stop_requested = True
        logger.info("stopping once a checkpoint is saved")

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
