"""Records out of JSON and JSON Lines, which are read alike, and a piece at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from hf_attn.data import records
from hf_attn.data.records import Record, Unreadable
from hf_attn.data.shapes.messages import is_message
from hf_attn.errors import InputError

BETWEEN = " \t,\ufeff\x1a"  # records, besides line ends. Joining files leaves byte-order marks.
NEXT = re.compile(f"[^{BETWEEN}\n]|\\Z")
LINE_END, EMPTY_ARRAY = re.compile(r"\n|\Z"), re.compile(r"\[\s*\]")
RECORD_ENDS = re.compile(f"[{BETWEEN}]*([\n{{[]|\\Z)")


class _SyntaxError(Exception):
    """Its arguments are the line and the cause."""


def json_records(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    """Each value, or each item of an array. A bare list of messages is one conversation.

    Reading goes on after a syntax error only where each record has a line of its own.
    """
    window, in_array, one_a_line, items = _Window(lines), False, False, 0
    while character := window.peek():
        where = f"{path}, line {window.line}"
        try:
            closes = in_array and character == "]"
            if closes or (not in_array and not one_a_line and window.opens_array()):
                in_array = not in_array
                window.move(window.at + 1)
                continue
            value, end = window.decode(alone=not in_array)
        except _SyntaxError as error:
            line, cause = error.args
            like_a_record = ("[",) if character == "[" else ("[", "{")
            if in_array or not (window.next_line() in like_a_record or one_a_line):
                raise InputError(f"{path}, line {line}: {cause}") from None
            yield Record(where, Unreadable(cause))
            continue
        one_a_line = not window.move(end) and not in_array
        items += in_array
        where += f", record {items}" if in_array else ""
        is_chat = isinstance(value, list) and any(map(is_message, value))
        yield Record(where, {"messages": value} if is_chat else value)
    if in_array:
        raise InputError(
            f"{path}, line {window.line}: the array has no closing bracket, so the file may be cut "
            "short. Copy it again, or add the bracket."
        )


class _Window:
    """The unread start of a file, and the line it begins on."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._text, self.at, self.line = lines, "", 0, 1

    def _grow(self) -> bool:
        """Hold at least twice as much, unless the file has ended."""
        pieces = [self._text[self.at :]]
        wanted = max(len(pieces[0]), 2**16)
        while wanted > 0 and (line := next(self._lines, "")):
            pieces.append(line)
            wanted -= len(line)
        self._text, self.at = "".join(pieces), 0
        return len(pieces) > 1

    def move(self, to: int) -> int:
        """Returns how many line ends it has passed."""
        passed = self._text.count("\n", self.at, to)
        self.line, self.at = self.line + passed, to
        return passed

    def peek(self, pattern: re.Pattern[str] = NEXT) -> str:
        """Go to the next character that matters, and return it, or nothing at the end."""
        while found := pattern.search(self._text, self.at):
            self.move(found.start())
            if found[0] or not self._grow():
                return found[0]
        return ""

    def next_line(self) -> str:
        """Skip the rest of this line, and `peek`."""
        self.peek(LINE_END)
        return self.peek()

    def opens_array(self) -> bool:
        """Whether an array of records starts here. Its first item tells."""
        if self._text[self.at] != "[":
            return False
        is_empty = EMPTY_ARRAY.match(self._text, self.at)
        return bool(is_empty) or not is_message(self.decode(skip=1)[0])

    def decode(self, skip: int = 0, *, alone: bool = False) -> tuple[object, int]:
        """The value after `skip` characters, and its end. One `alone` has nothing stray after."""
        while True:
            text, start = self._text, NEXT.search(self._text, self.at + skip)
            try:
                value, end = records.DECODER.raw_decode(text, start.start() if start else 0)
                if alone and not RECORD_ENDS.match(text, end):
                    raise json.JSONDecodeError("Extra data", text, end)
                return value, end
            except json.JSONDecodeError as error:
                line = self.line + text.count("\n", self.at, error.pos)
                unfinished = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
                if unfinished and len(text) - self.at > records.MAX_CHARACTERS:
                    raise _SyntaxError(self.line, records.TOO_LARGE) from None
                if not (unfinished and self._grow()):
                    near = text[max(error.pos - 20, 0) : error.pos + 20]
                    cause = f"not valid JSON: {error.msg.removesuffix(' at')}, near {near!r}."
                    raise _SyntaxError(line, records.broken_text(near) or cause) from None
            except RecursionError:
                raise _SyntaxError(self.line, records.TOO_DEEP) from None
            except ValueError as error:  # an integer of thousands of digits
                raise _SyntaxError(self.line, f"not valid JSON: {error}") from None
