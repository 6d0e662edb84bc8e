"""Qwen's vision towers: one attention call a layer, for all their images, frames and windows.

Unless flash-attn is named, a tower cuts its tokens at `cu_seqlens` and attends to one piece at a
time. A hook tells each layer that there is one piece, and sends the real boundaries along with it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_attn.attention.seq_info import SeqInfo
from hf_attn.integration.keywords import MEMO, PIECES

# Each model's folder in transformers.
FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
SOURCES = frozenset(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES)
Arguments = tuple[Any, dict[str, Any]]


@dataclass
class Pieces:
    """One layer's boundaries, on their way to the attention function."""

    seq_info: SeqInfo
    arrived: bool = False


def is_tower_attention(module: Any) -> bool:
    cls = type(module)
    return cls.__module__ in SOURCES and cls.__name__.endswith("VisionAttention")


def own_boundaries(kwargs: dict[str, Any]) -> SeqInfo | None:
    """None if the call is for one piece. Any `seq_info` that it carries is the text's."""
    if (pieces := kwargs.get(PIECES)) is None:
        return None
    pieces.arrived = True
    seq_info: SeqInfo = pieces.seq_info
    return seq_info


def hook_if_tower(parent: Any, name: str, child: nn.Module | None) -> None:
    """Add the hooks to a tower that takes the flag, as it is built."""
    if name != "blocks" or child is None or type(parent).__module__ not in SOURCES:
        return
    if not _has_flag(parent):
        return
    parent.register_forward_pre_hook(_start_memo, with_kwargs=True)
    for layer in filter(is_tower_attention, child.modules()):
        layer.register_forward_pre_hook(_join_pieces, with_kwargs=True)
        layer.register_forward_hook(_check_arrival, with_kwargs=True)


def _has_flag(module: Any) -> bool:
    return bool(module.config._attn_implementation == "hf_attn")


def _start_memo(tower: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
    return (args, {**kwargs, MEMO: {}}) if _has_flag(tower) else None


@torch.compiler.disable
def _join_pieces(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
    if not _has_flag(layer) or (cuts := kwargs.get("cu_seqlens")) is None:
        return None
    memo = kwargs.get(MEMO, {})
    if id(cuts) not in memo:  # The entry holds the tensor, so that its id stays its own.
        memo[id(cuts)] = SeqInfo.from_cu_seqlens(cuts), cuts
    seq_info = memo[id(cuts)][0]
    one_piece = torch.tensor([0, seq_info._totals[0]], dtype=cuts.dtype, device="cpu")
    return args, {**kwargs, "cu_seqlens": one_piece, PIECES: Pieces(seq_info)}


def _check_arrival(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if PIECES in kwargs and not kwargs[PIECES].arrived:
        raise ValueError(
            f"{type(layer).__name__} did not pass its keywords on to hf_attn, so its images would "
            'see each other. Load the model with attn_implementation={"text_config": "hf_attn", '
            '"vision_config": "sdpa"}.'
        )
