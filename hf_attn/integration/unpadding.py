"""The patch's part of the entry: one row without padding or repeats in, the caller's shape out."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.integration import guards, reading
from hf_attn.integration.forward_context import Arguments, ForwardContext
from hf_attn.integration.mask import requests_in
from hf_attn.integration.state import PatchOptions, state_of
from hf_attn.models.capabilities import Capabilities, neftune_embedding
from hf_attn.packing.prefix_tree import NEEDS_PATCH, PrefixTree
from hf_attn.packing.repacking import Repacking

PER_TOKEN = (
    *("input_ids", "inputs_embeds", "token_type_ids"),
    *("per_layer_inputs", "visual_pos_masks", "ple_input_ids"),  # of Gemma 4, Qwen3-VL and Qwen4
)
# The context says what these said.
REPLACED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "seq_info")


def take_tree(context: ForwardContext, arguments: Arguments) -> None:
    """Move the collator's prefix tree, which stands in for `position_ids`, to the context."""
    if isinstance(tree := arguments.get("position_ids"), PrefixTree):
        tokens, positions = reading.tokens_of(arguments), tree.repacking.positions
        assert tokens is not None and positions is not None
        if tokens.shape[:2] != positions.shape or arguments.get("attention_mask") is not None:
            raise InputError(
                f"this batch is a tree of {positions.shape[1]} tokens: pass its input_ids as the "
                f"collator made them, and no attention_mask. Got shape {tuple(tokens.shape)}."
            )
        context._tree, arguments["position_ids"] = tree, positions.to(tokens.device)


def reads_tensors(
    options: PatchOptions | None, context: ForwardContext, arguments: Arguments
) -> bool:
    """Whether `repack` may need a tensor's values, which no compiled graph can give."""
    if options is None or context._tree is not None or reading.cache_of(arguments) is not None:
        return False
    return options.share_prefixes or reading.padding_mask(context, arguments) is not None


def repack(
    backbone: PreTrainedModel,
    can: Capabilities,
    options: PatchOptions | None,
    context: ForwardContext,
    arguments: Arguments,
    device: torch.device,
) -> Arguments:
    """The arguments for one packed row, or the same ones if that would save nothing."""
    cached = reading.cache_of(arguments) is not None
    if context._tree is not None and (options is None or can.family is None or cached):
        raise UnsupportedError(NEEDS_PATCH)
    if options is None or can.family is None or cached:
        return arguments
    wants_cache = arguments.get("use_cache")
    if wants_cache is None:
        wants_cache = not backbone.training and getattr(backbone.config, "use_cache", False)
    repacking: Repacking | None
    if context._tree is not None:  # A pack's cache cannot be continued.
        repacking, wants_cache = _of_tree(backbone, can, context._tree, device), False
    else:
        repacking = _of_batch(backbone, can, options, context, arguments, device, wants_cache)
    if repacking is None:
        return {**arguments, "use_cache": wants_cache}

    packed = {name: value for name, value in arguments.items() if name not in REPLACED}
    for name in PER_TOKEN:
        if arguments.get(name) is not None:
            packed[name] = repacking.gather(arguments[name])
    assert context._shape is not None
    positions = _positions(repacking, arguments.get("position_ids"), context._shape, device)
    keep_cache = wants_cache and not can.family.recurrent
    packed |= {"attention_mask": None, "position_ids": positions, "use_cache": keep_cache}
    name = "cache" if "cache" in state_of(backbone).parameters else "past_key_values"
    if keep_cache:  # one that forgets nothing, since a sliding one would keep only the row's end
        packed.pop("past_key_values", None)
        packed[name] = DynamicCache()
    context._repacking, context._slices = repacking, repacking.slices
    context._shape = 1, positions.shape[-1]
    context._restore = {"return_dict": arguments.get("return_dict"), "cache": name}
    return packed | {"return_dict": True}


def restore(config: PreTrainedConfig, context: ForwardContext, output: Any) -> object:
    """The packed row's outputs in the caller's shape."""
    repacking, asked = context._repacking, context._restore
    assert repacking is not None and asked is not None
    if context._score is not None and repacking.path is not None:
        # Only the loss reads these, so a shared token need not be copied for each of its samples.
        context._score(output.last_hidden_state, repacking.token_of_each_position())
    else:
        output.last_hidden_state = repacking.scatter(output.last_hidden_state)
        if context._score is not None:
            context._score(output.last_hidden_state, None)
    if output.get("hidden_states") is not None:
        output.hidden_states = tuple(
            None if x is None else repacking.scatter(x) for x in output.hidden_states
        )
    if output.get("router_logits") is not None:
        output.router_logits = tuple(
            repacking.scatter(x.reshape(1, -1, x.shape[-1])).flatten(0, 1)
            for x in output.router_logits
        )
    if (cache := output.get(asked["cache"])) is not None:
        setattr(output, asked["cache"], _padded_cache(config, repacking, cache))
    as_dict = config.return_dict if asked["return_dict"] is None else asked["return_dict"]
    return output if as_dict else output.to_tuple()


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
    return Repacking(slices, source=tree.path, positions=tree.positions)


def _of_batch(
    backbone: PreTrainedModel,
    can: Capabilities,
    options: PatchOptions,
    context: ForwardContext,
    arguments: Arguments,
    device: torch.device,
    wants_cache: bool,
) -> Repacking | None:
    assert can.family is not None and context._shape is not None
    (rows, width), slices = context._shape, context._slices
    needed = can.family.recurrent and context._is_packed
    padded = slices is not None and slices.q_index is not None
    if needed and slices is not None and rows == 1 and not padded and not options.share_prefixes:
        return Repacking(slices)
    shares = options.share_prefixes and context._remote is None
    if not (needed or shares or (options.unpad and padded)):
        return None
    if not needed and not _is_exact(backbone.config, can, context, arguments, wants_cache):
        return None
    lengths = np.full(rows, width) if slices is None else np.array(slices.seq_info.lengths)
    real = np.arange(rows * width) if slices is None else slices.places()[0]
    if shares and _may_share(backbone, can):
        tree = _tree(can, context, arguments, real, lengths[lengths > 0], wants_cache)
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
    context: ForwardContext,
    arguments: Arguments,
    wants_cache: bool,
) -> bool:
    """Whether one packed row gives what the batch gives as it is."""
    assert can.family is not None and context._shape is not None
    slices, mask = context._slices, reading.padding_mask(context, arguments)
    count = np.prod(context._shape) if slices is None else slices.seq_info._totals[0]
    if can.why_not_unpad or context._keep_rows or context._has_past:
        return False
    if not 0 < count <= can.max_row_tokens or arguments.get("return_shared_kv_states"):
        return False
    if wants_cache and (can.family.recurrent or can.family.top_k or context._is_packed):
        return False
    requests = requests_in(arguments.get("attention_mask"))
    overlaid = any(x.rule(has_media=context._has_media) is None for x in requests)
    if overlaid or (mask is not None and mask.ndim != 2):
        return False
    # Windows and recurrent state count the padding between tokens, and a pack would not.
    local = any(getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return not (slices is not None and slices.has_gaps and (local or can.family.recurrent))


def _may_share(backbone: PreTrainedModel, can: Capabilities) -> bool:
    reason = can.why_not_share
    if backbone.training and neftune_embedding(backbone) is not None:
        reason = "NEFTune scales a token's noise by the length of its sample"
    if reason:
        guards.warn(f"hf_attn: prefixes are not shared, as {reason}.")
    return not reason


def _tree(
    can: Capabilities,
    context: ForwardContext,
    arguments: Arguments,
    real: Ints,
    lengths: Ints,
    wants_cache: bool,
) -> PrefixTree | None:
    """None if the ids do not say what a token is."""
    assert context._shape is not None
    ids, given = arguments.get("input_ids"), arguments.get("position_ids")
    ids = context._outer_ids if ids is None else ids
    if ids is None or arguments.get("token_type_ids") is not None:
        return None
    if given is None:
        positions = real % context._shape[1]
    else:
        axes = boundaries.read_positions(given)
        if (axes != axes[0]).any():
            return None
        positions = np.broadcast_to(axes[0], context._shape).ravel()[real]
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
