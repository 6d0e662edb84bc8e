"""Tokenised rows in an Arrow file, written once by whichever process gets there first."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import tokenizers
import transformers
from filelock import FileLock
from transformers.utils.logging import tqdm

from hf_attn.data.report import Report
from hf_attn.data.samples import Options, Row, batches
from hf_attn.data.sources import Source
from hf_attn.errors import InputError


def cached_dataset(source: Source, options: Options) -> Any:
    report = Report()
    rows = batches(source, options, report)
    folder = Path(datasets.config.HF_DATASETS_CACHE, "hf_attn", _key(source, options))
    folder.mkdir(parents=True, exist_ok=True)
    table, notes, unfinished = (folder / n for n in ("rows.arrow", "report.json", "unfinished"))
    with FileLock(folder / "lock"):
        if not (table.exists() and notes.exists()):
            try:
                _write(rows, unfinished, options)
                notes.write_text(json.dumps(asdict(report)))
                unfinished.replace(table)
            finally:
                unfinished.unlink(missing_ok=True)
        report = Report(**json.loads(notes.read_text()))
    report.warn(stacklevel=3)
    return datasets.Dataset.from_file(str(table))


def schema_of(rows: list[Row], options: Options) -> Any:
    """A kept column has the type of its first value."""
    types = {"is_text": pa.bool_(), "where": pa.string()}
    for name in options.columns.keep:
        types[name] = _kept(rows[:1], name, None).type
    return pa.schema({name: types.get(name, pa.list_(pa.int32())) for name in rows[0]})


def _write(rows: Iterator[list[Row]], path: Path, options: Options) -> None:
    first = next(rows)
    schema = schema_of(first, options)
    with (
        pa.OSFile(str(path), "wb") as file,
        pa.ipc.new_stream(file, schema) as writer,
        tqdm(desc="Tokenising", unit=" rows", delay=1) as progress,
    ):
        for batch in chain([first], rows):
            arrays = [
                _kept(batch, field.name, field.type)
                if field.name in options.columns.keep
                else pa.array([row[field.name] for row in batch], field.type)
                for field in schema
            ]
            writer.write_batch(pa.record_batch(arrays, schema=schema))
            progress.update(len(batch))


def _kept(rows: list[Row], name: str, kind: Any) -> Any:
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


def _key(source: Source, options: Options) -> str:
    tokenizer = options.tokenizer
    tokenizer("")  # clears the truncation and padding that the caller's last call left in it
    backend = tokenizer.backend_tokenizer
    parts = [
        [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))],
        [transformers.__version__, tokenizers.__version__],
        [source.name, source.identity()],
        [backend.to_str(), backend.encode_special_tokens],
        [tokenizer.chat_template, tokenizer.special_tokens_map],
        [options.columns.mapping, options.columns.keep],
        [options.train_on, options.skip_bad_rows, options.pairs],
    ]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
