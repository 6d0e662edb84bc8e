"""`hf-attn train`: a run from start to end."""

import logging
import math
import shutil
import signal
import tempfile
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
from transformers.trainer import TRAINING_ARGS_NAME

from hf_attn.data.chat.template import stop_tokens
from hf_attn.errors import InputError, as_input_error, is_full_disk
from hf_attn.runs import (
    adapters,
    card,
    hub,
    inspection,
    lora_targets,
    merge,
    result,
    saving,
    verify,
)
from hf_attn.runs.base_model import TOKENIZER_CONFIG, BaseModel, compute_dtype, on_device
from hf_attn.runs.card import Outcome
from hf_attn.runs.config import RunConfig
from hf_attn.runs.data import count_seen_in_training, load_data
from hf_attn.runs.folder import FolderKeeper, RunFolder, refusing_together
from hf_attn.runs.tokenizer import is_taught, with_tokens
from hf_attn.runs.trainable import load_trainable
from hf_attn.training import checkpoints
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.compile import is_worth_compiling
from hf_attn.training.dataset import IndexedData
from hf_attn.training.finite import NonFiniteError
from hf_attn.training.trainer import PackedTrainer

MEASURED = 32  # training samples that the loss is measured on, when none is held out
logger = logging.getLogger("hf_attn")


class Interrupted(Exception):
    """A signal ended the run, after it saved a checkpoint. The message says how to go on."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """All that a run has read and checked before its weights load.

    Attributes:
        training: An `IndexedData`, or a stream of rows.
        seen: How many of the held-out samples occur in training too.
    """

    config: RunConfig
    args: PackedTrainingArguments
    folder: RunFolder
    base: BaseModel
    training: Any
    held_out: IndexedData | None
    first_rows: list[Any]
    seen: int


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


def fine_tune(config: RunConfig, progress: TrainerCallback) -> Outcome:
    """Check, load, train, save, verify, merge and push. Every process calls this."""
    args, folder = config.training_arguments(), RunFolder(config)
    if config.streaming and args.max_steps < 1:
        raise InputError("a stream has no length: add --max_steps N")
    if config.lora_rank and not config.adapter:
        adapters.lora_config(config)  # A mistake in it should show before the model loads.
    with folder.claimed(args):
        base = BaseModel.open(config, checkpoint=folder.checkpoint)
        with folder.blaming_an_earlier_release():
            run = _read_data(base, config, args, folder)
        with refusing_together():
            if args.should_save:
                folder.check(base)
            pushes = config.push_to_hub and args.process_index == 0
            repository = hub.create_repository(config) if pushes else None

        with _place_for_weights(folder) as trained:
            outcome, expected = _train(run, progress, trained)
            if not args.should_save:
                return outcome
            differences = {"result": _save(run, outcome, expected, trained)}
        if config.merge:
            differences["merged model"] = _merge(run)
        if repository:
            hub.push(config, repository)
    return replace(outcome, differences=differences)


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


def loss_by_source(metrics: dict[str, float], data: IndexedData) -> dict[str, float]:
    """Empty unless the data has several sources."""
    return {name: metrics[f"eval_{name}_loss"] for name in data.source_names if name is not None}


def _read_data(
    base: BaseModel, config: RunConfig, args: PackedTrainingArguments, folder: RunFolder
) -> Run:
    """What is wrong with a row shows here. The base learns which stop tokens the rows teach."""
    reader = base.row_reader(args, config.make_objective())
    training, held_out = load_data(config, args, base.preprocessor, pairs=len(reader.sides) == 2)
    tags = stop_tokens(base.tokenizer, config.chat_template_kwargs)
    taught = [tag for tag in tags if is_taught(tag, base.tokenizer, training)]
    if new := [tag for tag in taught if tag not in base.tokenizer.get_added_vocab()]:
        resumed = folder.checkpoint and (folder.checkpoint / TOKENIZER_CONFIG).exists()
        if not (resumed or config.adapter):
            logger.info(f"adding {', '.join(new)} to the tokenizer, so that replies can stop there")
            base = replace(base, tokenizer=with_tokens(base.tokenizer, new))
            return _read_data(base, config, args, folder)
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
    return Run(
        config=config,
        args=args,
        folder=folder,
        base=base,
        training=training,
        held_out=held_out,
        first_rows=first_rows,
        seen=seen,
    )


@contextmanager
def _place_for_weights(folder: RunFolder) -> Iterator[Path]:
    """Where the trainer saves. If anything fails before they are published, the weights stay."""
    with result.scratch(folder.path) as trained:
        try:
            yield trained
        except BaseException as error:
            is_whole = (trained / TRAINING_ARGS_NAME).exists()  # Trainer writes that last.
            has_copy = is_full_disk(error) and checkpoints.numbered(folder.path)
            if is_whole and not has_copy and not isinstance(error, NonFiniteError):
                kept = trained.rename(tempfile.mkdtemp(prefix="unverified-", dir=folder.path))
                logger.info(f"no result is published. The trained weights are in {kept}")
            raise


def _train(
    run: Run, progress: TrainerCallback, trained: Path
) -> tuple[Outcome, verify.SampleLogits]:
    """Leaves the weights in `trained`, as the trainer saves them, and the model to be freed."""
    base, config, args, folder = run.base, run.config, run.args, run.folder
    model = load_trainable(base, config, args, folder.checkpoint)
    if config.merge:
        merge.check_mergeable(model, model.active_peft_config)
    random_start = adapters.random_start(model)
    if "torch_compile" not in config.trainer and not args.torch_compile:
        tokens = _planned_tokens(args, run.training) / args.world_size
        args.torch_compile = is_worth_compiling(model, tokens, args.device)
    early_stopping = EarlyStopping(config.early_stopping_patience)
    trainer = quiet_trainer(
        model,
        args,
        objective=config.make_objective(),
        train_dataset=run.training,
        eval_dataset=run.held_out,
        callbacks=[FolderKeeper(folder, base), early_stopping, progress],
    )
    _announce(trainer, run.training)

    measured: Any = run.held_out or run.first_rows
    before = trainer.evaluate(measured)
    with _stopping_on_signals(trainer):
        metrics: dict[str, float] = trainer.train(folder.checkpoint).metrics
    steps = trainer.state.global_step
    if steps < trainer.state.max_steps and not early_stopping.is_due(trainer.state):
        trainer.accelerator.wait_for_everyone()  # A launcher kills the rest once one has ended.
        raise Interrupted(f"stopped at step {steps}. To go on: {folder.resume_command()}")
    trainer.save_model(str(trained))
    if random_start and args.should_save:
        adapters.subtract_start(trained, random_start)
    after = trainer.evaluate(measured)
    if not math.isfinite(after["eval_loss"]):  # No later step is there to notice.
        raise NonFiniteError(
            f"the loss after step {steps}, the last, is NaN or infinite, so no result is saved. "
            "Lower learning_rate, or use bf16."
        )

    totals = trainer.meter.run
    padding = None if config.streaming else inspection.padding_share(run.training, args)
    outcome = Outcome(
        config=config,
        steps=steps,
        best_step=trainer.state.best_global_step if args.load_best_model_at_end else None,
        history=trainer.state.log_history,
        measured=len(measured),
        seen_in_training=run.seen,
        loss_before=before["eval_loss"],
        loss_after=after["eval_loss"],
        loss_by_source=loss_by_source(after, run.held_out) if run.held_out else {},
        computed_tokens=totals.computed,
        padded_tokens=None if padding is None else round(totals.tokens / (1 - padding)),
        batch_size=args.per_device_train_batch_size,
        tokens_per_second=metrics.get("tokens_per_second"),
        peak_memory_gib=metrics.get("peak_memory_gib"),
    )
    reader = base.row_reader(args, config.make_objective())
    samples = (reader.read(row, "")[0].ids.tolist() for row in run.first_rows)
    return outcome, verify.predict(model, samples, compute_dtype(args))


def _save(run: Run, outcome: Outcome, expected: verify.SampleLogits, trained: Path) -> float | None:
    """Publish the result once it is verified, and return how far it is from the trained model."""
    base, config, args, folder = run.base, run.config, run.args, run.folder
    is_sharded = args.world_size > 1 and config.is_sharded
    clear_device_cache(garbage_collection=True)
    placement = (
        verify.wherever_it_fits(base, expected.dtype) if is_sharded else on_device(config, args)
    )
    with folder.publishing_result(base) as staging:
        if config.lora_rank:
            for name in (adapters.ADAPTER_CONFIG, adapters.ADAPTER_WEIGHTS):
                shutil.copyfile(trained / name, staging / name)
        else:
            saving.write_trained_model(base, trained, staging)
        saving.write_companions(base, staging)
        difference = verify.verify(staging, base, expected, placement)
        card.write(outcome, base, staging)
    return difference


def _merge(run: Run) -> float | None:
    """From the published adapter, as `hf-attn merge` would."""
    trust = run.config.trust_remote_code
    saved = RunConfig(adapter=run.config.output_dir, trust_remote_code=trust)
    clear_device_cache(garbage_collection=True)
    tuned = replace(BaseModel.open(saved), stop_tokens=run.base.stop_tokens)
    with run.folder.publishing_merged() as staging:
        return merge.save_merged(tuned, staging)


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
    for line in inspection.describe_features(inspection.features_of(trainer.model, args)):
        logger.info(line)
    for line in lora_targets.describe_adapter(trainer.model):
        logger.info(line)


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
