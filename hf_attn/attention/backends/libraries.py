"""Importing the optional kernel libraries, which may be missing or broken."""

import importlib
from functools import cache
from types import ModuleType


@cache
def load(module: str, fix: str) -> ModuleType | str:
    """The module, or why it cannot be used and what to do about it."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # A mismatched binary can raise anything; the reason is passed on.
        missing = isinstance(error, ModuleNotFoundError) and error.name == module.split(".")[0]
        if missing:
            return f"is not installed ({fix})"
        return (
            f"is installed but fails to import: {type(error).__name__}: {error} (reinstall: {fix})"
        )
