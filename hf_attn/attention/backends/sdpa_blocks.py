"""SDPA under autograd: on whole rows, on blocks of queries, or under a given mask.

The `sdpa` backend, top-k attention, grids and decoding all end here.
Tensors are [B, length, heads, dim] unless stated.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig, SeededConfig, seeded, visible
from hf_attn.attention.backends.common import HALF
from hf_attn.attention.boundaries import restrict
from hf_attn.attention.first_order import first_order_only
from hf_attn.attention.lse_merge import pad_heads, scale_of

BLOCK = 256  # queries in one block


def attend_rows(q: Tensor, k: Tensor, v: Tensor, config: AttentionConfig) -> Tensor:
    """Attention for one sample a row. Above one block of queries, `needs_scores` must be false."""
    queries, keys = q.shape[1], k.shape[1]
    windowed = window_hides_keys(queries, keys, config)
    # SDPA's own causal mask aligns top-left, which is ours only on a square.
    unmasked = not windowed and (not config.causal or queries in (1, keys))
    if unmasked and not needs_scores(config):
        return _fused(q, k, v, None, config, causal=config.causal and queries > 1)
    if queries <= BLOCK:
        _, seen, mask = next(blocks(queries, keys, config, q.device, BLOCK))
        return attend_masked(q, k[:, seen], v[:, seen], mask, config, None)
    if queries < keys < 2 * queries and not windowed:
        # A short past: idle queries in front make it square, which beats working in blocks.
        square = F.pad(q, (0, 0, 0, 0, keys - queries, 0))
        return _fused(square, k, v, None, config, causal=True)[:, keys - queries :]
    return attend_in_blocks(q, k, v, config)


def attend_in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig,
    sinks: Tensor | None = None,
    chosen: Tensor | None = None,
    first_key: int = 0,
) -> Tensor:
    """Attention for one sample a row, a block of queries at a time.

    With `chosen` [B, T, k], a query sees only the keys that it names, counting from `first_key`.
    """
    out: Tensor = _Blockwise.apply(q, k, v, sinks, chosen, first_key, seeded(config))
    return out


def attend_masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    config: AttentionConfig,
    sinks: Tensor | None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`mask` [1 or B, 1 or H, T, S] alone says what is seen. A query that sees nothing gives 0."""
    if sinks is None and not needs_scores(config):
        return _fused(q, k, v, mask, config, causal=False)
    scores = scores_of(q, k, config)
    scores = restrict(scores, mask) if mask.dtype == torch.bool else scores + mask
    # A sink is one more key, whose value is 0. Without sinks it only catches rows that see nothing.
    if sinks is None:
        blind = scores.amax(dim=-1, keepdim=True) == -torch.inf
        sink = torch.where(blind, 0.0, -torch.inf).to(scores.dtype)
    else:
        sink = sinks.to(scores.dtype).view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, sink], dim=-1).softmax(dim=-1)[..., :-1]
    if config.dropout:
        weights = weights * dropout_factors(weights, config, generator)
    return weighted_values(weights, v).to(q.dtype)


def scores_of(q: Tensor, k: Tensor, config: AttentionConfig) -> Tensor:
    """The scaled and capped scores [B, H, T, S], in at least fp32."""
    exact = torch.promote_types(q.dtype, torch.float32)
    grouped = to_groups(q, k.shape[2]).to(exact) * scale_of(config, q)
    scores = (grouped @ k.permute(0, 2, 3, 1).to(exact)).view(len(q), q.shape[2], q.shape[1], -1)
    if config.softcap is not None:
        scores = torch.tanh(scores / config.softcap) * config.softcap
    return scores


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    """The output [B, T, H, Dv] for the weights [B, H, T, S], in the weights' dtype."""
    grouped = weights.reshape(len(v), v.shape[2], -1, v.shape[1])
    return from_groups(grouped @ v.transpose(1, 2).to(weights.dtype), weights.shape[1])


def chosen_mask(indices: Tensor, keys: int) -> Tensor:
    """[..., keys]: whether `indices` [..., k] name each key. Those out of range name none."""
    indices = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    return chosen.scatter(-1, indices, True)[..., :keys]


def dropout_generator(config: AttentionConfig, device: torch.device) -> torch.Generator | None:
    """Dropout's own random stream, which forward and backward each draw from its start."""
    if not isinstance(config, SeededConfig):
        return None
    return torch.Generator(device).manual_seed(config.seed)


def dropout_factors(
    weights: Tensor, config: AttentionConfig, generator: torch.Generator | None
) -> Tensor:
    """What dropout multiplies each weight by."""
    kept = torch.rand(weights.shape, device=weights.device, generator=generator) >= config.dropout
    return kept.to(weights.dtype) / (1 - config.dropout)


def to_groups(x: Tensor, kv_heads: int) -> Tensor:
    """[B, Hkv, group * T, D]: the heads that share a KV head, stacked so that K is not copied."""
    return x.transpose(1, 2).reshape(len(x), kv_heads, -1, x.shape[-1])


def from_groups(x: Tensor, heads: int) -> Tensor:
    """The inverse of `to_groups`."""
    return x.view(len(x), heads, -1, x.shape[-1]).transpose(1, 2)


def attend_one_query(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Decoding, with k and v as a cache holds them, [B, Hkv, S, D], and a mask [B, 1, 1, S].

    The query heads that share a KV head stand in as its queries, so the cache is read once.
    """
    batch, kv_heads, _, dim = k.shape
    out = F.scaled_dot_product_attention(
        q.reshape(batch, kv_heads, -1, dim), k, v, mask, scale=scale
    )
    return out.reshape(batch, 1, -1, v.shape[-1])


def needs_scores(config: AttentionConfig) -> bool:
    """Whether the fused kernel lacks an option. With dropout it would keep all its scores."""
    return config.softcap is not None or config.dropout > 0


def window_hides_keys(queries: int, keys: int, config: AttentionConfig) -> bool:
    return config.sliding_window is not None and config.sliding_window < max(queries, keys)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, config: AttentionConfig, *, causal: bool
) -> Tensor:
    (_, queries, heads, dim), (_, _, kv_heads, v_dim), scale = q.shape, v.shape, config.scale
    if dim != v_dim:  # Unequal sizes would fall to the math kernel.
        config, q, k, v = pad_heads(config, q, k, v)
        return _fused(q, k, v, mask, config, causal=causal)[..., :v_dim]
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        mask = mask.to(q.dtype)
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if queries == 1 and (mask is None or mask.shape[1] == 1):
        return attend_one_query(q, k, v, mask, scale)
    q, group = q.transpose(1, 2), heads // kv_heads
    if group == 1 or _fuses_gqa(q, mask):
        out = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=group > 1
        )
        return out.transpose(1, 2)
    members = []
    for member in range(group):
        own = mask if mask is None or mask.shape[1] == 1 else mask[:, member::group]
        out = F.scaled_dot_product_attention(
            q[:, member::group], k, v, own, is_causal=causal, scale=scale
        )
        members.append(out.transpose(1, 2))
    return torch.stack(members, dim=3).flatten(2, 3)


def _fuses_gqa(q: Tensor, mask: Tensor | None) -> bool:
    """On CUDA only the flash kernel takes `enable_gqa`; other calls would keep their scores."""
    if not q.is_cuda:
        return True
    return mask is None and q.dtype in HALF and torch.cuda.get_device_capability(q.device) >= (8, 0)


def blocks(
    queries: int, keys: int, config: AttentionConfig, device: torch.device, height: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each block of queries, the keys within its reach, and the mask between them."""
    reach = config.sliding_window or queries + keys
    for start in range(0, queries, height):
        stop = min(start + height, queries)
        first, last = start + keys - queries, stop + keys - queries  # as positions among the keys
        low, high = (
            max(0, first - reach + 1),
            min(keys, last if config.causal else last + reach - 1),
        )
        query, key = (
            torch.arange(first, last, device=device),
            torch.arange(low, high, device=device),
        )
        yield slice(start, stop), slice(low, high), visible(config, query[:, None], key)[None, None]


def _chosen_blocks(
    q: Tensor, k: Tensor, chosen: Tensor | None, first_key: int, config: AttentionConfig
) -> Iterator[tuple[slice, slice, Tensor]]:
    for rows, seen, mask in blocks(q.shape[1], k.shape[1], config, q.device, BLOCK):
        if chosen is not None:
            places = chosen[:, rows] - (first_key + seen.start)
            mask = mask & chosen_mask(places, seen.stop - seen.start)[:, None]
        yield rows, seen, mask


class _Blockwise(torch.autograd.Function):
    """`attend_masked` on each block. Backward runs it again, so that no mask or score is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        chosen: Tensor | None,
        first_key: int,
        config: AttentionConfig,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks, chosen)
        ctx.first_key, ctx.config = first_key, config
        out, generator = (
            q.new_empty(*q.shape[:-1], v.shape[-1]),
            dropout_generator(config, q.device),
        )
        for rows, seen, mask in _chosen_blocks(q, k, chosen, first_key, config):
            block = q[:, rows], k[:, seen], v[:, seen]
            out[:, rows] = attend_masked(*block, mask, config, sinks, generator)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, chosen = ctx.saved_tensors
        inputs = [q, k, v] if sinks is None else [q, k, v, sinks]
        exact = torch.promote_types(q.dtype, torch.float32)
        totals = [torch.zeros_like(x, dtype=exact) for x in inputs]
        generator = dropout_generator(ctx.config, q.device)
        for rows, seen, mask in _chosen_blocks(q, k, chosen, ctx.first_key, ctx.config):
            places = [(slice(None), rows), (slice(None), seen), (slice(None), seen), ()]
            block = [x[at].detach().requires_grad_() for x, at in zip(inputs, places, strict=False)]
            with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
                sink = None if sinks is None else block[3]
                out = attend_masked(block[0], block[1], block[2], mask, ctx.config, sink, generator)
                grads = torch.autograd.grad(out, block, grad[:, rows])
            for total, at, own in zip(totals, places, grads, strict=False):
                total[at].add_(own)
        results = [total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)]
        return *results[:3], None if sinks is None else results[3], None, None, None
