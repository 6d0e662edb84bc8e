"""`hf-attn train`: fine-tune on packed batches, with a stock Trainer."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_callback import TrainerState
from transformers.utils.logging import tqdm

from hf_attn.attention.selection import choose
from hf_attn.cli.settings import RunSettings, parse
from hf_attn.data import docstrings
from hf_attn.data.records import read_records
from hf_attn.data.samples import Sample, to_sample
from hf_attn.integration.families import why_not_packed
from hf_attn.loss.chunked import IGNORE
from hf_attn.packing.collator import PackingCollator
from hf_attn.patches.apply import FAMILIES, patch

MEASURED = 32  # training samples that the loss is measured on, when none is held out


def main(argv: list[str]) -> int:
    run, args = parse(argv)
    output = Path(str(args.output_dir))
    if (
        output.exists()
        and any(output.iterdir())
        and not (run.overwrite or args.resume_from_checkpoint)
    ):
        raise ValueError(
            f"{output} is not empty. Choose another --output_dir, or pass --overwrite."
        )
    if args.eval_strategy != "no" and not run.holdout:
        raise ValueError("--eval_strategy needs samples to evaluate on: add --holdout N")
    if args.n_gpu > 1:  # Trainer would use nn.DataParallel, which cannot split a pack.
        print(
            f"using one GPU. For all: torchrun --nproc_per_node {args.n_gpu} -m hf_attn train ..."
        )
        args._n_gpu = 1
    config = AutoConfig.from_pretrained(run.model).get_text_config()
    _check_packing(config, args)
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    samples = _load_samples(run, tokenizer, config, args.seed)
    held_out, training = samples[: run.holdout], samples[run.holdout :]
    set_seed(args.seed)
    model = patch(_load_model(run, args))
    try:
        trainer = Trainer(
            model, args, PackingCollator(), training, held_out or None, processing_class=tokenizer
        )
    except RuntimeError as error:  # how it reports a logger that is not installed
        raise ValueError(error) from error
    say = trainer.accelerator.print
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    tokens = sum(len(sample["input_ids"]) for sample in training)
    say(
        f"training on {len(training):,} samples, {tokens:,} tokens, on {args.device} in {precision}"
    )
    measured = held_out or training[:MEASURED]
    before = _loss(trainer, measured)
    with _printing_backends(say):
        result = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    after = _loss(trainer, measured)
    seen = trainer.state.num_input_tokens_seen - _tokens_before(args.resume_from_checkpoint)
    say(f"speed: {seen / result.metrics['train_runtime']:,.0f} tokens per second")
    kind = "held-out" if held_out else "training"
    say(f"loss on {len(measured)} {kind} samples: {before:.4f} before, {after:.4f} after")
    say(f"saved the {'adapter' if run.lora_rank else 'model'} in {output}")
    return 0


def _check_packing(config: Any, args: TrainingArguments) -> None:
    packs = (
        max(
            args.per_device_train_batch_size,
            args.per_device_eval_batch_size * (args.eval_strategy != "no"),
        )
        > 1
    )
    if packs and config.model_type not in FAMILIES and why_not_packed(config, 0, stateful=False):
        raise ValueError(
            f"{config.model_type} cannot keep packed samples apart. Set "
            "--per_device_train_batch_size and --per_device_eval_batch_size to 1, and raise "
            "--gradient_accumulation_steps."
        )


def _load_samples(run: RunSettings, tokenizer: Any, config: Any, seed: int) -> list[Sample]:
    built_in = run.data == docstrings.NAME
    records = list(docstrings.docstring_records() if built_in else read_records(Path(run.data)))
    random.Random(seed).shuffle(records)
    records = records[: run.max_samples]
    if len(records) <= run.holdout:
        raise ValueError(
            f"nothing to train on: {run.data} gives {len(records)} samples, and --holdout is "
            f"{run.holdout}"
        )
    context, samples = getattr(config, "max_position_embeddings", None), []
    for record in tqdm(records, desc="tokenising", delay=2):
        samples.append(sample := to_sample(record, tokenizer))
        if context and len(sample["input_ids"]) > context:
            raise ValueError(
                f"{record.where}: {len(sample['input_ids']):,} tokens do not fit the model's "
                f"context of {context:,}. Shorten or remove the record."
            )
    return samples


def _load_model(run: RunSettings, args: TrainingArguments) -> Any:
    # Only frozen weights are kept in bf16: updates to trained ones would be rounded away.
    dtype = torch.bfloat16 if args.bf16 and run.lora_rank else torch.float32
    model = AutoModelForCausalLM.from_pretrained(
        run.model, attn_implementation="hf_attn", dtype=dtype
    )
    if not run.lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(
        r=run.lora_rank,
        lora_alpha=run.lora_rank,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, lora)


@torch.no_grad()
def _loss(trainer: Any, samples: list[Sample]) -> float:
    """The mean over targets. Trainer's own is a mean over batches, which moves with their size."""
    model, size = trainer.model.eval(), trainer.args.per_device_train_batch_size
    total, targets = 0.0, 0
    for start in range(0, len(samples), size):
        batch = PackingCollator()(samples[start : start + size])
        count = int((batch["labels"] != IGNORE).sum())
        with trainer.accelerator.autocast():
            inputs = {key: value.to(trainer.args.device) for key, value in batch.items()}
            total += model(**inputs, use_cache=False).loss.item() * count
        targets += count
    return total / targets


def _tokens_before(checkpoint: str | None) -> int:
    if checkpoint is None:
        return 0
    state = TrainerState.load_from_json(str(Path(checkpoint) / "trainer_state.json"))
    return int(state.num_input_tokens_seen)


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
