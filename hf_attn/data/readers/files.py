"""From a file's bytes to its records: compression, encoding, the choice of reader, plain text."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from hf_attn.data import records
from hf_attn.data.readers.csv_file import csv_records, headers_in
from hf_attn.data.readers.json_file import json_records
from hf_attn.data.readers.parquet_file import parquet_records
from hf_attn.data.readers.xlsx_file import xlsx_records
from hf_attn.data.records import MAX_CHARACTERS, Record, Report
from hf_attn.data.shapes.columns import Columns
from hf_attn.errors import InputError, as_input_error

JSON, CSV, TEXT = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md")
SUFFIXES, COMPRESSIONS = (*JSON, *CSV, ".xlsx", ".parquet", *TEXT), (".gz", ".bz2", ".xz")
MODULES = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}  # by the first bytes
DOCUMENT = 500_000  # characters, after which a text is cut at a blank line, or else a line's end


def format_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def file_records(
    path: Path, encoding: str | None, columns: Columns, report: Report
) -> Iterator[Record]:
    suffix, lines = format_of(path), partial(_lines, path, encoding)
    if suffix == ".xlsx":
        yield from xlsx_records(path, columns, report)
    elif suffix == ".parquet":
        with path.open("rb") as file:
            yield from parquet_records(path, _unpacked(path, file), columns)
    elif encoding and codecs.lookup(encoding).name[:4] != "utf-" and _is_unmarked_utf8(path):
        raise InputError(
            f"{path} is UTF-8, which the encoding {encoding} would garble. Save all as UTF-8, or "
            "give an encoding only to the source that needs it, as in --encoding utf-8 --data "
            f"'{json.dumps({'path': 'a.csv', 'encoding': encoding})}'"
        )
    elif suffix in JSON:
        yield from json_records(path, lines())
    elif suffix in CSV:
        yield from csv_records(path, lines, columns, report, tabs=suffix == ".tsv")
    else:
        _check_is_prose(path, next(lines(), ""), columns)
        yield from _documents(path, lines(), report)


class _Unpacking(io.RawIOBase):
    """What a compressed file holds, for as long as it does not expand beyond the limit."""

    def __init__(self, path: Path, file: io.BufferedReader, module: ModuleType) -> None:
        file.seek(0)
        self._path, self._file = path, file
        self._format, self._content = module.__name__, module.open(file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        damage = (EOFError, OSError, zlib.error, lzma.LZMAError)
        with as_input_error(f"{self._path}: the {self._format} file is damaged", *damage):
            size: int = self._content.readinto(buffer)
        records.check_expansion(self._path, self._content.tell(), self._file.tell())
        return size


def _unpacked(path: Path, file: io.BufferedReader) -> io.BufferedReader:
    """The open file itself, or what it holds if it is compressed."""
    for start, module in MODULES.items():
        if file.peek(8).startswith(start):
            # A bomb shows in its first megabytes, and should before all of that is tokenised.
            trial = _Unpacking(path, file, module)
            while file.tell() < 2**21 and trial.read(2**20):
                pass
            return io.BufferedReader(_Unpacking(path, file, module))
    return file


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Lines with their ends. Only in JSON may one be over the size limit, and then come in pieces.

    Bytes that are no text in the encoding become surrogates, for which their record is refused.
    """
    with path.open("rb") as file:
        content = _unpacked(path, file)
        marked = json.detect_encoding(content.peek(4)[:4])  # what a byte-order mark says
        encoding = encoding if encoding and marked == "utf-8" else marked
        text = io.TextIOWrapper(content, encoding, "surrogateescape")
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS and format_of(path) not in JSON:
                    raise InputError(f"{path}, line {number}: {records.TOO_LARGE}")
                yield line
        except UnicodeError as error:
            cause = f"it starts as {encoding}, but does not go on so ({error})"
            raise InputError(f"{path}: {cause}. {records.NAME_THE_ENCODING}") from None


def _is_unmarked_utf8(path: Path) -> bool:
    """Whether it goes beyond ASCII, and only as UTF-8 allows, which a code page hardly does."""
    found = False
    for own, other in zip(_lines(path, None), _lines(path, "latin-1"), strict=False):
        if records.BAD_BYTE.search(own):
            return False
        found |= own != other  # With a byte-order mark, the two are the same.
    return found


def _check_is_prose(path: Path, first_line: str, columns: Columns) -> None:
    """Refuse a file of records that is named as plain text."""
    headers = [x for x in headers_in([first_line], "\t,;", columns) if len(x.names) > 1]
    found = [".tsv" if header.dialect["delimiter"] == "\t" else ".csv" for header in headers]
    with suppress(InputError, StopIteration):
        fields = next(json_records(path, iter([first_line]))).fields
        found += [".jsonl"] if isinstance(fields, dict) and columns.fit(fields) else []
    if found:
        raise InputError(
            f"{path}, line 1: this looks like {found[0]} records, but the name says plain text. "
            f'Rename it to end in {found[0]}, or put it in the "text" column of a .jsonl file.'
        )


def _documents(path: Path, lines: Iterator[str], report: Report) -> Iterator[Record]:
    """One record for the whole text, unless that is very long."""
    held: list[str] = []
    size, start = 0, 1
    for number, line in enumerate(lines, start=1):
        if size > (2 * DOCUMENT if held and held[-1].strip() else DOCUMENT) and line.strip():
            yield Record(f"{path}, line {start}", {"text": "".join(held)})
            report.add("Cuts in long text files", f"{path}, line {number}")
            held, size, start = [], 0, number
        held.append(line)
        size += len(line)
    if (text := "".join(held)).strip():
        yield Record(f"{path}, line {start}", {"text": text})
