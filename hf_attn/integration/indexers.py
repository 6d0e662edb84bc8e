"""Top-k attention (DeepSeek-V3.2's): each query chooses among the keys of its own sample.

A layer's indexer scores every pair of tokens in the row, so on a pack it would choose across the
samples, in memory that grows with the pack squared. A pair of hooks gives its own call one token,
and then runs it segment by segment, in blocks of queries, each on the keys of its own path.
"""

from bisect import bisect_right
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from hf_attn.attention.boundaries import Ints, jumps, upload
from hf_attn.attention.seq_info import predecessors
from hf_attn.integration.layout import CONTEXT, Arguments, BatchLayout, Call, layout_in
from hf_attn.integration.reading import cache_of
from hf_attn.models.families import family_of

BLOCK = 256  # queries that an indexer scores at once
PER_TOKEN = ("hidden_states", "q_resid", "position_embeddings", "position_ids")


class IndexerKeys:
    """A stand-in for a cache, which gives each block of queries the keys of the tokens before it.

    Qwen4's indexer has one key for each group of neighbours, which it pools from their states.

    Attributes:
        tables: A row for each token: the key that it completes, and its state if keys are pooled.
        before, own: The rows of the tokens before the block, and of the block's.
    """

    before: Tensor
    own: Tensor

    def __init__(self, tokens: int, group_size: int) -> None:
        self.tokens, self.group_size = tokens, group_size
        self.tables: dict[str, Tensor] = {}

    def write(self, name: str, rows: Tensor | slice, values: Tensor) -> None:
        if name not in self.tables:
            self.tables[name] = values.new_zeros(self.tokens, values.shape[1])
        self.tables[name][rows] = values

    def get_compression_tail(self, *_: object) -> Tensor | None:
        """The states of the group that is not yet complete."""
        if not (count := len(self.before) % self.group_size):
            return None
        states = self.tables["states"][self.before[-count:]]
        return F.pad(states, (0, 0, 0, self.group_size - count))[None]

    def update_compressed_states(self, keys: Tensor, *_: object, **pooled: Tensor) -> Tensor:
        size, started = self.group_size, len(self.before) % self.group_size
        if pooled:
            states = torch.cat([pooled["groups"][0].flatten(0, 1), pooled["tail"][0]])
            self.write("states", self.own, states[started : started + len(self.own)])
        completing = self.own[size - 1 - started :: size]
        self.write("keys", completing, keys[0, : len(completing)])
        return torch.cat([self.tables["keys"][self.before[size - 1 :: size]][None], keys], dim=1)


class WholeCall:
    """An indexer's call as its layer made it, on the way from the first hook to the second."""

    def __init__(self, kwargs: Arguments, layout: BatchLayout) -> None:
        self.kwargs, self.layout = kwargs, layout


def hook(config: PreTrainedConfig, layers: nn.Module) -> list[RemovableHandle]:
    """Hook the indexers in `layers` that are not hooked yet, if their family is known."""
    family = family_of(config.model_type)
    if family.top_k is None:
        return []
    by_segment = partial(_by_segment, family.top_k == "tokens")
    return [
        handle
        for name, indexer in layers.named_modules()
        if name.endswith(".indexer") and _first_token not in indexer._forward_pre_hooks.values()
        for handle in (
            indexer.register_forward_pre_hook(_first_token, with_kwargs=True),
            indexer.register_forward_hook(by_segment, with_kwargs=True, prepend=True),
        )
    ]


def is_folded(indices: Tensor | None, layout: BatchLayout) -> bool:
    """Whether these are the hooks' indices: [B, 1, T * k], where an indexer gives [B, T, k].

    The layer turns them into a mask before it calls attention. Folded, that mask has one row.
    """
    return indices is not None and indices.shape[1] == 1 and _runs_by_segment(layout)


def unfolded(indices: Tensor, queries: int) -> Tensor | None:
    """[B, T, k], or None if every query attends to all that it may see."""
    return indices.view(indices.shape[0], queries, -1) if indices.shape[2] else None


def _runs_by_segment(layout: BatchLayout) -> bool:
    """A single token needs no hooks, unless it continues an earlier pass."""
    several = layout.shape is not None and layout.shape[1] > 1
    return (several or layout.carry is not None) and not layout.has_past


@torch.compiler.disable
def _first_token(indexer: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    layout = layout_in(kwargs)
    if layout is None or layout.shape is None or not _runs_by_segment(layout):
        return None
    if cache_of(kwargs) is not None and not layout.is_packed:  # It will be continued.
        return None
    first = torch.zeros(1, dtype=torch.long, device=kwargs["hidden_states"].device)
    return args, {**_call_on(kwargs, layout.shape, first, 1), CONTEXT: WholeCall(kwargs, layout)}


@torch.compiler.disable
@torch.no_grad()
def _by_segment(
    by_token: bool, indexer: nn.Module, args: object, own: Arguments, output: Tensor
) -> Tensor:
    if not isinstance(whole := own.get(CONTEXT), WholeCall):
        return output
    kwargs, layout = whole.kwargs, whole.layout
    assert layout.shape is not None
    (rows, width), device, carry = layout.shape, output.device, layout.carry
    earlier, segments = _segments(layout)
    k, chunk = output.shape[-1], carry and carry.own
    # A short sample chooses all its keys, but a longer one may come to need them.
    is_plain = by_token and not (carry or layout.shares_prefixes)
    if by_token and not chunk and all(len(path) <= k for path, _ in segments):
        return output.new_zeros(rows, 1, 0)
    cache = IndexerKeys(earlier + rows * width, getattr(indexer, "compress_ratio", 1))
    if carry is not None and earlier:
        for name in ("keys",) if by_token else ("keys", "states"):
            cache.write(
                name, slice(earlier), torch.cat(carry.earlier((indexer, name), range(earlier)))
            )
    indices = output.new_full((rows * width, k), -1)
    for on_host, count in segments:
        path = upload(on_host, device)
        columns = (path if carry else path % width).to(output.dtype)
        if is_plain and count <= k:  # Attention itself hides the keys after each query.
            indices[path, :count] = columns
            continue
        for start in range(len(path) - count, len(path), BLOCK):
            cache.before, cache.own = path[:start], path[start : start + BLOCK]
            places = cache.own - earlier
            call = _call_on(kwargs, (rows, width), places, start + len(places))
            chosen = indexer.forward(**call, cache=cache)[0].long()
            found = columns[chosen.clamp(0, len(path) - 1)]
            indices[places] = found.masked_fill((chosen < 0) | (chosen >= len(path)), -1)
    if carry is not None and not carry.is_replay:
        carry.leave(
            {(indexer, name): x[earlier:].clone() for name, x in cache.tables.items()}, output
        )
    return indices.view(rows, 1, -1)


def _segments(layout: BatchLayout) -> tuple[int, list[tuple[Ints, int]]]:
    """The count of tokens from earlier passes, which the flattened rows are numbered after.

    And for each segment, the tokens from its sample's start to its end, and how many are its own.
    """
    assert layout.shape is not None
    (rows, width), slices = layout.shape, layout.slices
    if slices is None or not slices.seq_info.segments.is_tree:
        places = np.arange(rows * width) if slices is None else slices.places()[0]
        lengths = (width,) * rows if slices is None else slices.seq_info.lengths
        samples = np.split(places, np.cumsum(lengths)[:-1])
        return 0, [(sample, len(sample)) for sample in samples if len(sample)]
    earlier, previous = range(0), predecessors(slices.seq_info)
    if layout.carry is not None:
        earlier, previous = layout.carry.joined(None)
    starts = np.union1d([0, len(earlier)], jumps(previous)).tolist()
    paths: list[Ints] = []
    for start, stop in pairwise([*starts, len(previous)]):
        before = np.arange(0)
        if (parent := previous[start]) >= 0:
            above = paths[bisect_right(starts, parent) - 1]
            before = above[: above.searchsorted(parent) + 1]
        paths.append(np.append(before, np.arange(start, stop)))
    counts = np.diff([*starts, len(previous)]).tolist()
    return len(earlier), list(zip(paths, counts, strict=True))[bool(earlier) :]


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
