"""The samples that a command's settings name."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_attn.data.load import load_pairs, load_samples
from hf_attn.errors import InputError
from hf_attn.training.arguments import PackedTrainingArguments, flag

# A file, folder, glob or Hub name, or a mapping: in a recipe, or as JSON on the command line.
Sources = list[str | dict[str, Any]]


@dataclass(kw_only=True)
class DataSettings:
    """Each field is a flag of `train`, `inspect` and `eval`, and a key of recipes."""

    data: Sources | None = flag(None, "Files, folders, globs or Hub names of samples.")
    eval_data: Sources | None = flag(None, "Samples to measure the loss on, given as for --data.")
    split: str | None = flag(None, "The split to read. The default is train.")
    columns: list[str] | None = flag(None, "Our column names to yours: prompt=q completion=a.")
    train_on: str = flag("assistant", "What is learnt.", choices=("assistant", "last", "all"))
    skip_bad_rows: bool = flag(False, "Skip and count broken rows instead of stopping.")
    streaming: bool = flag(False, "Tokenise while training, in the file's order. Needs max_steps.")
    holdout: int = flag(0, "Keep this many samples out of training, to measure the loss on.")
    max_samples: int | None = flag(None, "Use only this many samples, drawn at random.")

    def __post_init__(self) -> None:
        if self.holdout < 0:
            raise InputError(f"--holdout cannot be negative, got {self.holdout}")
        if self.max_samples is not None and self.max_samples < 1:
            raise InputError(f"--max_samples must be positive, got {self.max_samples}")
        if unpaired := [pair for pair in self.columns or () if "=" not in pair]:
            raise InputError(f"--columns takes pairs such as prompt=question, got {unpaired[0]!r}")


def load_data(
    run: DataSettings, args: PackedTrainingArguments, tokenizer: Any, *, pairs: bool
) -> tuple[Any, Any]:
    """The samples (or preference pairs) to train on, and those to measure the loss on, or None."""
    [source] = map(str, run.data or ())
    columns = {ours: theirs for ours, _, theirs in (x.partition("=") for x in run.columns or ())}
    common: dict[str, Any] = {
        "split": run.split,
        "columns": columns or None,
        "skip_bad_rows": run.skip_bad_rows,
    }
    if pairs and (run.streaming or run.train_on == "all"):
        raise InputError("dpo learns final answers from a whole file: unset streaming, train_on")
    if pairs and args.group_column:
        raise InputError("a pair always shares a forward, so dpo takes no --group_column")
    if run.streaming and run.holdout and args.group_column:
        raise InputError("a stream cannot hold whole groups out: drop --streaming or --holdout")
    if pairs:
        data: Any = load_pairs(source, tokenizer, **common)
    else:
        kept = [args.group_column] if args.group_column else []
        data = load_samples(
            source,
            tokenizer,
            train_on=run.train_on,
            keep_columns=kept,
            streaming=run.streaming,
            **common,
        )
    if run.streaming:
        data = data.take(run.max_samples) if run.max_samples else data
        return data.skip(run.holdout), list(data.take(run.holdout)) or None
    return _drawn(data, run, args)


def _drawn(data: Any, run: DataSettings, args: PackedTrainingArguments) -> tuple[Any, Any]:
    if not run.holdout and not run.max_samples:
        return data, None
    units = np.arange(len(data))
    if args.group_column:  # A group is held out whole, or its prompt would have been trained on.
        units = np.unique(list(map(repr, data[args.group_column])), return_inverse=True)[1]
    seed = args.seed if args.data_seed is None else args.data_seed
    place = np.random.RandomState(seed % 2**32).permutation(len(data))[units]
    order = place.argsort(kind="stable")[: run.max_samples]
    held = run.holdout and int((place[order] <= place[order[: run.holdout][-1]]).sum())
    if len(order) <= held:
        raise InputError(
            f"nothing to train on: the data gives {len(order)} samples, and --holdout is "
            f"{run.holdout}"
        )
    return data.select(np.sort(order[held:])), data.select(np.sort(order[:held])) if held else None
