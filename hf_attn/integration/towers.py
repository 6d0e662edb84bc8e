"""Qwen's vision towers: one attention call a layer, for all their images, frames and windows.

Unless flash-attn is named, a tower cuts its tokens at `cu_seqlens` and attends to one piece at a
time. A hook tells each layer that there is one piece, and sends the real boundaries along with it.
"""

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices
from hf_attn.errors import UnsupportedError
from hf_attn.integration.forward_context import CONTEXT, NAME, Arguments, ForwardContext
from hf_attn.integration.state import Call

# Each model's folder in transformers.
FOLDERS = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
    *("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
)
SOURCES = frozenset(f"transformers.models.{name}.modeling_{name}" for name in FOLDERS)


def is_tower_attention(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__module__ in SOURCES and cls.__name__.endswith("VisionAttention")


def own_slices(context: ForwardContext | None) -> Slices | None:
    """None if the call is for one piece: a context that the text's entry has read is not ours."""
    return None if context is None or context._shape is not None else context._slices


def hook_if_tower(parent: PreTrainedModel, name: str, child: nn.Module) -> None:
    """Add the hooks to a tower that takes the flag, as it is built."""
    if name != "blocks" or type(parent).__module__ not in SOURCES or not _has_flag(parent):
        return
    parent.register_forward_pre_hook(_enter, with_kwargs=True)
    for layer in filter(is_tower_attention, child.modules()):
        layer.register_forward_pre_hook(_join_pieces, with_kwargs=True)
        layer.register_forward_hook(_check_arrival, with_kwargs=True)


def _has_flag(module: nn.Module) -> bool:
    return getattr(module.config, "_attn_implementation", None) == NAME


def _enter(tower: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    return (args, {**kwargs, CONTEXT: ForwardContext()}) if _has_flag(tower) else None


@torch.compiler.disable
def _join_pieces(layer: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    if not _has_flag(layer) or (cuts := kwargs.get("cu_seqlens")) is None:
        return None
    memo, context = kwargs.get(CONTEXT, ForwardContext()).memo, ForwardContext()
    if id(cuts) not in memo:  # The entry holds the tensor, so that its id stays its own.
        memo[id(cuts)] = Slices(SeqInfo.from_cu_seqlens(cuts)), cuts
    context._slices = slices = memo[id(cuts)][0]
    one_piece = torch.tensor([0, slices.seq_info._totals[0]], dtype=cuts.dtype, device="cpu")
    return args, {**kwargs, "cu_seqlens": one_piece, CONTEXT: context}


def _check_arrival(layer: nn.Module, args: object, kwargs: Arguments, output: object) -> None:
    joined = own_slices(kwargs.get(CONTEXT)) is not None and not torch.compiler.is_compiling()
    if joined and not kwargs[CONTEXT]._reached_attention:
        raise UnsupportedError(
            f"{type(layer).__name__} did not pass its keywords on to hf_attn, so its images would "
            'see each other. Load the model with attn_implementation={"text_config": "hf_attn", '
            '"vision_config": "sdpa"}.'
        )
