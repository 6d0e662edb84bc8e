"""Printing. Text from users' files and from models is shown, and never obeyed by the terminal."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tqdm import tqdm
from transformers.utils.logging import set_tqdm_hook

# Control characters other than tab and newline, those that reorder text, and lone surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text, with Python's escape for all that a terminal would obey or cannot encode.

    >>> print(printable("a\x1b[2J\rb"))
    a\x1b[2J\rb
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str, end: str = "\n") -> None:
    """Print once for all processes, and above a progress bar."""
    if is_first_process():
        tqdm.write(printable(text), sys.stdout, end)
        sys.stdout.flush()


def complain(text: str) -> None:
    tqdm.write(printable(text), sys.stderr)


@contextmanager
def plain_output() -> Iterator[None]:
    """Show each warning once, without its code. Only a slow task on a terminal gets a bar."""
    warn = cache(lambda message: complain(f"warning: {message.removeprefix('hf_attn: ')}"))
    has_bars = is_first_process() and sys.stderr.isatty()
    quiet = {"disable": not has_bars, "delay": 1, "leave": False}
    previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | quiet))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            if not is_first_process():  # which has the same to say
                warnings.simplefilter("ignore", UserWarning)
            yield
    finally:
        set_tqdm_hook(previous)


@contextmanager
def saying_the_log() -> Iterator[None]:
    """Print each message that hf_attn logs once, such as the backend that it chose."""
    say_once = cache(say)

    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say_once(record.getMessage())

    logger, printer = logging.getLogger("hf_attn"), Printer(logging.INFO)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
