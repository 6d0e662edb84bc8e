"""From a data set's rows to the examples that are trained on, with a count of what is not."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedConfig

from hf_attn.errors import InputError, UnsupportedError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import IMAGES
from hf_attn.packing.sample import (
    BOUNDARY_COLUMNS,
    SOURCE_NAME,
    TOKEN_COLUMNS,
    TURN_GROUP,
    Columns,
    Row,
    Sample,
    as_columns,
    read_sample,
)
from hf_attn.planning.passes import Example
from hf_attn.training.arguments import PackingOptions

ONE_SAMPLE = ("sample",)  # the sides of a row that is no pair
WHOLE = -1  # in place of its start, for an example whose row was not split


@dataclass(kw_only=True)
class RowCounts:
    """What was cut or left out."""

    truncated_samples: int = 0
    split_samples: int = 0
    dropped_overlong: int = 0
    dropped_without_target: int = 0
    lost_tokens: int = 0

    def __str__(self) -> str:
        counts = {
            "truncated": self.truncated_samples,
            "split": self.split_samples,
            "dropped as too long": self.dropped_overlong,
            "dropped for having no target": self.dropped_without_target,
        }
        parts = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        return f"{self.lost_tokens:,} tokens are lost (samples: {parts})"


class OverlongError(InputError):
    """Some rows are longer than `max_length`, and `overlong` is "error"."""

    def __init__(self, max_length: int | None, rows: list[str]) -> None:
        self.rows = rows
        super().__init__(
            f"longer than max_length={max_length}: {list_rows(rows)}. Set overlong to truncate, "
            "drop or (for plain text) split, or raise max_length."
        )


@dataclass(frozen=True, kw_only=True)
class RowReader:
    """Checks each row, and applies `max_length` to it."""

    max_length: int | None
    overlong: str
    vocabulary: int
    group_column: str | None = None
    keep_columns: tuple[str, ...] = ()
    sides: tuple[str, ...] = ONE_SAMPLE
    text_only: bool = False  # as context_parallel needs
    evaluating: bool = False  # The rows keep their order, whatever their groups.
    keep_all: bool = False  # for predictions: one example a row, with a target or without

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        options: PackingOptions,
        sides: tuple[str, ...],
        *,
        evaluating: bool = False,
    ) -> "RowReader":
        """For a text decoder's config."""
        return cls(
            max_length=options.max_length or context_length(config),
            overlong=options.overlong,
            vocabulary=config.vocab_size,
            group_column=None if evaluating else options.group_column,
            keep_columns=tuple(options.keep_columns or ()),
            sides=sides,
            evaluating=evaluating,
        )

    def split_row(self, row: Row, where: str) -> list[Columns]:
        """The columns of each side. A pair's are `chosen_input_ids`, `chosen_labels` and so on."""
        if self.sides == ONE_SAMPLE:
            return [as_columns(row)]
        keys = ("input_ids", "labels")
        names = [f"{side}_{key}" for side in self.sides for key in keys]
        if not isinstance(row, Mapping) or not set(names) <= row.keys():
            raise InputError(f"{where} is no preference pair, which has {', '.join(names)}")
        return [
            {key: row[name] for key in (*keys, IMAGES) if (name := f"{side}_{key}") in row}
            for side in self.sides
        ]

    def read(self, row: Row, where: str) -> Example:
        """The row's samples, at any length."""
        parts = self.split_row(row, where)
        example = tuple(read_sample(part, where, self.keep_columns) for part in parts)
        for sample in example:
            if self.text_only and (sample.media or sample.images):
                raise UnsupportedError(
                    f"{where} has an image or a video, which cannot be cut over the ranks. Switch "
                    "context_parallel off."
                )
            tokens = np.concatenate([sample.ids, sample.labels[sample.labels != IGNORE_INDEX]])
            stray = tokens[(tokens < 0) | (tokens >= self.vocabulary)]
            if len(stray) and not (sample.media or sample.images):
                raise InputError(
                    f"{where} has the token {stray[0]}, and the model knows {self.vocabulary:,}. "
                    "Use the model's own tokenizer, or resize its embeddings."
                )
        return example

    def examples(self, row: Row, number: int, counts: RowCounts) -> dict[int, Example]:
        """What is trained on, by the token at which it starts. A row that is split has several."""
        kept = {}
        for start, example in self._within_limit(row, row_name(row, number), counts).items():
            if self.keep_all or all(sample.targets for sample in example):
                kept[start] = example
            else:
                counts.dropped_without_target += 1
                counts.lost_tokens += count_tokens(example)
        return kept

    def can_read_windows(self, row: Row) -> bool:
        """Whether `read_window` suits this row: it is neither padded, packed nor nested."""
        columns = as_columns(row)
        return (
            all(columns.get(name) is None for name in BOUNDARY_COLUMNS)
            and all(np.ndim(values) <= 1 for values in self._per_token(columns).values())
            and bool(np.all(np.asarray(self._per_token(columns).get("attention_mask", 1)) == 1))
        )

    def read_window(self, row: Row, number: int, start: int) -> Example:
        """One example of a split row, in a time that does not grow with the row."""
        window = slice(start, start + (self.max_length or 0))
        columns = {
            name: values[window] if _is_sequence(values) and len(values) > 1 else values
            for name, values in self._per_token(as_columns(row)).items()
        }
        return self.read(columns, row_name(row, number))

    def _per_token(self, columns: Columns) -> Columns:
        names = (*TOKEN_COLUMNS, *self.keep_columns)
        return {name: columns[name] for name in names if columns.get(name) is not None}

    def _within_limit(self, row: Row, where: str, counts: RowCounts) -> dict[int, Example]:
        example = self.read(row, where)
        longest, limit = max(map(len, example)), self.max_length
        if self.keep_all and not longest:
            raise InputError(f"{where} has no tokens, so there is nothing to predict. Remove it.")
        if limit is None or longest <= limit:
            return {WHOLE: example}
        if self.overlong == "error":
            raise OverlongError(limit, [f"{where} ({longest:,} tokens)"])
        if self.overlong == "drop" and not self.keep_all:
            counts.dropped_overlong += 1
            counts.lost_tokens += count_tokens(example)
            return {}
        if any(sample.media for sample in example):
            raise InputError(f'{where} is too long, and images cannot be cut. Use overlong="drop".')
        if self.overlong == "split" and not self.keep_all:
            if len(example) > 1 or example[0].images or not _is_text(row, example[0]):
                raise InputError(
                    f"{where} has {longest:,} tokens and is not plain text: split, its answers "
                    'would lose their prompts. Use overlong="truncate" or "drop".'
                )
            counts.split_samples += 1
            # Windows overlap by a token, since the first of each is no target.
            return {x: (example[0].cut(x, x + limit),) for x in range(0, longest - 1, limit - 1)}
        truncated = tuple(sample.truncated(limit) for sample in example)
        counts.truncated_samples += 1
        counts.lost_tokens += count_tokens(example) - count_tokens(truncated)
        return {WHOLE: truncated}

    @property
    def grouped_by(self) -> str:
        return self.group_column or TURN_GROUP

    def group(self, row: Row, number: int) -> str | None:
        """Rows of one group share a step. None for a row that is on its own."""
        value: object = as_columns(row).get(self.grouped_by)
        value = value.tolist() if hasattr(value, "tolist") else value
        if self.group_column is None:
            # datasets gives an empty cell as NaN, and the integers beside it as floats.
            if isinstance(value, float):
                value = None if np.isnan(value) else int(value)
            return None if value is None else repr(value)
        if value is None:
            raise InputError(
                f"{row_name(row, number)} has no value for group_column={self.group_column!r}. "
                "With load_samples, name that column in keep_columns."
            )
        return repr(value)


def context_length(config: PreTrainedConfig) -> int | None:
    """The default of `max_length`."""
    return getattr(config, "max_position_embeddings", None)


def count_tokens(example: Example) -> int:
    return sum(map(len, example))


def count_targets(example: Example) -> int:
    return sum(sample.targets for sample in example)


def checksum(example: Example, running: int) -> int:
    """Checkpoints store it, so it must never change."""
    for sample in example:
        running = zlib.crc32(sample.content, running)
    return running


def row_name(row: Row, number: int) -> str:
    """Its file and line if `load_samples` read it, and else its number."""
    where = as_columns(row).get("where")
    return f"row {number}" if where is None else str(where)


def source_of(row: Row) -> str | None:
    name = as_columns(row).get(SOURCE_NAME)
    return None if name is None else str(name)


def list_rows(rows: list[str], most: int = 5) -> str:
    return "; ".join(rows[:most]) + (f" and {len(rows) - most:,} more" if len(rows) > most else "")


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _is_text(row: Row, sample: Sample) -> bool:
    if isinstance(row, Mapping) and row.get("is_text") is not None:
        return bool(row["is_text"])
    return bool(np.all(sample.labels[1:] != IGNORE_INDEX))
