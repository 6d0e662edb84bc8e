"""Global batches, epoch after epoch, from a data set or a stream. They depend on no rank."""

import warnings
import zlib
from array import array
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count, groupby, islice
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from hf_attn.attention.boundaries import Ints
from hf_attn.errors import InputError
from hf_attn.packing.planner import StepSize, plan_epoch
from hf_attn.packing.sample import Row
from hf_attn.training.batches import Example, GlobalBatch, count_tokens
from hf_attn.training.rows import OverlongError, RowCounts, RowReader, checksum

Rows = Dataset[Row] | Iterable[Row]  # a list, a stream, or a data set of torch or of datasets


def open_data(dataset: Rows, reader: RowReader) -> "IndexedData | StreamedData":
    if isinstance(dataset, dict):
        raise InputError(f"expected one data set, got the splits {list(dataset)}. Choose one.")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return StreamedData(dataset, reader)
    return IndexedData(dataset, reader)


class IndexedData:
    """A data set with random access. It is read once, to find each example's row and length."""

    def __init__(self, dataset: Any, reader: RowReader) -> None:
        self.dataset = _as_arrays(dataset) if _is_arrow(dataset) else dataset
        self.reader, self.counts, self.checksum = reader, RowCounts(), 0
        table, groups, too_long = array("q"), dict[str | None, int](), []
        for number, row in enumerate(each_row(dataset)):
            try:
                examples = reader.examples(row, number, self.counts)
            except OverlongError as error:
                too_long += error.rows
                continue
            for piece, example in enumerate(examples):
                group = groups.setdefault(reader.group(row, number), len(groups))
                table.extend((number, piece, count_tokens(example), group))
                self.checksum = checksum(example, self.checksum)
        if too_long:
            raise OverlongError(reader.max_length, too_long)
        _report(self.counts, empty=not table)
        self.rows, self.pieces, self.lengths, numbers = np.array(table).reshape(-1, 4).T
        self.checksum = zlib.crc32(numbers.tobytes(), self.checksum)
        self.groups = numbers if reader.group_column else None

    def plan(self, size: StepSize, seed: int | None, epoch: int = 0) -> list[Ints]:
        """The examples in each step of an epoch."""
        return plan_epoch(self.lengths, size, seed=seed, epoch=epoch, groups=self.groups)

    def batches(self, size: StepSize, seed: int | None, start: int) -> Iterator[GlobalBatch]:
        """From step number `start` on, without end."""
        first, skipped = divmod(start, len(self.plan(size, seed)))
        for epoch in count(first):
            steps = self.plan(size, seed, epoch)
            for step in steps[skipped if epoch == first else 0 :]:
                yield self._batch(step, ends_epoch=step is steps[-1])

    def _batch(self, step: Ints, *, ends_epoch: bool) -> GlobalBatch:
        @lru_cache(1)  # Pieces of one text are often neighbours.
        def examples(row: int) -> list[Example]:
            return self.reader.examples(self.dataset[row], row, RowCounts())

        def fetch(index: int) -> Example:
            row, piece = int(self.rows[step[index]]), int(self.pieces[step[index]])
            if piece >= len(examples(row)):
                raise InputError(
                    f"row {row} has changed since it was first read, and has no target or is too "
                    "long now. Transform the data beforehand, or pass it as an IterableDataset."
                )
            return examples(row)[piece]

        return GlobalBatch(
            lengths=self.lengths[step], fetch=fetch, checksum=self.checksum, ends_epoch=ends_epoch
        )


class StreamedData:
    """A stream, read one step at a time and in its own order. A group is a run of neighbours."""

    def __init__(self, dataset: Any, reader: RowReader) -> None:
        self.dataset, self.reader, self.counts = dataset, reader, RowCounts()

    def batches(self, size: StepSize, seed: int | None, start: int) -> Iterator[GlobalBatch]:
        """From step number `start` on, without end. The steps before it are read again."""
        return islice(self._from_the_start(size), start, None)

    def _from_the_start(self, size: StepSize) -> Iterator[GlobalBatch]:
        running = 0
        for epoch in count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            for examples, ends_epoch in self._steps(size):
                for example in examples:
                    running = checksum(example, running)
                yield GlobalBatch(
                    lengths=np.array([count_tokens(example) for example in examples]),
                    fetch=examples.__getitem__,
                    checksum=running,
                    ends_epoch=ends_epoch,
                )

    def _steps(self, size: StepSize) -> Iterator[tuple[list[Example], bool]]:
        step: list[Example] = []
        filled, self.counts = 0, RowCounts()
        for _, run in groupby(self._examples(), key=lambda pair: pair[0]):
            group = [example for _, example in run]
            weight = sum(map(count_tokens, group)) if size.tokens else len(group)
            if step and filled + weight / 2 > (size.tokens or size.samples):
                yield step, False
                step, filled = [], 0
            step += group
            filled += weight
        _report(self.counts, empty=not step)
        yield step, True

    def _examples(self) -> Iterator[tuple[object, Example]]:
        for number, row in enumerate(self.dataset):
            clean = self.counts == RowCounts()
            examples = self.reader.examples(row, number, self.counts)
            if clean:  # A stream may never end, so the first loss is reported at once.
                _report(self.counts, empty=False)
            for example in examples:
                yield self.reader.group(row, number) or object(), example


def each_row(dataset: Any) -> Iterator[Row]:
    if not _is_arrow(dataset):
        yield from (dataset[number] for number in range(len(dataset)))
        return
    for columns in _as_arrays(dataset).iter(256):
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))


def _as_arrays(dataset: Any) -> Any:
    shown = {name: dataset.format[name] for name in ("columns", "output_all_columns")}
    return dataset.with_format("numpy", **shown)


def _is_arrow(dataset: Any) -> bool:
    """A `datasets.Dataset` whose format can be changed without losing a transform."""
    return hasattr(dataset, "with_format") and dataset.format["type"] != "custom"


def _report(counts: RowCounts, *, empty: bool) -> None:
    if empty:
        cause = counts if counts != RowCounts() else "it is empty, or a stream that was used up"
        raise InputError(f"no sample with a target is left in the data set: {cause}")
    if counts.lost_tokens:
        warnings.warn(f"hf_attn: {counts}.", stacklevel=1)
