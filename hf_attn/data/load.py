"""`load_samples`: a source's rows as Arrow batches, made on all cores, and cached or streamed."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_attn.data.images import LazyProcessor
from hf_attn.data.records import Record, Report, Unreadable, checked_size
from hf_attn.data.shapes.columns import OPTIONAL, Columns, tidy
from hf_attn.data.sources import Source, SourceLike, open_source
from hf_attn.data.tokenise import SKIPPED, Chunk, LoadOptions, Row, rows_of
from hf_attn.errors import InputError
from hf_attn.packing.pixels import IMAGES, ImageRef
from hf_attn.packing.sample import TURN_GROUP

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

CHUNK_ROWS, CHUNK_CHARACTERS = 500, 500_000
MAX_WORKERS = 16  # One process reads the source, and cannot feed more than these.
IMAGE = {
    x: pa.utf8() if kind is str else pa.int64() for x, kind in ImageRef.__annotations__.items()
}
TYPES = {"is_text": pa.bool_(), "where": pa.string(), TURN_GROUP: pa.int64()}
TYPES |= {side + IMAGES: pa.list_(pa.struct(IMAGE)) for side in ("", "chosen_", "rejected_")}
Tables = list[dict[str, Any]]  # of Arrow arrays. Kept columns are lists, until they have a type.
_inherited: LoadOptions  # in a worker, so that no chunk has to bring the tokenizer along


def load_samples(
    source: SourceLike,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin,
    *,
    split: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    train_on: str = "assistant",
    skip_bad_rows: bool = False,
    keep_columns: Iterable[str] = (),
    streaming: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
    encoding: str | None = None,
    max_pixels: int | None = None,
) -> "Dataset | IterableDataset":
    """Read and tokenise conversations, prompts with answers, plain text or ready token ids.

    Args:
        source: A JSON Lines, JSON, CSV, TSV, Excel, Parquet or text file; a glob, a folder or a
            list of those; a `datasets` data set, saved or in memory; or a Hub name, as
            `owner/name` or `owner/name:configuration`.
        tokenizer: The model's tokenizer, with its chat template if it has one. For chats with
            images, its processor.
        split: Which split of a data set, a folder or a glob to read. The default is `train`.
        columns: Our names to the source's, as in `{"prompt": "q", "completion": "a"}`. A column,
            or a key of the messages, that is mapped to None is left out.
        train_on: `"assistant"` for every reply with its end-of-turn token, `"last"` for the last
            reply alone, `"all"` for every token, or `"each_turn"` for one sample for each reply.
        skip_bad_rows: Skip and count the rows that would raise `ValueError`.
        keep_columns: Columns of the source to carry over.
        streaming: Tokenise while iterating, with no cache, and return an `IterableDataset`.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
            A record's own column of that name goes before them.
        encoding: That of text files without a byte-order mark, such as `"cp1252"`. Unset: UTF-8.
        max_pixels: Shrink an image that has more pixels than this, before the processor gets it.

    Returns:
        Rows of `input_ids`, `labels` (unshifted, -100 where there is no target), `is_text` (plain
        text, which may be split anywhere) and `where` (file and line). With `"each_turn"`,
        `turn_group` is the same for all samples of one conversation. With a processor,
        `image_refs` names each image's file and place. Nothing is truncated.

    >>> from datasets import Dataset
    >>> from tokenizers import Tokenizer, models, pre_tokenizers
    >>> from transformers import PreTrainedTokenizerFast
    >>> words = Tokenizer(models.WordLevel({"<end>": 0, "Tea?": 1, "Yes.": 2}, "<end>"))
    >>> words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    >>> tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    >>> source = Dataset.from_list([{"question": "Tea?", "answer": "Yes."}])
    >>> [row["labels"] for row in load_samples(source, tokenizer, streaming=True)]
    [[-100, 2, 0]]
    """
    given = LazyProcessor.of(tokenizer) if isinstance(tokenizer, ProcessorMixin) else tokenizer
    options = LoadOptions(
        preprocessor=given,
        columns=Columns(columns, keep_columns),
        train_on=train_on,
        skip_bad_rows=skip_bad_rows,
        variables=chat_template_kwargs,
        max_pixels=max_pixels,
        streaming=streaming,
    )
    return load_rows(open_source(source, split, encoding, streaming=streaming), options)


def load_pairs(source: SourceLike, tokenizer: PreTrainedTokenizerBase, **options: Any) -> "Dataset":
    """Preference pairs: `input_ids` and `labels` after `chosen_` and `rejected_`, and `where`."""
    columns = Columns(options.pop("columns", None))
    given = LoadOptions(preprocessor=tokenizer, columns=columns, pairs=True, **options)
    return load_rows(open_source(source, None, None, streaming=False), given)


def load_rows(source: Source, options: LoadOptions) -> "Dataset | IterableDataset":
    from datasets import Features, IterableDataset  # slow to import

    from hf_attn.data.cache import cached

    if not options.streaming:
        return cached(source, options, partial(_batches, source, options, workers=worker_count()))
    first = next(_batches(source, replace(options), Report()))  # so that most mistakes show now
    features = Features.from_arrow_schema(first.schema)
    return IterableDataset.from_generator(partial(_stream, source, options), features=features)


def _stream(source: Source, options: LoadOptions) -> Iterator[Row]:
    """Warns at the end, and as each new kind turns up, since a stream may never end."""
    report, warned = Report(), dict[str, int]()
    for batch in _batches(source, replace(options), report):  # A used one cannot be pickled.
        if report.counts.keys() != warned.keys():
            report.warn(stacklevel=2)
            warned = dict(report.counts)
        yield from batch.to_pylist()
    if report.counts != warned:
        report.warn(stacklevel=2)


def _batches(
    source: Source, options: LoadOptions, report: Report, workers: int = 1
) -> Iterator[pa.RecordBatch]:
    """At least one batch, in the source's order. The first row decides the kept columns' types."""
    types: dict[str, pa.DataType] = {}
    for tables, findings in _on_workers(_chunks(source, options, report), options, workers):
        for what, count in findings.counts.items():
            report.add(what, findings.firsts[what], count)
        report.files |= findings.files
        for table in tables:
            for name in options.columns.keep:
                table[name] = _typed(name, table[name], table["where"], types.get(name))
            types = {name: column.type for name, column in table.items()}
            yield pa.record_batch(table)
    if not types and SKIPPED in report.firsts:
        raise InputError(f"Every row is bad. The first is {report.firsts[SKIPPED]}")
    if not types:
        raise InputError(". ".join([f"{source.name} has no records to read", *report.findings()]))


def _chunks(source: Source, options: LoadOptions, report: Report) -> Iterator[Chunk]:
    """The source's records. One that is broken or over the limits is `Unreadable`."""
    chunk: Chunk = []
    size = 0
    unseen = [theirs for ours, theirs in options.columns.mapping.items() if ours in OPTIONAL]
    for number, record in enumerate(source.records(options.columns, report)):
        try:
            size += checked_size(record.fields)
        except InputError as error:
            record = Record(record.where, Unreadable(str(error)))
            if not options.skip_bad_rows:  # The load ends here, or at a bad row before.
                yield [*chunk, (number, record)]
                return
        if unseen and isinstance(record.fields, dict):
            unseen = [name for name in unseen if tidy(name) not in map(tidy, record.fields)]
        chunk.append((number, record))
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_CHARACTERS:
            if unseen and options.streaming:  # whose end may never come
                break
            yield chunk
            chunk, size = [], 0
    if unseen:
        raise InputError(f"{source.name} has no column {unseen[0]!r}, which columns names.")
    if chunk:
        yield chunk


def _typed(name: str, values: list[object], where: pa.Array, kind: pa.DataType | None) -> pa.Array:
    for number, value in enumerate(values):
        with suppress(pa.ArrowException, OverflowError):
            kind = (stored := pa.scalar(value, kind)).type
            if stored.as_py() == value:  # Arrow would make 1.5 a 1.
                continue
        raise InputError(
            f"{where[number]}: cannot keep {value!r:.60} in the column {name!r}. Give all its "
            "values one type, such as strings."
        )
    return pa.array(values, kind)


def worker_count() -> int:
    """Workers are forked, since a fresh Python would need longer to import than most files take."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)


def _on_workers(
    chunks: Iterator[Chunk], options: LoadOptions, workers: int
) -> Iterator[tuple[Tables, Report]]:
    """The chunks' tables, in order. Each worker has two chunks in hand at most."""
    ahead = list(islice(chunks, workers))
    if len(ahead) < 2:
        yield from (_tables(chunk, options) for chunk in chain(ahead, chunks))
        return
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(ahead), fork, _start_worker, (options,)) as pool:
        unsent = (pool.submit(_tables, chunk) for chunk in chain(ahead, chunks))
        running = deque(islice(unsent, 2 * len(ahead)))
        while running:
            yield running.popleft().result()
            running.extend(islice(unsent, 1))


def _start_worker(options: LoadOptions) -> None:
    global _inherited
    _inherited = options
    gc.disable()  # Collections would walk, and so copy, every object of the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads were not forked,
    torch.set_num_threads(1)  # and nor were torch's.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """A worker that outlived a killed parent would hold the cache's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _tables(chunk: Chunk, options: LoadOptions | None = None) -> tuple[Tables, Report]:
    tables, report, options = [], Report(), options or _inherited
    for rows in rows_of(chunk, options, report):
        table = {name: [row[name] for row in rows] for name in rows[0]}
        for name in table.keys() - options.columns.keep:
            table[name] = pa.array(table[name], TYPES.get(name, pa.list_(pa.int32())))
        tables.append(table)
    return tables, report
