"""A file's bytes as lines of text, whatever its compression, encoding and line ends."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ftfy import guess_bytes

from hf_attn.data.records import MAX_CHARACTERS
from hf_attn.data.report import Report
from hf_attn.errors import InputError

NOT_UTF8 = "Lines that are not UTF-8, read as Windows-1252"
SAVE_AS_UTF8 = "If they are damaged, or in another code page, they are garbled: save them as UTF-8."
WINDOWS_1252 = "sloppy-windows-1252"  # as ftfy calls it
NOT_ASCII = re.compile(r"[^\x00-\x7f]")
NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}")  # four accented letters in a row, as bytes


@contextmanager
def open_bytes(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(
                f"{path}: the gzip file is damaged ({error}). Copy it again."
            ) from None


def read_lines(path: Path, report: Report) -> Iterator[str]:
    """Lines with their ends. One over the size limit comes in pieces, all `is_cut` but the last.

    Damaged bytes in a Unicode file, and words of other code pages, stay surrogates, for which their
    record is refused.
    """
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        starts_as: str | None = None if encoding == "utf-8" else encoding
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_CHARACTERS + 1), ""), 1):
                if not starts_as and not line.isascii() and (first := NOT_ASCII.search(line)):
                    _, starts_as = _guess(first[0])
                if starts_as == WINDOWS_1252 and not (line.isascii() or NOT_WESTERN.search(line)):
                    line = _decoded(line, f"{path}, line {number}", report)
                yield line
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}: it starts as {encoding}, but has {error.reason}. Save it as UTF-8."
            ) from None


def is_cut(line: str) -> bool:
    return len(line) > MAX_CHARACTERS and not line.endswith("\n")


def _decoded(line: str, where: str, report: Report) -> str:
    """A line may hold a whole JSON array, so each string in it is decoded alone."""
    decoded, encodings = zip(*map(_guess, line.split('"')), strict=True)
    if WINDOWS_1252 in encodings:
        report.add(NOT_UTF8, where, advice=SAVE_AS_UTF8)
    return '"'.join(decoded)


def _guess(text: str) -> tuple[str, str]:
    """What the bytes that were read as this text say, and in which encoding."""
    return guess_bytes(text.encode(errors="surrogateescape"))
