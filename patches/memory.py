"""How much device memory each token of a forward takes in a patched model, backward included.

These are estimates from the model's shape. They leave out the loss, whose chunks do not grow with
the forward.
"""

from enum import Enum, auto
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_attn.models.parts import model_parts
from hf_attn.patches.lean_layers import is_mlp, is_norm

ADAMW_BYTES = 12  # for each trained parameter: its gradient and two moments
USABLE_SHARE = 0.8  # of the spare memory. The rest is for the loss and for fragmentation.


class Saving(Enum):
    """How a forward saves memory."""

    NONE = auto()
    CHECKPOINT = auto()  # Only each layer's input is kept.
    OFFLOAD = auto()  # Those inputs are on the host, and norms and MLPs run in tiles.


def bytes_per_token(model: nn.Module, saving: Saving, dtype: torch.dtype) -> int:
    """The peak, where `dtype` is what the model's products compute in."""
    decoder = model_parts(model)[1]
    config, size = decoder.config, dtype.itemsize
    embeddings: Any = decoder.get_input_embeddings()
    state = config.hidden_size * max(embeddings.weight.dtype.itemsize, size)  # one hidden state
    queries, keys = (size * width for width in _attention_widths(config))
    layers, parts = config.num_hidden_layers, list(decoder.modules())
    lean = any(map(is_mlp, parts)) and not _experts_per_token(config)

    # What one layer keeps for backward.
    attention = 2 * queries + 2 * keys + (_norm_bytes(parts, state, queries, keys) // layers)
    inner = size * _inner_width(config)
    feed_forward = 2 * inner if lean else 4 * inner + 3 * state * (_experts_per_token(config) or 1)
    adapters = _adapter_bytes(parts, dtype) // layers
    layer = attention + feed_forward + adapters

    # What backward holds beside it: the embeddings, the last state, and the gradients under way.
    # Attention's kernels sum the queries' gradient in fp32, and the keys' for each query head.
    in_attention, in_mlp = 6 * queries + 2 * keys, (3 if lean else 4) * inner
    passing = 4 * state + max(in_attention, in_mlp)
    if saving is Saving.NONE:
        return int(layers * layer + passing)
    if saving is Saving.CHECKPOINT:
        return int(layers * state + layer + passing)
    return int(attention + adapters + 4 * state + in_attention if lean else state + layer + passing)


def tokens_without_offloading(decoder: nn.Module, dtype: torch.dtype) -> int:
    """The largest forward that fits the decoder's GPUs with checkpointing alone."""
    weights = [x.to_local() if hasattr(x, "to_local") else x for x in decoder.parameters()]
    trained = [x.requires_grad for x in decoder.parameters()]
    devices = {x.device for x in weights if x.is_cuda}
    needed = sum(
        x.nbytes + x.numel() * ADAMW_BYTES * learns
        for x, learns in zip(weights, trained, strict=True)
        if x.is_cuda
    )
    taken = max(needed, sum(map(torch.cuda.memory_allocated, devices)))
    spare = sum(torch.cuda.get_device_properties(x).total_memory for x in devices) - taken
    return int(USABLE_SHARE * spare / bytes_per_token(decoder, Saving.CHECKPOINT, dtype))


def is_checkpointed(model: nn.Module) -> bool:
    """Whether its layers are checkpointed, by transformers or by torch's wrapper."""
    return any(
        vars(module).get("gradient_checkpointing") or "checkpoint_fn" in vars(module)
        for module in model.modules()
    )


def _attention_widths(config: PreTrainedConfig) -> tuple[int, int]:
    """Of the queries, and of the keys."""
    heads = getattr(config, "num_attention_heads", 1)
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * head, (getattr(config, "num_key_value_heads", None) or heads) * head


def _experts_per_token(config: PreTrainedConfig) -> int:
    return getattr(config, "num_experts_per_tok", None) or 0


def _inner_width(config: PreTrainedConfig) -> int:
    """Of all the MLPs that one token passes in a layer."""
    experts = _experts_per_token(config)
    width = getattr(config, "moe_intermediate_size", None) if experts else None
    width = width or getattr(config, "intermediate_size", None)
    width = width if isinstance(width, int) else 4 * config.hidden_size
    shared = getattr(config, "shared_expert_intermediate_size", None) or 0
    return width * (experts + (getattr(config, "n_shared_experts", None) or 0) or 1) + shared


def _norm_bytes(parts: list[nn.Module], state: int, queries: int, keys: int) -> int:
    """A rewritten norm keeps its input. Any other also has its output kept."""
    total = 0
    for name, module in (child for part in parts for child in part.named_children()):
        if "Norm" in type(module).__name__:
            width = {"q_norm": queries, "k_norm": keys}.get(name, state)
            total += width if is_norm(module) else 3 * width
    return total


def _adapter_bytes(parts: list[Any], dtype: torch.dtype) -> int:
    """LoRA keeps its low-rank product and dropout's mask. Variants keep inputs and outputs."""
    total = 0
    for layer in parts:
        for name, dropout in getattr(layer, "_modules", {}).get("lora_dropout", {}).items():
            total += layer.r[name] * dtype.itemsize
            total += layer.in_features * isinstance(dropout, nn.Dropout)
            total += 8 * (layer.in_features + layer.out_features) * (name in layer.lora_variant)
    return total
