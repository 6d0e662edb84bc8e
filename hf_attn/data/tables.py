"""A source's rows as Arrow record batches, tokenised on all cores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from itertools import chain, islice

import pyarrow as pa

from hf_attn.data.report import Report
from hf_attn.data.samples import TURN_GROUP, Chunk, Options, Row, batches_of, chunks, nothing_read
from hf_attn.data.sources import Source
from hf_attn.errors import InputError

MAX_WORKERS = 16  # One process reads the source, and cannot feed more than these.
OWN_TYPES = {"is_text": pa.bool_(), "where": pa.string(), TURN_GROUP: pa.int64()}
Done = tuple[list[pa.RecordBatch], Report]
_job: tuple[Options, pa.Schema]  # set only in a worker


def record_batches(source: Source, options: Options, report: Report) -> Iterator[pa.RecordBatch]:
    """At least one batch, in the source's order. The first row decides the kept columns' types."""
    remaining, schema = chunks(source, options, report), None
    for chunk in remaining:
        for rows in batches_of(chunk, options, report):
            schema = schema or schema_of(rows[0], options)
            yield _as_arrow(rows, schema, options)
        if schema:
            break
    else:
        raise nothing_read(source, report)
    for done, findings in _converted(remaining, options, schema):
        report.extend(findings)
        yield from done


def schema_of(row: Row, options: Options) -> pa.Schema:
    types = OWN_TYPES | {name: _kept([row], name, None).type for name in options.columns.keep}
    return pa.schema({name: types.get(name, pa.list_(pa.int32())) for name in row})


def worker_count() -> int:
    """Workers are forked, since a fresh Python would need longer to import than most files take."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)


def _converted(remaining: Iterator[Chunk], options: Options, schema: pa.Schema) -> Iterator[Done]:
    """Holds two chunks for each worker, so memory does not grow with the source."""
    ahead = list(islice(remaining, worker_count()))
    workers, remaining = len(ahead), chain(ahead, remaining)
    if workers < 2:
        yield from (_convert(chunk, options, schema) for chunk in remaining)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, _start_worker, (options, schema)) as pool:
        running: deque[Future[Done]] = deque()
        for chunk in remaining:
            running.append(pool.submit(_convert_in_worker, chunk))
            if len(running) == 2 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _start_worker(options: Options, schema: pa.Schema) -> None:
    global _job
    _job = options, schema
    gc.freeze()  # Collections would walk, and so copy, every object of the parent.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads were not forked.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """A worker that outlived a killed parent would hold the cache's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _convert_in_worker(chunk: Chunk) -> Done:
    return _convert(chunk, *_job)


def _convert(chunk: Chunk, options: Options, schema: pa.Schema) -> Done:
    report = Report()
    return [_as_arrow(rows, schema, options) for rows in batches_of(chunk, options, report)], report


def _as_arrow(rows: list[Row], schema: pa.Schema, options: Options) -> pa.RecordBatch:
    arrays = [
        _kept(rows, field.name, field.type)
        if field.name in options.columns.keep
        else pa.array([row[field.name] for row in rows], field.type)
        for field in schema
    ]
    return pa.record_batch(arrays, schema=schema)


def _kept(rows: list[Row], name: str, kind: pa.DataType | None) -> pa.Array:
    values = [row[name] for row in rows]
    with suppress(pa.ArrowException, OverflowError):
        if (array := pa.array(values, kind)).to_pylist() == values:  # Arrow would make 1.5 a 1.
            return array
    if len(rows) > 1:
        return pa.concat_arrays([_kept([row], name, kind) for row in rows])
    raise InputError(
        f"{rows[0]['where']}: cannot keep {values[0]!r:.60} in the column {name!r}. Give all its "
        "values one type, such as strings."
    )
