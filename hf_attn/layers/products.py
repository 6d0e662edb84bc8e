"""Matrix products, through the faster of the two libraries that torch has on a CPU.

In fp32 torch calls MKL, which leaves the widest instructions of AMD's processors unused. oneDNN
ships beside it, and uses them.
"""

from functools import cache
from typing import Any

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


def _prefers_onednn(x: Tensor) -> bool:
    suits = x.is_cpu and x.dtype == torch.float32 and _is_amd()
    return suits and bool(torch.backends.mkldnn.enabled)


def is_bare_linear(module: Any) -> bool:
    """Whether calling it is nothing but a product with its own whole weight."""
    plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter
    return plain and not is_wrapped(module)


def is_wrapped(module: nn.Module) -> bool:
    """Whether a hook or another forward would see a call of it."""
    own, everywhere = vars(module), vars(nn.modules.module)
    return "forward" in own or any(own[name] or everywhere[f"_global{name}"] for name in HOOKS)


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
