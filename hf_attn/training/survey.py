"""Measuring a `datasets.Dataset` straight from its Arrow table, which is far quicker than by row.

Only rows of nothing but ids and labels are measured here. All others, and all rows that are trained
on, go through `read_sample`.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hf_attn.attention.boundaries import Ints
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import TOKEN_TYPES
from hf_attn.packing.sample import SAMPLE_COLUMNS, SOURCE_NAME, Columns, Row
from hf_attn.training.rows import RowReader

if TYPE_CHECKING:  # The trainer must also work where these two are not installed.
    import datasets
    import pyarrow as pa

CHUNK_BYTES = 2 * 2**20  # of the table at a time, so that its copies stay in the processor's cache


@dataclass(frozen=True, kw_only=True)
class TokenLists:
    """One sample of each row in a chunk, laid end to end as `read_sample` would give them."""

    ids: Ints
    labels: Ints
    offsets: Ints  # where each row starts, and where the last one ends
    targets: Ints


@dataclass(frozen=True, kw_only=True)
class PlainRows:
    """Neighbouring rows that are trained on just as they are, one example each."""

    lengths: Ints
    targets: Ints
    groups: list[str | None]
    sources: list[str | None]
    samples: list[TokenLists]  # of the whole chunk
    start: int  # in the chunk

    def checksum(self, running: int) -> int:
        """What `rows.checksum` gives for each row in turn."""
        pieces = []
        for sample in self.samples:
            offsets = sample.offsets[self.start : self.start + len(self.lengths) + 1].tolist()
            for tokens in (sample.ids, sample.labels):
                pieces.append(map(tokens.data.__getitem__, map(slice, offsets, offsets[1:])))
        for piece in chain.from_iterable(zip(*pieces, strict=True)):
            running = zlib.crc32(piece, running)
        return running


def scan(dataset: datasets.Dataset, reader: RowReader) -> Iterator[PlainRows | Row]:
    """All rows in order. Those that `reader` may refuse, cut or drop come one by one."""
    first = 0
    for chunk in _chunks(dataset):
        columns = {name: chunk[name].combine_chunks() for name in chunk.column_names}
        plain = np.ones(len(chunk), dtype=bool)
        parts = reader.split_row(columns, f"row {first}")
        samples = [_token_lists(part, reader, plain) for part in parts]
        groups = _values(columns, reader.grouped_by, len(chunk))
        sources = _values(columns, SOURCE_NAME, len(chunk))
        if reader.group_column:
            plain &= np.array([group is not None for group in groups])
        edges = [0, *(np.flatnonzero(np.diff(plain)) + 1).tolist(), len(chunk)]
        for start, stop in pairwise(edges):
            if not plain[start]:
                yield from _rows(dataset, range(first + start, first + stop), chunk)
                continue
            lists = [sample for sample in samples if sample is not None]
            yield PlainRows(
                lengths=np.sum([np.diff(x.offsets[start : stop + 1]) for x in lists], axis=0),
                targets=np.sum([x.targets[start:stop] for x in lists], axis=0),
                groups=[None if group is None else repr(group) for group in groups[start:stop]],
                sources=sources[start:stop],
                samples=lists,
                start=start,
            )
        first += len(chunk)


def uncopied_row(dataset: datasets.Dataset, number: int, names: list[str]) -> Columns:
    """Some columns of a row, with lists of numbers as views of the table."""
    import pyarrow as pa

    row = {}
    for name in set(names) & set(_shown(dataset)):
        (value,) = dataset.data.fast_slice(_stored(dataset, number, number + 1)[0], 1)[name]
        listed = isinstance(value, pa.ListScalar) and value.is_valid
        row[name] = value.values.to_numpy(zero_copy_only=False) if listed else value.as_py()
    return row


def _rows(dataset: datasets.Dataset, numbers: range, chunk: pa.Table) -> list[Row]:
    if any(column.null_count for column in chunk.columns):  # datasets fails on several at once.
        return [dataset[number] for number in numbers]
    columns = dataset[numbers]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _token_lists(
    columns: Columns, reader: RowReader, plain: NDArray[np.bool_]
) -> TokenLists | None:
    """Clears `plain` for each row that needs more than its ids and labels taken as they are."""
    ids = _integer_lists(columns.get("input_ids"))
    labels = _integer_lists(columns["labels"]) if "labels" in columns else ids
    if ids is None or labels is None or reader.keep_columns or (ids[0] != labels[0]).any():
        plain[:] = False
        return None
    (offsets, tokens), targets = ids, labels[1].copy()
    lengths = np.diff(offsets)
    targets[offsets[:-1][lengths > 0]] = IGNORE_INDEX
    wanted = targets != IGNORE_INDEX
    counts = np.diff(np.flatnonzero(wanted).searchsorted(offsets))
    plain &= (counts > 0) & (lengths <= (reader.max_length or len(tokens)))
    # Read as unsigned, a negative token is beyond every vocabulary.
    stray = tokens.view(np.uint64) >= reader.vocabulary
    stray |= wanted & (targets.view(np.uint64) >= reader.vocabulary)
    plain[offsets.searchsorted(np.flatnonzero(stray), side="right") - 1] = False
    for name in (set(SAMPLE_COLUMNS) - {"input_ids", "labels", *TOKEN_TYPES}) & columns.keys():
        mask = _integer_lists(columns[name]) if name == "attention_mask" else None
        if mask is None or (mask[0] != offsets).any() or (mask[1] != 1).any():
            plain &= columns[name].is_null().to_numpy(zero_copy_only=False)
    return TokenLists(ids=tokens, labels=targets, offsets=offsets, targets=counts)


def _integer_lists(column: pa.Array | None) -> tuple[Ints, Ints] | None:
    """Offsets and values, if every row is a list of integers."""
    import pyarrow as pa

    if not isinstance(column, pa.ListArray | pa.LargeListArray) or column.null_count:
        return None
    offsets, values = column.offsets.to_numpy().astype(np.int64), column.flatten()
    if not pa.types.is_integer(values.type) or values.null_count:
        return None
    return offsets - offsets[0], values.to_numpy().astype(np.int64)


def _values(columns: Columns, name: str, rows: int) -> list[str | None]:
    values: list[str | None] = columns[name].to_pylist() if name in columns else [None] * rows
    return values


def _chunks(dataset: datasets.Dataset) -> Iterator[pa.Table]:
    """After `select` or `shuffle`, datasets itself would gather the rows one at a time."""
    import pyarrow as pa

    table = dataset.data.table.select(_shown(dataset))
    batches = [batch for batch in table.to_batches() if len(batch)]
    starts = np.cumsum([0, *map(len, batches)])
    size = max(1, CHUNK_BYTES * len(table) // max(table.nbytes, 1))
    for first in range(0, len(dataset), size):
        wanted = _stored(dataset, first, min(first + size, len(dataset)))
        order = wanted.argsort()
        ascending, pieces = wanted[order], []
        cuts = ascending.searchsorted(starts)
        for number in np.flatnonzero(np.diff(cuts)):
            rows = ascending[cuts[number] : cuts[number + 1]] - starts[number]
            batch, unbroken = batches[number], (np.diff(rows) == 1).all()
            pieces.append(batch.slice(rows[0], len(rows)) if unbroken else batch.take(rows))
        chunk = pa.Table.from_batches(pieces)
        yield chunk if (wanted == ascending).all() else chunk.take(order.argsort())


def _stored(dataset: datasets.Dataset, start: int, stop: int) -> Ints:
    """Where these rows lie in the data set's table."""
    if dataset._indices is None:
        return np.arange(start, stop)
    indices: Ints = dataset._indices.fast_slice(start, stop - start)[0].to_numpy().astype(np.int64)
    return indices


def _shown(dataset: datasets.Dataset) -> list[str]:
    everything = dataset.format["output_all_columns"]
    return list(dataset.column_names if everything else dataset.format["columns"])
