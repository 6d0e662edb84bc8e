"""Records out of one file of any format."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from hf_attn.data.columns import Columns
from hf_attn.data.csv_files import csv_records, find_header
from hf_attn.data.json_files import json_records
from hf_attn.data.lines import is_cut, read_lines
from hf_attn.data.records import DECODER, TOO_LARGE, Record
from hf_attn.data.report import Report
from hf_attn.errors import InputError

JSON, TABLE, TEXT = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md")
SUFFIXES = (*JSON, *TABLE, ".parquet", *TEXT)
DOCUMENT = 500_000  # characters, after which a text file is cut


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_records(path: Path, columns: Columns, report: Report) -> Iterator[Record]:
    kind = suffix(path)
    if kind == ".parquet":
        from hf_attn.data.arrow import parquet_records

        return parquet_records(path, columns)
    if kind not in SUFFIXES:
        raise InputError(
            f"{path}: the name does not tell a known format. Save it as one of "
            f"{', '.join(SUFFIXES)}, gzipped or not."
        )
    lines = read_lines(path, report)
    if kind in JSON:
        return json_records(path, lines)
    if kind in TABLE:
        return csv_records(path, lines, columns, report, tabs=kind == ".tsv")
    first = next(lines, "")
    if actual := _disguised(first, columns):
        raise InputError(
            f"{path}, line 1: this looks like {actual} records, but the name says plain text. "
            f'Rename it to end in {actual}, or put the text in the "text" column of a .jsonl file.'
        )
    return _documents(path, chain([first], lines), report)


def _disguised(line: str, columns: Columns) -> str | None:
    if (header := find_header([line], "\t,;", columns)) and len(header.names) > 1:
        return ".csv" if header.dialect["delimiter"] != "\t" else ".tsv"
    try:
        value = DECODER.decode(line)
    except (ValueError, RecursionError):
        return None
    value = value[0] if isinstance(value, list) and value else value
    return ".jsonl" if isinstance(value, dict) and columns.fit(value) else None


def _documents(path: Path, lines: Iterator[str], report: Report) -> Iterator[Record]:
    """The file as one text. A long one is cut at a blank line, or failing that at a line's end."""
    held: list[str] = []
    size, start = 0, 1
    for number, line in enumerate(lines, start=1):
        if is_cut(line):
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        if line.strip() and size > (2 * DOCUMENT if held and held[-1].strip() else DOCUMENT):
            yield Record(f"{path}, line {start}", {"text": "".join(held)})
            report.add("Cuts in long text files", f"{path}, line {number}")
            held, size, start = [], 0, number
        held.append(line)
        size += len(line)
    if (text := "".join(held)).strip():
        yield Record(f"{path}, line {start}", {"text": text})
