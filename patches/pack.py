"""Choosing the tokens of a batch that the backbone has to compute."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints
from hf_attn.attention.layout import Tokens, real_tokens, upload
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.integration import families, guards
from hf_attn.integration.callers import model_calls
from hf_attn.integration.reader import explicit_boundaries
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.patches import sharing
from hf_attn.patches.family import Settings


@dataclass(frozen=True, kw_only=True)
class Pack:
    """One row of tokens to compute, and the way from the inputs to it and on to the outputs."""

    shape: tuple[int, int]  # of the outputs
    seq_info: SeqInfo
    source: Tensor | None  # each token's place in the flattened input, unless that is the row
    real: Tensor | None = None  # the outputs' places that are not padding, unless all are
    path: Tensor | None = None  # the token for each of those, if some are shared
    keys: Ints | None = None  # see `PrefixTree`
    positions: Tensor | None = None  # [1, tokens], where they are not simply the input's

    def gather(self, padded: Tensor) -> Tensor:
        """[B, T, ...] to [1, tokens, ...]."""
        if self.source is None:
            return padded
        return padded.flatten(0, 1).index_select(0, self.source.to(padded.device))[None]

    def scatter(self, tokens: Tensor) -> Tensor:
        """[tokens, ...] to [B, T, ...], with zeros for the padding."""
        if self.real is None:
            whole = tokens[None]
            return whole if self.path is None else whole.index_select(1, self.path.to(whole.device))
        if self.path is not None:
            tokens = tokens.index_select(0, self.path.to(tokens.device))
        padded = tokens.new_zeros(*self.shape, *tokens.shape[1:])
        padded.flatten(0, 1).index_copy_(0, self.real.to(tokens.device), tokens)
        return padded  # not a view, which FSDP warns of


def plan(backbone: Any, settings: Settings, kwargs: dict[str, Any]) -> Pack | None:
    """None where packing would save nothing, or change the result."""
    mask = kwargs.get("attention_mask")
    plain = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    if settings.family is None or not plain:
        return None
    pack, unpads = None, settings.unpad and mask is not None
    if isinstance(kwargs.get("position_ids"), PrefixTree):
        pack = _of_shared_batch(backbone, settings, kwargs)
    elif unpads or settings.family.recurrent or settings.share_prefixes:
        pack = _of_padded_batch(backbone, settings, kwargs)
    return pack


def wants_cache(config: Any, kwargs: dict[str, Any]) -> bool:
    wanted = kwargs.get("use_cache")
    return bool(getattr(config, "use_cache", False) if wanted is None else wanted)


@torch.compiler.disable(reason="A prefix tree is read on the host.")
def _of_shared_batch(backbone: Any, settings: Settings, kwargs: dict[str, Any]) -> Pack:
    tree: PrefixTree = kwargs["position_ids"]
    inputs, shape = _inputs(kwargs), (1, len(tree.path))
    if inputs.shape[:2] != (1, len(tree.source)) or kwargs.get("attention_mask") is not None:
        raise ValueError(
            f"this batch is a tree of {len(tree.source)} tokens: pass its input_ids as the "
            f"collator made them, and no attention_mask. Got shape {tuple(inputs.shape)}."
        )
    shares = _may_share(backbone, settings)
    width = len(tree.source if shares else tree.path)
    reason = families.why_not_packed(backbone.config, width, stateful=False)
    several = np.count_nonzero(tree.sample_lengths) > 1
    if reason and several and not (settings.family and settings.family.recurrent):
        raise ValueError(f"{reason} {guards.PAD_INSTEAD}")
    if shares:
        return _shared(tree, shape, inputs.device, source=None, real=None)
    return Pack(
        shape=shape,
        seq_info=_on(inputs.device, tree.sample_lengths[tree.sample_lengths > 0]),
        source=upload(tree.path, inputs.device),
        positions=upload(tree.positions[None], inputs.device),
    )


@torch.compiler.disable(reason=boundaries.BUILD_BEFOREHAND)
def _of_padded_batch(backbone: Any, settings: Settings, kwargs: dict[str, Any]) -> Pack | None:
    config, inputs = backbone.config, _inputs(kwargs)
    if inputs is None or (tokens := _read_tokens(inputs.shape[:2], kwargs)) is None:
        return None  # The model or the router will say what is wrong.
    recurrent = settings.family is not None and settings.family.recurrent
    needed = recurrent and guards.is_packed(tokens)
    if not needed and not _is_exact(config, tokens, kwargs, recurrent=recurrent):
        return None
    index, (rows, width) = np.flatnonzero(tokens.q_real), tokens.q_real.shape
    real = upload(index, inputs.device)
    if settings.share_prefixes and _may_share(backbone, settings):
        tree = _tree(config, tokens, index, kwargs)
        if tree is not None and len(tree.source) < len(index):
            source = upload(index[tree.source], inputs.device)
            return _shared(tree, (rows, width), inputs.device, source=source, real=real)
    if not needed and (not settings.unpad or len(index) == tokens.q_real.size):
        return None
    seq_info = _on(inputs.device, tokens.lengths[tokens.lengths > 0])
    return Pack(shape=(rows, width), seq_info=seq_info, source=real, real=real)


def _is_exact(config: Any, tokens: Tokens, kwargs: dict[str, Any], *, recurrent: bool) -> bool:
    count = int(tokens.q_real.sum())
    if not count or ((recurrent or guards.is_packed(tokens)) and wants_cache(config, kwargs)):
        return False
    for module, arguments in model_calls():  # Some adapters treat each row differently.
        if guards.uses_activated_lora(module) or "adapter_names" in arguments:
            return False
    if not recurrent and families.why_not_packed(config, count, stateful=False):
        return False
    # Windows and recurrent state count the padding between tokens, and a pack would not.
    local = any(getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return not (_has_gaps(tokens) and (local or recurrent))


def _has_gaps(tokens: Tokens) -> bool:
    return bool((np.diff(tokens.q_real.astype(int), prepend=0) == 1).sum(axis=1).max() > 1)


def _may_share(backbone: Any, settings: Settings) -> bool:
    family, training = settings.family, backbone.training
    if reason := family and sharing.why_inexact(backbone, family, training=training):
        warnings.warn(f"hf_attn: prefixes are not shared, as {reason}.", stacklevel=1)
    return not reason


def _tree(config: Any, tokens: Tokens, index: Ints, kwargs: dict[str, Any]) -> PrefixTree | None:
    """None if the ids do not say what a token is."""
    ids, given = kwargs.get("input_ids"), kwargs.get("position_ids")
    if ids is None or kwargs.get("token_type_ids") is not None or getattr(given, "ndim", 2) > 2:
        return None
    lengths = tokens.lengths[tokens.lengths > 0]
    if given is None:
        positions = index % tokens.q_real.shape[1]
    else:
        rows = np.broadcast_to(boundaries.read_positions(given)[0], tokens.q_real.shape)
        positions = rows.ravel()[index]
    if families.only_distances_matter(config) and not wants_cache(config, kwargs):
        # Padding on the left must not hide that two rows begin alike.
        positions = positions - np.repeat(positions[lengths.cumsum() - lengths], lengths)
    return PrefixTree(boundaries.read_integers(ids, "input_ids").ravel()[index], positions, lengths)


def _shared(
    tree: PrefixTree,
    shape: tuple[int, int],
    device: torch.device,
    *,
    source: Tensor | None,
    real: Tensor | None,
) -> Pack:
    return Pack(
        shape=shape,
        seq_info=_on(device, tree.lengths, tree.kv_lengths),
        source=source,
        real=real,
        path=upload(tree.path, device),
        keys=tree.keys,
        positions=upload(tree.positions[tree.source][None], device),
    )


def _on(device: torch.device, lengths: Ints, kv_lengths: Ints | None = None) -> SeqInfo:
    return SeqInfo.from_lengths(lengths, kv_lengths).to(device, non_blocking=True)


def _inputs(kwargs: dict[str, Any]) -> Any:
    embedded = kwargs.get("inputs_embeds")
    return kwargs.get("input_ids") if embedded is None else embedded


def _read_tokens(shape: tuple[int, ...], kwargs: dict[str, Any]) -> Tokens | None:
    mask, position_ids = kwargs.get("attention_mask"), kwargs.get("position_ids")
    numbers = np.ones(shape, np.int64) if mask is None else boundaries.read_mask(mask)
    if numbers.shape != shape or (position_ids is not None and position_ids.shape[-1] != shape[1]):
        return None
    if (seq_info := explicit_boundaries(kwargs)) is None:
        positions = None if position_ids is None else boundaries.read_positions(position_ids)
        seq_info = SeqInfo.from_lengths(boundaries.segment_lengths(numbers, positions))
    return real_tokens(numbers > 0, numbers > 0, seq_info)
