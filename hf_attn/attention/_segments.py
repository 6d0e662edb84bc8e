"""`Segments`: the internal side of a `SeqInfo`. It is not part of the public interface."""

from bisect import bisect_right
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.fx.experimental.sym_node import DynamicInt

from hf_attn.attention.boundaries import SharedByLayers, varying
from hf_attn.errors import InputError


class Segments(SharedByLayers):
    """What hf_attn's own modules know about a pack's segments, besides their lengths.

    All of it is on the host, so the copies of a `SeqInfo` on several devices share one. Compiled
    code reads only the first six attributes: the lengths would tie a graph to one packing.

    Attributes:
        totals: The number of queries, and of keys.
        longest: The most queries, and the most keys, that one segment has. Marked as varying.
        is_square: Whether each segment has as many keys as queries.
        is_regular: Whether each segment has queries, and at least as many keys.
        is_tree: Whether segments share prefixes. See `tree_seq_info`.
        host_table: Rows of the lengths, the key lengths and any parents, each after a 0.
        parents: For each segment of a tree, the key that it continues, or -1. Else empty.
        path_lengths: Each segment's keys, with those of its ancestors in a tree.
        filler: The last segment's length if it is only there to round the pack up, else 0.
        sample_lengths: The lengths of the samples as the collator got them, the empty ones too.
    """

    def __init__(
        self,
        lengths: tuple[int, ...],
        kv_lengths: tuple[int, ...],
        filler: int,
        sample_lengths: tuple[int, ...] | None,
        parents: tuple[int, ...] | None,
    ) -> None:
        super().__init__()
        self.parents = parents or ()
        self.path_lengths = kv_lengths if parents is None else _path_lengths(kv_lengths, parents)
        self.filler = filler
        self.sample_lengths = lengths if sample_lengths is None else sample_lengths

        self.totals = sum(lengths), sum(kv_lengths)
        queries, keys = max((0, *lengths)), max((0, *self.path_lengths))
        self.longest: tuple[Any, Any] = queries, keys
        if not torch.compiler.is_compiling():
            self.longest = DynamicInt(queries), DynamicInt(keys)
        self.is_square = lengths == kv_lengths
        self.is_regular = all(0 < q <= k for q, k in zip(lengths, kv_lengths, strict=True))
        self.is_tree = parents is not None
        rows = [lengths, kv_lengths] if parents is None else [lengths, kv_lengths, parents]
        table = [(0, *row) for row in rows]  # A size of 1 would get a compiled graph of its own.
        self.host_table = varying(torch.tensor(table, dtype=torch.int32, device="cpu"))


def _path_lengths(kv_lengths: tuple[int, ...], parents: tuple[int, ...]) -> tuple[int, ...]:
    """The number of keys from the root to each segment's end."""
    starts = [0, *accumulate(kv_lengths)]
    paths: list[int] = []
    for (start, stop), parent in zip(pairwise(starts), parents, strict=True):
        if not -1 <= parent < start:
            raise InputError(f"the segment at key {start} needs an earlier parent, got {parent}")
        above = bisect_right(starts, parent) - 1
        depth = 0 if parent < 0 else paths[above] - (starts[above + 1] - 1 - parent)
        paths.append(depth + stop - start)
    return tuple(paths)
