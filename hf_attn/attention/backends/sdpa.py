"""The `sdpa` backend, which runs everywhere.

A pack is cut into batches of equal segments. Each goes to SDPA under autograd (see `sdpa_blocks`),
or to this backend's own two passes, which take a tile of the scores at a time. On a CPU a tile runs
on torch's fused kernel, which gives its log-sum-exp. Elsewhere, and for a softcap or dropout, the
tile's scores are written out.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention import lse_merge
from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends import sdpa_blocks
from hf_attn.attention.backends.common import Kernel
from hf_attn.attention.backends.sdpa_blocks import (
    dropout_generator,
    from_groups,
    needs_scores,
    scores_of,
    to_groups,
)
from hf_attn.attention.boundaries import upload
from hf_attn.attention.seq_info import SeqInfo

# Batching costs a copy of q, k, v and the output. Above this mean length, that outweighs the calls
# that it saves.
BATCH_BELOW = 64

MOST_KEYS = 8192  # in a tile whose scores are written out
# The fused kernel skips hidden scores only in steps of 512 keys, so it computes most of a short
# causal square. Up to this many keys, a staircase of narrow tiles is faster, by up to a quarter.
STAIRCASE_KEYS = 1280
LOWEST_STEP, MOST_STEPS = 64, 8  # the queries in a step, and the steps of a staircase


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
        return lse_merge.attend_whole(PASSES, q, k, v, seq_info, config, None)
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
    writes_scores, fused = needs_scores(config), has_fused_passes(q)
    if seq_info is None:
        return q.shape[1] > sdpa_blocks.BLOCK and (fused or writes_scores)
    # Autograd keeps the sorted copies of short segments, which the passes would sort again.
    is_sorted = _batches_of(seq_info, q.device).q_order is not None
    short = is_sorted and seq_info.max_seqlen_k <= sdpa_blocks.BLOCK
    return writes_scores or (fused and not short)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    generator, batches = dropout_generator(config, q.device), _batches_of(seq_info, q.device)
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    by_query = [_sorted(q, batches.q_order), out, lse]
    by_key = [_sorted(x, batches.kv_order) for x in (k, v)]
    for q_rows, out_rows, lse_rows, k_rows, v_rows in _rows(batches, by_query, by_key):
        _forward_in_tiles(q_rows, k_rows, v_rows, out_rows, lse_rows, config, generator)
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
) -> lse_merge.Gradients:
    generator, batches = dropout_generator(config, q.device), _batches_of(seq_info, q.device)
    q_order, kv_order = batches.q_order, batches.kv_order
    grads = [x.new_empty(x.shape) for x in (q, k, v)]
    by_query = [*(_sorted(x, q_order) for x in (grad, q, out, lse)), grads[0]]
    by_key = [*(_sorted(x, kv_order) for x in (k, v)), *grads[1:]]
    for grad, q, out, lse, dq, k, v, dk, dv in _rows(batches, by_query, by_key):
        _backward_in_tiles(grad, q, k, v, out, lse, (dq, dk, dv), config, generator)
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


class Tile(NamedTuple):
    """The keys that a block of queries reads in one go."""

    keys: slice
    mask: Tensor | None = None  # [queries, keys], to be added to the scores
    causal: bool = False  # for a square tile on the fused kernel


def has_fused_passes(q: Tensor) -> bool:
    """Whether the fused kernel of this device can be called for its log-sum-exp."""
    return q.is_cpu


def _forward_in_tiles(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    config: AttentionConfig,
    generator: torch.Generator | None,
) -> None:
    """Fill in the output and the log-sum-exp, for rows [B, length, ...] of equal length."""
    fused = has_fused_passes(q) and not needs_scores(config)
    run = _fused_forward if fused else partial(_plain_forward, generator=generator)
    for rows, tiles in _tiles(q, k, config, fused):
        results = (run(q[:, rows], k[:, x.keys], v[:, x.keys], x, config) for x in tiles)
        own_out, own_lse = next(results)
        for more in results:
            own_out, own_lse = lse_merge.combine(own_out.to(lse.dtype), own_lse, *more)
        out[:, rows], lse[:, rows] = own_out, own_lse


def _backward_in_tiles(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grads: Sequence[Tensor],
    config: AttentionConfig,
    generator: torch.Generator | None,
) -> None:
    """Fill in the gradients of q, k and v. `out` and `lse` may cover further keys."""
    fused = has_fused_passes(q) and not needs_scores(config)
    run = _fused_backward if fused else partial(_plain_backward, generator=generator)
    k_total = v_total = None
    for rows, tiles in _tiles(q, k, config, fused):
        q_total = None
        for tile in tiles:
            inputs = q[:, rows], k[:, tile.keys], v[:, tile.keys], out[:, rows], lse[:, rows]
            dq, dk, dv = run(grad[:, rows], *inputs, tile, config)
            q_total = dq if q_total is None else q_total.to(lse.dtype).add_(dq)
            k_total = _with_added(k_total, tile.keys, dk, k.shape[1], lse.dtype)
            v_total = _with_added(v_total, tile.keys, dv, k.shape[1], lse.dtype)
        assert q_total is not None
        grads[0][:, rows] = q_total
    assert k_total is not None and v_total is not None
    grads[1].copy_(k_total)
    grads[2].copy_(v_total)


def _with_added(
    total: Tensor | None, at: slice, grad: Tensor, keys: int, exact: torch.dtype
) -> Tensor:
    """The sum so far of a gradient over all keys, with a tile's share added."""
    if total is None and grad.shape[1] == keys:
        return grad
    shape = (len(grad), keys, *grad.shape[2:])
    total = grad.new_zeros(shape, dtype=exact) if total is None else total.to(exact)
    total[:, at].add_(grad)
    return total


def _tiles(
    q: Tensor, k: Tensor, config: AttentionConfig, fused: bool
) -> Iterator[tuple[slice, list[Tile]]]:
    """Each block of queries, and the tiles that hold all the keys that it sees."""
    queries, keys = q.shape[1], k.shape[1]
    every, past = slice(0, queries), keys - queries
    dtype = q.dtype if fused else torch.promote_types(q.dtype, torch.float32)
    if not sdpa_blocks.window_hides_keys(queries, keys, config):
        if fused and (queries == 1 or not config.causal):
            yield every, [Tile(slice(0, keys))]
            return
        if fused and keys <= STAIRCASE_KEYS and (past or queries > 1.5 * LOWEST_STEP):
            steps = min(MOST_STEPS, max(1, round(queries / LOWEST_STEP)))
            highest = max(2 * LOWEST_STEP, STAIRCASE_KEYS // MOST_STEPS + 1)
            corner = _causal_corner(highest, STAIRCASE_KEYS, dtype)
            for stop, start in pairwise(queries * n // steps for n in range(steps, -1, -1)):
                mask = corner[start - stop :, -(past + stop) :]
                yield slice(start, stop), [Tile(slice(0, past + stop), mask)]
            return
        if fused:  # The kernel's own causal mask is right only on a square.
            square = Tile(slice(past, keys), causal=True)
            yield every, [Tile(slice(0, past)), square] if past else [square]
            return
    # Scores that are written out should stay in a CPU's cache.
    height = LOWEST_STEP if q.is_cpu and not fused else sdpa_blocks.BLOCK
    width = keys if fused else MOST_KEYS
    for rows, seen, visible in sdpa_blocks.blocks(queries, keys, config, q.device, height):
        masks = _additive(visible[0, 0], dtype).split(width, dim=1)
        pairs = zip(range(seen.start, seen.stop, width), masks, strict=True)
        yield rows, [Tile(slice(start, start + mask.shape[1]), mask) for start, mask in pairs]


@cache
def _causal_corner(rows: int, keys: int, dtype: torch.dtype) -> Tensor:
    """The last rows of a causal mask. Each step's mask is a bottom-right corner of it."""
    everything = torch.ones(rows, keys, dtype=torch.bool, device="cpu")
    return _additive(everything.tril(keys - rows), dtype)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _fused_forward(
    q: Tensor, k: Tensor, v: Tensor, tile: Tile, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    # This op checks nothing: it must get no empty tensor, and no stride in the last dimension.
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *(x.transpose(1, 2) for x in (q, k, v)),
        is_causal=tile.causal,
        attn_mask=tile.mask,
        scale=config.scale,
    )
    return out.transpose(1, 2), lse.transpose(1, 2)


def _fused_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    tile: Tile,
    config: AttentionConfig,
) -> list[Tensor]:
    grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *(x.transpose(1, 2) for x in (grad, q, k, v, out, lse)),
        dropout_p=0.0,
        is_causal=tile.causal,
        attn_mask=tile.mask,
        scale=config.scale,
    )
    return [x.transpose(1, 2) for x in grads]


def _plain_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tile: Tile,
    config: AttentionConfig,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    assert tile.mask is not None
    scores = scores_of(q, k, config).add_(tile.mask)
    # A query may see no key of this tile. Its output is then 0, whatever weight the merge gives it.
    highest = scores.amax(dim=-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    weights = scores.sub_(highest).exp_()
    total = weights.sum(dim=-1, keepdim=True).clamp_(min=1)
    if config.dropout:
        weights *= sdpa_blocks.dropout_factors(weights, config, generator)
    out = sdpa_blocks.weighted_values(weights, v) / total.transpose(1, 2)
    return out, (highest + total.log()).squeeze(-1).transpose(1, 2)


def _plain_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    tile: Tile,
    config: AttentionConfig,
    generator: torch.Generator | None,
) -> list[Tensor]:
    assert tile.mask is not None
    exact, heads, kv_heads = lse.dtype, q.shape[2], k.shape[2]
    grad, scores = grad.to(exact), scores_of(q, k, config)
    weights = (scores - lse.transpose(1, 2)[..., None]).add_(tile.mask).exp_()
    grouped_grad = to_groups(grad, kv_heads)
    weights_grad = (grouped_grad @ v.permute(0, 2, 3, 1).to(exact)).view_as(weights)
    kept = weights
    if config.dropout:
        factors = sdpa_blocks.dropout_factors(weights, config, generator)
        kept, weights_grad = weights * factors, weights_grad.mul_(factors)
    mean = (grad * out).sum(dim=-1, keepdim=True).transpose(1, 2)
    scores_grad = weights_grad.sub_(mean).mul_(weights).mul_(lse_merge.scale_of(config, q))
    if config.softcap is not None:
        scores_grad *= 1 - scores.div_(config.softcap).square_()
    kept, scores_grad = (x.reshape(len(q), kv_heads, -1, k.shape[1]) for x in (kept, scores_grad))
    return [
        from_groups(scores_grad @ k.transpose(1, 2).to(exact), heads),
        (scores_grad.mT @ to_groups(q, kv_heads).to(exact)).transpose(1, 2),
        (kept.mT @ grouped_grad).transpose(1, 2),
    ]


PASSES = lse_merge.Passes(forward=_forward, backward=_backward, pads_heads=True)
KERNELS = (
    Kernel(
        name="scaled_dot_product_attention",
        unsupported=lambda _: None,
        differentiable=_attend,
        passes=PASSES,
    ),
)
