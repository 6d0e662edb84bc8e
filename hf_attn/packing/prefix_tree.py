"""Merging the prefixes that samples share, so that each distinct token is computed once.

In sorted order, a sample shares most with the one before it. So it becomes one attention segment,
which holds its new tokens and continues from the last token that it shares, its parent:

    sample      tokens    path       parent
    a b c       a b c     0 1 2      -1
    a b d e         d e   0 1 3 4    1
    a f           f       0 5        0
"""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import torch

from hf_attn.attention.boundaries import Ints, positions_within
from hf_attn.attention.seq_info import tree_seq_info
from hf_attn.attention.slices import Slices
from hf_attn.errors import UnsupportedError
from hf_attn.packing.repacking import Repacking

NEEDS_PATCH = (
    "this batch has shared prefixes, which only a patched model of a family that hf_attn knows can "
    "read. Call hf_attn.patch(model), or collate without share_prefixes."
)


def sort_by_prefix(samples: Sequence[Ints]) -> tuple[Ints, Ints]:
    """An order with like samples side by side, and the tokens each then shares with the last."""
    order = sorted(range(len(samples)), key=lambda index: samples[index].tobytes())
    shared = [common_prefix(samples[a], samples[b]) for a, b in pairwise(order)]
    return np.array(order), np.array([0, *shared])


def common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


class PrefixTree:
    """The distinct tokens of a pack. Tokens are the same if all up to them are, positions too.

    In a batch it stands in place of `position_ids`, so that a model which knows nothing of it
    stops at once, where it would ignore a keyword of our own.

    Attributes:
        positions, sample_lengths: Those of the pack.
        axes: Its positions as the model takes them: the same, or [4, tokens] beside images.
        source: For each distinct token, a place in the pack that holds it.
        path: For each token of the pack, its distinct token.
        lengths, kv_lengths: The tokens of each segment, and those of its whole path.
        parents: For each segment, the distinct token that it continues from, or -1.
    """

    def __init__(self, ids: Ints, positions: Ints, lengths: Ints) -> None:
        self.axes, positions = positions, np.atleast_2d(positions)[0]
        starts = lengths.cumsum() - lengths
        order, shared = sort_by_prefix(np.split((positions << 32) + ids, starts[1:]))
        new = lengths[order] - shared
        self.positions, self.sample_lengths = positions, lengths
        self.source = np.repeat(starts[order] + shared, new) + positions_within(new)
        self.path = np.empty_like(ids)
        self.path[self.source] = np.arange(len(self.source))
        for (before, start), count in zip(pairwise(starts[order]), shared[1:], strict=True):
            self.path[start : start + count] = self.path[before : before + count]
        branches = order[new > 0]  # A twin adds nothing.
        self.lengths, self.kv_lengths = new[new > 0], lengths[branches]
        before = shared[new > 0]
        self.parents = np.where(before > 0, self.path[starts[branches] + before - 1], -1)
        self.repacking = self._repacking(torch.device("cpu"))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PrefixTree":
        """The same tree, with the indices that a model needs on `device`."""
        if self.repacking.slices.seq_info.cu_seqlens_q.device == torch.device(device):
            return self
        moved = copy.copy(self)
        moved.repacking = self._repacking(torch.device(device))
        return moved

    def with_runs(self, starts: Ints, lengths: Ints) -> "PrefixTree":
        """The tree of a longer pack, whose further samples are runs of this one's tokens."""
        longer, runs = copy.copy(self), np.repeat(starts, lengths) + positions_within(lengths)
        longer.path = np.append(self.path, self.path[runs])
        longer.positions = np.append(self.positions, self.positions[runs])
        longer.sample_lengths = np.append(self.sample_lengths, lengths)
        longer.repacking = longer._repacking(torch.device("cpu"))
        return longer

    def slices(self, device: torch.device) -> Slices:
        """Attention among the distinct tokens."""
        return Slices(tree_seq_info(self.lengths, self.lengths, self.parents), device=device)

    def _repacking(self, device: torch.device) -> Repacking:
        return Repacking(self.slices(device), positions=self.axes[..., self.source], path=self.path)

    def __repr__(self) -> str:
        return f"PrefixTree({len(self.source)} distinct of {len(self.path)} tokens)"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(NEEDS_PATCH)

    __getitem__ = __add__ = __sub__ = _refuse
    dim = size = view = reshape = expand = unsqueeze = long = float = _refuse
    shape = ndim = property(_refuse)
    __torch_function__: Any = classmethod(_refuse)  # type: ignore[arg-type]
