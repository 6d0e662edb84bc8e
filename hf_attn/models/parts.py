"""Finding the parts of a model, however it is wrapped, and telling whose code they run."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeGuard

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_attn.errors import UnsupportedError

TEXT_INPUTS = {"input_ids", "inputs_embeds"}
WITHOUT_ATTENTION = {"linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"}


def model_parts(model: nn.Module) -> tuple[PreTrainedModel, PreTrainedModel]:
    """The outermost transformers model, and its text decoder."""
    decoders = text_backbones(model) if isinstance(model, nn.Module) else []
    if len(decoders) != 1:
        raise UnsupportedError(
            f"patch needs a transformers model with one text decoder, but {type(model).__name__} "
            f"has {len(decoders)}. Patch each language model by itself."
        )
    root = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    if problem := why_never_called(decoders[0]):
        raise UnsupportedError(f"{type(root).__name__} {problem}, so it cannot be patched")
    return root, decoders[0]


def vision_tower(model: nn.Module) -> PreTrainedModel | None:
    """The encoder of a model's images, without the projector that may follow it."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    kind = type(getattr(models[0].config, "vision_config", None))
    return next((each for each in models if type(each.config) is kind), None)


def text_backbones(model: nn.Module) -> list[PreTrainedModel]:
    """The stacks of layers that read text: the innermost models that have a vocabulary."""
    readers = list(filter(_reads_text, model.modules()))
    return [
        x for x in readers if not any(other in x.modules() for other in readers if other is not x)
    ]


def _reads_text(module: nn.Module) -> TypeGuard[PreTrainedModel]:
    if not isinstance(module, PreTrainedModel) or not hasattr(module.config, "vocab_size"):
        return False
    return bool(inspect.signature(type(module).forward).parameters.keys() & TEXT_INPUTS)


def why_never_called(model: PreTrainedModel) -> str | None:
    """Why this model would never call an attention function of ours, or None."""
    bases = type(model).__mro__[: type(model).__mro__.index(PreTrainedModel)]
    sources = [sys.modules.get(base.__module__) for base in bases]
    if not any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources):
        return "does not use transformers' attention interface"
    kinds = layer_kinds(model.config)
    return "has no attention layer" if kinds and set(kinds) <= WITHOUT_ATTENTION else None


def layer_config(config: PreTrainedConfig, index: int) -> PreTrainedConfig:
    """One layer's settings. Reading one that differs by layer from the model's own would raise."""
    return config.per_layer_config[index] if config.is_heterogeneous else config


def layer_kinds(config: PreTrainedConfig) -> list[str]:
    return getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or []


@torch.compiler.assume_constant_result
def is_stock(function: Callable[..., object]) -> bool:
    """Whether this is transformers' own code, not a subclass's, a library's or downloaded code."""
    return _is_stock(function)


@cache
def _is_stock(function: Callable[..., object]) -> bool:
    def is_foreign(layer: object) -> bool:  # by its file, since `wraps` copies the module's name
        code = getattr(layer, "__code__", None)
        folder = Path(transformers.__file__).parent
        return code is None or not Path(code.co_filename).is_relative_to(folder)

    return not is_foreign(inspect.unwrap(function, stop=is_foreign))
