"""Records out of Parquet files and `datasets` data sets."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from hf_attn.data.columns import Columns
from hf_attn.data.lines import open_bytes
from hf_attn.data.records import JsonObject, Record
from hf_attn.data.report import Report
from hf_attn.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


def parquet_records(path: Path, columns: Columns) -> Iterator[Record]:
    number = 0
    with open_bytes(path) as file:
        try:
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
            wanted = list(filter(columns.reads, names)) if columns.fit(names) else names
            for batch in table.iter_batches(batch_size=256, columns=wanted):
                nested = _nested(batch.schema)
                for row in batch.to_pylist():
                    number += 1
                    yield Record(f"{path}, row {number}", _unfilled_row(row, nested))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path}, row {number + 1}: not readable as Parquet ({error}). Save it again."
            ) from None


def dataset_records(
    dataset: "Dataset | IterableDataset", name: str, columns: Columns, report: Report
) -> Iterator[Record]:
    nested = {}
    if getattr(dataset, "format", {}).get("type") != "custom":  # a transform makes its own columns
        dataset = dataset.with_format(None)
        if dataset.features is not None:
            if columns.fit(dataset.column_names):
                dataset = dataset.select_columns(list(filter(columns.reads, dataset.column_names)))
            nested = _nested(dataset.features.arrow_schema)
    for number, row in enumerate(dataset, start=1):
        yield Record(f"{name}, row {number}", _unfilled_row(row, nested))


def _nested(schema: pa.Schema) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in schema if "struct<" in str(field.type)}


def _unfilled_row(row: JsonObject, nested: dict[str, pa.DataType]) -> JsonObject:
    return {**row, **{name: _unfilled(row[name], kind) for name, kind in nested.items()}}


def _unfilled(value: object, kind: pa.DataType) -> object:
    """Arrow gives each object the keys of all the others, as nulls. This takes them out again."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        present = (field for field in kind if value.get(field.name) is not None)
        return {field.name: _unfilled(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_unfilled(item, kind.value_type) for item in value]
    return value
