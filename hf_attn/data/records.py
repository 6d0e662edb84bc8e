"""The records of a source: their values, the limits on their size, and a count of findings."""

import json
import math
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hf_attn.errors import InputError

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the record is over the limit of {MAX_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
FREE_BYTES = 2**27  # to which any compressed file may expand
SURROGATE = re.compile("[\ud800-\udfff]")
BAD_BYTE = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of one
NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding: --encoding cp1252 for Excel's CSV."
JsonObject = dict[str, Any]


class Record(NamedTuple):
    """One row of a source, as it was stored."""

    where: str  # for messages: the file and line
    fields: Any
    from_arrow: bool = False  # Each of its objects has the keys of all the others, as nulls.
    folder: Path = Path()  # from which the paths of its images start


@dataclass(kw_only=True)
class Report:
    """For each kind of finding: how often it came up, and where it first did.

    `files` has the `stamp` of each file besides the source's own that the rows rest on.
    """

    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[int]] = field(default_factory=dict)

    def rest_on(self, path: Path) -> None:
        self.files[str(path)] = stamp(path)

    def add(self, what: str, where: str, count: int = 1) -> None:
        self.counts[what] = self.counts.get(what, 0) + count
        self.firsts.setdefault(what, where)

    def findings(self) -> list[str]:
        return [f"{what}: {n:,} (first: {self.firsts[what]})" for what, n in self.counts.items()]

    def warn(self, stacklevel: int) -> None:
        for finding in self.findings():
            warnings.warn(finding, stacklevel=stacklevel + 1)


def stamp(path: Path) -> list[int]:
    """Numbers that change whenever a file does. Empty if there is none."""
    with suppress(OSError, ValueError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return []


class WrittenNumber(float):
    """A JSON number that keeps its spelling, so that the answer 3.10 is not learnt as 3.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


class Unreadable(NamedTuple):
    """Stands for a record or a value that cannot be read, so that reading can go on past it."""

    problem: str


def _object(pairs: list[tuple[str, object]]) -> JsonObject | Unreadable:
    found = dict(pairs)
    for key, value in pairs if len(found) < len(pairs) else ():
        if found[key] != value:
            return Unreadable(f"the key {key!r} has two values. Keep one.")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=WrittenNumber)


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas has it


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


def text_of(value: object, name: str) -> str:
    """A number counts as text, since exports often write an answer such as 42 without quotes."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or is_null(value):
        raise InputError(f"{name} must be text, but is {value!r:.60}. Write it as a string.")
    return str(value)


def parsed(value: object, name: str) -> Any:
    """A list or an object, which tables and some exports hold as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        found = DECODER.decode(value)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except ValueError as error:
        raise InputError(
            f"{name} must be a list or an object, or one written as JSON, but is {value!r:.60} "
            f"({error}). Save it with json.dumps."
        ) from None
    checked_size(found)
    return found


def broken_text(text: str) -> str | None:
    """What is wrong with a text that has something else than characters in it, or None."""
    if not (bad := SURROGATE.search(text)):
        return None
    near = text[max(bad.start() - 20, 0) : bad.end() + 5]
    half = "It is half of a surrogate pair, as where an emoji was cut in two. Remove it."
    fix = NAME_THE_ENCODING if BAD_BYTE.match(bad[0]) else half
    return f"there is a broken character in {near!a}. {fix}"


def check_expansion(path: Path, size: int, stored: int, limit: int = 100) -> None:
    """Refuse a file of which `stored` bytes have expanded to a `size` that no real data does."""
    if size > max(FREE_BYTES, limit * stored):
        raise InputError(
            f"{path} expands to over the limit of {limit:,} times its size. If that is as it "
            "should be, save it as plain JSON Lines."
        )


def checked_size(root: object) -> int:
    """About how many characters a value has. Refuses one that is broken or over the limits."""
    size, level = 0, [root]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        size += len(level)
        for value in level:
            if isinstance(value, str):
                size += len(value)
                if not value.isascii() and (problem := broken_text(value)):
                    raise InputError(problem)
            elif isinstance(value, dict):
                below += value
                below += value.values()
            elif isinstance(value, list):
                below += value
            elif isinstance(value, bytes):
                size += len(value)
            elif isinstance(value, Unreadable):
                raise InputError(value.problem)
        if size > MAX_CHARACTERS:
            raise InputError(TOO_LARGE)
        if not (level := below):
            return size
    raise InputError(TOO_DEEP)


def cache_folder(name: str) -> Path:
    import datasets  # slow to import

    folder = Path(datasets.config.HF_DATASETS_CACHE, "hf_attn", name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
