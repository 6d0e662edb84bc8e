"""`hf-attn train`: fine-tune with `PackedTrainer`."""

import logging
import shlex
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from hf_attn.attention.selection import choose
from hf_attn.cli.main import INTERRUPTED
from hf_attn.errors import InputError
from hf_attn.runs import loading, output, settings
from hf_attn.runs.data import load_data
from hf_attn.runs.settings import RunSettings
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.sources import IndexedData
from hf_attn.training.trainer import PackedTrainer

MEASURED = 32  # training samples that the loss is measured on, when none is held out


def main(argv: list[str]) -> int:
    parser = settings.make_parser("train", "--model M --data D --output_dir O")
    values = settings.read_values(parser, argv, "output_dir")
    saved = settings.worth_saving(values, parser)
    run, args = settings.build(values)
    folder = Path(str(args.output_dir))
    checkpoint = output.find_checkpoint(run, folder, args.resume_from_checkpoint)
    if checkpoint is not None:
        output.check_same_run(checkpoint, values, parser)
    if args.eval_strategy != "no" and not run.holdout:
        raise InputError("--eval_strategy needs samples to evaluate on: add --holdout N")
    if run.streaming and args.max_steps < 1:
        raise InputError("a stream has no length: add --max_steps N")
    if args.process_index:  # The first process has the same to say.
        warnings.simplefilter("ignore", UserWarning)

    config = loading.load_config(run).get_text_config()
    tokenizer = loading.load_tokenizer(run)
    training, held_out = load_data(run, args, tokenizer, pairs=run.objective == "dpo")
    size, measured = _survey(run, args, config, training, held_out)
    trainer = _trainer(run, args, tokenizer, training, held_out)
    trainer.add_callback(output.Claim(saved, checkpoint))
    say = trainer.accelerator.print
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    say(f"training on {size}, on {args.world_size} x {args.device.type} in {precision}")

    before = _loss(trainer, measured)
    with _printing_backends(say), _stopping_on_signals(trainer):
        metrics = trainer.train(checkpoint).metrics
    if trainer.state.global_step < trainer.state.max_steps:
        again = f"hf-attn train {shlex.quote(str(folder / output.SETTINGS))}"
        say(f"stopped at step {trainer.state.global_step}. To go on: {again} {output.RESUME}")
        trainer.accelerator.wait_for_everyone()  # A launcher kills the rest once one has ended.
        return INTERRUPTED
    trainer.save_model()
    after = _loss(trainer, measured)
    say(f"speed: {metrics.get('tokens_per_second', 0):,.0f} tokens per second")
    kind = "held-out" if held_out else "training"
    say(f"loss on {len(measured)} {kind} samples: {before:.4f} before, {after:.4f} after")
    say(f"saved the {'adapter' if run.lora_rank else 'model'} in {folder}")
    if run.merge and args.should_save:
        loading.merged_model(run, args).save_pretrained(folder / output.MERGED)
        tokenizer.save_pretrained(folder / output.MERGED)
        say(f"saved the merged model in {folder / output.MERGED}")
    return 0


def _survey(
    run: RunSettings, args: PackedTrainingArguments, config: Any, training: Any, held_out: Any
) -> tuple[str, Any]:
    """The data's size, and the rows to measure on. What is wrong shows before the model loads."""
    if held_out:
        IndexedData(held_out, loading.row_reader(run, args, config))
    if run.streaming:
        return "a stream", held_out or list(islice(training, MEASURED))
    corpus = IndexedData(training, loading.row_reader(run, args, config))
    usable = training.select(list(dict.fromkeys(corpus.rows[:MEASURED].tolist())))
    return f"{len(corpus.lengths):,} samples, {corpus.lengths.sum():,} tokens", held_out or usable


def _trainer(
    run: RunSettings, args: PackedTrainingArguments, tokenizer: Any, training: Any, held_out: Any
) -> PackedTrainer:
    given = (loading.load_model(run, args), args, None, training, held_out, tokenizer)
    try:
        return PackedTrainer(*given, objective=loading.objective_of(run))
    except RuntimeError as error:  # how it reports a logger that is not installed
        raise InputError(error) from error


def _loss(trainer: PackedTrainer, samples: Any) -> float:
    if trainer.is_fsdp_enabled and not trainer.state.global_step:
        return float("nan")  # accelerate shards the model only as training starts
    return trainer.evaluate(samples)["eval_loss"]


@contextmanager
def _stopping_on_signals(trainer: PackedTrainer) -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        if trainer._stop and number == signal.SIGINT and trainer.args.world_size == 1:
            raise KeyboardInterrupt
        trainer._stop = True
        trainer.accelerator.print("\nstopping once a checkpoint is saved", flush=True)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _printing_backends(say: Any) -> Iterator[None]:
    """Print each backend once, as the dispatcher chooses it."""
    said = set()
    choose.cache_clear()  # Only a new choice is logged.

    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (message := record.getMessage()) not in said:
                said.add(message)
                say(f"\n{message}")

    logger, printer = logging.getLogger("hf_attn"), Printer(logging.INFO)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
