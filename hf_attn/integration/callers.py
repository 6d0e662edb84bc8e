"""What the user passed to the model, for where that does not reach the attention function.

transformers turns a mask of segment numbers into booleans, prompt tuning drops `position_ids`, and
some models forward no keywords. Each would let samples see each other without a word, and no
interface shows it. The call stack does.
"""

import inspect
import sys
from typing import Any, NamedTuple

from torch import nn

_MODULE_CALL = nn.Module._call_impl.__code__


class Caller(NamedTuple):
    module: Any
    arguments: dict[str, Any]


def model_calls() -> list[Caller]:
    """The calls in progress on whole models (transformers' or PEFT's), innermost first.

    Empty while checkpointing repeats a layer, so keep anything a result depends on.
    """
    calls, frame = [], sys._getframe(1)
    while True:
        if frame.f_code is _MODULE_CALL:
            module, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
            if hasattr(type(module), "save_pretrained"):
                names = inspect.signature(module.forward).parameters if args else ()
                named = {**dict(zip(names, args, strict=False)), **kwargs}
                calls.append(Caller(module, {k: v for k, v in named.items() if v is not None}))
        if frame.f_back is None:
            return calls
        frame = frame.f_back
