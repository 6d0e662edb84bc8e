"""`observe`: collecting the context of each forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from hf_attn.attention.boundaries import to_host
from hf_attn.errors import InputError
from hf_attn.integration import hooks, reading
from hf_attn.integration.forward_context import CONTEXT, NAME, Arguments, ForwardContext
from hf_attn.integration.mask import ContextCarrier
from hf_attn.integration.state import state_of
from hf_attn.models.parts import text_backbones


@contextmanager
def observe(model: nn.Module) -> Iterator[list[ForwardContext]]:
    """Collect one `ForwardContext` for each forward pass of `model`, to see how it was understood.

    >>> from transformers import AutoModel, LlamaConfig
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    >>> model = AutoModel.from_config(config, attn_implementation="hf_attn")
    >>> with observe(model) as forwards:
    ...     _ = model(torch.tensor([[5, 6, 7, 8, 9]]), position_ids=torch.tensor([[0, 1, 2, 0, 1]]))
    >>> forwards[0].query_lengths
    (3, 2)
    """
    backbones = text_backbones(model)
    if not any(module.config._attn_implementation == NAME for module in backbones):
        raise InputError(
            'nothing to observe: patch the model, or load it with attn_implementation="hf_attn"'
        )
    hooks.attach(model)
    forwards: list[ForwardContext] = []

    def collect(backbone: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> None:
        if CONTEXT in kwargs and not torch.compiler.is_compiling():
            forwards.append(counted(kwargs[CONTEXT], state_of(backbone).by_name(args, kwargs)))

    with ExitStack() as handles:
        for module in backbones:
            handles.enter_context(module.register_forward_pre_hook(collect, with_kwargs=True))
        yield forwards


def counted(context: ForwardContext, arguments: Arguments) -> ForwardContext:
    """Count each sample's tokens. The entry does not, since decoding would wait for the device."""
    slices, cache = context._slices, reading.cache_of(arguments)
    if reading.is_paged(arguments):
        context.block_tables, keys = arguments.get("block_table"), arguments["cu_seq_lens_k"]
        by_kind = keys.values() if isinstance(keys, dict) else [keys]
        new = np.diff(to_host(arguments["cu_seq_lens_q"]))
        total = np.max([np.diff(to_host(sums)) for sums in by_kind], axis=0)
    elif slices is not None and not (context._has_past and slices.seq_info._square):
        info = slices.seq_info
        samples = len(info.lengths) - bool(info._filler)
        new, total = np.array(info.lengths[:samples]), np.array(info._path_lengths[:samples])
    elif context._shape is not None:
        rows, width = context._shape
        past = 0 if cache is None else int(cache.get_seq_length())
        carrier = arguments.get("attention_mask")
        mask = carrier.padding if isinstance(carrier, ContextCarrier) else None
        mask = reading.padding_mask(context, arguments) if mask is None else mask
        mask = mask if mask is not None and mask.ndim == 2 else None
        real = reading.sample_numbers(mask, rows, past + width) > 0
        new, total = real[:, past:].sum(axis=1), real.sum(axis=1)
    else:
        return context
    context._samples = tuple(x for x in zip(new.tolist(), total.tolist(), strict=False) if x[0])
    return context
