"""Matrix products, through the faster of the two libraries that torch has on a CPU.

In fp32 torch calls MKL, which leaves the widest instructions of AMD's processors unused. oneDNN
ships beside it, and uses them.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALLEST = 2**22  # multiplications. Below that, oneDNN's set-up costs more than it saves.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [N, in], outside autograd. `weight` may be a transposed view."""
    if x.numel() * len(weight) < SMALLEST or not _prefers_onednn(x):
        return F.linear(x, weight, bias)
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


def add_linear(total: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    """`total + linear(x, weight)`, written over `total`."""
    if total is None:
        return linear(x, weight)
    return total.add_(linear(x, weight)) if _prefers_onednn(x) else total.addmm_(x, weight.T)


def _prefers_onednn(x: Tensor) -> bool:
    suits = x.is_cpu and x.dtype == torch.float32 and _is_amd()
    return suits and bool(torch.backends.mkldnn.enabled)


def is_bare_linear(module: nn.Module) -> bool:
    """Whether calling it is nothing but a product with its own whole weight."""
    plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter
    return plain and "forward" not in vars(module) and not has_hooks(module) and linear_is_stock()


@torch.compiler.assume_constant_result
def linear_is_stock() -> bool:
    """Whether nobody has replaced `nn.Linear.forward` or `F.linear`."""
    own_forward = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    return own_forward and F.linear is torch._C._nn.linear


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook, its own or a global one, would see a call of it."""
    own, everywhere = vars(module), vars(nn.modules.module)
    return any(own[name] or everywhere[f"_global{name}"] for name in HOOKS)


def compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(device) if cast else weight.dtype


@cache
def _is_amd() -> bool:
    facts = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    name = facts.get("cpu_name", "")
    return (
        "AMD" in name and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    )
