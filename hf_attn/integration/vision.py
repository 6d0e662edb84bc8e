"""Attention over images, in a vision tower and in the decoder, without a mask over the whole pack.

Unless flash-attn is named, Qwen's towers cut their tokens at `cu_seqlens` and attend to one piece
at a time. A hook tells each layer that there is one piece, and sends the real boundaries along.

In Gemma's decoder the tokens of an image see each other. Attention runs over the pack as if it were
text. Then each image's queries attend once more, to the keys from their sample's start to the
image's end, and those results replace the first ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.boundaries import Ints, to_host, upload, varying
from hf_attn.attention.dispatch import AttentionContext, run_attention
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices
from hf_attn.errors import UnsupportedError
from hf_attn.integration.layout import CONTEXT, NAME, Arguments, BatchLayout, Call
from hf_attn.integration.mask_function import ImageOverlay, LazyMask
from hf_attn.packing.repacking import Repacking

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


def image_attention(
    masks: list[LazyMask], layout: BatchLayout
) -> dict[int | None, Callable[..., Tensor]]:
    """What stands in for the masks of a pack's images, by window. Empty if they are to stay."""
    general = [mask for mask in masks if mask.rule(has_media=True) is None]
    overlays = [x for mask in general if mask.padding is None and (x := mask.image_overlay())]
    if len(overlays) < len(general) and layout.request.tree is not None:
        raise UnsupportedError("this model's mask cannot follow shared prefixes: switch them off")
    if (slices := layout.slices) is None or layout.has_past or len(overlays) < len(general):
        return {}
    return {
        overlay.window: ImageBlocks.of(overlay, slices.seq_info, layout.repacking).attend
        for overlay in overlays
        if len(overlay.numbers) == 1
    }


class ImageBlocks(NamedTuple):
    """A batch with one row for each image. Short rows repeat their last query and key.

    Attributes:
        queries, keys: [images, Q] and [images, K], as places in the pack.
        mask: [images, 1, Q, K].
        real, places: The flattened queries that are no repeats, and their places in the pack.
    """

    queries: Tensor
    keys: Tensor
    mask: Tensor
    real: Tensor
    places: Tensor

    @classmethod
    def of(
        cls, overlay: ImageOverlay, seq_info: SeqInfo, repacking: Repacking | None
    ) -> "ImageBlocks":
        numbers, window, whole_images = overlay
        numbers = numbers if repacking is None else repacking.gather(numbers)
        images = list(_images(to_host(numbers).ravel(), seq_info))
        if window is not None:
            images = [(size, path[-(size + window - 1) :]) for size, path in images]
        sizes, lengths = np.array([(size, len(path)) for size, path in images]).T
        steps = np.arange(sizes.max())
        query = np.minimum((lengths - sizes)[:, None] + steps, lengths[:, None] - 1)
        keys = np.stack(
            [np.pad(path, (0, lengths.max() - len(path)), "edge") for _, path in images]
        )
        first = np.zeros_like(query) if window is None else query - window + 1
        if whole_images:
            first = np.minimum(first, (lengths - sizes)[:, None])
        queries = np.take_along_axis(keys, query, axis=1)
        real = np.flatnonzero(steps < sizes[:, None])

        def uploaded(values: Ints) -> Tensor:
            return varying(upload(values, numbers.device))

        key = torch.arange(keys.shape[1], device=numbers.device)
        mask = (uploaded(first)[:, :, None] <= key) & (key < uploaded(lengths)[:, None, None])
        places = uploaded(queries.ravel()[real])
        return cls(uploaded(queries), uploaded(keys), mask[:, None], uploaded(real), places)

    def attend(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, config: AttentionConfig
    ) -> Tensor:
        """The causal result `out` [1, T, H, D], made right for the images. q is [1, H, T, D]."""
        queries, keys, mask, real, places = (x.to(q.device) for x in self)
        again = run_attention(
            *(x[0][:, rows].transpose(0, 1) for x, rows in ((q, queries), (k, keys), (v, keys))),
            config=replace(config, causal=False, sliding_window=None),
            context=AttentionContext(attention_mask=mask),
        )
        return out.index_copy(1, places, again.flatten(0, 1)[real][None])


def _images(numbers: Ints, seq_info: SeqInfo) -> Iterator[tuple[int, Ints]]:
    """Each image's token count, and the places of its sample's tokens through its last one."""
    ends = np.cumsum(seq_info.lengths)
    starts, parents = ends - seq_info.lengths, seq_info.segments.parents
    for start, stop in pairwise(np.union1d(np.flatnonzero(np.diff(numbers)) + 1, [0, *ends])):
        if numbers[start] < 0:
            continue
        runs, last = [], stop - 1
        while last >= 0:  # With shared prefixes, a segment continues another.
            segment = ends.searchsorted(last, side="right")
            runs.append(np.arange(starts[segment], last + 1))
            last = parents[segment] if seq_info.segments.is_tree else -1
        yield stop - start, np.concatenate(runs[::-1])
