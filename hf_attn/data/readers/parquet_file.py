"""Records out of Parquet, and out of the Arrow tables that it and `datasets` give."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_attn.data import records
from hf_attn.data.records import Record, check_expansion
from hf_attn.data.shapes.columns import Columns
from hf_attn.data.shapes.messages import UnfilledObject
from hf_attn.errors import InputError, as_input_error

MAX_EXPANSION = 1000  # more than gzip's, as Parquet stores a repeated system prompt only once
BATCH_BYTES = 4 * records.MAX_CHARACTERS  # which no row within the limit exceeds


def parquet_records(path: Path, content: io.BufferedReader, columns: Columns) -> Iterator[Record]:
    damage = (pa.ArrowException, OSError, ValueError)
    with as_input_error(f"{path} is not readable as Parquet", *damage):
        file = content if content.seekable() else io.BytesIO(content.read())
        table, number = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False), 0
        wanted = columns_to_read(table.schema_arrow, columns, str(path))
        for group, size in enumerate(_row_sizes(path, file, table.metadata, wanted)):
            if not (rows := min(256, BATCH_BYTES // size)):
                raise InputError(f"{path}, at or after row {number + 1}: {records.TOO_LARGE}")
            for batch in table.iter_batches(rows, row_groups=[group], columns=wanted):
                for row in python_rows(batch):
                    number += 1
                    yield Record(f"{path}, row {number}", row, from_arrow=True)


def columns_to_read(schema: pa.Schema, columns: Columns, source: str) -> list[str]:
    """All, if they make no shape. One in which `datasets` has stored media must be named."""
    for field in schema:
        if "struct<bytes: binary, path: string>" in str(field.type).replace("large_", ""):
            columns.check_media_is_read(field.name, f"{source}: ")
    return list(filter(columns.reads if columns.fit(schema.names) else None, schema.names))


def python_rows(table: pa.Table | pa.RecordBatch) -> list[records.JsonObject]:
    rows: list[records.JsonObject] = table.to_pylist()
    for field in table.schema:
        for row in rows if "arrow.json" in str(field.type) or field.type == pa.float32() else ():
            row[field.name] = _as_written(row[field.name], field.type)
    return rows


def _as_written(value: Any, kind: pa.DataType) -> object:
    """Arrow gives JSON as its text, and the float32 3.1 as 3.0999999046."""
    if isinstance(value, dict):
        return {field.name: _as_written(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and "arrow.json" in str(kind):
        return json.loads(value, object_hook=UnfilledObject, parse_float=records.WrittenNumber)
    return float(str(np.float32(value))) if value and kind == pa.float32() else value


def _row_sizes(path: Path, file: io.IOBase, meta: pq.FileMetaData, wanted: list[str]) -> list[int]:
    """How large a row of each group may be, found without expanding any. Refuses a bomb."""
    sizes, total = [], 0
    for group in range(meta.num_row_groups):
        rows, before, longest = meta.row_group(group), total, 1
        for chunk in map(rows.column, range(rows.num_columns)):
            name = chunk.path_in_schema
            if not any(f"{name}.".startswith(f"{column}.") for column in wanted):
                continue
            total += chunk.total_uncompressed_size + chunk.num_values
            is_text = chunk.physical_type == "BYTE_ARRAY" and "DELTA" not in str(chunk.encodings)
            check_expansion(path, total, path.stat().st_size, MAX_EXPANSION)
            if is_text and chunk.has_dictionary_page:  # Many rows may name one long string.
                indexed = pq.ParquetFile(file, metadata=meta, read_dictionary=[name])
                for batch in indexed.iter_batches(row_groups=[group], columns=[name]):
                    lengths = _lengths(batch[0])
                    total += pc.sum(lengths).as_py() or 0
                    longest = max(longest, pc.max(lengths).as_py() or 0)
                    check_expansion(path, total, path.stat().st_size, MAX_EXPANSION)
        sizes.append(max(longest, (total - before) // max(rows.num_rows, 1)))
    return sizes


def _lengths(values: pa.Array) -> pa.Array:
    """The length of each string of one leaf column."""
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    if not pa.types.is_dictionary(values.type):
        return pa.array([0])
    return pc.binary_length(values.dictionary).take(values.indices)
