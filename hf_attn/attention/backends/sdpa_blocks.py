"""The `sdpa` backend on rows of equal length: whole, in blocks of queries, or under a mask.

Tensors are [B, length, heads, dim] unless stated.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.attention.call import HALF
from hf_attn.attention.config import AttentionConfig, visible
from hf_attn.attention.layout import restrict

BLOCK = 256  # queries in one block


def attend_rows(
    q: Tensor, k: Tensor, v: Tensor, config: AttentionConfig, sinks: Tensor | None
) -> Tensor:
    """Each row is one sample."""
    queries, keys = q.shape[1], k.shape[1]
    windowed = config.sliding_window is not None and config.sliding_window < max(queries, keys)
    # SDPA's own causal mask aligns top-left, which is ours only on a square.
    unmasked = not windowed and (not config.causal or queries in (1, keys))
    if unmasked and not _needs_scores(config, sinks):
        return _fused(q, k, v, None, config.scale, causal=config.causal and queries > 1)
    if queries <= BLOCK:
        _, seen, mask = next(_blocks(queries, keys, config, q.device))
        return attend_masked(q, k[:, seen], v[:, seen], mask, config, sinks)
    if queries < keys < 2 * queries and not (windowed or _needs_scores(config, sinks)):
        # A short past: idle queries in front make it square, which beats working in blocks.
        square = F.pad(q, (0, 0, 0, 0, keys - queries, 0))
        return _fused(square, k, v, None, config.scale, causal=True)[:, keys - queries :]
    out: Tensor = _Blockwise.apply(q, k, v, sinks, config)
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
    if not _needs_scores(config, sinks):
        return _fused(q, k, v, mask, config.scale, causal=False)
    (batch, queries, heads, dim), kv_heads = q.shape, k.shape[2]
    exact = torch.promote_types(q.dtype, torch.float32)
    # The query heads that share a KV head are stacked along the length: K and V stay as they are.
    stacked = q.transpose(1, 2).reshape(batch, kv_heads, -1, dim).to(exact)
    stacked = stacked * (dim**-0.5 if config.scale is None else config.scale)
    scores = (stacked @ k.permute(0, 2, 3, 1).to(exact)).view(batch, heads, queries, -1)
    if config.softcap is not None:
        scores = torch.tanh(scores / config.softcap) * config.softcap
    scores = restrict(scores, mask) if mask.dtype == torch.bool else scores + mask
    # A sink is one more key, whose value is 0. Without sinks it only catches rows that see nothing.
    if sinks is None:
        blind = scores.amax(dim=-1, keepdim=True) == -torch.inf
        sink = torch.where(blind, 0.0, -torch.inf).to(exact)
    else:
        sink = sinks.to(exact).view(1, heads, 1, 1).expand(batch, heads, queries, 1)
    weights = torch.cat([scores, sink], dim=-1).softmax(dim=-1)[..., :-1]
    if config.dropout:
        kept = torch.rand(weights.shape, device=q.device, generator=generator) >= config.dropout
        weights = weights * kept / (1 - config.dropout)
    out = weights.reshape(batch, kv_heads, -1, k.shape[1]) @ v.transpose(1, 2).to(exact)
    return out.view(batch, heads, queries, -1).transpose(1, 2).to(q.dtype)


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


def _needs_scores(config: AttentionConfig, sinks: Tensor | None) -> bool:
    """Whether the fused kernel lacks an option. With dropout it would keep all its scores."""
    return config.softcap is not None or sinks is not None or config.dropout > 0


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, *, causal: bool
) -> Tensor:
    (_, queries, heads, dim), (_, _, kv_heads, v_dim) = q.shape, v.shape
    if dim != v_dim:  # Unequal sizes would fall to the math kernel. Zeros change no score.
        q, k, v = (F.pad(x, (0, max(dim, v_dim) - x.shape[-1])) for x in (q, k, v))
        scale = dim**-0.5 if scale is None else scale
        return _fused(q, k, v, mask, scale, causal=causal)[..., :v_dim]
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


def _blocks(
    queries: int, keys: int, config: AttentionConfig, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each block of queries, the keys within its reach, and the mask between them."""
    reach = config.sliding_window or queries + keys
    for start in range(0, queries, BLOCK):
        stop = min(start + BLOCK, queries)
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


class _Blockwise(torch.autograd.Function):
    """Attention a block of queries at a time. Backward redoes each block, so no score is kept."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, config: AttentionConfig
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.config = config
        ctx.seed = int(torch.randint(2**62, (), device="cpu")) if config.dropout else None
        generator = _generator(ctx.seed, q.device)
        out = q.new_empty(*q.shape[:-1], v.shape[-1])
        for rows, seen, mask in _blocks(q.shape[1], k.shape[1], config, q.device):
            block = q[:, rows], k[:, seen], v[:, seen]
            out[:, rows] = attend_masked(*block, mask, config, sinks, generator)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        exact = torch.promote_types(q.dtype, torch.float32)
        inputs = [q, k, v] if sinks is None else [q, k, v, sinks]
        totals = [torch.zeros_like(x, dtype=exact) for x in inputs]
        generator = _generator(ctx.seed, q.device)
        for rows, seen, mask in _blocks(q.shape[1], k.shape[1], ctx.config, q.device):
            places = [(slice(None), rows), (slice(None), seen), (slice(None), seen), ()]
            block = [x[at].detach().requires_grad_() for x, at in zip(inputs, places, strict=False)]
            with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
                sink = None if sinks is None else block[3]
                out = attend_masked(block[0], block[1], block[2], mask, ctx.config, sink, generator)
                grads = torch.autograd.grad(out, block, grad[:, rows])
            for total, at, part in zip(totals, places, grads, strict=False):
                total[at] += part
        results = [total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)]
        return *results[:3], None if sinks is None else results[3], None


def _generator(seed: int | None, device: torch.device) -> torch.Generator | None:
    """Dropout's own random stream, which backward can replay."""
    return None if seed is None else torch.Generator(device).manual_seed(seed)
