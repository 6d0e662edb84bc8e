"""Replacing a module's `forward` reversibly, and telling which code a module runs.

No class changes, so other models are untouched, and a copy or a pickle of the module carries the
replacement along. Hub kernels remove such a method, so only speed may rest on one. Where exactness
does, use a hook.

A replacement must only stand in for code that it knows. transformers copies a layer's code from one
family to the next, so a layer is known by its bytecode and not by its name. That also reveals any
function that someone has replaced, whether before `patch` or after it.
"""

import dis
import importlib.util
from collections.abc import Callable
from functools import cache, partial, wraps
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_attn.layers.linear import HOOKS
from hf_attn.models.parts import is_stock

# The packages whose decorators around a stock forward leave its result as it is.
DECORATING = ("transformers.", "kernels.")
NEUTRAL_HOOKS = ("hf_attn.", "torch.distributed.")
REPLACED = "_hf_attn_replaced"  # on the module: its `ReplacedMethod`s, by their slots
Method = Callable[..., Any]
Replacement = Callable[..., Any]  # takes the module, the original method, then the call's arguments


class ReplacedMethod:
    """Our method on one module. It lies in the module's attributes, and acts as if bound.

    Attributes:
        previous: What stood there before. None for the class's method, which is looked up at each
            call, so that a later change of the class holds.
        function: None once undone, if someone's wrapper still calls this.
    """

    def __init__(self, module: nn.Module, name: str, previous: Method | None) -> None:
        self.__self__, self.__name__, self.previous = module, name, previous
        self.function: Replacement | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self.previous
        if original is None:
            original = partial(getattr(type(self.__self__), self.__name__), self.__self__)
        if self.function is None:
            return original(*args, **kwargs)
        return self.function(self.__self__, original, *args, **kwargs)

    @property
    def __wrapped__(self) -> Method:  # Trainer and generate read the signature.
        return MethodType(getattr(type(self.__self__), self.__name__), self.__self__)

    @property
    def __func__(self) -> Method:  # accelerate wraps this, and binds it again.
        @wraps(getattr(type(self.__self__), self.__name__))
        def unbound(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            # A deep copy shares this function, and has its own copy of what accelerate wrapped.
            # A replacement that was made since then lies above this one, and must not run again.
            wrapped = vars(module).get("_original_forward")
            return (wrapped if isinstance(wrapped, ReplacedMethod) else self)(*args, **kwargs)

        return unbound


def replace(module: nn.Module, name: str, function: Replacement) -> None:
    """Route calls of the method through `function`. Whatever is there now stays the original."""
    own = vars(module)
    slot = _forward_slot(module) if name == "forward" else name
    replaced = own.setdefault(REPLACED, {})
    there = own.get(slot)
    if (present := _as_ours(there)) is None:
        if slot in replaced and _wraps_ours(there, replaced[slot]):
            present = replaced[slot]
        else:
            previous = None if _is_class_method(module, name, there) else there
            present = ReplacedMethod(module, name, previous)
            # Only a model's signature is read. A layer needs a true bound method: for any other
            # object, Dynamo guards on its identity, and so compiles each layer anew.
            own[slot] = present if isinstance(module, PreTrainedModel) else present.__call__
    if slot in replaced and replaced[slot] is not present:
        replaced[slot].function = None
    replaced[slot], present.function = present, function


def _as_ours(method: object) -> ReplacedMethod | None:
    """The replacement, if that is what a module's attribute holds."""
    owner = method.__self__ if isinstance(method, MethodType) else method
    return owner if isinstance(owner, ReplacedMethod) else None


def restore(module: nn.Module) -> None:
    """Undo every `replace`. One that someone has wrapped since stays, and passes calls on."""
    own = vars(module)
    replaced: dict[str, ReplacedMethod] = own.pop(REPLACED, {})
    for slot, method in replaced.items():
        method.function = None
        if _as_ours(own.get(slot)) is not method:
            continue
        if method.previous is not None:
            own[slot] = method.previous
        elif slot == method.__name__:
            del own[slot]
        else:
            own[slot] = method.__wrapped__


def _previous_forward(module: nn.Module) -> Method | None:
    """Someone else's forward that runs under ours, or None if the class's does."""
    for method in getattr(module, REPLACED, {}).values():
        if method.__name__ == "forward" and method.previous is not None:
            previous: Method = method.previous
            return previous
    return None


def runs_stock_forward(module: nn.Module) -> bool:
    """Whether the original of our forward is transformers' own, at most under autocast."""
    previous = _previous_forward(module)
    if previous is not None and _is_autocast_wrapper(previous):
        previous = vars(module).get("_original_forward")
        if isinstance(previous, ReplacedMethod):
            previous = previous.previous
    return _is_class_method(module, "forward", previous) and is_stock(type(module).forward)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether a call of the module starts in a forward that is neither ours nor accelerate's."""
    own = vars(module)
    method = own.get(_forward_slot(module))
    if method is not None and _is_autocast_wrapper(method):
        method = own.get("_original_forward")
    return not (isinstance(method, ReplacedMethod) or _is_class_method(module, "forward", method))


def has_foreign_hooks(module: nn.Module, *, pre: bool = False) -> bool:
    """Whether a hook sees the module's output or its gradient, or with `pre` its input.

    Ours and FSDP's do not count.
    """
    everywhere = vars(nn.modules.module)
    hooks = (
        hook
        for name in HOOKS
        if pre or name != "_forward_pre_hooks"
        for hook in (*getattr(module, name).values(), *everywhere[f"_global{name}"].values())
    )
    return not all(origin(getattr(x, "__func__", x)).startswith(NEUTRAL_HOOKS) for x in hooks)


def _forward_slot(module: nn.Module) -> str:
    """accelerate's device hook moves the inputs and calls `_old_forward`, so ours goes there.

    Liger binds its forward over that hook, and leaves an `_old_forward` that nothing calls.
    """
    own = vars(module)
    method = own.get("forward")
    if method is not None and _is_autocast_wrapper(method):
        method = own.get("_original_forward")
    overwritten = isinstance(method, (MethodType, ReplacedMethod))
    return "_old_forward" if "_old_forward" in own and not overwritten else "forward"


def _is_class_method(module: nn.Module, name: str, method: Method | None) -> bool:
    return method is None or (
        isinstance(method, MethodType) and method.__func__ is getattr(type(module), name)
    )


def _is_autocast_wrapper(method: Method) -> bool:
    return getattr(method, "__module__", None) == "accelerate.utils.operations"


def _wraps_ours(method: Method | None, ours: ReplacedMethod) -> bool:
    """Whether it is accelerate's autocast around our own method."""
    wrapped = vars(ours.__self__).get("_original_forward")
    return method is not None and _is_autocast_wrapper(method) and wrapped is ours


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
    ours = _as_ours(forward)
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
