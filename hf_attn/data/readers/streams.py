"""A file as a stream of bytes or of lines, whatever its compression, encoding and line ends."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from hf_attn.data.records import MAX_CHARACTERS, NAME_THE_ENCODING, TOO_LARGE
from hf_attn.errors import InputError, as_input_error

MODULES = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}  # by the first bytes
FREE_BYTES, MAX_EXPANSION = 2**27, 100  # Beyond that many bytes, a file may grow this many times.


def check_expansion(path: Path, size: int, stored: int, limit: int = MAX_EXPANSION) -> None:
    if size > max(FREE_BYTES, limit * stored):
        raise InputError(
            f"{path} expands to over the limit of {limit:,} times its size. If that is as it "
            "should be, save it as plain JSON Lines."
        )


class _Unpacking(io.RawIOBase):
    """What a compressed file holds, for as long as it does not expand beyond the limit."""

    def __init__(self, path: Path, file: io.BufferedReader, module: ModuleType) -> None:
        file.seek(0)
        self._path, self._file = path, file
        self._format, self._content = module.__name__, module.open(file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        damage = (EOFError, OSError, zlib.error, lzma.LZMAError)
        with as_input_error(f"{self._path}: the {self._format} file is damaged", *damage):
            size: int = self._content.readinto(buffer)
        check_expansion(self._path, self._content.tell(), self._file.tell())
        return size


def unpacked(path: Path, file: io.BufferedReader) -> io.BufferedReader:
    """The open file itself, or what it holds if it is compressed."""
    for start, module in MODULES.items():
        if file.peek(8).startswith(start):
            # A bomb shows in its first megabytes, and should before all of that is tokenised.
            trial = _Unpacking(path, file, module)
            while file.tell() < 2**21 and trial.read(2**20):
                pass
            return io.BufferedReader(_Unpacking(path, file, module))
    return file


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Lines with their ends. One over the size limit comes in pieces, all `is_cut` but the last.

    Bytes that are no text in the encoding become surrogates, for which their record is refused.
    """
    with path.open("rb") as file:
        content = unpacked(path, file)
        marked = json.detect_encoding(content.peek(4)[:4])  # what a byte-order mark says
        encoding = encoding if encoding and marked == "utf-8" else marked
        text = io.TextIOWrapper(content, encoding, "surrogateescape")
        try:
            yield from iter(partial(text.readline, MAX_CHARACTERS + 1), "")
        except UnicodeError as error:
            cause = f"it starts as {encoding}, but does not go on so ({error})"
            raise InputError(f"{path}: {cause}. {NAME_THE_ENCODING}") from None


def is_cut(line: str) -> bool:
    return len(line) > MAX_CHARACTERS and not line.endswith("\n")


def whole_lines(path: Path, lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if is_cut(line):
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        yield line
