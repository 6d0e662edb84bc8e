"""`hf-attn train`: a run from start to end."""

import logging
import math
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils.memory import clear_device_cache
from transformers import (
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.integrations import integration_utils as trackers

from hf_attn.data.chat.template import stop_tokens
from hf_attn.errors import InputError, as_input_error
from hf_attn.parallel.ranks import is_sharded
from hf_attn.runs import adapters, hub, inspection, merge, saving
from hf_attn.runs.base_model import TOKENIZER_CONFIG, BaseModel, compute_dtype, on_device
from hf_attn.runs.config import RunConfig
from hf_attn.runs.data import count_seen_in_training, load_data
from hf_attn.runs.folder import FolderKeeper, RunFolder, refusing_together
from hf_attn.runs.tokenizer import is_taught, with_tokens
from hf_attn.runs.trainable import load_trainable
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.compile import is_worth_compiling
from hf_attn.training.dataset import IndexedData
from hf_attn.training.finite import NonFiniteError
from hf_attn.training.trainer import PackedTrainer

MEASURED = 32  # training samples that the loss is measured on, when none is held out
logger = logging.getLogger("hf_attn")


class Interrupted(Exception):
    """A signal ended the run, after it saved a checkpoint. The message says how to go on."""


def fine_tune(config: RunConfig, progress: TrainerCallback) -> list[str]:
    """Every process calls this. It returns the lines of the run's summary."""
    args, folder = config.training_arguments(), RunFolder(config)
    if config.streaming and args.max_steps < 1:
        raise InputError("a stream has no length: add --max_steps N")
    if config.lora_rank and not config.adapter:
        adapters.lora_config(config)  # A mistake in it should show before the model loads.

    with folder.claimed(args):
        # Read and check all that needs no weights.
        base = BaseModel.open(config, checkpoint=folder.described_checkpoint)
        base, data = _read_data(base, config, args, folder.described_checkpoint)
        with refusing_together():
            if args.should_save:
                folder.check(base)
            pushes = config.push_to_hub and args.process_index == 0
            repository = hub.create_repository(config) if pushes else None

        # Load the model.
        model = load_trainable(base, config, args, folder.described_checkpoint)
        if config.merge:
            merge.check_mergeable(model, model.active_peft_config)
        random_start, was_sharded = adapters.random_start(model), is_sharded(model)
        if "torch_compile" not in config.trainer and not args.torch_compile:
            tokens = _planned_tokens(args, data.training) / args.world_size
            args.torch_compile = is_worth_compiling(model, tokens, args.device)

        # Train.
        early_stopping = EarlyStopping(config.early_stopping_patience)
        trainer = quiet_trainer(
            model,
            args,
            objective=config.make_objective(),
            train_dataset=data.training,
            eval_dataset=data.held_out,
            callbacks=[FolderKeeper(folder, base), early_stopping, progress],
        )
        _announce(trainer, data.training)
        before = trainer.evaluate(data.measured)
        with _stopping_on_signals(trainer):
            metrics = trainer.train(folder.checkpoint).metrics
        state = trainer.state
        if state.global_step < state.max_steps and not early_stopping.is_due(state):
            trainer.accelerator.wait_for_everyone()  # A launcher kills the rest once one has ended.
            how = folder.resume_command()
            raise Interrupted(f"stopped at step {state.global_step}. To go on: {how}")

        with folder.place_for_weights() as trained:
            # Take all that is needed of the trained model, and free it.
            trainer.save_model(str(trained))
            if random_start and args.should_save:
                adapters.subtract_start(trained, random_start)
            after = trainer.evaluate(data.measured)
            losses = _losses(data, before["eval_loss"], after["eval_loss"], state)
            summary = [
                str(losses),
                *_summary(trainer, data, metrics | after, is_resumed=bool(folder.checkpoint)),
            ]
            expected = saving.predict(model, data.first_ids, compute_dtype(args))
            embeddings = model.config.get_text_config().vocab_size
            trainer.accelerator.wait_for_everyone()  # The processes that save go on alone.
            del model, trainer
            clear_device_cache(garbage_collection=True)
            if not args.should_save:
                return summary

            # Write the result, load it again, and publish it if it matches.
            if was_sharded:
                placement = saving.wherever_it_fits(base, expected.dtype)
            else:
                placement = on_device(config, args)
            with folder.publishing_result(base) as staging:
                saving.write_trained(base, trained, staging)
                saving.write_companions(base, staging)
                checked = [f"the result {saving.verify(staging, base, expected, placement)}"]
                hub.write_card(config, base, losses, embeddings, staging)

        if config.merge:  # from the published adapter, as `hf-attn merge` would
            clear_device_cache(garbage_collection=True)
            saved = RunConfig(adapter=config.output_dir, trust_remote_code=config.trust_remote_code)
            tuned = replace(BaseModel.open(saved), stop_tokens=base.stop_tokens)
            with folder.publishing_merged() as staging:
                checked.append(f"the merged model {merge.save_merged(tuned, staging)}")
        if repository:
            hub.push(config, repository)
    return [*summary, *(f"loaded again: {line}" for line in checked)]


@dataclass(frozen=True, kw_only=True)
class RunData:
    """A run's samples.

    Attributes:
        training: An `IndexedData`, or a stream of rows.
        measured: What the loss is measured on: the held-out samples, or else the first rows.
        first_ids: The tokens of the first rows, on which the saved result is compared.
        seen: How many of the held-out samples occur in training too.
    """

    training: Any
    held_out: IndexedData | None
    measured: Any
    first_ids: list[list[int]]
    seen: int


def _read_data(
    base: BaseModel, config: RunConfig, args: PackedTrainingArguments, checkpoint: Path | None
) -> tuple[BaseModel, RunData]:
    """What is wrong with a row shows here. The base gets the stop tokens that the rows teach."""
    reader = base.row_reader(args, config.make_objective())
    training, held_out = load_data(config, args, base.preprocessor, pairs=len(reader.sides) == 2)
    tags = stop_tokens(base.tokenizer, config.chat_template_kwargs)
    taught = [tag for tag in tags if is_taught(tag, base.tokenizer, training)]
    if new := [tag for tag in taught if tag not in base.tokenizer.get_added_vocab()]:
        resumed = checkpoint and (checkpoint / TOKENIZER_CONFIG).exists()
        if not (resumed or config.adapter):
            logger.info(f"adding {', '.join(new)} to the tokenizer, so that replies can stop there")
            base = replace(base, tokenizer=with_tokens(base.tokenizer, new))
            return _read_data(base, config, args, checkpoint)
        warnings.warn(
            f"hf_attn: replies end with {new[0]}, which is not a token of this adapter or "
            "checkpoint, so generation will not stop there. Start a new run from a whole model.",
            stacklevel=1,
        )
    base = replace(base, stop_tokens=tuple(tag for tag in taught if tag not in new))
    seen = count_seen_in_training(training, held_out) or 0
    for_evaluation = replace(reader, evaluating=True, group_column=None)
    held_out = IndexedData(held_out, for_evaluation) if held_out else None
    if config.streaming:
        first_rows = list(islice(training, MEASURED))
    else:
        training = IndexedData(training, reader)
        first_rows = [training[row] for row in dict.fromkeys(training.rows[:MEASURED].tolist())]
    return base, RunData(
        training=training,
        held_out=held_out,
        measured=held_out or first_rows,
        first_ids=[reader.read(row, "")[0].ids.tolist() for row in first_rows[: saving.SAMPLES]],
        seen=seen,
    )


def _planned_tokens(args: PackedTrainingArguments, training: object) -> float:
    """About how many the whole run trains on. 0 for a stream whose steps are counted in samples."""
    lengths = training.lengths if isinstance(training, IndexedData) else np.zeros(1)
    if args.max_steps < 1:
        return float(args.num_train_epochs * lengths.sum())
    samples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return float(args.max_steps * (args.tokens_per_step or samples * lengths.mean()))


def quiet_trainer(model: Any, args: PackedTrainingArguments, **named: Any) -> PackedTrainer:
    """A trainer that prints nothing by itself."""
    with as_input_error("--report_to", ValueError, RuntimeError):  # if it is not installed
        for tracker in trackers.get_reporting_integration_callbacks(args.report_to):
            tracker()
    with as_input_error("--optim", ValueError, ImportError, NotImplementedError):
        PackedTrainer.get_optimizer_cls_and_kwargs(args, model)
    with as_input_error("a setting needs a package", ImportError):
        trainer = PackedTrainer(model, args, **named)
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    for callback in trainer.callback_handler.callbacks:
        # It would choose its folder only as training begins, after the first loss is logged.
        if isinstance(callback, trackers.TensorBoardCallback) and not callback.logging_dir:
            callback.logging_dir = str(Path(str(args.output_dir), trackers.default_logdir()))
    return trainer


class EarlyStopping(TrainerCallback):
    """Ends a run whose held-out loss has not fallen lately. It goes by the log, so it resumes."""

    def __init__(self, patience: int | None) -> None:
        self.patience = patience

    def is_due(self, state: TrainerState) -> bool:
        logs = (log for log in state.log_history if "eval_loss" in log and log["step"])
        losses = list({log["step"]: log["eval_loss"] for log in logs}.values())
        if not (self.patience and losses):
            return False
        return len(losses) - 1 - losses.index(min(losses)) >= self.patience

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self.is_due(state):
            control.should_save = control.should_training_stop = True

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        control.should_training_stop |= self.is_due(state)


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


def _announce(trainer: PackedTrainer, training: object) -> None:
    args, size, sources = trainer.args, "a stream", {}
    if isinstance(training, IndexedData):
        size = f"{len(training.lengths):,} samples, {training.lengths.sum():,} tokens"
        sources = inspection.source_shares(training)
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    lines = [f"training on {size}, on {args.world_size} x {args.device.type} in {precision}"]
    if args.torch_compile:
        lines.append("compiling in the first step; --torch_compile false skips that")
    lines += inspection.describe_sources(sources)
    lines += inspection.describe_features(inspection.features_of(trainer.model, args))
    logger.info("\n".join([*lines, *adapters.describe_adapter(trainer.model)]))


def _losses(data: RunData, before: float, after: float, state: TrainerState) -> hub.Losses:
    if not math.isfinite(after):  # No later step is there to notice.
        raise NonFiniteError(
            f"the loss after step {state.global_step}, the last, is NaN or infinite, so no result "
            "is saved. Lower learning_rate, or use bf16."
        )
    samples = f"{len(data.measured)} {'held-out' if data.held_out else 'training'} samples"
    return hub.Losses(samples=samples, before=before, after=after, state=state)


def _summary(
    trainer: PackedTrainer, data: RunData, metrics: dict[str, float], *, is_resumed: bool
) -> list[str]:
    """Tokens, speed and memory are this launch's, without the steps before a resumption."""
    args, state, totals = trainer.args, trainer.state, trainer.meter.run
    by_source = loss_by_source(metrics, data.held_out) if data.held_out else {}
    lines = [f"  {name}: {loss:.4f} after" for name, loss in by_source.items()]
    if args.load_best_model_at_end and (best := state.best_global_step) is not None:
        lines.append(f"kept the weights of step {best} of {state.global_step}, the best")
    if data.seen:
        lines.append(inspection.describe_seen(data.seen, len(data.measured)))
    if not totals.computed:
        return lines
    tokens = f"tokens computed{' since resuming' if is_resumed else ''}: {totals.computed:,}"
    if isinstance(data.training, IndexedData):
        padded = round(totals.tokens / (1 - inspection.padding_share(data.training, args)))
        tokens += f", where padded batches of {args.per_device_train_batch_size} would compute "
        tokens += f"about {padded:,} ({padded / totals.computed:.1f} times as many)"
    speed = f"speed: {metrics['tokens_per_second']:,.0f} tokens per second"
    return [*lines, tokens, speed, f"peak memory: {metrics['peak_memory_gib']:.1f} GiB"]


def loss_by_source(metrics: dict[str, float], data: IndexedData) -> dict[str, float]:
    """Empty unless the data has several sources."""
    return {name: metrics[f"eval_{name}_loss"] for name in data.source_names if name is not None}
