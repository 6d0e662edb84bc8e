"""What torch's memory-efficient kernel and xformers' cutlass op, which is the same one, share.

That kernel pads every segment to the longest, in its log-sum-exp and in its backward's workspace.
One sample of 8,192 tokens among 199 short ones, with 32 heads of 128, would take 25 GiB. So a pack
runs in several calls, each on a run of neighbouring segments.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.boundaries import positions_within, upload
from hf_attn.attention.call import Kernel
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.lse_merge import Gradients
from hf_attn.attention.seq_info import SeqInfo

BLOCK = 64  # The workspace holds a segment's tokens in whole blocks.
# One call pads its segments to at most this many times the pack's tokens, or to SMALL_CALL tokens.
MOST_PADDING, SMALL_CALL = 4, 16384


def with_bounded_padding(kernel: Kernel) -> Kernel:
    """The same kernel, called once for each run of segments that needs little padding."""

    def attend(
        q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo | None, config: AttentionConfig
    ) -> Tensor:
        if seq_info is None:
            return kernel.differentiable(q, k, v, None, config)
        calls = _calls(seq_info, [q], [k, v], dim=1)
        return _joined([kernel.differentiable(q, k, v, run, config) for run, (q, k, v) in calls], 1)

    def forward(
        q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
    ) -> tuple[Tensor, Tensor]:
        calls = _calls(seq_info, [q], [k, v])
        results = [kernel.passes.forward(q, k, v, run, config) for run, (q, k, v) in calls]
        out, lse = map(_joined, zip(*results, strict=True))
        return out, lse

    def backward(
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        seq_info: SeqInfo,
        config: AttentionConfig,
    ) -> Gradients:
        results = [
            kernel.passes.backward(grad, q, k, v, out, lse, run, config)
            for run, (grad, q, out, lse, k, v) in _calls(seq_info, [grad, q, out, lse], [k, v])
        ]
        dq, dk, dv = map(_joined, zip(*results, strict=True))
        return dq, dk, dv

    passes = replace(kernel.passes, forward=forward, backward=backward)
    return replace(kernel, differentiable=attend, passes=passes)


def _calls(
    seq_info: SeqInfo, by_query: Sequence[Tensor], by_key: Sequence[Tensor], dim: int = 0
) -> Iterator[tuple[SeqInfo, list[Tensor]]]:
    """Each run's boundaries, and its share of the tensors, whose tokens lie along `dim`."""
    device = by_query[0].device
    runs = seq_info.segments.cached(("padded runs", device), lambda: _runs(seq_info, device))
    if not runs:
        yield seq_info, [*by_query, *by_key]
        return
    queries, keys = zip(*(run.segments.totals for run in runs), strict=True)
    pieces = [x.split(queries, dim) for x in by_query] + [x.split(keys, dim) for x in by_key]
    for run, *tensors in zip(runs, *pieces, strict=True):
        yield run, tensors


def _runs(seq_info: SeqInfo, device: torch.device) -> list[SeqInfo]:
    """The runs of segments, or none if the whole pack can be one call."""
    lengths, kv_lengths = seq_info.lengths, seq_info.kv_lengths
    limit = max(MOST_PADDING * max(seq_info.segments.totals), SMALL_CALL)
    starts, longest = [0], 0
    for index, length in enumerate(map(max, lengths, kv_lengths)):
        padded = -(-length // BLOCK) * BLOCK
        longest = max(longest, padded)
        if (index + 1 - starts[-1]) * longest > limit:
            starts.append(index)
            longest = padded
    if len(starts) == 1:
        return []
    return [
        SeqInfo(lengths[start:stop], kv_lengths[start:stop]).to(device, non_blocking=True)
        for start, stop in pairwise([*starts, len(lengths)])
    ]


def _joined(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces), dim)


def unpad_lse(padded: Tensor, seq_info: SeqInfo) -> Tensor:
    """The log-sum-exp [T, H], from the kernel's [segments, H, longest]."""
    segment, position = _places(seq_info, padded.device)
    return padded[segment, :, position]


def pad_lse(lse: Tensor, seq_info: SeqInfo) -> Tensor:
    """The inverse of `unpad_lse`. As the kernel does, it pads to a multiple of 32, with inf."""
    shape = len(seq_info.lengths), lse.shape[1], -(-seq_info.max_seqlen_q // 32) * 32
    padded, (segment, position) = lse.new_full(shape, torch.inf), _places(seq_info, lse.device)
    padded[segment, :, position] = lse
    return padded


def _places(seq_info: SeqInfo, device: torch.device) -> Tensor:
    """[2, T]: each query's segment, and its position there."""

    def compute() -> Tensor:
        lengths = np.array(seq_info.lengths)
        segments = np.repeat(np.arange(len(lengths)), lengths)
        return upload(np.stack([segments, positions_within(lengths)]), device)

    return seq_info.segments.cached(("places", device), compute)
