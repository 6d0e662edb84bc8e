"""Letting `generate_batch` use hf_attn, which its fixed list of names would refuse."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from transformers import ContinuousBatchingConfig, PreTrainedModel

from hf_attn.errors import UnsupportedError
from hf_attn.integration.forward_context import NAME


def init_continuous_batching(
    model: PreTrainedModel, original: Callable[..., object], /, *args: object, **kwargs: Any
) -> object:
    """Build the manager under a name that it accepts. It reads the name again when it starts."""
    kwargs = inspect.signature(original).bind(*args, **kwargs).arguments
    config = model.config.get_text_config()
    if config._attn_implementation != NAME:
        return original(**kwargs)
    options = copy.copy(kwargs.get("continuous_batching_config") or ContinuousBatchingConfig())
    # The lengths are read on the host at each step, which a CUDA graph would not repeat.
    if options.use_cuda_graph not in (None, False, (False, False)):
        raise UnsupportedError(
            "hf_attn cannot run inside continuous batching's CUDA graphs: set use_cuda_graph=False"
        )
    options.use_cuda_graph = False
    model.config._attn_implementation = "paged|eager"
    try:
        return original(**{**kwargs, "continuous_batching_config": options})
    finally:
        model.config._attn_implementation = NAME
