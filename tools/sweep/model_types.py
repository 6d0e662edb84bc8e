"""The model types that the sweep covers, and a tiny saved model of each."""

import re

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as COMPOSITE,
)

from hf_attn.checks.tiny import random_model, shrink
from hf_attn.models.auto import auto_class

# A composite that `AutoModelForCausalLM` loads without its vision tower is also swept with it.
WITH_VISION = "+vision"
COMPOSITE_FAMILIES = re.compile(r"llama|qwen|mistral|gemma|^llava$")
MOST_PARAMETERS = 60_000_000  # More means that shrinking missed a size.


def all_names() -> list[str]:
    composites = [name for name in COMPOSITE if COMPOSITE_FAMILIES.search(name)]
    both_ways = [name for name in composites if CAUSAL.get(name) not in (None, COMPOSITE[name])]
    return sorted({*CAUSAL, *composites, *(name + WITH_VISION for name in both_ways)})


def save_tiny_model(name: str, folder: str) -> type[PreTrainedModel]:
    """Saves a model with random weights, and returns its class."""
    config = shrink(AutoConfig.for_model(name.removesuffix(WITH_VISION)))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    auto = AutoModelForImageTextToText if name.endswith(WITH_VISION) else auto_class(config)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size:,} parameters after shrinking")
    model = random_model(config, "eager", auto)
    model.save_pretrained(folder)
    return type(model)
