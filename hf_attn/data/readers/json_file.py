"""Records out of JSON and JSON Lines, told apart by their content and read a piece at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from hf_attn.data.readers.streams import is_cut
from hf_attn.data.records import DECODER, MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Record, broken_text
from hf_attn.data.shapes.messages import is_message
from hf_attn.errors import InputError

# What may lie between records. Joining files leaves byte-order marks there.
BETWEEN = " \t\n,\ufeff\x1a"
NEXT = re.compile(f"[^{BETWEEN}]")
MESSAGE = re.compile(r'\s*\{\s*"(role|content|from|value)"')  # which is no record by itself
OBJECTS = re.compile(r"\[\s*(\{|\Z)")  # an array that starts with an object, or may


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
    goes_on = (
        len(filled) == 2
        and MESSAGE.match(filled[1])
        and filled[0].count("{") > filled[0].count("}")
    )
    read = _by_line if one_a_line and not array and not goes_on else _by_value
    return read(path, chain(head, lines))


def as_record(value: object) -> object:
    """A bare list of messages is a conversation."""
    return {"messages": value} if isinstance(value, list) and any(map(is_message, value)) else value


def _by_line(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        if is_cut(line):
            yield Record(f"{path}, line {number}", None, TOO_LARGE)
            while is_cut(next(lines, "")):
                pass
        elif text := line.strip(BETWEEN):
            try:
                yield Record(f"{path}, line {number}", as_record(DECODER.decode(text)))
            except (ValueError, RecursionError) as error:
                yield Record(f"{path}, line {number}", None, _cause(error))


def _cause(error: ValueError | RecursionError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON: {error}"
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    cause = error.msg.removesuffix(" at")
    return broken_text(near) or f"not valid JSON: {cause}, near {near!r}. Mend it."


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

    def decode(self, path: Path, skip: int = 0) -> tuple[object, int]:
        """The value that starts after `skip` characters, and where it ends."""
        while True:
            try:
                start = NEXT.search(self.text, self.at + skip)
                return DECODER.raw_decode(self.text, start.start() if start else len(self.text))
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                unfinished = error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
                if unfinished and len(self.text) - self.at > MAX_CHARACTERS:
                    raise InputError(f"{path}, line {self.line}: {TOO_LARGE}") from None
                if not (unfinished and self.grow()):
                    raise InputError(f"{path}, line {line}: {_cause(error)}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {self.line}: {_cause(error)}") from None


def _by_value(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    """The items of arrays, and values that take several lines. A syntax error ends the file."""
    window, in_array, count = _Window(lines), False, 0
    while character := window.peek():
        opens = character == "[" and not in_array
        if opens and OBJECTS.match(window.text, window.at):  # Its first item tells what it is.
            opens = not is_message(window.decode(path, skip=1)[0])
        if opens or (character == "]" and in_array):
            in_array = not in_array
            window.move(window.at + 1)
        else:
            count += 1
            value, end = window.decode(path)
            yield Record(f"{path}, line {window.line}, record {count}", as_record(value))
            window.move(end)
    if in_array:
        raise InputError(
            f"{path}, line {window.line}: the array has no closing bracket, so the file may be cut "
            "short. Copy it again, or add the bracket."
        )
