"""When sharing a prefix would change the result."""

from typing import Any

from torch import nn

from hf_attn.patches.family import Family

NOISE = ("attention_dropout", "jitter_noise", "neftune_noise_alpha")


def why_inexact(backbone: nn.Module, family: Family, *, training: bool) -> str | None:
    if family.recurrent:
        return "recurrent layers cannot branch"
    for name, module in backbone.named_modules() if training else ():
        if noise := _noise(module):
            return f"each copy of a prefix should get its own noise from {name}.{noise}"
    return None


def silence(model: nn.Module) -> None:
    """Switch dropout and router jitter off, for good."""
    for module in model.modules():
        for name in ["p"] if isinstance(module, nn.Dropout) else vars(module).keys() & NOISE:
            setattr(module, name, 0.0)


def _noise(module: Any) -> str | None:
    if isinstance(module, nn.Dropout):
        return f"p={module.p}" if module.p else None
    settings = vars(module)
    return next((f"{name}={settings[name]}" for name in NOISE if settings.get(name)), None)
