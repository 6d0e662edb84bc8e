"""Reading records out of a JSON Lines file."""

import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

UNDECODED = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a bad byte


class Record(NamedTuple):
    where: str  # for error messages: the file and line
    fields: dict[str, Any]


def read_records(path: Path) -> Iterator[Record]:
    if not path.is_file():
        raise ValueError(f"{path} is not a file. Give --data a JSON Lines file.")
    with path.open("rb") as raw:
        encoding = "utf-16" if raw.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig"
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        for number, text in enumerate(file, start=1):
            where = f"{path}, line {number}"
            if UNDECODED.search(text):
                raise ValueError(f"{where}: not UTF-8 text. Save the file as UTF-8.")
            if line := text.strip():
                yield Record(where, _parse(line, where))


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise ValueError(f"{where}: {problem}. Each line must be one JSON object.") from error
    except RecursionError as error:
        raise ValueError(f"{where}: nested too deeply to be a sample.") from error
    if not isinstance(fields, dict):
        raise ValueError(
            f"{where}: got a {type(fields).__name__}. Each line must be one JSON object."
        )
    return fields
