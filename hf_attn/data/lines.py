"""A file's bytes as lines of text, whatever its compression, encoding and line ends."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_attn.data.records import MAX_CHARACTERS
from hf_attn.data.report import Report
from hf_attn.errors import InputError

DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")  # a character that was valid UTF-8
FOREIGN = re.compile("[\udcc0-\udcff]{4}")  # no Western word has four accented letters in a row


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

    Bytes that cannot be decoded become surrogates, for which their record is refused.
    """
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        undecided, western = encoding == "utf-8", False
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        text = io.TextIOWrapper(file, encoding, errors)
        try:
            while line := text.readline(MAX_CHARACTERS + 1):
                if (undecided or western) and not line.isascii():
                    legacy = not DECODED.search(line) and not FOREIGN.search(line)
                    if undecided and legacy:
                        western = True
                        report.add("Files that are not UTF-8, read as Windows-1252", str(path))
                    undecided = False
                    if western and not FOREIGN.search(line):
                        line = _western(line)
                yield line
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}: it starts as {encoding}, but has {error.reason}. Save it as UTF-8."
            ) from None


def is_cut(line: str) -> bool:
    return len(line) > MAX_CHARACTERS and not line.endswith("\n")


def _western(line: str) -> str:
    raw = line.encode(errors="surrogateescape")
    try:
        return raw.decode()  # from a UTF-8 file that was appended
    except UnicodeDecodeError:
        return raw.decode("cp1252", "surrogateescape")
