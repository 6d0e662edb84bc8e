"""The samples that a command's settings name."""

import os
import re
import warnings
from collections import Counter
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, fields, replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_attn.data.chat.targets import TRAIN_ON
from hf_attn.data.images import LazyProcessor
from hf_attn.data.load import load_pairs, load_samples
from hf_attn.data.readers import docstrings
from hf_attn.data.records import Report
from hf_attn.data.shapes.columns import Columns
from hf_attn.data.sources import (
    HELD_OUT,
    find_files,
    is_dataset,
    names_only_a_split,
    open_source,
    words_in,
)
from hf_attn.errors import InputError, as_input_error
from hf_attn.training.arguments import PackedTrainingArguments, flag

# A file, folder, glob or Hub name, or a mapping: in a recipe, or as JSON on the command line.
Sources = list[str | dict[str, Any]]
MAX_WEIGHT = 10_000


@dataclass(frozen=True, kw_only=True)
class SourceEntry:
    """One entry of `data` or `eval_data`. Its fields are the keys that a mapping may have."""

    path: str
    split: str | None
    columns: dict[str, str]
    weight: float
    encoding: str | None


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Each field is a flag of `train`, `inspect` and `eval`, and a key of recipes."""

    data: Sources | None = flag(None, "Files, folders, globs or Hub names of samples.")
    data_weights: list[float] | None = flag(
        None, "The passes over each source in an epoch. A fraction is a seeded draw."
    )
    eval_data: Sources | None = flag(None, "Samples to measure the loss on, given as for --data.")
    split: str | None = flag(None, "The split of --data to read. The default is train.")
    columns: list[str] | None = flag(
        None, "Our column names to yours: prompt=q completion=a. With nothing after =, leave out."
    )
    encoding: str | None = flag(None, "That of text files that are not UTF-8, such as cp1252.")
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, """Variables for the chat template, as in '{"enable_thinking": false}'."""
    )
    max_pixels: int | None = flag(None, "Shrink an image that has more pixels than this.")
    train_on: str = flag("assistant", "What is learnt.", choices=TRAIN_ON)
    skip_bad_rows: bool = flag(False, "Skip and count broken rows instead of stopping.")
    streaming: bool = flag(False, "Tokenise while training, in the file's order. Needs max_steps.")
    holdout: float = flag(
        0, "Keep this many samples, or below 1 this share, out of training, to measure the loss on."
    )
    keep_copies_together: bool = flag(True, "Hold out all copies of a sample, or none of them.")
    template_date: str | None = flag(
        None, "The date that a chat template prints, as in 2026-01-31. Unset: the run's first day."
    )
    max_samples: int | None = flag(None, "Use only this many samples, drawn at random.")

    def __post_init__(self) -> None:
        if self.holdout < 0:
            raise InputError(f"--holdout cannot be negative, got {self.holdout:g}")
        if not (self.holdout < 1 or float(self.holdout).is_integer()):
            raise InputError(f"--holdout is a whole number, or a share below 1, got {self.holdout}")
        if self.streaming and 0 < self.holdout < 1:
            raise InputError(
                "a stream's length is not known, so give --holdout as a number of rows"
            )
        with as_input_error("--template_date takes a date such as 2026-01-31", ValueError):
            datetime.fromisoformat(self.template_date or "2026-01-31")
        if self.max_samples is not None and self.max_samples < 1:
            raise InputError(f"--max_samples must be positive, got {self.max_samples}")
        if self.max_pixels is not None and self.max_pixels < 1:
            raise InputError(f"--max_pixels must be positive, got {self.max_pixels}")
        if self.holdout and self.eval_data:
            raise InputError("--holdout and --eval_data both give samples to evaluate on: drop one")
        if self.data_weights and len(self.data_weights) != len(self.data or ()):
            raise InputError(
                f"--data_weights needs one number for each of the {len(self.data or ())} sources "
                f"of --data, got {len(self.data_weights)}"
            )
        _read_columns(self.columns)


def load_data(
    run: DataConfig,
    args: PackedTrainingArguments,
    tokenizer: PreTrainedTokenizerBase | LazyProcessor,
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
    if run.template_date:
        tokenizer = _dated(tokenizer, datetime.fromisoformat(run.template_date))

    def load(entries: list[SourceEntry], but: set[Path], *, streaming: bool) -> list[Weighted[Any]]:
        """The rows of each entry, without those of the files in `but`."""
        options: dict[str, Any] = {
            "skip_bad_rows": run.skip_bad_rows,
            "chat_template_kwargs": run.chat_template_kwargs,
            "max_pixels": run.max_pixels,
        }
        if not pairs:
            kept = [args.group_column] if args.group_column else []
            options |= {"train_on": run.train_on, "keep_columns": kept, "streaming": streaming}
        read: Any = load_pairs if pairs else load_samples
        sources = []
        for name, entry in zip(_names(entries), entries, strict=True):
            given = {"split": entry.split, "columns": entry.columns, "encoding": entry.encoding}
            source: str | list[Path] = entry.path
            if but and not but.isdisjoint(files := _files_of(entry)):
                source = [path for resolved, path in files.items() if resolved not in but]
                given["split"] = None
            if source:
                rows = read(source, tokenizer, **given, **options)
                sources.append(Weighted(name=name, rows=rows, weight=entry.weight))
        return sources

    to_train = _read_entries(run, run.data, run.data_weights, run.split)
    to_evaluate = _read_entries(run, run.eval_data, None, None)
    seed = args.seed if args.data_seed is None else args.data_seed
    sampling = Sampling(
        seed=seed,
        group_column=args.group_column,
        holdout=run.holdout,
        keep_copies_together=run.keep_copies_together,
        max_samples=run.max_samples,
    )
    with as_input_error("cannot read the data", OSError):
        evaluation_files = _evaluation_files(to_train, to_evaluate)
        _refuse_an_expanded_glob(run, evaluation_files)
        sources = load(to_train, evaluation_files, streaming=run.streaming)
        if run.streaming:
            stream = MixedStream(sources, sampling)
            training, held_out = stream, stream.held_out or None
        else:
            training, held_out = mix(sources, sampling)
        if to_evaluate:
            everything = Sampling(seed=seed, group_column=args.group_column)
            held_out, _ = mix(load(to_evaluate, set(), streaming=False), everything)
    return training, held_out


def holds_pairs(run: DataConfig) -> bool:
    """Whether the first record of `data` is a preference pair."""
    entry = _read_entries(run, run.data, None, run.split)[0]
    columns = Columns(entry.columns)
    with suppress(InputError, OSError):  # Reading the samples will tell what is wrong.
        source = open_source(entry.path, entry.split, entry.encoding, streaming=False)
        for record in islice(source.records(columns, Report()), 1):
            return columns.shape(columns.select(record.fields)[0], record.fields).kind == "pair"
    return False


def count_seen_in_training(training: Any, evaluation: Any) -> int | None:
    """How many of the evaluation's rows are trained on too. None if training is a stream."""
    from hf_attn.data.mixing import MixedStream, fingerprints

    if isinstance(training, MixedStream):
        return None
    return int(np.isin(fingerprints(evaluation), fingerprints(training)).sum()) if evaluation else 0


def _dated(tokenizer: Any, moment: datetime) -> Any:
    """A copy whose template prints this date, not today's. No function can be passed in for it."""
    if isinstance(tokenizer, LazyProcessor):
        return replace(tokenizer, tokenizer=_dated(tokenizer.tokenizer, moment))

    def pinned(code: str) -> str:
        call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
        return re.sub(call, lambda found: found[1] + moment.strftime(found[2]) + found[1], code)

    own, code = copy(tokenizer), tokenizer.chat_template
    if isinstance(code, dict):
        own.chat_template = {name: pinned(each) for name, each in code.items()}
    elif code:
        own.chat_template = pinned(code)
    return own


def _files_of(entry: SourceEntry) -> dict[Path, Path]:
    """Its files, by their true paths. A data set that is one whole stands for itself."""
    path = os.path.expanduser(entry.path)
    if path == docstrings.NAME or is_dataset(path):
        return {Path(path).resolve() / (entry.split or "train"): Path(path)}
    return {file.resolve(): file for file in find_files(path, entry.split)[0]}


def _evaluation_files(to_train: list[SourceEntry], to_evaluate: list[SourceEntry]) -> set[Path]:
    """The training files to leave to the evaluation. If it has them all, that is what was meant."""
    if not to_evaluate:
        return set()
    for entry in to_evaluate:
        path = os.path.expanduser(entry.path)
        is_files = path != docstrings.NAME and not is_dataset(path)
        if is_files and not entry.split and (unread := find_files(path, None)[1]):
            raise InputError(
                f"--eval_data {entry.path} has several splits, and would give the one for "
                f"training. Name the files to evaluate on, such as {unread[0]}."
            )
    training = {file for entry in to_train if entry.weight for file in _files_of(entry)}
    shared = training & {file for entry in to_evaluate for file in _files_of(entry)}
    if shared == training:
        return set()
    for file in sorted(shared):
        warnings.warn(f"hf_attn: {file} is in --eval_data, so it is not trained on.", stacklevel=1)
    return shared


def _refuse_an_expanded_glob(run: DataConfig, evaluation_files: set[Path]) -> None:
    """A shell turns `data/*.jsonl` into a sorted list, which has the test split in it."""
    paths = [Path(source) for source in run.data or () if isinstance(source, str)]
    if run.data_weights or paths != sorted(paths) or len({len(x.parts) for x in paths}) != 1:
        return
    root = os.path.commonpath([path.absolute().parent for path in paths])
    words = {path: words_in(os.path.relpath(path, root)) for path in paths}
    rest = [own for own in words.values() if not own & HELD_OUT]
    has_train = any("train" in own for own in rest)
    held_out = (
        x for x in paths if (words[x] & HELD_OUT and has_train) or names_only_a_split(words[x])
    )
    unused = [path for path in held_out if path.resolve() not in evaluation_files]
    if unused and rest:
        raise InputError(
            f"--data has both a train split and {unused[0]}. Leave that out, or put the glob in "
            "quotes. To train on it, say so with --data_weights."
        )


def _read_entries(
    run: DataConfig, sources: Sources | None, weights: list[float] | None, split: str | None
) -> list[SourceEntry]:
    """A source that is named twice gets both weights, so its held-out rows stay held out."""
    keys = [field.name for field in fields(SourceEntry)]
    entries: dict[str, SourceEntry] = {}
    for number, source in enumerate(sources or ()):
        given = source if isinstance(source, dict) else {"path": source}
        if "path" not in given or not set(keys).issuperset(given):
            raise InputError(f"a source needs a path, and may have {', '.join(keys[1:])}: {given}")
        path, own_split = str(given["path"]), given.get("split", split)
        weight = weights[number] if weights else given.get("weight", 1)
        with as_input_error(f"the weight of {path}", TypeError, ValueError, OverflowError):
            weight = float(weight)
        if not weight >= 0:
            raise InputError(f"the weight of {path} must be 0 or more, got {weight}")
        mapping = _read_columns(given.get("columns", run.columns))
        encoding = given.get("encoding", run.encoding)
        identity = repr((Path(path).resolve(), own_split, mapping, encoding))
        weight += entries[identity].weight if identity in entries else 0
        if weight > MAX_WEIGHT:
            raise InputError(
                f"the weight of {path} is {weight:g}, over the limit of {MAX_WEIGHT:,}. A weight "
                "is the number of passes over a source in an epoch."
            )
        entries[identity] = SourceEntry(
            path=path,
            split=own_split and str(own_split),
            columns=mapping,
            weight=weight,
            encoding=encoding and str(encoding),
        )
    if entries and not any(entry.weight for entry in entries.values()):
        raise InputError("every source has the weight 0: give one of them more")
    return list(entries.values())


def _read_columns(columns: object) -> dict[str, str]:
    """From a mapping, or from pairs as the flag takes them.

    >>> _read_columns(["prompt=q", "completion=a"])
    {'prompt': 'q', 'completion': 'a'}
    """
    if isinstance(columns, dict):
        return {str(ours): "" if x is None else str(x) for ours, x in columns.items()}
    listed = list(map(str, columns)) if isinstance(columns, list) else str(columns or "").split()
    if unpaired := [pair for pair in listed if "=" not in pair]:
        raise InputError(f"--columns takes pairs such as prompt=question, got {unpaired[0]!r}")
    return {ours: theirs for ours, _, theirs in (pair.partition("=") for pair in listed)}


def _names(entries: list[SourceEntry]) -> list[str]:
    """What the logs call the sources: their files' names, numbered where those are the same."""
    names = [Path(entry.path).resolve().name for entry in entries]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}-{n}" for n, name in enumerate(names, start=1)]
