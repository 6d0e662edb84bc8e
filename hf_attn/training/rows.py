"""From a data set's rows to what is trained on, with a count of everything that is not."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.part import Part, read_part

Item = tuple[Part, ...]  # what must share a forward: a sample, or both sides of a preference pair
SIDES = ("chosen", "rejected")
NAMED = 5  # rows that an error names


@dataclass(kw_only=True)
class Tally:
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


@dataclass(kw_only=True)
class Rules:
    max_length: int | None
    overlong: str
    vocabulary: int
    group_column: str | None = None
    pairs: bool = False
    keep_all: bool = False  # for predictions: one item a row, with a target or without
    too_long: list[str] = field(default_factory=list)  # until `refuse_overlong` names them

    def read(self, row: Any, where: str) -> Item:
        samples = [row]
        if self.pairs:
            samples = [{key: row[f"{x}_{key}"] for key in ("input_ids", "labels")} for x in SIDES]
        item = tuple(read_part(sample, where) for sample in samples)
        for part in item:
            tokens = np.concatenate([part.ids, part.labels[part.labels != IGNORE_INDEX]])
            if len(stray := tokens[(tokens < 0) | (tokens >= self.vocabulary)]) and not part.media:
                raise InputError(
                    f"{where} has the token {stray[0]}, and the model knows {self.vocabulary:,}. "
                    "Use the model's own tokenizer, or resize its embeddings."
                )
        return item

    def items(self, row: Any, number: int, tally: Tally) -> list[Item]:
        item = self.read(row, where := row_name(row, number))
        longest, limit = max(len(part.ids) for part in item), self.max_length
        if self.keep_all and not longest:
            raise InputError(f"{where} has no tokens, so there is nothing to predict. Remove it.")
        if limit is None or longest <= limit:
            return self._with_targets([item], tally)
        if self.overlong == "error":
            self.too_long.append(f"{where} ({longest:,} tokens)")
            return []
        if self.overlong == "drop" and not self.keep_all:
            tally.dropped_overlong += 1
            tally.lost_tokens += size(item)
            return []
        if any(part.media for part in item):
            raise InputError(f'{where} is too long, and images cannot be cut. Use overlong="drop".')
        if self.overlong == "split" and not self.keep_all:
            if self.pairs or not _is_text(row, item[0]):
                raise InputError(
                    f"{where} has {longest:,} tokens and is not plain text: split, its answers "
                    'would lose their prompts. Use overlong="truncate" or "drop".'
                )
            tally.split_samples += 1
            # Pieces overlap by a token, since the first of each is no target.
            starts = range(0, longest - 1, limit - 1)
            return self._with_targets([(item[0].cut(x, x + limit),) for x in starts], tally)
        cut = tuple(part.cut(0, limit) for part in item)
        tally.truncated_samples += 1
        tally.lost_tokens += size(item) - size(cut)
        return self._with_targets([cut], tally)

    def group(self, row: Any, number: int) -> str | None:
        if self.group_column is None:
            return None
        if not isinstance(row, Mapping) or row.get(self.group_column) is None:
            raise InputError(
                f"{row_name(row, number)} has no value for group_column={self.group_column!r}. "
                "With load_samples, name that column in keep_columns."
            )
        value = row[self.group_column]
        return repr(value.tolist() if hasattr(value, "tolist") else value)

    def refuse_overlong(self) -> None:
        if rows := self.too_long:
            more = f" and {len(rows) - NAMED:,} more" if len(rows) > NAMED else ""
            raise InputError(
                f"longer than max_length={self.max_length}: {'; '.join(rows[:NAMED])}{more}. Set "
                "overlong to truncate, drop or (for plain text) split, or raise max_length."
            )

    def _with_targets(self, items: list[Item], tally: Tally) -> list[Item]:
        kept = []
        for item in items:
            if self.keep_all or all(part.targets for part in item):
                kept.append(item)
            else:
                tally.dropped_without_target += 1
                tally.lost_tokens += size(item)
        return kept


def size(item: Item) -> int:
    return sum(len(part.ids) for part in item)


def checksum(item: Item, running: int) -> int:
    for part in item:
        running = zlib.crc32(part.labels.tobytes(), zlib.crc32(part.ids.tobytes(), running))
    return running


def row_name(row: Any, number: int) -> str:
    where = row.get("where") if isinstance(row, Mapping) else None
    return f"row {number}" if where is None else str(where)


def _is_text(row: Any, part: Part) -> bool:
    if isinstance(row, Mapping) and row.get("is_text") is not None:
        return bool(row["is_text"])
    return bool(np.all(part.labels[1:] != IGNORE_INDEX))
