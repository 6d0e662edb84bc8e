"""Records out of JSON and JSON Lines, told apart by their content and read a piece at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from hf_attn.data.lines import is_cut
from hf_attn.data.records import DECODER, MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Record
from hf_attn.errors import InputError

# What may lie between records. Joining files leaves byte-order marks there.
BETWEEN = " \t\n,\ufeff\x1a"
NEXT = re.compile(f"[^{BETWEEN}]")


def json_records(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    head, filled = [], []
    for line in lines:
        head.append(line)
        if line.strip(BETWEEN):
            filled.append(line.rstrip(BETWEEN))
            if len(filled) == 2 or is_cut(line):
                break
    array = bool(filled) and filled[0].lstrip(BETWEEN).startswith("[")
    one_a_line = bool(filled) and (filled[0].endswith("}") or filled[-1].startswith("{"))
    read = _by_line if one_a_line and not array else _by_value
    return read(path, chain(head, lines))


def _by_line(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        where = f"{path}, line {number}"
        if is_cut(line):
            yield Record(where, None, TOO_LARGE)
            while is_cut(next(lines, "")):
                pass
        elif text := line.strip(BETWEEN):
            yield _parse(text, where)


def _parse(text: str, where: str) -> Record:
    try:
        return Record(where, DECODER.decode(text))
    except RecursionError:
        return Record(where, None, TOO_DEEP)
    except ValueError as error:
        return Record(where, None, f"{_cause(error)}. Each line must be one JSON object.")


def _cause(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error}"
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"not valid JSON: {error.msg.removesuffix(' at')}, near {near!r}"


class _Window:
    """The unread start of a file, and the line it begins on."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines, self.text, self.at, self.line = lines, "", 0, 1

    def grow(self) -> bool:
        """Hold at least twice as much, unless the file has ended."""
        pieces = [self.text[self.at :]]
        wanted = max(len(pieces[0]), 2**16)
        while wanted > 0 and (line := next(self.lines, "")):
            pieces.append(line)
            wanted -= len(line)
        self.text, self.at = "".join(pieces), 0
        return len(pieces) > 1

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that matters, or nothing at the end."""
        while not (found := NEXT.search(self.text, self.at)):
            self.move(len(self.text))
            if not self.grow():
                return ""
        self.move(found.start())
        return found[0]


def _by_value(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    """The items of arrays, and objects that take several lines. A syntax error ends the file."""
    window, in_array, count = _Window(lines), False, 0
    while character := window.peek():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            window.move(window.at + 1)
        else:
            count += 1
            yield Record(f"{path}, line {window.line}, record {count}", _value(path, window))
    if in_array:
        raise InputError(
            f"{path}, line {window.line}: the array has no closing bracket, so the file may be cut "
            "short. Copy it again, or add the bracket."
        )


def _value(path: Path, window: _Window) -> object:
    while True:
        try:
            value, end = DECODER.raw_decode(window.text, window.at)
        except RecursionError:
            raise InputError(f"{path}, line {window.line}: {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            line = window.line + window.text.count("\n", window.at, error.pos)
            unfinished = error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
            if unfinished and len(window.text) - window.at > MAX_CHARACTERS:
                raise InputError(f"{path}, line {window.line}: {TOO_LARGE}") from None
            if not (unfinished and window.grow()):
                raise InputError(f"{path}, line {line}: {_cause(error)}. Mend it.") from None
        except ValueError as error:
            raise InputError(f"{path}, line {window.line}: {_cause(error)}. Mend it.") from None
        else:
            window.move(end)
            return value
