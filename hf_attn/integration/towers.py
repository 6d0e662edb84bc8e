"""Qwen's vision towers: one attention call a layer, for all their images, frames and windows.

Unless flash-attn is named, a tower cuts its tokens at `cu_seqlens` and attends to one piece at a
time. A hook tells each layer that there is one piece, and sends the real boundaries along with it.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices
from hf_attn.errors import UnsupportedError
from hf_attn.integration.layout import CONTEXT, NAME, Arguments, Call

# Each model's folder in transformers.
FOLDERS = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
    *("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
)
SOURCES = frozenset(f"transformers.models.{name}.modeling_{name}" for name in FOLDERS)


class TowerBoundaries:
    """The boundaries that a tower's layers have read in one call, by their tensor's `id`."""

    def __init__(self) -> None:
        self.read: dict[int, tuple[Slices, Tensor]] = {}  # with the tensor, to keep its id taken


class LayerBoundaries:
    """The pieces of one layer's call, on their way to the attention function."""

    def __init__(self, slices: Slices) -> None:
        self.slices, self.received = slices, False


def is_tower_attention(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__module__ in SOURCES and cls.__name__.endswith("VisionAttention")


def receive_slices(kwargs: Arguments) -> Slices | None:
    """The pieces of a tower's attention call. None if the call is for one piece."""
    if not isinstance(sent := kwargs.get(CONTEXT), LayerBoundaries):
        return None
    if not torch.compiler.is_compiling():
        sent.received = True
    return sent.slices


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
    return (args, {**kwargs, CONTEXT: TowerBoundaries()}) if _has_flag(tower) else None


@torch.compiler.disable
def _join_pieces(layer: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    if not _has_flag(layer) or (cuts := kwargs.get("cu_seqlens")) is None:
        return None
    tower = kwargs.get(CONTEXT)
    read = tower.read if isinstance(tower, TowerBoundaries) else {}
    if id(cuts) not in read:
        read[id(cuts)] = Slices(SeqInfo.from_cu_seqlens(cuts)), cuts
    slices = read[id(cuts)][0]
    tokens = slices.seq_info.segments.totals[0]
    one_piece = torch.tensor([0, tokens], dtype=cuts.dtype, device="cpu")
    return args, {**kwargs, "cu_seqlens": one_piece, CONTEXT: LayerBoundaries(slices)}


def _check_arrival(layer: nn.Module, args: object, kwargs: Arguments, output: object) -> None:
    sent = kwargs.get(CONTEXT)
    joined = isinstance(sent, LayerBoundaries) and not torch.compiler.is_compiling()
    if joined and not kwargs[CONTEXT].received:
        raise UnsupportedError(
            f"{type(layer).__name__} did not pass its keywords on to hf_attn, so its images would "
            'see each other. Load the model with attn_implementation={"text_config": "hf_attn", '
            '"vision_config": "sdpa"}.'
        )
