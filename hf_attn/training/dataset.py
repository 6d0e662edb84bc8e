"""Global batches, epoch after epoch, from a data set or a stream. They depend on no rank."""

import sys
import warnings
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import count, groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from hf_attn.attention.boundaries import Ints
from hf_attn.errors import InputError
from hf_attn.packing.sample import SAMPLE_COLUMNS, Row
from hf_attn.planning.epoch import StepSize, plan_epoch
from hf_attn.planning.passes import Example, GlobalBatch
from hf_attn.training import survey
from hf_attn.training.rows import (
    WHOLE,
    OverlongError,
    RowCounts,
    RowReader,
    checksum,
    count_targets,
    count_tokens,
    source_of,
)

if TYPE_CHECKING:
    import datasets

Rows = Dataset[Row] | Iterable[Row]  # a list, a stream, or a data set of torch or of datasets
# So many examples about one image share a step. All of them could be most of the data.
QUESTIONS_PER_GROUP = 8


class Place(NamedTuple):
    """How far the data has been used: the steps that are done, and the checksum as of the last."""

    steps: int
    checksum: int | None


def open_data(dataset: Rows, reader: RowReader) -> "IndexedData | StreamedData":
    """An `IndexedData` that was read in the same way is not read again."""
    if isinstance(dataset, IndexedData):
        if dataset.reader == reader:
            return dataset
        dataset = dataset.dataset
    if isinstance(dataset, dict):
        raise InputError(f"expected one data set, got the splits {list(dataset)}. Choose one.")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return StreamedData(dataset, reader)
    return IndexedData(dataset, reader)


class IndexedData(Dataset[Row]):
    """A data set with random access. It is read once, to find each example's row and length.

    Attributes:
        rows, lengths, targets: Each example's row number, tokens and targets.
        starts: The token of its row at which an example starts, or `WHOLE`.
        groups, sources: Each example's number among the groups and the `source_names`.
    """

    def __init__(self, dataset: Any, reader: RowReader) -> None:
        self.dataset = _as_arrays(dataset) if _is_arrow(dataset) else dataset
        self.reader, self.counts, self.checksum = reader, RowCounts(), 0
        self._held: dict[tuple[int, int], Example] = {}  # of split rows that must be read whole
        table, groups, sources = self._survey()
        _report(self.counts, empty=not table)
        self.rows, self.starts, self.lengths, self.targets = np.array(table).reshape(-1, 4).T
        self.source_names, self.sources = _numbered(sources)
        names, numbers = _numbered(groups)
        self.checksum = zlib.crc32(numbers.tobytes(), self.checksum)
        if None in names:  # Each of these is a group of its own.
            alone = numbers == names.index(None)
            numbers = np.where(alone, len(names) + np.arange(len(alone)), numbers)
        self.groups = None if names == [None] else np.unique(numbers, return_inverse=True)[1]

    def _survey(self) -> tuple["array[int]", list[str | None], list[str | None]]:
        """Four numbers for each example, its group and its source."""
        reader, number, too_long = self.reader, 0, []
        table, groups, sources = array("q"), list[str | None](), list[str | None]()
        quick, asked = _is_arrow(self.dataset), Counter[str]()
        for row in survey.scan(self.dataset, reader) if quick else each_row(self.dataset):
            if isinstance(row, survey.PlainRows):
                rows = number + np.arange(len(row.lengths))
                columns = [rows, np.full_like(rows, WHOLE), row.lengths, row.targets]
                table.frombytes(np.stack(columns, axis=1).tobytes())
                groups += row.groups
                sources += row.sources
                self.checksum, number = row.checksum(self.checksum), number + len(rows)
                continue
            try:
                examples = reader.examples(row, number, self.counts)
            except OverlongError as error:
                examples = {}
                too_long += error.rows
            if examples and WHOLE not in examples and not reader.can_read_windows(row):
                self._held |= {(number, start): x for start, x in examples.items()}
            for start, example in examples.items():
                table.extend((number, start, count_tokens(example), count_targets(example)))
                groups.append(reader.group(row, number) or _group_by_image(example, asked))
                sources.append(source_of(row))
                self.checksum = checksum(example, self.checksum)
            number += 1
        if too_long:
            raise OverlongError(reader.max_length, too_long)
        return table, groups, sources

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> Row:
        row: Row = self.dataset[number]
        return row

    def shares(self) -> dict[str, float]:
        """Each source's share of an epoch's tokens and targets. Empty if rows name no source."""
        tokens, targets = (
            dict(zip(self.source_names, np.bincount(self.sources, x).tolist(), strict=True))
            for x in (self.lengths, self.targets)
        )
        return _shares(tokens, targets)

    def plan(self, size: StepSize, seed: int | None, epoch: int = 0) -> list[Ints]:
        """The examples in each step of an epoch."""
        if not self.reader.evaluating:
            return plan_epoch(self.lengths, size, seed=seed, epoch=epoch, groups=self.groups)
        # The order stays, and a step holds one source, so that each source gets a loss.
        steps = plan_epoch(self.lengths, size, seed=None)
        changes = [np.flatnonzero(np.diff(self.sources[step])) + 1 for step in steps]
        return [
            run for step, cuts in zip(steps, changes, strict=True) for run in np.split(step, cuts)
        ]

    def batches(self, size: StepSize, seed: int | None, start: int) -> Iterator[GlobalBatch]:
        """From step number `start` on, without end."""
        first, skipped = divmod(start, len(self.plan(size, seed))) if start else (0, 0)
        for epoch in count(first):
            steps = self.plan(size, seed, epoch)
            for step in steps[skipped if epoch == first else 0 :]:
                yield self._batch(step, ends_epoch=step is steps[-1])

    def example(self, index: int) -> Example:
        number, start = int(self.rows[index]), int(self.starts[index])
        if (number, start) in self._held:
            return self._held[number, start]
        if start != WHOLE:
            names = [*SAMPLE_COLUMNS, *self.reader.keep_columns, "where"]
            quick = _is_arrow(self.dataset)
            row = survey.uncopied_row(self.dataset, number, names) if quick else self[number]
            return self.reader.read_window(row, number, start)
        if WHOLE not in (examples := self.reader.examples(self[number], number, RowCounts())):
            raise InputError(
                f"row {number} has changed since it was first read, and has no target or is too "
                "long now. Transform the data beforehand, or pass it as an IterableDataset."
            )
        return examples[WHOLE]

    def _batch(self, step: Ints, *, ends_epoch: bool) -> GlobalBatch:
        return GlobalBatch(
            lengths=self.lengths[step],
            fetch=cache(lambda index: self.example(int(step[index]))),
            checksum=self.checksum,
            ends_epoch=ends_epoch,
            source=self.source_names[self.sources[step[0]]] if self.reader.evaluating else None,
        )


class StreamedData:
    """A stream, read one step at a time and in its own order. A group is a run of neighbours.

    Attributes:
        counts: What its first epoch has lost so far.
    """

    def __init__(self, dataset: Any, reader: RowReader) -> None:
        self.dataset, self.reader, self.counts = dataset, reader, RowCounts()
        self._tokens, self._targets = Counter[str | None](), Counter[str | None]()

    def shares(self) -> dict[str, float]:
        """Each source's share of the tokens and targets so far. Empty if rows name no source."""
        return _shares(self._tokens, self._targets)

    def batches(self, size: StepSize, seed: int | None, start: int) -> Iterator[GlobalBatch]:
        """From step number `start` on, without end. The steps before it are read again."""
        return islice(self._from_the_start(size), start, None)

    def _from_the_start(self, size: StepSize) -> Iterator[GlobalBatch]:
        running, self.counts = 0, RowCounts()
        for epoch in count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            for examples, ends_epoch in self._steps(size, RowCounts() if epoch else self.counts):
                for example in examples:
                    running = checksum(example, running)
                yield GlobalBatch(
                    lengths=np.array([count_tokens(example) for example in examples]),
                    fetch=examples.__getitem__,
                    checksum=running,
                    ends_epoch=ends_epoch,
                )

    def _steps(self, size: StepSize, counts: RowCounts) -> Iterator[tuple[list[Example], bool]]:
        step: list[Example] = []
        filled = 0
        for _, run in groupby(self._examples(counts), key=lambda pair: pair[0]):
            group = [example for _, example in run]
            weight = sum(map(count_tokens, group)) if size.tokens else len(group)
            if step and filled + weight / 2 > (size.tokens or size.samples):
                yield step, False
                step, filled = [], 0
            step += group
            filled += weight
        _report(counts, empty=not step)
        yield step, True

    def _examples(self, counts: RowCounts) -> Iterator[tuple[object, Example]]:
        for number, row in enumerate(self.dataset):
            clean = counts == RowCounts()
            examples = self.reader.examples(row, number, counts)
            if clean:  # A stream may never end, so the first loss is reported at once.
                _report(counts, empty=False)
            for example in examples.values():
                self._tokens[source_of(row)] += count_tokens(example)
                self._targets[source_of(row)] += count_targets(example)
                yield self.reader.group(row, number) or object(), example


def each_row(dataset: Any) -> Iterator[Row]:
    if not _is_arrow(dataset):
        yield from (dataset[number] for number in range(len(dataset)))
        return
    for columns in _as_arrays(dataset).iter(256):
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))


def _group_by_image(example: Example, asked: Counter[str]) -> str | None:
    """By its first image, which only one step can share. `asked` counts the examples of each."""
    if not example[0].images:
        return None
    asked[image := example[0].images[0].checksum] += 1
    return f"{image} {(asked[image] - 1) // QUESTIONS_PER_GROUP}"


def _as_arrays(dataset: "datasets.Dataset") -> "datasets.Dataset":
    shown = {name: dataset.format[name] for name in ("columns", "output_all_columns")}
    return dataset.with_format("numpy", **shown)


def _is_arrow(dataset: object) -> bool:
    """Whether it is a `datasets.Dataset` whose rows pass through no transform."""
    arrow_class = getattr(sys.modules.get("datasets"), "Dataset", ())
    return isinstance(dataset, arrow_class) and dataset.format["type"] != "custom"


def _numbered(values: list[str | None]) -> tuple[list[str | None], Ints]:
    """The distinct values as they first appear, and each value's number among them."""
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, values), np.int64, len(values))


def _shares(
    tokens: Mapping[str | None, float], targets: Mapping[str | None, float]
) -> dict[str, float]:
    return {
        f"{kind}_share/{source}": count / (sum(counts.values()) or 1)
        for kind, counts in (("token", tokens), ("target", targets))
        for source, count in counts.items()
        if source is not None
    }


def _report(counts: RowCounts, *, empty: bool) -> None:
    if empty:
        cause = counts if counts != RowCounts() else "it is empty, or a stream that was used up"
        raise InputError(f"no sample with a target is left in the data set: {cause}")
    if counts.lost_tokens:
        warnings.warn(f"hf_attn: {counts}.", stacklevel=1)
