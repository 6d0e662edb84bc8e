"""Images whose tokens see each other, as Gemma's do, in a pack and without a mask over all of it.

Attention runs over the pack as if it were text. Then each image's queries attend once more, to the
keys from their sample's start to the image's end, and those results replace the first ones.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.boundaries import Ints, to_host, upload, varying
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext, run_attention
from hf_attn.attention.seq_info import SeqInfo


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
        cls, numbers: Tensor, seq_info: SeqInfo, window: int | None, *, whole_images: bool
    ) -> "ImageBlocks":
        """`numbers` has each token's image, or -1. With `whole_images`, no window hides one."""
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
