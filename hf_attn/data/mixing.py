"""Several sources as one: rows to hold out, and then any number of passes over the rest.

Both are drawn in units, which are never divided: a group, the samples of one conversation, or else
a single row. Units that have a row or a picture in common are held out together.
"""

import heapq
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, groupby, islice
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets
from torch.utils.data import IterableDataset

from hf_attn.attention.boundaries import Ints
from hf_attn.data.tokenise import Row
from hf_attn.errors import InputError
from hf_attn.packing.pixels import IMAGES
from hf_attn.packing.sample import SOURCE_NAME, TURN_GROUP

MAX_REPEATS = 100_000_000  # rows that weights may add to an epoch
Rows = TypeVar("Rows", bound=Iterable[Row])


@dataclass(frozen=True, kw_only=True)
class Weighted(Generic[Rows]):
    """One source's rows, and how many passes an epoch makes over them."""

    name: str
    rows: Rows
    weight: float


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What is drawn from the sources before any of them is repeated."""

    seed: int
    group_column: str | None = None
    holdout: float = 0  # rows, or below 1 a share of them
    keep_copies_together: bool = True
    max_samples: int | None = None


def mix(sources: list[Weighted[Dataset]], sampling: Sampling) -> tuple[Dataset, Dataset | None]:
    """The rows to train on and those that are held out, each in the order of the sources."""
    column = sampling.group_column
    if column is None and TURN_GROUP in sources[0].rows.column_names:
        column = TURN_GROUP
    is_alone = len(sources) == 1 and sources[0].weight == 1
    if is_alone and not sampling.holdout and not sampling.max_samples:
        return sources[0].rows, None
    units = _units(sources, column)
    rest, held = _set_aside(sources, units, sampling)
    if is_alone:
        return sources[0].rows.select(rest), sources[0].rows.select(held) if len(held) else None
    if (added := sum(len(x.rows) * (x.weight - 1) for x in sources)) > MAX_REPEATS:
        raise InputError(f"the weights add {added:,.0f} rows, over the limit of {MAX_REPEATS:,}")
    training, held_out, start = [], [], 0
    for number, source in enumerate(sources):
        rows, stop = source.rows, start + len(source.rows)
        if len(sources) > 1:
            rows = rows.add_column(SOURCE_NAME, pa.repeat(source.name, len(rows)))
        own = units[start:stop]
        own_rest, own_held = (x[(start <= x) & (x < stop)] - start for x in (rest, held))
        if len(own_held):
            held_out.append(_regrouped(rows, column, own).select(own_held))
        generator = np.random.RandomState([sampling.seed % 2**32, number])
        for lap, places in enumerate(_passes(own_rest, own, source.weight, generator)):
            # Each pass has groups of its own, or a row's copies would all land in one step.
            training.append(_regrouped(rows, column, own + lap * len(units)).select(places))
        start = stop
    if not training:
        raise InputError("nothing to train on: every row is held out, or has the weight 0")
    return concatenate_datasets(training), concatenate_datasets(held_out) if held_out else None


def _units(sources: list[Weighted[Dataset]], column: str | None) -> Ints:
    """For each row of all sources, its unit's number. A user's group may span sources."""
    if column is None:
        return np.arange(sum(len(source.rows) for source in sources))
    names = [
        repr((number, value) if column == TURN_GROUP else value)
        for number, source in enumerate(sources)
        for value in source.rows.select_columns(column)[:][column]
    ]
    return np.unique(names, return_inverse=True)[1]


def _set_aside(
    sources: list[Weighted[Dataset]], units: Ints, sampling: Sampling
) -> tuple[Ints, Ints]:
    """The rows that are left to train on, and the held-out ones. Stored runs rest on this draw."""
    lots = np.random.RandomState(sampling.seed % 2**32).permutation(len(units))[units]
    drawn = lots.argsort(kind="stable")[: sampling.max_samples]
    turns = lots[drawn]  # Rows are held out in this order, and those of one turn together.
    wanted = int(sampling.holdout) or math.ceil(round(sampling.holdout * len(drawn), 6))
    if wanted and sampling.keep_copies_together:
        tokens = np.concatenate([fingerprints(source.rows) for source in sources])
        keys = (turns, _units(sources, "where")[drawn], tokens[drawn])
        links = [(np.arange(len(drawn)), each) for each in keys]
        turns = _turns_with_copies(turns, [*links, _pictures(sources, drawn)], wanted)
    is_held = turns <= np.sort(turns)[:wanted].max(initial=-1)
    if is_held.all():
        raise InputError(
            f"nothing to train on: the data gives {len(drawn)} samples, and --holdout is "
            f"{sampling.holdout:g}. Samples with the same tokens or the same picture are held out "
            "together, unless --keep_copies_together is false."
        )
    return np.sort(drawn[~is_held]), np.sort(drawn[is_held])


def _pictures(sources: list[Weighted[Dataset]], drawn: Ints) -> tuple[Ints, Ints]:
    """For each image of the drawn rows: the row's place among those, and a number for the image."""
    found = []
    for name in (name for name in sources[0].rows.column_names if name.endswith(IMAGES)):
        listed = [images for source in sources for images in source.rows.data[name].to_pylist()]
        found += [(n, hash(x)) for n, row in enumerate(drawn) for x in _checksums(listed[row])]
    places, keys = np.array(found, np.int64).reshape(-1, 2).T
    return places, keys


def _turns_with_copies(turns: Ints, links: list[tuple[Ints, Ints]], wanted: int) -> Ints:
    """Rows that share a key, directly or not, get their first turn. A link is rows and keys."""
    links = [(rows, np.unique(keys, return_inverse=True)[1]) for rows, keys in links]
    joined, before = turns.copy(), turns - 1
    while not np.array_equal(joined, before):
        before = joined.copy()
        for rows, groups in links:
            earliest = np.full(len(groups), turns.max())
            np.minimum.at(earliest, groups, joined[rows])
            np.minimum.at(joined, rows, earliest[groups])
    # Copies that alone outnumber the hold-out come last, so that it stays varied.
    has_copies = np.isin(joined, joined[joined != turns])
    is_crowd = has_copies & (np.bincount(joined)[joined] > wanted)
    return np.where(is_crowd, joined + turns.max() + 1, joined)


def fingerprints(rows: Dataset) -> Ints:
    """For each row, a number that only its copies share. It holds within this process."""
    names = [name for name in rows.column_names if name.endswith("input_ids")]  # two for a pair
    pictured = [name for name in rows.column_names if name.endswith(IMAGES)]
    hashes: list[int] = []
    for table in rows.select_columns(names + pictured).with_format("arrow").iter(batch_size=1000):
        columns = [[ids.tobytes() for ids in table[name].to_numpy()] for name in names]
        columns += [list(map(_checksums, table[name].to_pylist())) for name in pictured]
        hashes += map(hash, zip(*columns, strict=True))
    return np.array(hashes, dtype=np.int64)


def _checksums(images: list[Row] | None) -> tuple[str, ...]:
    return tuple(image["checksum"] for image in images or ())


def _contents(unit: list[Row]) -> set[object]:
    """What no training row may share with a held-out one: its pictures, or else its tokens."""
    return {x for row in unit for x in _checksums(row.get(IMAGES)) or [tuple(row["input_ids"])]}


def _passes(
    places: Ints, units: Ints, weight: float, generator: np.random.RandomState
) -> list[Ints]:
    """The rows of each pass. A fraction of a pass takes that share of the units."""
    whole, distinct = int(weight), np.unique(units[places])
    wanted = max(round((weight - whole) * len(distinct)), int(0 < weight < 1))
    drawn = places[np.isin(units[places], generator.permutation(distinct)[:wanted])]
    return [rows for rows in [places] * whole + [drawn] if len(rows)]


def _regrouped(rows: Dataset, column: str | None, groups: Ints) -> Dataset:
    return rows.remove_columns(column).add_column(column, groups) if column else rows


class MixedStream(IterableDataset[Row]):
    """Streams that take turns, in proportion to their weights, until each has made its passes.

    Their lengths are unknown, so each gives an equal share of `holdout` and of `max_samples`, from
    its start. Later copies of a held-out row, and rows with its pictures, are skipped.
    """

    def __init__(self, sources: list[Weighted[Iterable[Row]]], sampling: Sampling) -> None:
        self.sources, self.sampling = sources, sampling
        units = (unit for n in range(len(sources)) for unit in self._units(n, held=True))
        self.held_out = [row for n, unit in enumerate(units) for row in _numbered(unit, n)]
        self._kept_out = _contents(self.held_out if sampling.keep_copies_together else [])

    def __iter__(self) -> Iterator[Row]:
        def timed(number: int) -> Iterator[tuple[float, list[Row]]]:
            return zip(count(0, 1 / self.sources[number].weight), self._passes(number))

        streams = [timed(number) for number, source in enumerate(self.sources) if source.weight]
        for number, (_, unit) in enumerate(heapq.merge(*streams, key=lambda pair: pair[0])):
            yield from _numbered(unit, number)

    def _passes(self, number: int) -> Iterator[list[Row]]:
        weight = self.sources[number].weight
        generator = random.Random(f"{self.sampling.seed} {number}")
        for lap in range(math.ceil(weight)):
            for unit in self._units(number, held=False):
                is_copy = not self._kept_out.isdisjoint(_contents(unit))
                if generator.random() < weight - lap and not is_copy:
                    yield unit

    def _units(self, number: int, *, held: bool) -> Iterator[list[Row]]:
        """One source's units that are held out, or else those that are not."""
        source, sampling = self.sources[number], self.sampling
        limit = None if sampling.max_samples is None else self._share(sampling.max_samples, number)
        left = self._share(int(sampling.holdout), number)
        if held and not left:
            return
        name = {SOURCE_NAME: source.name} if len(self.sources) > 1 else {}
        column = sampling.group_column or TURN_GROUP

        def unit_of(row: Row) -> object:
            together = _checksums(row.get(IMAGES)) or row["where"]
            return row.get(column, together if sampling.keep_copies_together else object())

        for _, rows in groupby(islice(source.rows, limit), unit_of):
            unit = [row | name for row in rows]
            if held == (left > 0):
                yield unit
            left -= len(unit)
            if held and left <= 0:
                return

    def _share(self, total: int, number: int) -> int:
        return len(range(number, total, len(self.sources)))


def _numbered(unit: list[Row], number: int) -> list[Row]:
    """Conversations of different sources and passes must not be taken for one."""
    return [row | {TURN_GROUP: number} for row in unit] if TURN_GROUP in unit[0] else unit
