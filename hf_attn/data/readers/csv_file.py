"""Records out of CSV and TSV, and out of any rows below a header. Every cell stays text."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_attn.data.records import MAX_CHARACTERS, TOO_LARGE, Record, Report, Unreadable, broken_text
from hf_attn.data.shapes.columns import SHAPES_HELP, Columns, tidy
from hf_attn.errors import InputError

Rows = Iterator[tuple[str, Sequence[object]]]  # the place and the cells of each
TITLE_LINES = 20  # how far down the header may be
QUOTING = 'Put a cell in "quotes" if it holds the delimiter or a line break, and double its quotes.'
DOUBLED_QUOTE = re.compile(r'(^|\t)"[^"\t]*""')  # inside a cell in quotes


class Header(NamedTuple):
    """A line that names the columns of a shape, when it is split in this `dialect`."""

    line: int
    names: list[str]
    dialect: dict[str, Any]


def table_records(rows: Rows, columns: Columns, report: Report) -> Iterator[Record]:
    """The rows below the first one that names the columns of a shape."""
    if not (names := _read_header(rows, columns, report)):
        return
    tidied = list(map(tidy, names))
    for where, cells in rows:
        texts = [str(cell).strip("\x1a \t")[:200] for cell in cells]
        if not any(texts):
            continue
        if len(cells) < len(names) or any(texts[len(names) :]):
            counts = f"the header has {len(names)} cells, but this row has {len(cells)}"
            yield Record(where, Unreadable(f"{counts}. {QUOTING}"))
        elif len(names) > 1 and all(tidy(a) == b for a, b in zip(texts, tidied, strict=False)):
            report.add("Repeats of the header, skipped", where)
        else:
            pairs = zip(names, cells, strict=False)
            yield Record(where, {name: x if columns.reads(name) else "" for name, x in pairs})


def _read_header(rows: Rows, columns: Columns, report: Report) -> list[str]:
    """The columns' names, or none if the table is empty. What lies above must be a title."""
    titles: dict[str, list[str]] = {}  # the filled cells of each row that has any
    above: list[str] = []
    for place, cells in rows:
        filled = list(filter(str.strip, names := list(map(str, cells))))
        if columns.fit(names) or len(titles) > TITLE_LINES:
            break
        titles |= {place: above} if (above := filled) else {}
    else:
        names = filled = []
    if titles and not columns.fit(names):
        raise _no_header(*next(iter(titles.items())), columns)
    # A row of data may well hold one such word, as `text`.
    rivals = titles.values() if sum(map(columns.reads, names)) == 1 else [above]
    if len(filled) > 1 and len(filled) in map(len, rivals):
        raise InputError(
            f"{place} names a column, but a line above it could be the header, or data. If it is "
            "the header, map its names, as in --columns text=body. If it is a title, remove it."
        )
    if twice := [name for name in names if columns.reads(name) and names.count(name) > 1]:
        raise InputError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
    for where in titles:
        report.add("Lines above the header, skipped", where)
    while names and not names[-1].strip():
        names.pop()
    return names


def _no_header(where: str, start: list[str], columns: Columns) -> InputError:
    wanted = f"the columns {list(columns.mapping.values())} and " if columns.mapping else ""
    cause = f"found no header with {wanted}a known shape. It starts with {', '.join(start)!r:.200}."
    return InputError(f"{where}: {broken_text(''.join(start)) or f'{cause} {SHAPES_HELP}'}")


def headers_in(lines: list[str], delimiters: str, columns: Columns) -> Iterator[Header]:
    for number, line in enumerate(lines, start=1):
        for delimiter in delimiters:
            spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
            names = next(csv.reader([line[:100_000].replace("\0", "")], **dialect), [])
            if columns.fit(names):
                yield Header(number, names, dialect)


def csv_records(
    path: Path, lines: Callable[[], Iterator[str]], columns: Columns, report: Report, *, tabs: bool
) -> Iterator[Record]:
    """The header is the first that there is, split at the delimiter that gives the most names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    head = list(islice(lines(), TITLE_LINES + 1))
    if not (found := list(headers_in(head, "\t,;|" if tabs else ",;\t|", columns))):
        if first := next(filter(None, map(str.strip, lines())), ""):
            raise _no_header(f"{path}, line 1", [first], columns)
        return iter(())
    header = min(found, key=lambda x: (x.line, -len(x.names)))
    dialect, titles = header.dialect, head[: header.line - 1]
    rows = [line.strip().split(dialect["delimiter"]) for line in titles] + [header.names]
    if dialect["delimiter"] == "\t" and not head[header.line - 1].startswith('"'):
        is_quoted = _has_quoted_cells(path, lines, header)
        dialect["quoting"] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    if len(header.names) == 1:
        if wider := [x.line for x in found if len(x.names) > 1]:
            raise InputError(
                f"{path}: line {header.line} and line {wider[0]} could both be the header. Remove "
                "the one that is not."
            )
        dialect["delimiter"] = "\x1f"  # One column has none, so its commas are text.
    top = ((f"{path}, line {number}", cells) for number, cells in enumerate(rows, start=1))
    return table_records(chain(top, _rows(path, lines(), header)), columns, report)


def _rows(path: Path, lines: Iterator[str], header: Header) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(islice(lines, header.line, None), strict=True, **header.dialect)
    where = f"{path}, line {header.line + 1}"
    try:
        for cells in reader:
            yield where, cells
            where = f"{path}, line {header.line + 1 + reader.line_num}"
    except csv.Error as error:  # There is no telling where the next row starts.
        cause = TOO_LARGE if "limit" in str(error) else f"a quote is out of place ({error})."
        raise InputError(f"{where}: {cause} {QUOTING}") from None


def _has_quoted_cells(path: Path, lines: Callable[[], Iterator[str]], header: Header) -> bool:
    """Whether a TSV puts cells in quotes, as Excel and pandas do. In others a quote is text."""
    if any(map(DOUBLED_QUOTE.search, lines())):
        return True
    doubtful = []
    try:
        for where, cells in _rows(path, lines(), header):
            tabs = [line.count("\t") for line in "\t".join(cells).split("\n")]
            if len(tabs) > 1 and tabs[0] == tabs[-1] == len(header.names) - 1 > 0:
                doubtful.append(where)
    except InputError:
        return False
    if doubtful:
        raise InputError(
            f"{doubtful[0]}: a quote runs over lines that could each be a row. If they are, put "
            "its cell in quotes, and double its own. If they are not, save the file as CSV."
        )
    return True
