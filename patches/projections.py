"""Running a model's projections and MLPs through `hf_attn.layers`, where they are plain.

Anything else is called as it is: quantised or sharded weights, hooks, DoRA, dropout, two adapters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_attn.layers.products import compute_dtype, is_bare_linear, is_wrapped
from hf_attn.layers.projection import Weights, project, project_swiglu
from hf_attn.patches.family import Settings
from hf_attn.patches.mechanism import wrapped_before


def call(module: nn.Module, x: Tensor) -> Any:
    weights = _weights(module, x)
    return module(x) if weights is None else project(x, weights)


def mlp_forward(mlp: Any, original: Callable[..., Any], _: Settings, /, x: Tensor) -> Any:
    silu = type(mlp.act_fn).__name__ in ("SiLU", "SiLUActivation") and not is_wrapped(mlp.act_fn)
    if not silu or x.shape[-2] == 1 or wrapped_before(mlp, "forward"):
        return original(x)
    gate, value = call(mlp.gate_proj, x), call(mlp.up_proj, x)
    if (weights := _weights(mlp.down_proj, gate)) is None:
        return mlp.down_proj(mlp.act_fn(gate) * value)
    return project_swiglu(gate, value, weights)


def _weights(module: Any, x: Tensor) -> Weights | None:
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return None
    base, adapter, scale = module, [], 1.0
    if (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear"):
        base = module.base_layer
        names = [name for name in module.active_adapters if name in module.lora_A]
        if module.merged or is_wrapped(module) or len(names) > 1:
            return None
        if names and not module.disable_adapters:
            name = names[0]
            adapter, scale = [module.lora_A[name], module.lora_B[name]], module.scaling[name]
            if name in module.lora_variant or type(module.lora_dropout[name]) is not nn.Identity:
                return None
    if not all(map(is_bare_linear, (base, *adapter))):
        return None
    dtype = compute_dtype(base.weight)
    if any(compute_dtype(t) != dtype for t in (x, *(part.weight for part in adapter))):
        return None
    if any(part.bias is not None for part in adapter) or isinstance(scale, Tensor):
        return None
    down, up = (part.weight.to(dtype) for part in adapter) if adapter else (None, None)
    bias = None if base.bias is None else base.bias.to(dtype)
    return Weights(base.weight.to(dtype), bias, down, up, scale)
