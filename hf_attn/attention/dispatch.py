"""`run_attention`: check the call, lay it out, choose a kernel, run it."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention import boundaries, opaque
from hf_attn.attention.backends.sdpa_blocks import attend_masked
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.layout import (
    Layout,
    Tokens,
    build_layout,
    check_totals,
    real_tokens,
    restrict,
    same_sample,
)
from hf_attn.attention.selection import select
from hf_attn.attention.seq_info import SeqInfo


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionContext:
    """What one call to `run_attention` needs besides q, k and v.

    Attributes:
        seq_info: The samples, over the rows laid end to end. `None` makes each row a sample.
        attention_mask: [B, S] with 0 for padding. The queries are its last T columns, and padded
            ones give zeros; in bidirectional attention with T != S it marks the keys alone.
            Or [B, 1 or H, T, S], boolean or additive, which replaces causality, window and chunks.
        sinks: [H], a logit for each head that joins every softmax and carries no value.
    """

    seq_info: SeqInfo | None = None
    attention_mask: Tensor | None = None
    sinks: Tensor | None = None
    _layout: Layout | None = field(default=None, repr=False)  # when an earlier layer worked it out


def run_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    config: AttentionConfig | None = None,
    context: AttentionContext | None = None,
) -> Tensor:
    """Attention within each sample, on the best kernel that can run it exactly.

    Takes q [B, H, T, D], k [B, Hkv, S, D] and v [B, Hkv, S, Dv]. Returns [B, T, H, Dv].

    >>> q = k = v = torch.randn(1, 4, 5, 8)
    >>> context = AttentionContext(seq_info=SeqInfo.from_lengths([3, 2]))
    >>> run_attention(q, k, v, context=context).shape
    torch.Size([1, 5, 4, 8])
    """
    config, context = config or AttentionConfig(), context or AttentionContext()
    q, k, v = _prepared(q, k, v, context)
    layout = _ready_layout(q, k, config, context)
    if layout is None and torch.compiler.is_compiling():
        return opaque.attend(
            q, k, v, config, context.seq_info, context.attention_mask, context.sinks
        )
    layout = layout or _host_layout(q, k, config, context)
    if torch.is_autocast_enabled(q.device.type):
        with torch.autocast(q.device.type, enabled=False):
            return _attend(q, k, v, layout, config, context.sinks)
    return _attend(q, k, v, layout, config, context.sinks)


def select_attention_backend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    config: AttentionConfig | None = None,
    context: AttentionContext | None = None,
) -> str:
    """The name of the backend that `run_attention` would use for the same arguments."""
    config, context = config or AttentionConfig(), context or AttentionContext()
    q, k, v = _prepared(q, k, v, context)
    layout = _ready_layout(q, k, config, context) or _host_layout(q, k, config, context)
    config = _kernel_config(q, k, layout, config)
    return select(q, k, v, layout.seq_info, config, context.sinks, layout.mask is not None)[0]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, config: AttentionConfig, sinks: Tensor | None
) -> Tensor:
    config, seq_info = _kernel_config(q, k, layout, config), layout.seq_info
    _, kernel = select(q, k, v, seq_info, config, sinks, layout.mask is not None)
    if layout.mask is not None:  # Only sdpa accepts one.
        return attend_masked(q, k, v, layout.mask, config, sinks)
    shape = (*q.shape[:-1], v.shape[-1])
    if seq_info is not None:
        q, k, v = _pack(q, layout.q_index), _pack(k, layout.kv_index), _pack(v, layout.kv_index)
    if q.shape[0] * q.shape[1] == 0:  # Zeros, tied to the inputs so that their gradients exist.
        nothing = sum(x[:0].sum() for x in (q, k, v, sinks) if x is not None)
        return q.new_zeros(shape) + nothing
    if torch.compiler.is_compiling() and (sinks is not None or not kernel.traceable):
        out = opaque.attend(q, k, v, config, seq_info, None, sinks)
    else:
        out = kernel.attend(q, k, v, seq_info, config, sinks)
    if layout.q_index is not None:
        padded = out.new_zeros(shape[0] * shape[1], *shape[2:])
        out = padded.index_copy(0, layout.q_index, out.squeeze(0))
    return out if seq_info is None else out.reshape(shape)


def _pack(rows: Tensor, index: Tensor | None) -> Tensor:
    tokens = rows.flatten(0, 1)
    return (tokens if index is None else tokens.index_select(0, index)).unsqueeze(0)


def _kernel_config(
    q: Tensor, k: Tensor, layout: Layout, config: AttentionConfig
) -> AttentionConfig:
    """Without the chunks, which the layout has made segments, or a window that hides nothing."""
    window, info = config.sliding_window, layout.seq_info
    if window is not None and not torch.compiler.is_compiling():
        longest = (info.max_seqlen_q, info.max_seqlen_k) if info else (q.shape[1], k.shape[1])
        window = window if window < max(longest) else None
    if window == config.sliding_window and config.chunk_size is None:
        return config
    return replace(config, sliding_window=window, chunk_size=None)


def _ready_layout(
    q: Tensor, k: Tensor, config: AttentionConfig, context: AttentionContext
) -> Layout | None:
    """The layout, if it takes no work on the host."""
    seq_info, mask = context.seq_info, context.attention_mask
    if context._layout is not None:
        return context._layout
    if mask is not None:
        return Layout(mask=mask) if mask.ndim == 4 and seq_info is None else None
    if config.chunk_size is not None:
        return None
    if seq_info is None:
        return Layout() if q.shape[1] <= k.shape[1] else None
    check_totals(seq_info, q.shape[0] * q.shape[1], k.shape[0] * k.shape[1])
    if not seq_info._regular:
        return None
    if seq_info.cu_seqlens_q.device != q.device:
        return None
    return Layout(seq_info=seq_info)


def _host_layout(
    q: Tensor, k: Tensor, config: AttentionConfig, context: AttentionContext
) -> Layout:
    seq_info, mask = context.seq_info, context.attention_mask
    if mask is not None and mask.ndim == 2:
        return build_layout(_masked_tokens(mask, q.shape[1], config, seq_info), config, q.device)

    def tokens() -> Tokens:
        return real_tokens(np.ones(q.shape[:2], bool), np.ones(k.shape[:2], bool), seq_info)

    if mask is not None:
        return Layout(mask=restrict(mask, same_sample(tokens(), q.device)))
    if seq_info is None:
        return build_layout(tokens(), config, q.device)
    key = (
        config.causal,
        config.sliding_window,
        config.chunk_size,
        q.shape[:2],
        k.shape[1],
        q.device,
    )
    return seq_info._once(key, lambda: build_layout(tokens(), config, q.device))


def _masked_tokens(
    mask: Tensor, queries: int, config: AttentionConfig, seq_info: SeqInfo | None
) -> Tokens:
    numbers = boundaries.read_mask(mask)
    (rows, keys), kv_real = numbers.shape, numbers > 0
    if seq_info is None and numbers.max(initial=0) > 1:
        if queries != keys:
            raise ValueError(
                f"a mask of segment numbers needs as many queries as keys, got {queries} and "
                f"{keys}. Pass a SeqInfo with kv_lengths."
            )
        seq_info = SeqInfo.from_lengths(boundaries.segment_lengths(numbers))
    aligned = config.causal or config.sliding_window or config.chunk_size
    if queries != keys and not aligned:
        return real_tokens(np.ones((rows, queries), bool), kv_real, seq_info)
    q_real = np.pad(kv_real, ((0, 0), (queries, 0)))[:, keys:]
    return real_tokens(q_real, kv_real, seq_info)


def _prepared(
    q: Tensor, k: Tensor, v: Tensor, context: AttentionContext
) -> tuple[Tensor, Tensor, Tensor]:
    """Checked, in one dtype, and viewed as [B, length, heads, dim]."""
    _check_shapes(q, k, v, context)
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise ValueError(
            f"q, k and v need one floating dtype, got {q.dtype}, {k.dtype} and {v.dtype}. "
            "Cast them, or run under torch.autocast."
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on {q.device}, {k.device} and {v.device}: use one device")
    return _token_major(q), _token_major(k), _token_major(v)


def _token_major(x: Tensor) -> Tensor:
    x = x.transpose(1, 2)
    return x if x.stride(-1) == 1 else x.contiguous()  # which every fused kernel needs


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, context: AttentionContext) -> None:
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.shape[1] > 0
        and q.shape[1] % k.shape[1] == 0
    ):
        raise ValueError(
            "expected q [B, H, T, D], k [B, Hkv, S, D] and v [B, Hkv, S, Dv], with H a multiple of "
            f"Hkv, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    mask, sinks, full = context.attention_mask, context.sinks, (*q.shape[:3], k.shape[2])
    if context.seq_info is not None and not isinstance(context.seq_info, SeqInfo):
        raise ValueError(f"seq_info must be a SeqInfo, got {type(context.seq_info).__name__}")
    if sinks is not None and sinks.shape != (q.shape[1],):
        raise ValueError(
            f"sinks must be [{q.shape[1]}], one for each head, got {tuple(sinks.shape)}"
        )
    if mask is None or mask.shape == (full[0], full[3]):
        return
    if mask.ndim != 4 or any(n not in (1, size) for n, size in zip(mask.shape, full, strict=True)):
        raise ValueError(
            f"attention_mask must be {(full[0], full[3])} or broadcast to {full}, "
            f"got {tuple(mask.shape)}"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"a 4-D attention_mask must be boolean or additive, got {mask.dtype}")
