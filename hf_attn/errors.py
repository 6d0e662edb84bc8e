"""The errors that hf_attn raises on purpose. Any other exception is a bug, ours or a library's."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A mistake in the user's data, settings or files. The message names the cause and the fix."""


class UnsupportedError(InputError):
    """This model or batch cannot be computed exactly. The message says why, and what to do.

    >>> import torch, hf_attn
    >>> q = k = v = torch.randn(1, 2, 5, 8)
    >>> config = hf_attn.AttentionConfig(backend="flash_varlen")
    >>> hf_attn.run_attention(q, k, v, config=config)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    hf_attn.errors.UnsupportedError: the flash_varlen backend cannot run this call:...
    """


class ResultError(RuntimeError):
    """What was saved does not give the trained model back, and so it was not published."""


@contextmanager
def as_input_error(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Around the one call that hands a user's input to a library, which reports it as `kinds`.

    >>> with as_input_error("--seed", ValueError):
    ...     int("one")
    Traceback (most recent call last):
    hf_attn.errors.InputError: --seed: invalid literal for int() with base 10: 'one'
    """
    try:
        yield
    except kinds as error:
        if isinstance(error, InputError) or is_full_disk(error):
            raise
        raise InputError(f"{what}: {error}") from error


def is_full_disk(error: BaseException) -> bool:
    """Whether a write failed for lack of room. Compiled libraries say so only in their text."""
    reports = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
    reports += ["file write failed", "unexpected pos"]  # torch.save's
    return any(report in str(error) for report in reports)
