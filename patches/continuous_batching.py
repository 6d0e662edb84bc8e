"""Letting `generate_batch` use hf_attn, which its fixed list of names would refuse."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import ContinuousBatchingConfig

from hf_attn.integration.attention import NAME
from hf_attn.patches.family import Settings


def init_continuous_batching(
    model: Any, original: Callable[..., Any], settings: Settings, /, **kwargs: Any
) -> Any:
    """Build the manager under a name that it accepts. It reads the name again when it starts."""
    config = model.config.get_text_config()
    if config._attn_implementation != NAME:
        return original(**kwargs)
    options = copy.copy(kwargs.get("continuous_batching_config") or ContinuousBatchingConfig())
    # The lengths are read on the host at each step, which a CUDA graph would not repeat.
    if options.use_cuda_graph not in (None, False, (False, False)):
        raise ValueError(
            "hf_attn cannot run inside continuous batching's CUDA graphs: set use_cuda_graph=False"
        )
    options.use_cuda_graph = False
    model.config._attn_implementation = "paged|eager"
    try:
        return original(**{**kwargs, "continuous_batching_config": options})
    finally:
        model.config._attn_implementation = NAME
