"""Marks in a conversation, which show where each message ends in a chat template's text."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from hf_attn.data.messages import Message, with_calls
from hf_attn.data.records import JsonObject

Mark = tuple[int, int]  # a message, and its content (0) or one of its calls
PREFIX = "hfattn5c1e"  # letters and digits, which no template escapes
MARK = re.compile(PREFIX + r"(\d+)x(\d+)z")
CLOSING_TAG = re.compile(r"</\w+>\Z")


class MarkedText(NamedTuple):
    """A rendering of marked messages, cut at its marks."""

    pieces: list[str]  # one more than there are marks
    marks: list[Mark]

    @classmethod
    def read(cls, text: str) -> "MarkedText":
        found = MARK.split(text)
        return cls(found[::3], list(zip(map(int, found[1::3]), map(int, found[2::3]), strict=True)))

    def joined(self, contents: Mapping[Mark, str]) -> tuple[str, dict[Mark, int]]:
        """The text with these contents before their marks, and where each mark first is.

        >>> MarkedText(["<user>", "<end>"], [(0, 0)]).joined({(0, 0): "Hi"})
        ('<user>Hi<end>', {(0, 0): 8})
        """
        pieces = [
            x + contents.get(mark, "") for x, mark in zip(self.pieces, self.marks, strict=False)
        ]
        places: dict[Mark, int] = {}
        for mark, place in zip(self.marks, accumulate(map(len, pieces)), strict=True):
            places.setdefault(mark, place)
        return "".join(pieces) + self.pieces[-1], places


def marked(message: Message, index: int, *, with_content: bool) -> Message:
    """A copy of the message, with a mark after each function's name and after its content."""

    def named(function: JsonObject, number: int) -> JsonObject:
        return {**function, "name": f"{function['name']}{PREFIX}{index}x{number}z"}

    copy, content, mark = with_calls(message, named), message["content"], f"{PREFIX}{index}x0z"
    if not with_content:
        copy["content"] = mark
    elif place := len(body := content.rstrip()):  # inside the spaces, which templates may trim
        if message["role"] == "user" and (tag := CLOSING_TAG.search(body[-40:])):
            place -= len(tag[0])  # Templates know a tool's result by the tags around it.
        copy["content"] = content[:place] + mark + content[place:]
    return copy
