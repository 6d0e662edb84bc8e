"""Top-k attention (DeepSeek-V3.2's): each query chooses among the keys of its own sample.

A layer's indexer scores every pair of tokens in the row, so on a pack it would choose across the
samples, in memory that grows with the pack squared. A pair of hooks gives its own call one token,
and then runs it sample by sample, in blocks of queries.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from hf_attn.attention.boundaries import upload
from hf_attn.integration.layout import CONTEXT, Arguments, BatchLayout, Call, layout_in
from hf_attn.integration.reading import cache_of
from hf_attn.models.families import family_of

BLOCK = 256  # queries that an indexer scores at once
PER_TOKEN = ("hidden_states", "q_resid", "position_embeddings", "position_ids")


class EarlierKeys:
    """A stand-in for a cache, which gives each block of queries the indexer's keys so far."""

    def __init__(self) -> None:
        self.blocks: list[Tensor] = []

    def update_compressed_states(self, keys: Tensor, *_: object) -> Tensor:
        self.blocks.append(keys)
        return torch.cat(self.blocks, dim=1)


class WholeCall:
    """An indexer's call as its layer made it, on the way from the first hook to the second."""

    def __init__(self, kwargs: Arguments, layout: BatchLayout) -> None:
        self.kwargs, self.layout = kwargs, layout


def hook(config: PreTrainedConfig, layers: nn.Module) -> list[RemovableHandle]:
    """Hook the indexers in `layers` that are not hooked yet, if their family is known."""
    family = family_of(config.model_type)
    if family.top_k is None:
        return []
    by_sample = partial(_by_sample, family.top_k == "tokens")
    return [
        handle
        for name, indexer in layers.named_modules()
        if name.endswith(".indexer") and _first_token not in indexer._forward_pre_hooks.values()
        for handle in (
            indexer.register_forward_pre_hook(_first_token, with_kwargs=True),
            indexer.register_forward_hook(by_sample, with_kwargs=True, prepend=True),
        )
    ]


def is_folded(indices: Tensor | None, queries: int) -> bool:
    """Whether these are the hooks' indices: [B, 1, T * k], where an indexer gives [B, T, k].

    The layer turns them into a mask before it calls attention. Folded, that mask has one row.
    """
    return indices is not None and indices.shape[1] == 1 and queries > 1


def unfolded(indices: Tensor, queries: int) -> Tensor | None:
    """[B, T, k], or None if every query attends to all that it may see."""
    return indices.view(indices.shape[0], queries, -1) if indices.shape[2] else None


@torch.compiler.disable
def _first_token(indexer: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    layout = layout_in(kwargs)
    if layout is None or layout.shape is None or layout.shape[1] == 1 or layout.has_past:
        return None
    if cache_of(kwargs) is not None and not layout.is_packed:  # It will be continued.
        return None
    first = torch.zeros(1, dtype=torch.long, device=kwargs["hidden_states"].device)
    return args, {**_call_on(kwargs, layout.shape, first, 1), CONTEXT: WholeCall(kwargs, layout)}


@torch.compiler.disable
def _by_sample(
    by_token: bool, indexer: nn.Module, args: object, own: Arguments, output: Tensor
) -> Tensor:
    if not isinstance(whole := own.get(CONTEXT), WholeCall):
        return output
    kwargs, layout = whole.kwargs, whole.layout
    assert layout.shape is not None
    (rows, width), device = layout.shape, output.device
    k, samples = output.shape[-1], list(_samples(layout, device))
    if by_token and all(len(places) <= k for places in samples):
        return output.new_zeros(rows, 1, 0)
    indices = output.new_full((rows * width, k), -1)
    for places in samples:
        columns, count = (places % width).to(output.dtype), len(places)
        if by_token and count <= k:  # Attention itself hides the keys after each query.
            indices[places, :count] = columns
            continue
        cache, block = (EarlierKeys(), BLOCK) if by_token else (None, count)
        for start in range(0, count, block):
            part = places[start : start + block]
            call = _call_on(kwargs, (rows, width), part, start + len(part))
            chosen = indexer.forward(**call, cache=cache)[0].long()
            found = columns[chosen.clamp(0, count - 1)]
            indices[part] = found.masked_fill((chosen < 0) | (chosen >= count), -1)
    return indices.view(rows, 1, -1)


def _samples(layout: BatchLayout, device: torch.device) -> Iterator[Tensor]:
    """Each sample's places in the flattened rows."""
    assert layout.shape is not None
    (rows, width), slices = layout.shape, layout.slices
    places = np.arange(rows * width) if slices is None else slices.places()[0]
    lengths = (width,) * rows if slices is None else slices.seq_info.lengths
    return (part for part in upload(places, device).split(lengths) if len(part))


def _call_on(kwargs: Arguments, shape: tuple[int, int], places: Tensor, seen: int) -> Arguments:
    """The indexer's arguments for the tokens at `places`, the last of `seen` in their sample."""

    def taken(value: Tensor | tuple[Tensor, ...]) -> object:
        if isinstance(value, tuple):
            return tuple(map(taken, value))
        rows = value.expand(*shape, *value.shape[2:])
        return rows[places // shape[1], places % shape[1]][None]

    call = {name: taken(kwargs[name]) for name in PER_TOKEN if kwargs.get(name) is not None}
    # An indexer's mask counts the real tokens up to each place.
    return call | {"attention_mask": torch.arange(seen + 1, device=places.device)[None]}
