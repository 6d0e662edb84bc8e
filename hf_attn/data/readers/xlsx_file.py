"""Records out of an Excel workbook, with each cell as the text that it shows."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from datetime import datetime
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from hf_attn.data.readers.csv_file import TITLE_LINES, table_records
from hf_attn.data.records import Record, Report, Unreadable, check_expansion
from hf_attn.data.shapes.columns import Columns
from hf_attn.errors import InputError, as_input_error

DAMAGE = (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)
MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")  # such as 0.00, 000, #,##0 and 0%


def xlsx_records(path: Path, columns: Columns, report: Report) -> Iterator[Record]:
    with path.open("rb") as file, as_input_error(f"{path} is not readable as a workbook", *DAMAGE):
        size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_expansion(path, size, path.stat().st_size)
        cells = zip(*(_rows(path, file, columns, values=x) for x in (True, False)), strict=True)
        rows = ((f"{path}, row {n}", list(map(_shown, *x))) for n, x in enumerate(cells, start=1))
        yield from table_records(rows, columns, report)


def _rows(path: Path, file: BinaryIO, columns: Columns, *, values: bool) -> Iterator[Any]:
    """The rows of the one sheet that has data, with the formulas' values or with their text."""
    from openpyxl import load_workbook  # slow to import

    sheets = load_workbook(file, read_only=True, data_only=values).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs state too few rows.
    used = [x for x in sheets if x.sheet_state == "visible" and any(map(any, x.values))]
    tables = [sheet for sheet in used if not _is_notes(sheet, columns)]
    if len(tables) == 1 and any(sum(map(bool, row)) > 1 for row in tables[0].values):
        used = tables
    if len(used) > 1:
        titles = ", ".join(sheet.title for sheet in used)
        raise InputError(f"{path} has the sheets {titles}. Hide all but one, or save each alone.")
    return _filled_down(used[0]) if used else iter(())


def _is_notes(sheet: Any, columns: Columns) -> bool:
    """Whether it has a single column, without a header."""
    has_header = any(columns.fit(map(str, row)) for row in islice(sheet.values, TITLE_LINES + 1))
    return not has_header and all(sum(map(bool, row)) < 2 for row in sheet.values)


def _filled_down(sheet: Any) -> Iterator[list[Any]]:
    """The rows, none shorter than an earlier one. A cell merged over several stands in each."""
    from openpyxl.cell.read_only import EMPTY_CELL
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # A sheet that is read row by row does not list them.
        merged = [range_boundaries(x.decode()) for x in MERGED.findall(source.read())]
    bottoms = {(top, left - 1): bottom for left, top, _, bottom in merged}
    above: list[tuple[Any, int]] = []  # for each column: its cell, and the last row of that
    for number, cells in enumerate(sheet.rows, start=1):
        pairs = enumerate(zip_longest(cells, above))
        above = [
            old if old and old[1] >= number else (cell or EMPTY_CELL, bottoms.get((number, n), 0))
            for n, (cell, old) in pairs
        ]
        yield [cell for cell, _ in above]


def _shown(cell: Any, formula: Any) -> object:
    value, style = cell.value, cell.number_format
    if cell.data_type == "e" or (value is None and formula.value and cell.data_type != "str"):
        return Unreadable(f"the formula in {cell.coordinate} has no result. Calculate and save it.")
    if isinstance(value, str):
        return re.sub(r"(_x000D_)?\n|_x000D_", "\n", value)  # Excel's escape for a carriage return
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, datetime) and style.replace("\\", "").lower() == "yyyy-mm-dd":
        return value.date().isoformat()
    if isinstance(value, int | float) and style in ("General", "@"):
        return str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel has 15 digits.
    if isinstance(value, int | float) and (found := NUMBER_FORMAT.fullmatch(style)):
        commas, digits, decimals, percent = found.groups("")
        width = len(digits) + (decimals != "") + len(decimals) + len(percent) + (value < 0)
        rounded = value * (1 + 1e-15)  # Excel rounds halves away from zero.
        return f"{rounded:0{width}{commas and ','}.{len(decimals)}{percent or 'f'}}"
    return Unreadable(f"{cell.coordinate} has the format {style!r}. Store the cell as text.")
