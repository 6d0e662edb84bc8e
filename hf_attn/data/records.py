"""One row of a source, and the limits on its size."""

import json
import re
from typing import Any, NamedTuple

from hf_attn.errors import InputError

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the record is over the limit of {MAX_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
SURROGATE = re.compile("[\ud800-\udfff]")  # also what surrogateescape makes of a bad byte
JsonObject = dict[str, Any]


class Record(NamedTuple):
    where: str  # for messages: the file and line
    fields: Any
    problem: str | None = None  # why it cannot be read, where the rows after it still can


class _Repeated(NamedTuple):
    """Stands for a JSON object that has a key twice, so that parsing can go on past it."""

    key: str


def _object(pairs: list[tuple[str, object]]) -> JsonObject | _Repeated:
    found = dict(pairs)
    for key, value in pairs:
        if found[key] is not value and found[key] != value:
            return _Repeated(key)
    return found


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def checked(record: Record) -> JsonObject:
    """The record's fields, if it is whole and within the limits."""
    if record.problem:
        raise InputError(record.problem)
    _check(record.fields)
    if not isinstance(record.fields, dict):
        raise InputError(
            f"got {record.fields!r:.60}. A record must be an object with named columns, such as "
            '{"messages": [...]} or {"text": "..."}.'
        )
    return record.fields


def unpacked(value: object, name: str) -> Any:
    """A list or an object, which tables and some exports hold as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        parsed = DECODER.decode(value)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except ValueError as error:
        raise InputError(
            f"{name} must be a list or an object, or one written as JSON, but is {value!r:.60} "
            f"({error})."
        ) from None
    _check(parsed)
    return parsed


def _check(root: object) -> None:
    size, level = 0, [root]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        size += len(level)
        for value in level:
            if isinstance(value, str):
                size += len(value)
                if not value.isascii() and (bad := SURROGATE.search(value)):
                    near = value[max(bad.start() - 20, 0) : bad.end() + 5]
                    raise InputError(
                        f"there is a broken character in {near!a}. Mend it, and save the whole "
                        "file as UTF-8."
                    )
            elif isinstance(value, dict):
                below += value
                below += value.values()
            elif isinstance(value, list):
                below += value
            elif isinstance(value, _Repeated):
                raise InputError(f"the key {value.key!r} has two values. Keep one.")
        if size > MAX_CHARACTERS:
            raise InputError(TOO_LARGE)
        if not (level := below):
            return
    raise InputError(TOO_DEEP)
