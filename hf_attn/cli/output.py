"""A run's folder: never overwritten unasked, and holding the settings that made it."""

import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_attn.cli import recipes
from hf_attn.cli.settings import RunSettings, Values
from hf_attn.training import checkpoints

SETTINGS, MERGED = "settings.yaml", "merged"
RESUME = "--resume_from_checkpoint last"
# Left beside a new run, these would be resumed or loaded in its place.
STALE = ("adapter_config.json", "adapter_model.safetensors", "config.json", "model*.safetensors*")


def find_checkpoint(run: RunSettings, output: Path, resume: str | None) -> Path | None:
    """Where to resume from. Raises if the run would write over another's files."""
    last = resume is not None and resume.lower() in ("last", "true")
    checkpoint = checkpoints.resolve(output if last else Path(resume)) if resume else None
    own = checkpoint is not None and checkpoint.resolve().parent == output.resolve()
    if output.is_file():
        raise ValueError(f"{output} is a file. Choose another --output_dir.")
    if own or not output.exists() or not any(output.iterdir()):
        return checkpoint
    if not run.overwrite:
        raise ValueError(
            f"{output} is not empty. Choose another --output_dir, continue its run with "
            f"{RESUME}, or replace it with --overwrite."
        )
    if Path(run.model).resolve().is_relative_to(output.resolve()):
        raise ValueError(f"--overwrite would replace the model in {output}. Choose another folder.")
    return checkpoint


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
            for file in [file for pattern in STALE for file in output.glob(pattern)]:
                file.unlink()
        recipes.write(output / SETTINGS, self.values)
