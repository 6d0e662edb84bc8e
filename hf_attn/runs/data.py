"""The samples that a command's settings name."""

import re
import warnings
from collections import Counter
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_attn.data.chat.targets import TRAIN_ON
from hf_attn.data.images import LazyProcessor
from hf_attn.data.load import load_rows
from hf_attn.data.records import Record, Report
from hf_attn.data.shapes.columns import Columns
from hf_attn.data.sources import Source, held_out_among, is_held_out, open_source, split_of
from hf_attn.data.tokenise import LoadOptions
from hf_attn.errors import InputError, as_input_error
from hf_attn.training.arguments import PackedTrainingArguments, flag

# A file, folder, glob or Hub name, or a mapping: in a recipe, or as JSON on the command line.
Sources = list[str | dict[str, Any]]
MAX_WEIGHT = 10_000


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


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """One source of `data` or `eval_data`."""

    source: Source
    columns: dict[str, str]
    weight: float

    def first_record(self) -> Record | None:
        with suppress(InputError, OSError):  # Reading the samples will tell what is wrong.
            records = self.source.records(Columns(self.columns), Report())
            return next((x for x in records if isinstance(x.fields, dict)), None)
        return None

    def parts(self) -> dict[Path, tuple[Path, str]]:
        """Its files, or else its data set, each with a key that holds however it is named."""
        source = self.source
        rows = "train" if source.files and source.has_split else source.split or "train"
        return {path: (path.resolve(), rows) for path in source.files or [Path(source.name)]}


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
        raise InputError(
            "preference pairs are read whole, and learnt from where their sides part: leave out "
            "--streaming and --train_on"
        )
    if pairs and run.train_on == "last":
        reason = "a pair's targets are all its replies from where its sides part"
        warnings.warn(f"hf_attn: --train_on does nothing here, as {reason}.", stacklevel=1)
    if pairs and args.group_column:
        raise InputError("a pair always shares a forward, so leave out --group_column")
    if run.streaming and run.holdout and args.group_column:
        raise InputError("a stream cannot hold whole groups out: drop --streaming or --holdout")
    if run.template_date:
        tokenizer = _dated(tokenizer, datetime.fromisoformat(run.template_date))

    def load(entries: list[_Entry], *, streaming: bool) -> list[Weighted[Any]]:
        sources = []
        for name, entry in zip(_names(entries), entries, strict=True):
            options = LoadOptions(
                preprocessor=tokenizer,
                columns=Columns(entry.columns, [args.group_column] if args.group_column else []),
                train_on="assistant" if pairs else run.train_on,
                skip_bad_rows=run.skip_bad_rows,
                variables=run.chat_template_kwargs,
                max_pixels=run.max_pixels,
                streaming=streaming,
                pairs=pairs,
            )
            rows = load_rows(entry.source, options)
            sources.append(Weighted(name=name, rows=rows, weight=entry.weight))
        return sources

    seed = args.seed if args.data_seed is None else args.data_seed
    sampling = Sampling(
        seed=seed,
        group_column=args.group_column,
        holdout=run.holdout,
        keep_copies_together=run.keep_copies_together,
        max_samples=run.max_samples,
    )
    with as_input_error("cannot read the data", OSError):
        to_train = _open(run, run.data, run.data_weights, run.split, streaming=run.streaming)
        if to_evaluate := _open(run, run.eval_data, None, None, streaming=False):
            to_train = _without(to_evaluate, to_train)
        if not run.data_weights and all(isinstance(source, str) for source in run.data or ()):
            _refuse_held_out_sources(to_train)
        sources = load(to_train, streaming=run.streaming)
        if run.streaming:
            stream = MixedStream(sources, sampling)
            training, held_out = stream, stream.held_out or None
        else:
            training, held_out = mix(sources, sampling)
        if to_evaluate:
            everything = Sampling(seed=seed, group_column=args.group_column)
            held_out, _ = mix(load(to_evaluate, streaming=False), everything)
    return training, held_out


def holds_pairs(run: DataConfig) -> bool:
    """Whether the first record of `data` is a preference pair."""
    with suppress(InputError, OSError):  # Reading the samples will tell what is wrong.
        entry = _open(run, run.data, None, run.split, streaming=False)[0]
        if record := entry.first_record():
            columns = Columns(entry.columns)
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


def _without(to_evaluate: list[_Entry], to_train: list[_Entry]) -> list[_Entry]:
    """Leave its own files to the evaluation. If it has them all, that is what was meant."""
    for source in (entry.source for entry in to_evaluate):
        if source.unread and not source.split:
            raise InputError(
                f"--eval_data {source.name} has several splits, and would give the one for "
                f"training. Name the files to evaluate on, such as {source.unread[0]}."
            )
    taken = {key for entry in to_evaluate for key in entry.parts().values()}
    if all(taken.issuperset(entry.parts().values()) for entry in to_train if entry.weight):
        return to_train
    entries = []
    for entry in to_train:
        shared = {path for path, key in entry.parts().items() if key in taken}
        for path in sorted(shared):
            warnings.warn(
                f"hf_attn: {path} is in --eval_data, so it is not trained on.", stacklevel=1
            )
        files = [path for path in entry.source.files if path not in shared]
        if files or not shared:
            entries.append(replace(entry, source=replace(entry.source, files=files)))
    return entries


def _refuse_held_out_sources(entries: list[_Entry]) -> None:
    """A shell turns `data/*.jsonl` into a sorted list, which has the test split in it."""
    if len(entries) < 2:
        return
    paths = [Path(entry.source.name) for entry in entries]
    is_expanded = paths == sorted(paths) and len({len(path.parts) for path in paths}) == 1
    found = held_out_among(paths) if is_expanded else []
    for path, entry in zip(paths, entries, strict=True):
        record = None if entry.source.split else entry.first_record()
        if record and is_held_out(split_of(record, Columns(entry.columns))[1]):
            found.append(path)
    if 0 < len(set(found)) < len(paths):
        raise InputError(
            f"--data has both a train split and {found[0]}. Leave that out, or put a glob in "
            "quotes. To train on it, say so with --data_weights."
        )


def _open(
    run: DataConfig,
    sources: Sources | None,
    weights: list[float] | None,
    split: str | None,
    *,
    streaming: bool,
) -> list[_Entry]:
    """A source that is named twice gets both weights, so its held-out rows stay held out."""
    entries: dict[str, _Entry] = {}
    defaults: dict[str, Any] = {"split": split, "columns": run.columns, "weight": 1}
    defaults["encoding"] = run.encoding
    for number, source in enumerate(sources or ()):
        given = defaults | (source if isinstance(source, dict) else {"path": source})
        if given.keys() != {"path", *defaults}:
            raise InputError(f"a source needs a path, and may have {', '.join(defaults)}: {source}")
        path, columns = str(given["path"]), _read_columns(given["columns"])
        own_split, encoding = (given[key] and str(given[key]) for key in ("split", "encoding"))
        with as_input_error(f"the weight of {path}", TypeError, ValueError, OverflowError):
            weight = float(weights[number] if weights else given["weight"])
        if not weight >= 0:
            raise InputError(f"the weight of {path} must be 0 or more, got {weight}")
        identity = repr((Path(path).resolve(), own_split, columns, encoding))
        weight += entries[identity].weight if identity in entries else 0
        if weight > MAX_WEIGHT:
            raise InputError(
                f"the weight of {path} is {weight:g}, over the limit of {MAX_WEIGHT:,}. A weight "
                "is the number of passes over a source in an epoch."
            )
        opened = open_source(path, own_split, encoding, streaming=streaming)
        entries[identity] = _Entry(source=opened, columns=columns, weight=weight)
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


def _names(entries: list[_Entry]) -> list[str]:
    """What the logs call the sources: their files' names, numbered where those are the same."""
    names = [Path(entry.source.name).resolve().name for entry in entries]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}-{n}" for n, name in enumerate(names, start=1)]
