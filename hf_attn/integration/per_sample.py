"""What transformers works out for a whole row or batch, made what each sample would get alone.

That is: default positions, the frequencies of dynamic RoPE and LongRoPE, Llama 4's scale on the
queries, and the scale of NEFTune's noise.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints, upload
from hf_attn.errors import UnsupportedError
from hf_attn.integration import reading
from hf_attn.integration.layout import Arguments, BatchLayout
from hf_attn.integration.mask_function import LazyMask
from hf_attn.models.capabilities import Capabilities, neftune_embedding
from hf_attn.models.families import family_of

LONGEST_INPUT = "max_seq_len_cached"  # on a rotary embedding, after a layer type's name if any
NoiseHook = Callable[[nn.Module, object, Tensor], Tensor]


def fill_in_positions(can: Capabilities, layout: BatchLayout, arguments: Arguments) -> None:
    """Set `position_ids`, where those that the model would use are not the samples' own."""
    source = family_of(can.model_type).positions
    if source == "own" and arguments.get("seq_info") is not None and not layout.is_packed:
        arguments["position_ids"] = None  # The collator's count from 0, and this model's do not.
    absolute_rope = can.rope is not None and not can.relative_positions
    if not (absolute_rope or source == "mask") or arguments.get("position_ids") is not None:
        return
    mask, cache = reading.padding_mask(arguments), reading.cache_of(arguments)
    if mask is not None and mask.ndim == 2 and layout.shape is not None and not layout.is_packed:
        columns = torch.arange(layout.shape[1], device=mask.device)
        columns = columns if cache is None else columns + cache.get_seq_length()
        arguments["position_ids"] = _places_in_sample(mask)[:, columns]


def prepare_rope(
    backbone: nn.Module, can: Capabilities, layout: BatchLayout, arguments: Arguments
) -> None:
    """Give each sample the frequencies of dynamic RoPE or LongRoPE that it gets alone, or refuse.

    transformers chooses them by the highest position in the batch, padding included.
    """
    if torch.compiler.is_compiling() and can.rope == "longrope":
        # Reading the positions would break the graph, so compiled code goes by the lengths.
        slices = (
            layout.slices if layout.request.tree is None else layout.request.tree.repacking.slices
        )
        if slices is None or slices.seq_info.segments.longest[1] <= can.rope_limit:
            return
    _prepare_rope_on_host(backbone, can, layout, arguments)


@torch.compiler.disable(reason="RoPE's frequencies depend on the positions' values.")
def _prepare_rope_on_host(
    backbone: nn.Module, can: Capabilities, layout: BatchLayout, arguments: Arguments
) -> None:
    if can.rope == "dynamic":
        _forget_longest_input(backbone)
    assert layout.shape is not None
    given, alone = arguments.get("position_ids"), layout.shape[0] == 1 and layout.slices is None
    if given is None or (alone and layout.request.tree is None):
        return
    spans = _spans(layout, given)
    if not len(spans):
        return
    shortest, longest = int(spans.min()), int(spans.max())
    alike = shortest > can.rope_limit if can.rope == "longrope" else shortest == longest
    if longest > can.rope_limit and not alike:
        raise UnsupportedError(
            f"with {can.rope} RoPE, a sample longer than {can.rope_limit} tokens changes the "
            f"rotary frequencies of its whole batch, and this one has samples of {shortest} and "
            f"{longest} tokens. Give each long sample a batch of its own, as PackedTrainer does."
        )
    arguments["position_ids"] = given.clamp(max=longest - 1)  # which changes only padding


def _spans(layout: BatchLayout, position_ids: Tensor) -> Ints:
    """Each sample's highest position, plus 1."""
    assert layout.shape is not None
    if (tree := layout.request.tree) is not None:
        positions, lengths = tree.positions, tree.sample_lengths
    else:
        highest = boundaries.read_positions(position_ids).max(axis=0)
        positions = np.broadcast_to(highest, layout.shape).ravel()
        lengths = np.full(layout.shape[0], layout.shape[1])
        if layout.slices is not None:
            info = layout.slices.seq_info
            lengths = np.array(info.lengths[:-1] if info.segments.filler else info.lengths, int)
            positions = positions[layout.slices.places()[0]][: lengths.sum()]
    starts = (lengths.cumsum() - lengths)[lengths > 0]
    spans: Ints = np.maximum.reduceat(positions, starts) + 1
    return spans


def _forget_longest_input(backbone: nn.Module) -> None:
    """Dynamic RoPE keeps the frequencies of the longest input so far for shorter ones."""
    for module in backbone.modules():
        for name in [name for name in vars(module) if name.endswith(LONGEST_INPUT)]:
            kind = name.removesuffix(LONGEST_INPUT)
            if getattr(module, name) > getattr(module, "original_max_seq_len", np.inf):
                setattr(module, f"{kind}inv_freq", getattr(module, f"{kind}original_inv_freq"))
                setattr(module, name, module.original_max_seq_len)


def rescale_queries(layer: nn.Module, query: Tensor, mask: LazyMask) -> Tensor:
    """Llama 4 has scaled query [B, H, T, D] by its column, and must by its place in the sample."""
    by_column = getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope
    if not by_column or mask.padding is None:
        return query
    floor, strength = vars(layer)["floor_scale"], vars(layer)["attn_scale"]

    def scale(places: Tensor) -> Tensor:
        scales: Tensor = torch.log1p(torch.floor((places.float() + 1) / floor)) * strength + 1
        return scales

    columns = torch.arange(query.shape[2], device=mask.padding.device) + mask.arguments["q_offset"]
    correction = scale(_places_in_sample(mask.padding)[:, columns]) / scale(columns)
    return (query * correction[:, None, :, None].to(query.device)).to(query.dtype)


def _places_in_sample(mask: Tensor) -> Tensor:
    """For each column of a padding mask, the number of real tokens before it."""
    return ((mask != 0).cumsum(dim=1) - 1).clamp(min=0)


class ScaledNoise:
    """Stands in for the trainer's hook, under its handle, and scales the next call's noise."""

    def __init__(self, hook: NoiseHook) -> None:
        self.hook = hook
        self.scale: Tensor | None = None  # [B, T, 1]

    def __call__(self, embedding: nn.Module, args: object, output: Tensor) -> Tensor:
        scale, self.scale = self.scale, None
        if scale is None or scale.shape[:2] != output.shape[:2]:
            return self.hook(embedding, args, output)
        noise = self.hook(embedding, args, torch.zeros_like(output))
        return output + noise * scale.to(noise)


def scale_noise(backbone: nn.Module, layout: BatchLayout) -> None:
    """Scale NEFTune's noise by each sample's length. Call it before the tokens are embedded."""
    if backbone.training and (embedding := neftune_embedding(backbone)) is not None:
        _set_scale(embedding, layout)


@torch.compiler.disable
def _set_scale(embedding: nn.Module, layout: BatchLayout) -> None:
    scale = None
    if (slices := layout.slices) is not None and layout.shape is not None:
        lengths, width = np.array(slices.seq_info.lengths), layout.shape[1]
        of_sample = np.full((*layout.shape, 1), width, np.float32)
        of_sample.flat[slices.places()[0]] = lengths.repeat(lengths)
        scale = upload(np.sqrt(width / of_sample), slices.seq_info.cu_seqlens_q.device)
    hooks = embedding._forward_hooks
    for key, hook in hooks.items():
        if getattr(hook, "__name__", None) == "neftune_post_forward_hook":
            hook = hooks[key] = ScaledNoise(hook)
        if isinstance(hook, ScaledNoise):
            hook.scale = scale
