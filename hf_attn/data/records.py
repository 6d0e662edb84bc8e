"""Reading records out of a JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Record(NamedTuple):
    where: str  # for error messages: the file and line
    fields: dict[str, Any]


def read_records(path: Path) -> Iterator[Record]:
    if not path.is_file():
        raise ValueError(f"{path} is not a file. Give --data a JSON Lines file.")
    with path.open("rb") as file:
        for number, raw in enumerate(file, start=1):
            where = f"{path}, line {number}"
            try:
                line = raw.decode("utf-8-sig").strip()
            except UnicodeDecodeError as error:
                raise ValueError(f"{where}: not UTF-8 text. Save the file as UTF-8.") from error
            if line:
                yield Record(where, _parse(line, where))


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise ValueError(f"{where}: {problem}. Each line must be one JSON object.") from error
    if not isinstance(fields, dict):
        raise ValueError(
            f"{where}: got a {type(fields).__name__}. Each line must be one JSON object."
        )
    return fields
