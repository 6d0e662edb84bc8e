"""Which of a decoder's modules get a leaner forward. Results never depend on any of them.

Under `torch.compile` all but the projections step aside, since Inductor fuses the stock code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_attn.layers.offload import HostOffload
from hf_attn.layers.products import compute_dtype
from hf_attn.layers.recompute import TILE_TOKENS
from hf_attn.patches import attention, long_samples, mechanism, memory, mlp, norms, projections


def rewrite(decoder: nn.Module) -> None:
    mechanism.replace(decoder, "forward", _decoder_forward)
    _rewrite_below(decoder)


def _decoder_forward(
    decoder: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not decoder.training or torch.compiler.is_compiling():
        return original(*args, **kwargs)
    # Since `patch`, peft may have added layers and Liger may have overwritten forwards. Hub kernels
    # do that at each switch between training and evaluation. Ours go back on top of theirs.
    _rewrite_below(decoder)
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next((x for x in given if x is not None), None)
    if tokens is None or not _needs_offloading(decoder, tokens):
        return original(*args, **kwargs)
    with HostOffload(torch.Size([*tokens.shape[:2], decoder.config.hidden_size])):
        return original(*args, **kwargs)


def _needs_offloading(decoder: Any, tokens: Tensor) -> bool:
    """The first large forward on a GPU sets the limit, as only then are the weights in place."""
    unset = long_samples.LIMIT not in vars(decoder)
    if unset and tokens.shape[:2].numel() > TILE_TOKENS and memory.is_checkpointed(decoder):
        weight = decoder.get_input_embeddings().weight
        if weight.is_cuda:
            fitting = memory.tokens_without_offloading(decoder, compute_dtype(weight))
            long_samples.offload_above(decoder, max(fitting, TILE_TOKENS))
    return long_samples.is_long(decoder, tokens)


def _rewrite_below(parent: nn.Module) -> None:
    for module in parent.children():
        if projections.is_projection(module):
            mechanism.replace(module, "forward", projections.forward)
        elif norms.is_norm(module):
            mechanism.replace(module, "forward", norms.forward)
        else:
            if mlp.is_mlp(module):
                mechanism.replace(module, "forward", mlp.forward)
            elif attention.is_attention(module):
                mechanism.replace(module, "forward", attention.forward)
            _rewrite_below(module)
