"""Running linear layers and peft's LoRA layers through `hf_attn.layers.projection`.

Anything else is called as it is: DoRA and other variants, two active adapters, an adapter with a
bias, and an adapter that is hooked or sharded. A base layer that is quantised, hooked or sharded
computes its own product, and only its adapter takes the lean path.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from hf_attn.layers.products import compute_dtype, has_hooks, linear_is_stock
from hf_attn.layers.projection import Adapter, Projection, project
from hf_attn.patches.forwards import forward_of, origin

LINEAR = "torch.nn.modules.linear:Linear.forward"
DROPOUT = "torch.nn.modules.dropout:Dropout.forward"
IDENTITY = "torch.nn.modules.linear:Identity.forward"
LORA = (
    "peft.tuners.lora.layer:Linear.forward",
    "peft.tuners.lora.bnb:Linear4bit.forward",
    "peft.tuners.lora.bnb:Linear8bitLt.forward",
)


def is_projection(module: nn.Module) -> bool:
    return origin(forward_of(module)) in (LINEAR, *LORA)


def forward(module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The rewritten forward of one projection, for callers that are not rewritten themselves."""
    x = sole_input(args, kwargs)
    if x is None or (projection := _read(module, x)) is None:
        return original(*args, **kwargs)
    return project(x, [projection], compute_dtype(x))[0]


def call_all(modules: Sequence[nn.Module], x: Tensor) -> list[Tensor]:
    """Each module's result for x, in one step if all are plain."""
    found = [None if has_hooks(module) else _read(module, x) for module in modules]
    plain = [projection for projection in found if projection is not None]
    if len(plain) < len(modules):
        return [module(x) for module in modules]
    return project(x, plain, compute_dtype(x))


def sole_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A call's only argument if it is a plain tensor, unless it is one step of decoding."""
    if kwargs or len(args) != 1 or not is_plain(args[0]) or args[0].ndim < 2:
        return None
    return None if args[0].ndim == 3 and args[0].shape[1] == 1 else args[0]


def is_plain(x: object) -> TypeGuard[Tensor]:
    """A subclass has ops of its own, and `torch.func` cannot transform our autograd steps."""
    if type(x) is not Tensor:
        return False
    return torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active()


def _read(module: Any, x: Tensor) -> Projection | None:
    """What the module computes, or None if it must be called."""
    if type(x) is not Tensor:
        return None
    if origin(forward_of(module, x.device)) not in LORA:
        return _read_linear(module, x)
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.merged or len(names) > 1:
        return None
    base = None if has_hooks(module.base_layer) else _read_linear(module.base_layer, x)
    if module.disable_adapters or not names:
        return base
    if (adapter := _read_adapter(module, names[0], x)) is None:
        return None
    return (base or Projection(module.base_layer))._replace(adapter=adapter)


def _read_linear(module: Any, x: Tensor) -> Projection | None:
    if not _is_plain_linear(module, x):
        return None
    dtype = compute_dtype(x)
    bias = None if module.bias is None else module.bias.to(dtype)
    return Projection(module.weight.to(dtype), bias)


def _read_adapter(module: Any, name: str, x: Tensor) -> Adapter | None:
    down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    scale, kind = module.scaling[name], origin(forward_of(dropout, x.device))
    if name in module.lora_variant or isinstance(scale, Tensor) or kind not in (DROPOUT, IDENTITY):
        return None
    rate = dropout.p if kind == DROPOUT and dropout.training else 0.0
    plain = all(_is_plain_linear(part, x) and part.bias is None for part in (down, up))
    if not plain or rate == 1 or any(map(has_hooks, (down, up, dropout))):
        return None
    dtype = compute_dtype(x)
    return Adapter(down.weight.to(dtype), up.weight.to(dtype), scale, rate)


def _is_plain_linear(module: nn.Module, x: Tensor) -> bool:
    """Whether it is one product with a whole weight, on x's device and in x's dtype."""
    return (
        type(module) is nn.Linear
        and origin(forward_of(module, x.device)) == LINEAR
        and linear_is_stock()
        and type(module.weight) is nn.Parameter
        and module.weight.device == x.device
        and compute_dtype(module.weight) == compute_dtype(x)
    )
