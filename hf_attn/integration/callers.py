"""What the user passed to the model, for where that does not reach the attention function.

transformers turns a mask of segment numbers into booleans, prompt tuning drops `position_ids`, and
some models forward no keywords. Each would let samples see each other without a word, and no
interface shows it. The call stack does.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from transformers import Cache

_MODULE_CALL = nn.Module._call_impl.__code__


class Caller(NamedTuple):
    module: Any
    arguments: dict[str, Any]


def model_calls() -> list[Caller]:
    """The calls in progress on whole models (transformers' or PEFT's), innermost first.

    Empty while checkpointing repeats a layer, so keep anything a result depends on.
    """
    calls: dict[int, Caller] = {}
    for frame in _frames():
        if frame.f_code is not _MODULE_CALL and frame.f_code.co_name != "forward":
            continue
        values = frame.f_locals
        if not isinstance(module := values.get("self"), nn.Module) or not hasattr(
            type(module), "save_pretrained"
        ):
            continue
        if frame.f_code is _MODULE_CALL:  # It has the arguments as they came, and so comes last.
            names = inspect.signature(module.forward).parameters if values["args"] else ()
            named = dict(zip(names, values["args"], strict=False))
        else:
            named = {name: values.get(name) for name in ("attention_mask", "position_ids")}
        named.update(values.get("kwargs", {}))
        calls[id(module)] = Caller(module, {k: v for k, v in named.items() if v is not None})
    return list(calls.values())


def cache_in_use() -> Any:
    """The cache that the innermost layer was given, or None. Models often make it themselves."""
    for frame in _frames():
        if frame.f_code is _MODULE_CALL:
            for value in (*frame.f_locals["kwargs"].values(), *frame.f_locals["args"]):
                if isinstance(value, Cache):
                    return value
    return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back
