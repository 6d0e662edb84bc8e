"""The patch's part of the entry: one row without padding or repeats in, the caller's shape out."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices
from hf_attn.errors import UnsupportedError
from hf_attn.integration import guards, reading
from hf_attn.integration.layout import Arguments, BatchLayout, request_in
from hf_attn.integration.mask_function import lazy_masks_in
from hf_attn.models.capabilities import (
    NEFTUNE,
    Capabilities,
    has_local_attention,
    neftune_embedding,
)
from hf_attn.packing.prefix_tree import NEEDS_PATCH, PrefixTree
from hf_attn.packing.repacking import Repacking

PER_TOKEN = (
    *("input_ids", "inputs_embeds", "token_type_ids"),
    *("per_layer_inputs", "visual_pos_masks", "ple_input_ids"),  # of Gemma 4, Qwen3-VL and Qwen4
)
# The keywords that say where samples lie. A repacked row has its layout in their place.
BOUNDARIES = (*reading.EXPLICIT_BOUNDARIES, "cu_seq_lens_k", "max_length_q", "max_length_k")


@dataclass(frozen=True, kw_only=True)
class PatchOptions:
    """The arguments of `hf_attn.patch`."""

    unpad: bool
    fused_loss: bool
    share_prefixes: bool


def needs_host(options: PatchOptions | None, arguments: Arguments) -> bool:
    """Whether `repack` may need a tensor's values, which no compiled graph can give."""
    has_tree = request_in(arguments).tree is not None
    if options is None or has_tree or reading.cache_of(arguments) is not None:
        return False
    return options.share_prefixes or reading.padding_mask(arguments) is not None


def repack(
    backbone: PreTrainedModel,
    can: Capabilities,
    options: PatchOptions | None,
    layout: BatchLayout,
    arguments: Arguments,
    tokens: Tensor,
) -> tuple[Arguments, BatchLayout]:
    """The arguments and layout of one packed row, or the same ones if that would save nothing."""
    config, tree, device = backbone.config, layout.request.tree, tokens.device
    if options is None or can.family is None or reading.cache_of(arguments) is not None:
        if tree is not None:
            raise UnsupportedError(NEEDS_PATCH)
        return arguments, layout
    wants_cache = arguments.get("use_cache")
    if wants_cache is None:
        wants_cache = not backbone.training and getattr(config, "use_cache", False)
    repacking: Repacking | None
    if tree is not None:  # A pack's cache cannot be continued.
        repacking, wants_cache = _of_tree(backbone, can, tree, device), False
    else:
        repacking = _of_batch(backbone, can, options, layout, arguments, device, wants_cache)
    if repacking is None:
        return {**arguments, "use_cache": wants_cache}, layout

    packed = {name: value for name, value in arguments.items() if name not in BOUNDARIES}
    for name in PER_TOKEN:
        if arguments.get(name) is not None:
            packed[name] = repacking.gather(arguments[name])
    assert layout.shape is not None
    positions = _positions(repacking, arguments.get("position_ids"), layout.shape, device)
    keep_cache = wants_cache and not can.family.recurrent
    packed |= {"attention_mask": None, "position_ids": positions, "use_cache": keep_cache}
    if keep_cache:  # one that forgets nothing, since a sliding one would keep only the row's end
        packed.pop("past_key_values", None)
        packed[_cache_keyword(type(backbone))] = DynamicCache()
    as_dict = (
        config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    )
    return packed | {"return_dict": True}, layout.replace(
        shape=(1, positions.shape[-1]),
        slices=repacking.slices,
        repacking=repacking,
        returns_tuple=not as_dict,
    )


def restore(config: PreTrainedConfig, layout: BatchLayout, output: Any) -> object:
    """The packed row's outputs in the caller's shape."""
    repacking, score = layout.repacking, layout.request.score
    assert repacking is not None
    if score is not None and layout.shares_prefixes:
        # Only the loss reads these, so a shared token need not be copied for each of its samples.
        score(output.last_hidden_state, repacking.token_of_each_position())
    else:
        output.last_hidden_state = repacking.scatter(output.last_hidden_state)
        if score is not None:
            score(output.last_hidden_state, None)
    if output.get("hidden_states") is not None:
        output.hidden_states = tuple(
            None if x is None else _scattered(repacking, x) for x in output.hidden_states
        )
    if output.get("router_logits") is not None:
        output.router_logits = tuple(
            repacking.scatter(x.reshape(1, -1, x.shape[-1])).flatten(0, 1)
            for x in output.router_logits
        )
    for name in [name for name, value in output.items() if isinstance(value, Cache)]:
        setattr(output, name, _padded_cache(config, repacking, output[name]))
    return output.to_tuple() if layout.returns_tuple else output


def _scattered(repacking: Repacking, states: Tensor) -> Tensor:
    """A layer's hidden states. Gemma 3n has several streams of them, [streams, 1, T, width]."""
    if len(states) == 1:
        return repacking.scatter(states)
    return torch.stack([repacking.scatter(stream) for stream in states])


@torch.compiler.assume_constant_result
def _cache_keyword(cls: type[PreTrainedModel]) -> str:
    parameters = inspect.signature(cls.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def _of_tree(
    backbone: PreTrainedModel, can: Capabilities, tree: PrefixTree, device: torch.device
) -> Repacking:
    if _may_share(backbone, can):
        return tree.repacking if torch.compiler.is_compiling() else tree.to(device).repacking
    unshared: Repacking = _unshared(tree, device)
    return unshared


@torch.compiler.disable(reason="A prefix tree is undone on the host.")
def _unshared(tree: PrefixTree, device: torch.device) -> Repacking:
    slices = _slices(tree.sample_lengths, device)
    return Repacking(slices, source=tree.path, positions=tree.axes)


def _of_batch(
    backbone: PreTrainedModel,
    can: Capabilities,
    options: PatchOptions,
    layout: BatchLayout,
    arguments: Arguments,
    device: torch.device,
    wants_cache: bool,
) -> Repacking | None:
    assert can.family is not None and layout.shape is not None
    (rows, width), slices = layout.shape, layout.slices
    needed = can.family.recurrent and layout.is_packed
    padded = slices is not None and slices.q_index is not None
    if needed and slices is not None and rows == 1 and not padded and not options.share_prefixes:
        return Repacking(slices)
    shares = options.share_prefixes and layout.request.remote is None
    if not (needed or shares or (options.unpad and padded)):
        return None
    if not needed and not _is_exact(backbone.config, can, layout, arguments, wants_cache):
        return None
    lengths = np.full(rows, width) if slices is None else np.array(slices.seq_info.lengths)
    real = np.arange(rows * width) if slices is None else slices.places()[0]
    if shares and _may_share(backbone, can):
        tree = _prefix_tree(can, layout, arguments, real, lengths[lengths > 0], wants_cache)
        if tree is not None and len(tree.source) < len(real):
            return Repacking(
                tree.slices(device),
                source=real[tree.source],
                positions=tree.positions[tree.source],
                path=tree.path,
                real=real,
                shape=(rows, width),
            )
    if not (needed or (options.unpad and padded)):
        return None
    return Repacking(_slices(lengths, device), source=real, real=real, shape=(rows, width))


def _is_exact(
    config: PreTrainedConfig,
    can: Capabilities,
    layout: BatchLayout,
    arguments: Arguments,
    wants_cache: bool,
) -> bool:
    """Whether one packed row gives what the batch gives as it is."""
    assert can.family is not None and layout.shape is not None
    slices, mask = layout.slices, reading.padding_mask(arguments)
    count = np.prod(layout.shape) if slices is None else slices.seq_info.segments.totals[0]
    if can.why_not_unpad or layout.request.outer.keep_rows or layout.has_past:
        return False
    if not 0 < count <= can.max_row_tokens or arguments.get("return_shared_kv_states"):
        return False
    own_cache = can.family.recurrent or can.family.top_k or can.family.loops
    if wants_cache and (own_cache or layout.is_packed):
        return False
    masks = lazy_masks_in(arguments.get("attention_mask"))
    overlaid = any(x.rule(has_media=layout.request.outer.has_media) is None for x in masks)
    if overlaid or (mask is not None and mask.ndim != 2):
        return False
    # Windows and recurrent state count the padding between tokens, and a pack would not.
    has_gaps = slices is not None and slices.has_gaps
    return not (has_gaps and (has_local_attention(config) or can.family.recurrent))


def _may_share(backbone: PreTrainedModel, can: Capabilities) -> bool:
    reason = can.why_not_share
    if backbone.training and neftune_embedding(backbone) is not None:
        reason = NEFTUNE
    if reason:
        guards.warn(f"hf_attn: prefixes are not shared, as {reason}.")
    return not reason


def _prefix_tree(
    can: Capabilities,
    layout: BatchLayout,
    arguments: Arguments,
    real: Ints,
    lengths: Ints,
    wants_cache: bool,
) -> PrefixTree | None:
    """The tree of the batch's real tokens. None if their ids do not tell them apart."""
    assert layout.shape is not None
    ids, given = arguments.get("input_ids"), arguments.get("position_ids")
    ids = layout.request.outer.ids if ids is None else ids
    if ids is None or arguments.get("token_type_ids") is not None:
        return None
    if given is None:
        positions = real % layout.shape[1]
    else:
        axes = boundaries.read_positions(given)
        if (axes != axes[0]).any():
            return None
        positions = np.broadcast_to(axes[0], layout.shape).ravel()[real]
    if can.relative_positions and not wants_cache:
        # Padding on the left must not hide that two rows begin alike.
        positions = positions - np.repeat(positions[lengths.cumsum() - lengths], lengths)
    return PrefixTree(boundaries.read_integers(ids, "input_ids").ravel()[real], positions, lengths)


def _slices(lengths: Ints, device: torch.device) -> Slices:
    return Slices(SeqInfo.from_lengths(lengths[lengths > 0]), device=device)


def _positions(
    repacking: Repacking, given: Tensor | None, shape: tuple[int, int], device: torch.device
) -> Tensor:
    """Each real token keeps the position that it had in the caller's batch."""
    if repacking.positions is not None:
        return repacking.positions.to(device)
    if given is None:
        given = torch.arange(shape[1], device=device)
    if given.ndim == 3:
        return torch.stack([repacking.gather(axis.expand(shape)) for axis in given])
    return repacking.gather(given.expand(shape))


def _padded_cache(config: PreTrainedConfig, repacking: Repacking, packed: Any) -> DynamicCache:
    cache = DynamicCache(config=config)
    for number, layer in enumerate(packed.layers):
        keys, values = (
            repacking.scatter(x.transpose(1, 2)).transpose(1, 2) for x in (layer.keys, layer.values)
        )
        cache.update(keys, values, number)
    return cache
