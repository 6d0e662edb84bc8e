"""Each step's samples, epoch after epoch, from a data set or a stream. No rank enters into it."""

import warnings
import zlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, groupby, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from hf_attn.attention.boundaries import Ints
from hf_attn.errors import InputError
from hf_attn.packing.planner import StepSize, plan_epoch
from hf_attn.training.rows import Item, Rules, Tally, checksum, size


@dataclass(frozen=True, kw_only=True)
class Draw:
    """One step's items. A rank fetches only those that it needs."""

    lengths: Ints
    fetch: Callable[[int], Item]
    fingerprint: int  # of all the data, or of a stream so far
    ends_epoch: bool


def open_source(dataset: Any, rules: Rules) -> "Indexed | Streamed":
    if isinstance(dataset, dict):
        raise InputError(f"expected one data set, got the splits {list(dataset)}. Choose one.")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return Streamed(dataset, rules)
    return Indexed(dataset, rules)


class Indexed:
    """Reads every row once, and keeps four numbers for each item."""

    def __init__(self, dataset: Any, rules: Rules) -> None:
        self.dataset = _as_arrays(dataset) if _is_arrow(dataset) else dataset
        self.rules, self.tally, self.fingerprint = rules, Tally(), 0
        table, groups = array("q"), dict[str | None, int]()
        for number, row in enumerate(each_row(dataset)):
            for piece, item in enumerate(rules.items(row, number, self.tally)):
                group = groups.setdefault(rules.group(row, number), len(groups))
                table.extend((number, piece, size(item), group))
                self.fingerprint = checksum(item, self.fingerprint)
        rules.refuse_overlong()
        _report(self.tally, empty=not table)
        self.rows, self.pieces, self.lengths, numbers = np.array(table).reshape(-1, 4).T
        self.fingerprint = zlib.crc32(numbers.tobytes(), self.fingerprint)
        self.groups = numbers if rules.group_column else None

    def plan(self, step_size: StepSize, seed: int | None, epoch: int = 0) -> list[Ints]:
        return plan_epoch(self.lengths, step_size, seed=seed, epoch=epoch, groups=self.groups)

    def draws(self, step_size: StepSize, seed: int | None, start: int) -> Iterator[Draw]:
        first, skipped = divmod(start, len(self.plan(step_size, seed)))
        for epoch in count(first):
            steps = self.plan(step_size, seed, epoch)
            for step in steps[skipped if epoch == first else 0 :]:
                yield self._draw(step, ends_epoch=step is steps[-1])

    def _draw(self, step: Ints, *, ends_epoch: bool) -> Draw:
        @lru_cache(1)  # Pieces of one text are often neighbours.
        def items(row: int) -> list[Item]:
            return self.rules.items(self.dataset[row], row, Tally())

        def fetch(place: int) -> Item:
            row, piece = int(self.rows[step[place]]), int(self.pieces[step[place]])
            if piece >= len(items(row)):
                raise InputError(
                    f"row {row} has changed since it was first read, and has no target or is too "
                    "long now. Transform the data beforehand, or pass it as an IterableDataset."
                )
            return items(row)[piece]

        return Draw(
            lengths=self.lengths[step],
            fetch=fetch,
            fingerprint=self.fingerprint,
            ends_epoch=ends_epoch,
        )


class Streamed:
    """Holds one step at a time, in the stream's own order. A group is a run of neighbours."""

    def __init__(self, dataset: Any, rules: Rules) -> None:
        self.dataset, self.rules, self.tally = dataset, rules, Tally()

    def draws(self, step_size: StepSize, seed: int | None, start: int) -> Iterator[Draw]:
        return islice(self._from_the_start(step_size), start, None)

    def _from_the_start(self, step_size: StepSize) -> Iterator[Draw]:
        fingerprint = 0
        for epoch in count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            for items, ends_epoch in self._steps(step_size):
                for item in items:
                    fingerprint = checksum(item, fingerprint)
                yield Draw(
                    lengths=np.array([size(item) for item in items]),
                    fetch=items.__getitem__,
                    fingerprint=fingerprint,
                    ends_epoch=ends_epoch,
                )

    def _steps(self, step_size: StepSize) -> Iterator[tuple[list[Item], bool]]:
        step: list[Item] = []
        filled, self.tally = 0, Tally()
        for _, run in groupby(self._items(), key=lambda pair: pair[0]):
            unit = [item for _, item in run]
            weight = sum(map(size, unit)) if step_size.tokens else len(unit)
            if step and filled + weight / 2 > (step_size.tokens or step_size.samples):
                yield step, False
                step, filled = [], 0
            step, filled = step + unit, filled + weight
        _report(self.tally, empty=not step)
        yield step, True

    def _items(self) -> Iterator[tuple[object, Item]]:
        for number, row in enumerate(self.dataset):
            clean = self.tally == Tally()
            items = self.rules.items(row, number, self.tally)
            self.rules.refuse_overlong()
            if clean:  # A stream may never end, so the first loss is reported at once.
                _report(self.tally, empty=False)
            for item in items:
                yield self.rules.group(row, number) or object(), item


def each_row(dataset: Any) -> Iterator[Any]:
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


def _report(tally: Tally, *, empty: bool) -> None:
    if empty:
        cause = "it is empty, or a stream that can be read only once" if tally == Tally() else tally
        raise InputError(f"no sample with a target is left in the data set: {cause}")
    if tally.lost_tokens:
        warnings.warn(f"hf_attn: {tally}.", stacklevel=1)
