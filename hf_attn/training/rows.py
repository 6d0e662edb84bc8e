"""From a data set's rows to the examples that are trained on, with a count of what is not."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.sample import Row, Sample, read_sample
from hf_attn.training.batches import Example, count_tokens
from hf_attn.training.objective import Objective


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
            f"longer than max_length={max_length}: {listed(rows)}. Set overlong to truncate, drop "
            "or (for plain text) split, or raise max_length."
        )


@dataclass(frozen=True, kw_only=True)
class RowReader:
    """Checks each row, and applies `max_length` to it."""

    max_length: int | None
    overlong: str
    vocabulary: int
    group_column: str | None = None
    objective: Objective = field(default_factory=Objective)
    keep_all: bool = False  # for predictions: one example a row, with a target or without

    def read(self, row: Row, where: str) -> Example:
        """The row's samples, at any length."""
        example = tuple(read_sample(x, where) for x in self.objective.split_row(row, where))
        for sample in example:
            tokens = np.concatenate([sample.ids, sample.labels[sample.labels != IGNORE_INDEX]])
            stray = tokens[(tokens < 0) | (tokens >= self.vocabulary)]
            if len(stray) and not sample.media:
                raise InputError(
                    f"{where} has the token {stray[0]}, and the model knows {self.vocabulary:,}. "
                    "Use the model's own tokenizer, or resize its embeddings."
                )
        return example

    def examples(self, row: Row, number: int, counts: RowCounts) -> list[Example]:
        """What is trained on: none if the row is dropped, and several if it is split."""
        kept = []
        for example in self._within_limit(row, row_name(row, number), counts):
            if self.keep_all or all(sample.targets for sample in example):
                kept.append(example)
            else:
                counts.dropped_without_target += 1
                counts.lost_tokens += count_tokens(example)
        return kept

    def _within_limit(self, row: Row, where: str, counts: RowCounts) -> list[Example]:
        example = self.read(row, where)
        longest, limit = max(map(len, example)), self.max_length
        if self.keep_all and not longest:
            raise InputError(f"{where} has no tokens, so there is nothing to predict. Remove it.")
        if limit is None or longest <= limit:
            return [example]
        if self.overlong == "error":
            raise OverlongError(limit, [f"{where} ({longest:,} tokens)"])
        if self.overlong == "drop" and not self.keep_all:
            counts.dropped_overlong += 1
            counts.lost_tokens += count_tokens(example)
            return []
        if any(sample.media for sample in example):
            raise InputError(f'{where} is too long, and images cannot be cut. Use overlong="drop".')
        if self.overlong == "split" and not self.keep_all:
            if len(example) > 1 or not _is_text(row, example[0]):
                raise InputError(
                    f"{where} has {longest:,} tokens and is not plain text: split, its answers "
                    'would lose their prompts. Use overlong="truncate" or "drop".'
                )
            counts.split_samples += 1
            # Pieces overlap by a token, since the first of each is no target.
            return [(example[0].cut(x, x + limit),) for x in range(0, longest - 1, limit - 1)]
        truncated = tuple(sample.cut(0, limit) for sample in example)
        counts.truncated_samples += 1
        counts.lost_tokens += count_tokens(example) - count_tokens(truncated)
        return [truncated]

    def group(self, row: Row, number: int) -> str | None:
        """Rows of one group share a step."""
        if self.group_column is None:
            return None
        if not isinstance(row, Mapping) or row.get(self.group_column) is None:
            raise InputError(
                f"{row_name(row, number)} has no value for group_column={self.group_column!r}. "
                "With load_samples, name that column in keep_columns."
            )
        value = row[self.group_column]
        return repr(value.tolist() if hasattr(value, "tolist") else value)


def checksum(example: Example, running: int) -> int:
    """Checkpoints store it, so it must never change."""
    for sample in example:
        running = zlib.crc32(sample.labels.tobytes(), zlib.crc32(sample.ids.tobytes(), running))
    return running


def row_name(row: Row, number: int) -> str:
    """Its file and line if `load_samples` read it, and else its number."""
    where = row.get("where") if isinstance(row, Mapping) else None
    return f"row {number}" if where is None else str(where)


def listed(rows: list[str], most: int = 5) -> str:
    return "; ".join(rows[:most]) + (f" and {len(rows) - most:,} more" if len(rows) > most else "")


def _is_text(row: Row, sample: Sample) -> bool:
    if isinstance(row, Mapping) and row.get("is_text") is not None:
        return bool(row["is_text"])
    return bool(np.all(sample.labels[1:] != IGNORE_INDEX))
