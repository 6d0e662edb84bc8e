"""Attention written out in float64, a sample at a time. It shares no code with the backends.

It runs on the CPU whatever device its inputs are on, because Apple GPUs have no float64.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_attn.attention.config import AttentionConfig


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    kv_lengths: Sequence[int],
    config: AttentionConfig,
    sinks: Tensor | None = None,
) -> Tensor:
    """q [T, H, D], k [S, Hkv, D] and v [S, Hkv, Dv] give [T, H, Dv]."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.cpu().double().repeat_interleave(group, dim=1) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if config.scale is None else config.scale
    outputs = []
    samples = q.cpu().double().split(lengths), k.split(kv_lengths), v.split(kv_lengths)
    for queries, keys, values in zip(*samples, strict=True):
        scores = torch.einsum("ihd,jhd->hij", queries, keys) * scale
        if config.softcap is not None:
            scores = config.softcap * (scores / config.softcap).tanh()
        i = torch.arange(len(keys) - len(queries), len(keys))[:, None]
        j = torch.arange(len(keys))
        weights = scores.exp()
        if config.causal:
            weights = weights * (j <= i)
        if config.sliding_window is not None:
            weights = weights * ((i - j).abs() < config.sliding_window)
        if config.chunk_size is not None:
            weights = weights * (i // config.chunk_size == j // config.chunk_size)
        total = weights.sum(dim=-1, keepdim=True)
        if sinks is not None:
            total = total + sinks.cpu().double().exp()[:, None, None]
        outputs.append(torch.einsum("hij,jhd->ihd", weights / (total + (total == 0)), values))
    return torch.cat(outputs)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of the largest expected value. NaN counts as infinite."""
    if not expected.numel():
        return 0.0
    result, expected = (x.detach().cpu().double() for x in (result, expected))
    error = (result - expected).abs()
    size = expected.abs().max().item()
    return error.nan_to_num(nan=torch.inf).max().item() / (
        size if size > 1e-12 else 1.0
    )  # below that, 0 was expected
