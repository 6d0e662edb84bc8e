"""Finding the experts and the routers of a mixture."""

import torch
from torch import nn

from hf_attn.models.parts import model_parts

ROUTERS = ("gate", "router", "shared_expert_gate")  # their names, beside the experts
PLAIN_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def is_experts(module: nn.Module) -> bool:
    """Whether it holds one layer's experts."""
    return type(module).__name__.endswith("Experts") or uses_experts_interface(module)


def uses_experts_interface(module: nn.Module) -> bool:
    """Whether transformers calls it with each token's chosen experts and their weights."""
    return "has_gate" in vars(module) and "config" in vars(module)


def in_routers(model: nn.Module) -> set[nn.Module]:
    """The modules that choose among experts or weigh them, and their parts."""
    return {
        part
        for block in model.modules()
        for name, child in block.named_children()
        if name in ROUTERS and any(map(is_experts, block.modules()))
        for part in child.modules()
    }


def spread_over(model: nn.Module) -> int:
    """Over how many processes the model's experts are spread."""
    layout = getattr(model_parts(model)[0].config, "distributed_config", None)
    return int(getattr(layout, "ep_size", 1))
