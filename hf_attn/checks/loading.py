"""Loading a model as a user does, but so that two forwards can be compared."""

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from hf_attn.models.auto import auto_class

MOST_WITH_ALL_GRADIENTS = 50_000_000  # parameters


def load_for_comparison(
    name: str,
    attention: str,
    *,
    device: str = "cpu",
    model_class: type[PreTrainedModel] | None = None,
) -> PreTrainedModel:
    """The model in fp32 and without dropout. A large one trains only its norms and biases."""
    config = AutoConfig.from_pretrained(name)
    _remove_noise(config)
    torch.manual_seed(0)  # for weights that the checkpoint lacks
    model: PreTrainedModel = (model_class or auto_class(config)).from_pretrained(
        name, config=config, attn_implementation=attention, dtype=torch.float32
    )
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if model.num_parameters() > MOST_WITH_ALL_GRADIENTS:
        # Norms and biases sit in every layer, and their gradients take no room.
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.ndim == 1)
    model.to(device)
    return model


def _remove_noise(config: PreTrainedConfig) -> None:
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _remove_noise(value)
        elif isinstance(value, float) and ("drop" in name or name == "router_jitter_noise"):
            setattr(config, name, 0.0)
