"""The samples that a command's settings name."""

import math
from collections import Counter
from copy import copy
from dataclasses import dataclass, fields, make_dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_attn.data.load import load_pairs, load_samples
from hf_attn.data.targets import TRAIN_ON
from hf_attn.errors import InputError, as_input_error
from hf_attn.training.arguments import PackedTrainingArguments, flag

# A file, folder, glob or Hub name, or a mapping: in a recipe, or as JSON on the command line.
Sources = list[str | dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class SourceEntry:
    """One entry of `data` or `eval_data`. Its fields are the keys that a mapping may have."""

    path: str
    split: str | None
    columns: dict[str, str]
    weight: float


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Each field is a flag of `train`, `inspect` and `eval`, and a key of recipes."""

    data: Sources | None = flag(None, "Files, folders, globs or Hub names of samples.")
    data_weights: list[float] | None = flag(
        None, "The passes over each source in an epoch. A fraction is a seeded draw."
    )
    eval_data: Sources | None = flag(None, "Samples to measure the loss on, given as for --data.")
    split: str | None = flag(None, "The split of --data to read. The default is train.")
    columns: list[str] | None = flag(None, "Our column names to yours: prompt=q completion=a.")
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, """Variables for the chat template, as in '{"enable_thinking": false}'."""
    )
    train_on: str = flag("assistant", "What is learnt.", choices=TRAIN_ON)
    skip_bad_rows: bool = flag(False, "Skip and count broken rows instead of stopping.")
    streaming: bool = flag(False, "Tokenise while training, in the file's order. Needs max_steps.")
    holdout: int = flag(0, "Keep this many samples out of training, to measure the loss on.")
    keep_copies_together: bool = flag(True, "Hold out all copies of a sample, or none of them.")
    template_date: str | None = flag(
        None, "The date that a chat template prints, as in 2026-01-31. Unset: the run's first day."
    )
    max_samples: int | None = flag(None, "Use only this many samples, drawn at random.")

    def __post_init__(self) -> None:
        if self.holdout < 0:
            raise InputError(f"--holdout cannot be negative, got {self.holdout}")
        if self.max_samples is not None and self.max_samples < 1:
            raise InputError(f"--max_samples must be positive, got {self.max_samples}")
        if self.holdout and self.eval_data:
            raise InputError("--holdout and --eval_data both give samples to evaluate on: drop one")
        if self.data_weights and len(self.data_weights) != len(self.data or ()):
            raise InputError(
                f"--data_weights needs one number for each of the {len(self.data or ())} sources "
                f"of --data, got {len(self.data_weights)}"
            )
        _read_columns(self.columns)


DataSettings = make_dataclass(  # TEMP-ALIAS
    "DataSettings",
    [(each.name, each.type, copy(each)) for each in fields(DataConfig)],
    namespace={"__post_init__": DataConfig.__post_init__},
    kw_only=True,
)


def load_data(
    run: DataConfig,
    args: PackedTrainingArguments,
    tokenizer: PreTrainedTokenizerBase,
    *,
    pairs: bool,
) -> tuple[Any, Any]:
    """The samples (or preference pairs) to train on, and those to measure the loss on, or None."""
    from hf_attn.data.mixing import MixedStream, Sampling, Weighted, mix  # `datasets` is slow

    if pairs and (run.streaming or run.train_on in ("all", "each_turn")):
        raise InputError("dpo learns final answers from a whole file: unset streaming, train_on")
    if pairs and args.group_column:
        raise InputError("a pair always shares a forward, so dpo takes no --group_column")
    if run.streaming and run.holdout and args.group_column:
        raise InputError("a stream cannot hold whole groups out: drop --streaming or --holdout")

    def load(entries: list[SourceEntry], *, streaming: bool) -> list[Weighted[Any]]:
        options: dict[str, Any] = {
            "skip_bad_rows": run.skip_bad_rows,
            "chat_template_kwargs": run.chat_template_kwargs,
        }
        if not pairs:
            kept = [args.group_column] if args.group_column else []
            options |= {"train_on": run.train_on, "keep_columns": kept, "streaming": streaming}
        read: Any = load_pairs if pairs else load_samples
        sources = []
        for name, entry in zip(_names(entries), entries, strict=True):
            with as_input_error("cannot read the data", OSError):
                rows = read(
                    entry.path, tokenizer, split=entry.split, columns=entry.columns, **options
                )
            sources.append(Weighted(name=name, rows=rows, weight=entry.weight))
        return sources

    to_train = _read_entries(run.data, run.data_weights, run.split, run.columns)
    to_evaluate = _read_entries(run.eval_data, None, None, run.columns)
    seed = args.seed if args.data_seed is None else args.data_seed
    sampling = Sampling(
        seed=seed, group_column=args.group_column, holdout=run.holdout, max_samples=run.max_samples
    )
    if run.streaming:
        stream = MixedStream(load(to_train, streaming=True), sampling)
        training, held_out = stream, stream.held_out() or None
    else:
        training, held_out = mix(load(to_train, streaming=False), sampling)
    if to_evaluate:
        everything = Sampling(seed=seed, group_column=args.group_column)
        held_out, _ = mix(load(to_evaluate, streaming=False), everything)
    return training, held_out


def _read_entries(
    sources: Sources | None, weights: list[float] | None, split: str | None, columns: object
) -> list[SourceEntry]:
    """A source that is named twice gets both weights, so its held-out rows stay held out."""
    keys = [field.name for field in fields(SourceEntry)]
    entries: dict[str, SourceEntry] = {}
    for number, source in enumerate(sources or ()):
        given = source if isinstance(source, dict) else {"path": source}
        if "path" not in given or not set(keys).issuperset(given):
            raise InputError(f"a source needs a path, and may have {', '.join(keys[1:])}: {given}")
        weight = weights[number] if weights else given.get("weight", 1)
        with as_input_error(f"the weight of {given['path']}", TypeError, ValueError):
            weight = float(weight)
        if not 0 <= weight < math.inf:
            raise InputError(f"the weight of {given['path']} must be 0 or more, got {weight}")
        path, own_split = str(given["path"]), given.get("split", split)
        mapping = _read_columns(given.get("columns", columns))
        identity = repr((Path(path).resolve(), own_split, mapping))
        weight += entries[identity].weight if identity in entries else 0
        entries[identity] = SourceEntry(path=path, split=own_split, columns=mapping, weight=weight)
    if entries and not any(entry.weight for entry in entries.values()):
        raise InputError("every source has the weight 0: give one of them more")
    return list(entries.values())


def _read_columns(columns: object) -> dict[str, str]:
    """From a mapping, or from pairs as the flag takes them.

    >>> _read_columns(["prompt=q", "completion=a"])
    {'prompt': 'q', 'completion': 'a'}
    """
    if isinstance(columns, dict):
        return {str(ours): str(theirs) for ours, theirs in columns.items()}
    listed = list(map(str, columns)) if isinstance(columns, list) else str(columns or "").split()
    if unpaired := [pair for pair in listed if "=" not in pair]:
        raise InputError(f"--columns takes pairs such as prompt=question, got {unpaired[0]!r}")
    return {ours: theirs for ours, _, theirs in (pair.partition("=") for pair in listed)}


def _names(entries: list[SourceEntry]) -> list[str]:
    """What the logs call the sources: their files' names, numbered where those are the same."""
    names = [Path(entry.path).resolve().name for entry in entries]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}-{n}" for n, name in enumerate(names, start=1)]
