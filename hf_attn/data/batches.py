"""A source's rows as Arrow record batches, tokenised a chunk at a time, on all cores."""

import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset

from hf_attn.data.records import Record, Report, checked_size
from hf_attn.data.shapes.columns import OPTIONAL, tidy
from hf_attn.data.sources import Source
from hf_attn.data.tokenise import SKIPPED, SWITCHED_OFF, Chunk, LoadOptions, rows_of
from hf_attn.errors import InputError
from hf_attn.packing.pixels import IMAGES, ImageRef
from hf_attn.packing.sample import TURN_GROUP

CHUNK_ROWS, CHUNK_CHARACTERS = 1000, 500_000
MAX_WORKERS = 16  # One process reads the source, and cannot feed more than these.
OWN_TYPES = {"is_text": pa.bool_(), "where": pa.string(), TURN_GROUP: pa.int64()}
IMAGE_FIELDS = {
    x: pa.string() if kind is str else pa.int64() for x, kind in ImageRef.__annotations__.items()
}
OWN_TYPES |= {
    side + IMAGES: pa.list_(pa.struct(IMAGE_FIELDS)) for side in ("", "chosen_", "rejected_")
}
Tables = list[dict[str, pa.Array | list[object]]]  # Kept columns are lists, until they have a type.


def worker_count() -> int:
    """Workers are forked, since a fresh Python would need longer to import than most files take."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)


def batches(
    source: Source, options: LoadOptions, report: Report, workers: int = 1
) -> Iterator[pa.RecordBatch]:
    """At least one batch, in the source's order. The first row decides the kept columns' types."""
    remaining, types = _errors_last(_chunks(source, options, report)), dict[str, pa.DataType]()
    ahead = list(islice(remaining, workers))
    # The loader hands each chunk to a worker as if it were an index, and holds two for each.
    loader = DataLoader(
        _Tokenising(options),
        batch_size=None,
        sampler=chain(ahead, remaining),
        collate_fn=lambda result: result,
        num_workers=len(ahead) if len(ahead) > 1 else 0,
        multiprocessing_context="fork" if len(ahead) > 1 else None,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # It would draw a seed from the global one.
    )
    for tables, findings in loader:
        if isinstance(tables, InputError):
            raise tables
        for what, count in findings.counts.items():
            report.add(what, findings.firsts[what], count)
        report.files |= findings.files
        for table in tables:
            for name in options.columns.keep:
                kind = types.get(name) or _typed(name, table[name][:1], table["where"], None).type
                table[name] = _typed(name, table[name], table["where"], kind)
            types = {name: column.type for name, column in table.items()}
            yield pa.record_batch(table)
    if not types and SKIPPED in report.firsts:
        raise InputError(f"Every row is bad. The first is {report.firsts[SKIPPED]}")
    if not types:
        but = " that are switched on" if SWITCHED_OFF in report.firsts else ""
        raise InputError(f"{source.name} has no records{but}.")


def _chunks(source: Source, options: LoadOptions, report: Report) -> Iterator[Chunk]:
    """The source's records. One that is over the limits carries its problem, and no fields."""
    chunk: Chunk = []
    size = 0
    unseen = [theirs for ours, theirs in options.columns.mapping.items() if ours in OPTIONAL]
    for number, record in enumerate(source.records(options.columns, report)):
        try:
            size += checked_size(record.fields)
        except InputError as error:
            record = Record(record.where, None, str(error))
        if unseen and isinstance(record.fields, dict):
            unseen = [name for name in unseen if tidy(name) not in map(tidy, record.fields)]
        chunk.append((number, record))
        if record.problem and not options.skip_bad_rows:  # The load ends here, so read no more.
            yield chunk
            return
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_CHARACTERS:
            if unseen and options.streaming:  # whose end may never come
                break
            yield chunk
            chunk, size = [], 0
    if unseen:
        raise InputError(f"{source.name} has no column {unseen[0]!r}, which columns names.")
    if chunk:
        yield chunk


def _errors_last(chunks: Iterator[Chunk]) -> Iterator[Chunk | InputError]:
    """An error travels as a value: the loader would garble it, or leave its workers running."""
    try:
        yield from chunks
    except InputError as error:
        yield error


@dataclass
class _Tokenising(Dataset[tuple[Tables | InputError, Report]]):
    options: LoadOptions

    def __getitem__(self, chunk: Chunk | InputError) -> tuple[Tables | InputError, Report]:
        tables, report = [], Report()
        if isinstance(chunk, InputError):
            return chunk, report
        try:
            for rows in rows_of(chunk, self.options, report):
                table = {name: [row[name] for row in rows] for name in rows[0]}
                for name in table.keys() - self.options.columns.keep:
                    table[name] = pa.array(table[name], OWN_TYPES.get(name, pa.list_(pa.int32())))
                tables.append(table)
        except InputError as error:
            return error, report
        return tables, report


def _start_worker(number: int) -> None:
    gc.disable()  # Collections would walk, and so copy, every object of the parent.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads were not forked.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """A worker that outlived a killed parent would hold the cache's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _typed(name: str, values: list[object], where: pa.Array, kind: pa.DataType | None) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError):
        if (array := pa.array(values, kind)).to_pylist() == values:  # Arrow would make 1.5 a 1.
            return array
    if len(values) > 1:
        return pa.concat_arrays([_typed(name, [x], where[n:], kind) for n, x in enumerate(values)])
    raise InputError(
        f"{where[0]}: cannot keep {values[0]!r:.60} in the column {name!r}. Give all its values "
        "one type, such as strings."
    )
