"""Records out of CSV and TSV. The header decides the delimiter, and every cell stays text."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_attn.data.columns import Columns, tidy
from hf_attn.data.lines import is_cut
from hf_attn.data.records import MAX_CHARACTERS, TOO_LARGE, Record
from hf_attn.data.report import Report
from hf_attn.data.shapes import SHAPES_HELP
from hf_attn.errors import InputError

TITLE_LINES = 20  # how far down the header may be
QUOTING = 'Put a cell in "quotes" if it holds the delimiter or a line break, and double its quotes.'


class Header(NamedTuple):
    above: int  # lines
    names: list[str]
    dialect: dict[str, Any]


def find_header(head: list[str], delimiters: str, columns: Columns) -> Header | None:
    """The first line that names the columns of a shape, split in the way that names the most."""
    for above, line in enumerate(head):
        found = []
        for delimiter in delimiters:
            spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
            names = next(csv.reader([line[:100_000].replace("\0", "")], **dialect), [])
            if columns.fit(names):
                found.append(Header(above, names, dialect))
        if found:
            return max(found, key=lambda header: len(header.names))
    return None


def csv_records(
    path: Path, lines: Iterator[str], columns: Columns, report: Report, *, tabs: bool
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = _whole(path, lines)
    head = list(islice(lines, TITLE_LINES + 1))
    if not (filled := [line.strip() for line in head if line.strip()]):
        return
    if not (header := find_header(head, "\t,;|" if tabs else ",;\t|", columns)):
        wanted = f"the columns {list(columns.mapping.values())} and " if columns.mapping else ""
        raise InputError(
            f"{path}, line 1: found no header with {wanted}a known shape. The file starts with "
            f"{filled[0]!r:.200}. {SHAPES_HELP}"
        )
    if len(header.names) == 1:
        below = find_header(head[header.above + 1 :], ",;\t|", columns)
        if below and len(below.names) > 1:
            raise InputError(
                f"{path}: line {header.above + 1} and line {header.above + below.above + 2} could "
                "both be the header. Remove the one that is not."
            )
        header.dialect["delimiter"] = "\x1f"  # One column has none, so its commas are text.
    for number, line in enumerate(head[: header.above], start=1):
        if line.strip(",;|\t\n "):
            report.add("Lines above the header, skipped", f"{path}, line {number}")
    names = header.names
    while not names[-1].strip():
        names.pop()
    if twice := [name for name in names if columns.reads(name) and names.count(name) > 1]:
        raise InputError(
            f"{path}, line {header.above + 1}: two columns are named {twice[0]!r}. Rename one."
        )
    tidied = list(map(tidy, names))
    for where, cells in _rows(path, chain(head[header.above + 1 :], lines), header):
        if not any(cell.strip("\x1a \t") for cell in cells):
            continue
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            counts = f"the header has {len(names)} cells, but this row has {len(cells)}"
            yield Record(where, None, f"{counts}. {QUOTING}")
        elif len(names) > 1 and all(
            tidy(a[:200]) == b for a, b in zip(cells, tidied, strict=False)
        ):
            report.add("Repeats of the header, skipped", where)
        else:
            yield Record(where, dict(zip(names, cells, strict=False)))


def _whole(path: Path, lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if is_cut(line):
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        yield line


def _rows(path: Path, lines: Iterator[str], header: Header) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, strict=True, **header.dialect)
    while True:
        where = f"{path}, line {header.above + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:  # There is no telling where the next row starts.
            cause = TOO_LARGE if "limit" in str(error) else f"a quote is out of place ({error})."
            raise InputError(f"{where}: {cause} {QUOTING}") from None
        if cells is None:
            return
        yield where, cells
