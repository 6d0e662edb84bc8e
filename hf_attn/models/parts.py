"""Finding a model's parts and its class, however it is wrapped, and telling whose code it runs."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeGuard

import torch
import transformers
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_attn.errors import UnsupportedError

TEXT_INPUTS = {"input_ids", "inputs_embeds"}
WITHOUT_ATTENTION = {"linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"}
ROUTERS = ("gate", "router", "shared_expert_gate")  # their names, beside the experts
PLAIN_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
AutoClass = type[AutoModelForCausalLM] | type[AutoModelForImageTextToText]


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


def is_peft_model(module: nn.Module) -> bool:
    """Whether it is a `PeftModel`, without importing peft."""
    return hasattr(type(module), "active_peft_config")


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


def auto_class(config: PreTrainedConfig) -> AutoClass:
    """The class that loads it as a language model. Mistral 4's is listed only as multimodal."""
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM
