"""The backend that runs everywhere: torch's fused kernel, one batch of equal segments at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention import merge
from hf_attn.attention.backends import sdpa_blocks, sdpa_tiles
from hf_attn.attention.backends.sdpa_blocks import dropout_generator
from hf_attn.attention.boundaries import upload
from hf_attn.attention.call import Kernel
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.seq_info import SeqInfo

# Batching costs a copy of q, k, v and the output. Above this mean length, that outweighs the calls
# that it saves.
BATCH_BELOW = 64


@dataclass(frozen=True, kw_only=True)
class Batches:
    """The segments of a pack, grouped into batches of equal shape."""

    groups: list[tuple[int, int, int]]  # how many segments, their query length, their key length
    q_order: tuple[Tensor, Tensor] | None  # puts equal segments side by side; and its inverse
    kv_order: tuple[Tensor, Tensor] | None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo | None, config: AttentionConfig
) -> Tensor:
    if _is_faster_in_tiles(q, seq_info, config):
        return merge.attend_whole(PASSES, q, k, v, seq_info, config, None)
    if seq_info is None:
        return sdpa_blocks.attend_rows(q, k, v, config)
    batches = _batches_of(seq_info, q.device)
    by_query = [_sorted(q.squeeze(0), batches.q_order)]
    by_key = [_sorted(x.squeeze(0), batches.kv_order) for x in (k, v)]
    outputs = [
        sdpa_blocks.attend_rows(q_rows, k_rows, v_rows, config).flatten(0, 1)
        for q_rows, k_rows, v_rows in _rows(batches, by_query, by_key)
    ]
    out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return _unsorted(out, batches.q_order).unsqueeze(0)


def _is_faster_in_tiles(q: Tensor, seq_info: SeqInfo | None, config: AttentionConfig) -> bool:
    """Whether a call goes to the backend's own passes, and not to SDPA under autograd."""
    needs_scores, fused = sdpa_blocks.needs_scores(config), sdpa_tiles.has_fused_passes(q)
    if seq_info is None:
        return q.shape[1] > sdpa_blocks.BLOCK and (fused or needs_scores)
    # Autograd keeps the sorted copies of short segments, which the passes would sort again.
    is_sorted = _batches_of(seq_info, q.device).q_order is not None
    short = is_sorted and seq_info.max_seqlen_k <= sdpa_blocks.BLOCK
    return needs_scores or (fused and not short)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    generator, batches = dropout_generator(config, q.device), _batches_of(seq_info, q.device)
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    by_query = [_sorted(q, batches.q_order), out, lse]
    by_key = [_sorted(x, batches.kv_order) for x in (k, v)]
    for q_rows, out_rows, lse_rows, k_rows, v_rows in _rows(batches, by_query, by_key):
        sdpa_tiles.forward(q_rows, k_rows, v_rows, out_rows, lse_rows, config, generator)
    return _unsorted(out, batches.q_order), _unsorted(lse, batches.q_order)


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seq_info: SeqInfo,
    config: AttentionConfig,
) -> merge.Gradients:
    generator, batches = dropout_generator(config, q.device), _batches_of(seq_info, q.device)
    q_order, kv_order = batches.q_order, batches.kv_order
    grads = [x.new_empty(x.shape) for x in (q, k, v)]
    by_query = [*(_sorted(x, q_order) for x in (grad, q, out, lse)), grads[0]]
    by_key = [*(_sorted(x, kv_order) for x in (k, v)), *grads[1:]]
    for grad, q, out, lse, dq, k, v, dk, dv in _rows(batches, by_query, by_key):
        sdpa_tiles.backward(grad, q, k, v, out, lse, (dq, dk, dv), config, generator)
    dq, dk, dv = grads
    return _unsorted(dq, q_order), _unsorted(dk, kv_order), _unsorted(dv, kv_order)


def _rows(
    batches: Batches, by_query: Sequence[Tensor], by_key: Sequence[Tensor]
) -> Iterator[list[Tensor]]:
    """Each batch's share of the sorted tensors, as views [segments, length, ...]."""
    # One split, not a slice for each segment: a slice's backward fills a tensor as big as the pack.
    q_sizes = [count * length for count, length, _ in batches.groups]
    kv_sizes = [count * length for count, _, length in batches.groups]
    pieces = [x.split(q_sizes) for x in by_query] + [x.split(kv_sizes) for x in by_key]
    for (count, _, _), *tensors in zip(batches.groups, *pieces, strict=True):
        yield [tensor.unflatten(0, (count, -1)) for tensor in tensors]


def _sorted(tokens: Tensor, order: tuple[Tensor, Tensor] | None) -> Tensor:
    return _reorder(tokens, *order) if order else tokens


def _unsorted(tokens: Tensor, order: tuple[Tensor, Tensor] | None) -> Tensor:
    return _reorder(tokens, *reversed(order)) if order else tokens


def _batches_of(seq_info: SeqInfo, device: torch.device) -> Batches:
    return seq_info.segments.cached(("sdpa", device), lambda: _batches(seq_info, device))


def _batches(seq_info: SeqInfo, device: torch.device) -> Batches:
    shapes = list(zip(seq_info.lengths, seq_info.kv_lengths, strict=True))
    members = defaultdict(list)
    for index, shape in enumerate(shapes):
        members[shape].append(index)
    calls_saved = len(shapes) - len(members)
    if len(members) == 1 or calls_saved * BATCH_BELOW < seq_info.segments.totals[1]:
        groups: list[tuple[int, int, int]] = []
        for shape in shapes:  # equal neighbours are batched for free
            count = groups.pop()[0] if groups and groups[-1][1:] == shape else 0
            groups.append((count + 1, *shape))
        return Batches(groups=groups, q_order=None, kv_order=None)

    group_of = {shape: number for number, shape in enumerate(members)}

    def order(lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        forward = np.repeat([group_of[shape] for shape in shapes], lengths).argsort(kind="stable")
        return upload(forward, device), upload(forward.argsort(), device)

    return Batches(
        groups=[(len(indices), *shape) for shape, indices in members.items()],
        q_order=order(seq_info.lengths),
        kv_order=order(seq_info.kv_lengths),
    )


class _Reorder(torch.autograd.Function):
    """A permutation of tokens. Its gradient is a gather too, not `index_select`'s scatter-add."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return tokens.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse), None, None


_reorder: Callable[..., Tensor] = _Reorder.apply

PASSES = merge.Passes(forward=_forward, backward=_backward, pads_heads=True)
KERNELS = (
    Kernel(
        name="scaled_dot_product_attention",
        unsupported=lambda _: None,
        differentiable=_attend,
        passes=PASSES,
    ),
)
