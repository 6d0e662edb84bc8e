"""Recognising transformers' mask functions, which are closures nested in closures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from transformers import masking_utils

Captured = dict[str, Any]  # the variables that a function closes over, by name
MaskFunction = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Which keys of its own sample a query sees, in `AttentionConfig`'s terms."""

    causal: bool = False
    sliding_window: int | None = None
    chunk_size: int | None = None


def read_rule(function: MaskFunction) -> Rule | None:
    """The rule that `function` states, or None if it says more than a `Rule` can."""
    rule = Rule()
    for maker, held in _terms(function):
        if maker == "causal_mask_function":
            rule = replace(rule, causal=True)
        elif maker == "sliding_window_overlay":
            rule = replace(rule, sliding_window=held["sliding_window"])
        elif maker == "sliding_window_bidirectional_overlay":  # its bound is inclusive
            rule = replace(rule, sliding_window=held["sliding_window"] + 1)
        elif maker == "chunked_overlay":
            rule = replace(rule, chunk_size=held["chunk_size"])
        # transformers' packing overlay is left out: the entry finds the same boundaries.
        elif maker not in ("bidirectional_mask_function", "packed_sequence_mask_function"):
            return None
    return rule


def _terms(function: MaskFunction) -> Iterator[tuple[str, Captured]]:
    """The functions that must all hold, each as its maker's name and the values it closed over."""
    maker, held = _opened(function)
    if maker == "and_masks":
        for part in held["mask_functions"]:
            yield from _terms(part)
    elif maker == "remap_positions_for_packed_sequence":
        yield from _terms(held["mask_function"])
    elif maker == "or_masks" and all(map(_allows_nothing, held["mask_functions"][1:])):
        yield from _terms(held["mask_functions"][0])
    else:
        yield maker, held


def _allows_nothing(function: MaskFunction) -> bool:
    """Whether this is the overlay for image blocks, on a batch that is all text."""
    maker, held = _opened(function)
    return maker == "blockwise_overlay" and not (held["block_sequence_ids"] >= 0).any()


def _opened(function: MaskFunction) -> tuple[str, Captured]:
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename != masking_utils.and_masks.__code__.co_filename:
        return "a model's own function", {}
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__qualname__.split(".")[0], dict(zip(code.co_freevars, values, strict=True))
