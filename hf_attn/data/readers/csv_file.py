"""Records out of CSV and TSV. The header decides the delimiter, and every cell stays text."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_attn.data.readers.streams import whole_lines
from hf_attn.data.records import MAX_CHARACTERS, TOO_LARGE, Record, Report, broken_text
from hf_attn.data.shapes.columns import SHAPES_HELP, Columns, tidy
from hf_attn.errors import InputError

Rows = Iterator[tuple[str, Sequence[object]]]  # the place and the cells of each
TITLE_LINES = 20  # how far down the header may be
ABOVE_THE_HEADER = "Lines above the header, skipped"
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


def no_header(where: str, start: str, columns: Columns) -> InputError:
    wanted = f"the columns {list(columns.mapping.values())} and " if columns.mapping else ""
    cause = f"found no header with {wanted}a known shape. It starts with {start!r:.200}."
    return InputError(f"{where}: {broken_text(start) or f'{cause} {SHAPES_HELP}'}")


def check_header(place: str, names: list[str], above: Iterable[int], columns: Columns) -> None:
    """A row of data may hold the word `text`. `above` has the filled cells of each earlier row."""
    filled = sum(map(bool, names))
    if filled > sum(map(columns.reads, names)) == 1 and filled in above:
        raise InputError(
            f"{place} names a column, but a line above it could be the header too. If it is, map "
            "its names, as in --columns text=body. If not, remove it."
        )


def table_records(
    place: str, names: list[str], rows: Rows, columns: Columns, report: Report
) -> Iterator[Record]:
    """The rows below the header at `place`."""
    while not names[-1].strip():
        names.pop()
    tidied = list(map(tidy, names))
    if twice := [name for name in names if columns.reads(name) and names.count(name) > 1]:
        raise InputError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
    for where, cells in rows:
        texts = ["" if cell is None else str(cell).strip("\x1a \t")[:200] for cell in cells]
        if not any(texts):
            continue
        if len(cells) < len(names) or any(texts[len(names) :]):
            counts = f"the header has {len(names)} cells, but this row has {len(cells)}"
            yield Record(where, None, f"{counts}. {QUOTING}")
        elif len(names) > 1 and all(tidy(a) == b for a, b in zip(texts, tidied, strict=False)):
            report.add("Repeats of the header, skipped", where)
        else:
            pairs = zip(names, cells, strict=False)
            yield Record(where, {name: x if columns.reads(name) else "" for name, x in pairs})


def csv_records(
    path: Path, lines: Iterator[str], columns: Columns, report: Report, *, tabs: bool
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = whole_lines(path, lines)
    head = list(islice(lines, TITLE_LINES + 1))
    if not (filled := [line.strip() for line in head if line.strip()]):
        return
    if not (header := find_header(head, "\t,;|" if tabs else ",;\t|", columns)):
        raise no_header(f"{path}, line 1", filled[0], columns)
    if len(header.names) == 1:
        below = find_header(head[header.above + 1 :], ",;\t|", columns)
        if below and len(below.names) > 1:
            raise InputError(
                f"{path}: line {header.above + 1} and line {header.above + below.above + 2} could "
                "both be the header. Remove the one that is not."
            )
        header.dialect["delimiter"] = "\x1f"  # One column has none, so its commas are text.
    place, titles = f"{path}, line {header.above + 1}", head[: header.above]
    widths = (sum(map(bool, line.strip().split(header.dialect["delimiter"]))) for line in titles)
    check_header(place, header.names, widths, columns)
    for number, line in enumerate(titles, start=1):
        if line.strip(",;|\t\n "):
            report.add(ABOVE_THE_HEADER, f"{path}, line {number}")
    rows = _rows(path, chain(head[header.above + 1 :], lines), header)
    yield from table_records(place, header.names, rows, columns, report)


def _rows(path: Path, lines: Iterator[str], header: Header) -> Rows:
    reader = csv.reader(lines, strict=True, **header.dialect)
    where = f"{path}, line {header.above + 2}"
    try:
        for cells in reader:
            yield where, cells
            where = f"{path}, line {header.above + 2 + reader.line_num}"
    except csv.Error as error:  # There is no telling where the next row starts.
        cause = TOO_LARGE if "limit" in str(error) else f"a quote is out of place ({error})."
        raise InputError(f"{where}: {cause} {QUOTING}") from None
