"""Telling which code a module runs, so that a rewritten layer only stands in for code it knows.

transformers copies a layer's code from one family to the next, so a layer is known by its
bytecode and not by its name. That also reveals any function that someone has replaced, whether
before `patch` or after it.
"""

import dis
import importlib.util
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from hf_attn.patches.mechanism import as_ours

# The packages whose decorators around a stock forward leave its result as it is.
DECORATING = ("transformers.", "kernels.")


def forward_of(module: nn.Module, device: torch.device | None = None) -> FunctionType | None:
    """The method that computes the module's result, or None if someone's wrapper hides it.

    It looks through our own rewrite, and through accelerate's hook for a `device_map` if that
    has nothing to do for an input on `device`.
    """
    forward = _beneath_ours(vars(module).get("forward"))
    if isinstance(forward, partial) and origin(forward.func).startswith("accelerate.hooks:"):
        if not _is_idle(module._hf_hook, device):
            return None
        forward = _beneath_ours(module._old_forward)
    if forward is None:
        forward = type(module).forward
    elif isinstance(forward, MethodType) and forward.__self__ is module:
        forward = forward.__func__
    else:
        return None
    return forward if isinstance(forward, FunctionType) else None


def _beneath_ours(forward: object) -> object:
    ours = as_ours(forward)
    return forward if ours is None else ours.previous


def _is_idle(hook: Any, device: torch.device | None) -> bool:
    if type(hook).__name__ != "AlignDevicesHook" or hook.offload or hook.no_grad:
        return False
    target = hook.execution_device
    return device is None or target is None or torch.device(target) == device


@torch.compiler.assume_constant_result
def origin(function: object) -> str:
    """`module:qualified.name` of a function's code. `functools.wraps` cannot disguise it."""
    if not isinstance(function, FunctionType):
        return ""
    return f"{function.__globals__.get('__name__')}:{function.__qualname__}"


def is_like(function: object, reference: str) -> bool:
    """Whether it has the code of a function of transformers, such as `llama.LlamaMLP.forward`."""
    if not isinstance(function, FunctionType):
        return False
    return _has_stock_code(undecorated(function).__code__, reference)


def undecorated(function: Callable[..., Any]) -> Any:
    while hasattr(function, "__wrapped__") and origin(function).startswith(DECORATING):
        function = function.__wrapped__
    return function


@cache
def _has_stock_code(code: CodeType, reference: str) -> bool:
    """The reference is read from its file, because the imported one may have been replaced."""
    family, *path = reference.split(".")
    stock: CodeType | None = _code_of_family(family)
    for name in path:
        inner = [] if stock is None else [x for x in stock.co_consts if isinstance(x, CodeType)]
        stock = next((each for each in inner if each.co_name == name), None)
    return stock is not None and _instructions(stock) == _instructions(code)


@cache
def _code_of_family(family: str) -> CodeType:
    name = f"transformers.models.{family}.modeling_{family}"
    spec: Any = importlib.util.find_spec(name)
    code: CodeType = spec.loader.get_code(name)
    return code


def _instructions(code: CodeType) -> list[tuple[str, object]]:
    """Without line numbers and docstrings, and with the constants in place of their indices."""
    return [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)
        for step in dis.get_instructions(code)
    ]
