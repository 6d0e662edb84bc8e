"""Replacing a method on one module, reversibly.

The replacement is a bound method in the module's own `__dict__`, and its record lies beside it. So
no class changes, other models are untouched, and `deepcopy` carries both over to the copy.
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from types import MethodType
from typing import Any

from torch import nn

RECORDS = "_hf_attn_patches"
Replacement = Callable[..., Any]  # takes the module, the original method, settings, then keywords


@dataclass(frozen=True, kw_only=True)
class Target:
    path: str  # dotted, from a root module to the method; `*` stands for each child
    replacement: Replacement
    required: bool = True


@dataclass(kw_only=True)
class Record:
    previous: Any  # what the module's own __dict__ held, or None for its class's method
    function: Any  # what we put there
    replacement: Replacement | None  # None once undone, but still inside someone's wrapper
    settings: Any


def locate(root: nn.Module, target: Target) -> list[tuple[nn.Module, str]]:
    """The modules and the method's name. Changes nothing, so it comes before any `replace`."""
    *steps, method = target.path.split(".")
    modules: list[Any] = [root]
    for step in steps:
        if step == "*":
            modules = [child for module in modules for child in module.children()]
        else:
            modules = [getattr(module, step) for module in modules if hasattr(module, step)]
    if found := [(module, method) for module in modules if hasattr(type(module), method)]:
        return found
    problem = f"{type(root).__name__} has no {target.path}"
    if target.required:
        raise ValueError(
            f"{problem}, so it cannot be patched and was left as it is. With this version of "
            'transformers, use attn_implementation="hf_attn" alone.'
        )
    warnings.warn(f"{problem}, so that part is not patched.", stacklevel=1)  # shown once
    return []


def replace(module: nn.Module, method: str, replacement: Replacement, settings: Any) -> None:
    records = vars(module).setdefault(RECORDS, {})
    if method in records and method in vars(module):
        records[method].replacement, records[method].settings = replacement, settings
        return
    stock = getattr(type(module), method)
    names = tuple(inspect.signature(stock).parameters)[1:]

    @wraps(stock)  # Trainer and generate read the signature.
    def function(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        record = getattr(self, RECORDS, {}).get(method)
        original = (
            partial(stock, self) if record is None or record.previous is None else record.previous
        )
        if record is None or record.replacement is None:
            return original(*args, **kwargs)
        named = dict(zip(names, args, strict=False))
        return record.replacement(self, original, record.settings, **named, **kwargs)

    previous = vars(module).get(method)
    records[method] = Record(
        previous=previous, function=function, replacement=replacement, settings=settings
    )
    vars(module)[method] = MethodType(function, module)


def restore(module: nn.Module) -> None:
    records = vars(module).get(RECORDS, {})
    for method, record in list(records.items()):
        if getattr(vars(module).get(method), "__func__", None) is not record.function:
            record.replacement = None  # Someone has wrapped ours since. It now passes calls on.
            continue
        del records[method], vars(module)[method]
        if record.previous is not None:
            vars(module)[method] = record.previous
    if not records:
        vars(module).pop(RECORDS, None)


def is_replaced(module: nn.Module) -> bool:
    return any(record.replacement for record in vars(module).get(RECORDS, {}).values())


def wrapped_before(module: nn.Module, method: str) -> bool:
    """Whether the original is someone else's wrapper, which must then still be called."""
    return getattr(module, RECORDS)[method].previous is not None
