"""A run's folder: never overwritten unasked, and holding the settings that made it."""

import argparse
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_attn.errors import InputError
from hf_attn.runs import recipes
from hf_attn.runs.settings import RunSettings, Values, read_values
from hf_attn.training import checkpoints

SETTINGS, MERGED = "settings.yaml", "merged"
RESUME = "--resume_from_checkpoint last"
# These are in the checkpoint, so another value would be ignored or would not fit it.
FIXED = "objective dpo_beta lora_rank lora_alpha load_in_4bit optim learning_rate weight_decay"


def find_checkpoint(run: RunSettings, output: Path, resume: str | None) -> Path | None:
    """Where to resume from. Raises if the run would write over another's files."""
    last = resume is not None and resume.lower() in ("last", "true")
    checkpoint = checkpoints.resolve(output if last else Path(resume)) if resume else None
    own = checkpoint is not None and checkpoint.resolve().parent == output.resolve()
    if output.is_file():
        raise InputError(f"{output} is a file. Choose another --output_dir.")
    if own or not output.exists() or not any(output.iterdir()):
        return checkpoint
    if not run.overwrite:
        raise InputError(
            f"{output} is not empty. Choose another --output_dir, continue its run with "
            f"{RESUME}, or replace it with --overwrite."
        )
    if Path(run.model).resolve().is_relative_to(output.resolve()):
        raise InputError(f"--overwrite would replace the model in {output}. Choose another folder.")
    return checkpoint


def check_same_run(checkpoint: Path, values: Values, parser: argparse.ArgumentParser) -> None:
    if not (file := checkpoint.parent / SETTINGS).exists():
        return
    saved = read_values(parser, [str(file)])
    for name in FIXED.split():
        if saved[name] != values[name]:
            raise InputError(
                f"cannot resume: {name} was {saved[name]} and is now {values[name]}. To go on as "
                f"before: hf-attn train {file} {RESUME}"
            )


class Claim(TrainerCallback):
    """Touches the folder only once every check has passed and training begins."""

    def __init__(self, values: Values, checkpoint: Path | None) -> None:
        self.values, self.checkpoint = values, checkpoint

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        output = Path(args.output_dir)
        if not args.should_save:
            return
        continued = self.checkpoint and self.checkpoint.resolve().parent == output.resolve()
        if (output / SETTINGS).exists() and not continued:
            for folder in (*checkpoints.numbered(output), *output.glob(MERGED)):
                shutil.rmtree(folder)
            checkpoints.remove(output, checkpoints.WEIGHTS)
        recipes.write(output / SETTINGS, self.values)
