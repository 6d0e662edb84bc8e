"""The `sdpa` backend's two passes on rows of equal length, a tile of the scores at a time.

On a CPU a tile runs on torch's fused kernel, which gives its log-sum-exp. Elsewhere, and for a
softcap or dropout, the tile's scores are written out. Tensors are [B, length, heads, dim].
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hf_attn.attention import merge
from hf_attn.attention.backends import sdpa_blocks
from hf_attn.attention.backends.sdpa_blocks import from_groups, needs_scores, scores_of, to_groups
from hf_attn.attention.config import AttentionConfig

MOST_KEYS = 8192  # in a tile whose scores are written out


class Tile(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor | None = None  # [queries, keys]
    causal: bool = False  # for a square tile on the fused kernel


def has_fused_passes(q: Tensor) -> bool:
    """Whether the fused kernel of this device can be called for its log-sum-exp."""
    return q.is_cpu


def forward(
    q: Tensor, k: Tensor, v: Tensor, config: AttentionConfig, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp [B, T, H]."""
    fused = has_fused_passes(q) and not needs_scores(config)
    out = lse = None
    for tile in _tiles(q, k, config, fused):
        inputs = q[:, tile.queries], k[:, tile.keys], v[:, tile.keys]
        if fused:
            found = _fused_forward(*inputs, tile, config)
        else:
            found = _plain_forward(*inputs, tile, config, generator)
        if _is_whole(tile, q, k):
            return found
        if out is None or lse is None:
            out, lse = merge.nothing_seen(q, v)
        _, lse[:, tile.queries] = merge.combine(out[:, tile.queries], lse[:, tile.queries], *found)
    assert out is not None and lse is not None
    return out.to(q.dtype), lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    config: AttentionConfig,
    generator: torch.Generator | None,
) -> list[Tensor]:
    """The gradients of q, k and v. `out` and `lse` may cover further keys."""
    fused = has_fused_passes(q) and not needs_scores(config)
    totals: list[Tensor] = []
    for tile in _tiles(q, k, config, fused):
        rows, keys = tile.queries, tile.keys
        inputs = grad[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[:, rows]
        if fused:
            found = _fused_backward(*inputs, tile, config)
        else:
            found = _plain_backward(*inputs, tile, config, generator)
        if _is_whole(tile, q, k):
            return [x.to(q.dtype) for x in found]
        totals = totals or [x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v)]
        for total, at, own in zip(totals, (rows, keys, keys), found, strict=True):
            total[:, at].add_(own)
    return [x.to(q.dtype) for x in totals]


def _tiles(q: Tensor, k: Tensor, config: AttentionConfig, fused: bool) -> Iterator[Tile]:
    queries, keys = q.shape[1], k.shape[1]
    every, past = slice(0, queries), keys - queries
    if fused and not sdpa_blocks.window_hides_keys(queries, keys, config):
        if not config.causal or queries in (1, keys):
            yield Tile(every, slice(0, keys), causal=config.causal and queries > 1)
            return
        if keys > sdpa_blocks.BLOCK:  # The kernel's causal mask is right only on a square.
            yield Tile(every, slice(0, past))
            yield Tile(every, slice(past, keys), causal=True)
            return
    for rows, seen, mask in sdpa_blocks.blocks(queries, keys, config, q.device):
        step = keys if fused else MOST_KEYS
        for start in range(seen.start, seen.stop, step):
            own = mask[0, 0, :, start - seen.start : start - seen.start + step]
            yield Tile(rows, slice(start, start + own.shape[1]), own)


def _is_whole(tile: Tile, q: Tensor, k: Tensor) -> bool:
    return tile.queries == slice(0, q.shape[1]) and tile.keys == slice(0, k.shape[1])


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    return None if mask is None else like.new_full(mask.shape, -torch.inf).masked_fill_(mask, 0)


def _fused_forward(
    q: Tensor, k: Tensor, v: Tensor, tile: Tile, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    # This op checks nothing: it must get no empty tensor, and no stride in the last dimension.
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *(x.transpose(1, 2) for x in (q, k, v)),
        is_causal=tile.causal,
        attn_mask=_additive(tile.mask, q),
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
        attn_mask=_additive(tile.mask, q),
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
    scores = scores_of(q, k, config).masked_fill_(~tile.mask, -torch.inf)
    # A query may see no key of this tile. Its output is then 0, whatever weight the merge gives it.
    highest = scores.amax(dim=-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    weights = scores.sub_(highest).exp_()
    total = weights.sum(dim=-1, keepdim=True).clamp_(min=1)
    if config.dropout:
        weights *= sdpa_blocks.dropout_factors(weights, config, generator)
    out = sdpa_blocks.weighted_values(weights, v) / total.transpose(1, 2)
    return out.to(q.dtype), (highest + total.log()).squeeze(-1).transpose(1, 2)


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
    weights = (scores - lse.transpose(1, 2)[..., None]).masked_fill_(~tile.mask, -torch.inf).exp_()
    grouped_grad = to_groups(grad, kv_heads)
    weights_grad = (grouped_grad @ v.permute(0, 2, 3, 1).to(exact)).view_as(weights)
    kept = weights
    if config.dropout:
        factors = sdpa_blocks.dropout_factors(weights, config, generator)
        kept, weights_grad = weights * factors, weights_grad.mul_(factors)
    mean = (grad * out).sum(dim=-1, keepdim=True).transpose(1, 2)
    scores_grad = weights_grad.sub_(mean).mul_(weights).mul_(merge.scale_of(config, q))
    if config.softcap is not None:
        scores_grad *= 1 - scores.div_(config.softcap).square_()
    kept, scores_grad = (x.reshape(len(q), kv_heads, -1, k.shape[1]) for x in (kept, scores_grad))
    return [
        from_groups(scores_grad @ k.transpose(1, 2).to(exact), heads),
        (scores_grad.mT @ to_groups(q, kv_heads).to(exact)).transpose(1, 2),
        (kept.mT @ grouped_grad).transpose(1, 2),
    ]
