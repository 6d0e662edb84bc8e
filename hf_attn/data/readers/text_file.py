"""Records out of plain text: one for each file, unless that is very long."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from hf_attn.data.readers.csv_file import find_header
from hf_attn.data.readers.json_file import as_record
from hf_attn.data.readers.streams import whole_lines
from hf_attn.data.records import DECODER, Record, Report
from hf_attn.data.shapes.columns import Columns
from hf_attn.errors import InputError

DOCUMENT = 500_000  # characters, after which a file is cut at a blank line, or else a line's end


def text_records(
    path: Path, lines: Iterator[str], columns: Columns, report: Report
) -> Iterator[Record]:
    first = next(lines, "")
    if actual := _true_format(first, columns):
        raise InputError(
            f"{path}, line 1: this looks like {actual} records, but the name says plain text. "
            f'Rename it to end in {actual}, or put the text in the "text" column of a .jsonl file.'
        )
    held: list[str] = []
    size, start = 0, 1
    for number, line in enumerate(whole_lines(path, chain([first], lines)), start=1):
        if size > (2 * DOCUMENT if held and held[-1].strip() else DOCUMENT) and line.strip():
            yield Record(f"{path}, line {start}", {"text": "".join(held)})
            report.add("Cuts in long text files", f"{path}, line {number}")
            held, size, start = [], 0, number
        held.append(line)
        size += len(line)
    if (text := "".join(held)).strip():
        yield Record(f"{path}, line {start}", {"text": text})


def _true_format(line: str, columns: Columns) -> str | None:
    if (header := find_header([line], "\t,;", columns)) and len(header.names) > 1:
        return ".csv" if header.dialect["delimiter"] != "\t" else ".tsv"
    with suppress(ValueError, RecursionError):
        value = as_record(DECODER.decode(line))
        value = value[0] if isinstance(value, list) and value else value
        return ".jsonl" if isinstance(value, dict) and columns.fit(value) else None
    return None
