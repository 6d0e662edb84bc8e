"""The CUDA varlen kernels that ship with PyTorch: flash, and memory-efficient for the rest.

Both are called as aten ops. The public `varlen_attn` wraps the same flash op, but has no dropout,
and its GQA argument differs between torch 2.11 and 2.13.

The memory-efficient kernel, which is also xformers' cutlass op, pads every segment to the longest,
in its log-sum-exp and in its backward's workspace. One sample of 8,192 tokens among 199 short ones,
with 32 heads of 128, would take 25 GiB. So it gets a pack in runs of neighbouring segments.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.common import (
    HALF,
    Call,
    Kernel,
    flash_limits,
    flash_window,
    has_small_shared_memory,
    needs_gpu,
    repeat_heads,
    sum_heads,
    varlen_arguments,
)
from hf_attn.attention.boundaries import positions_within, upload
from hf_attn.attention.first_order import first_order_only
from hf_attn.attention.lse_merge import Gradients, Passes
from hf_attn.attention.seq_info import SeqInfo

NO_MASK, CAUSAL_BOTTOM_RIGHT = 0, 2  # the memory-efficient op's custom_mask_type
Bounds = tuple[Tensor | None, Tensor | None, int, int]  # cumulative lengths, and the longest
BLOCK = 64  # The workspace holds a segment's tokens in whole blocks.
# One call pads its segments to at most this many times the pack's tokens, or to SMALL_CALL tokens.
MOST_PADDING, SMALL_CALL = 4, 16384


def _flash_unsupported(call: Call) -> str | None:
    if reason := needs_gpu(call, (8, 0)) or flash_limits(call):
        return reason
    if call.softcap:
        return "has no softcap"
    if not torch.backends.cuda.is_flash_attention_available():
        return "is not part of this build of torch"
    # torch's own rule. With dropout, the launcher would silently start no backward kernel.
    if call.backward and call.padded_dim > 192 and has_small_shared_memory(call.capability):
        if call.padded_dim <= 224:
            return f"cannot train head sizes from 193 to 224 on this GPU, got {call.padded_dim}"
        if call.dropout:
            return "cannot train head sizes above 192 with dropout on this GPU"
    return None


def _flash(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo | None, config: AttentionConfig
) -> Tensor:
    if seq_info is not None:
        out, _ = _flash_forward(q.squeeze(0), k.squeeze(0), v.squeeze(0), seq_info, config)
        return out.unsqueeze(0)
    rows: Tensor = torch.ops.aten._flash_attention_forward(
        *(q, k, v, None, None, q.shape[1], k.shape[1], config.dropout, config.causal, False),
        **_flash_options(config),
    )[0]
    return rows


def _flash_forward(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        *(q, k, v, *varlen_arguments(seq_info), config.dropout, config.causal, False),
        **_flash_options(config),
    )
    return out, lse.T


def _flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seq_info: SeqInfo,
    config: AttentionConfig,
) -> Gradients:
    # Without dropout the random state is not read, so it can stay uninitialised.
    state = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    grads: Gradients = torch.ops.aten._flash_attention_backward(
        *(grad, q, k, v, out, lse.T.contiguous(), *varlen_arguments(seq_info)),
        *(0.0, config.causal, *state),
        **_flash_options(config),
    )
    return grads


def _flash_options(config: AttentionConfig) -> dict[str, float | None]:
    left, right = flash_window(config) or (None, None)
    return {"scale": config.scale, "window_size_left": left, "window_size_right": right}


def _efficient_unsupported(call: Call) -> str | None:
    oldest = (8, 0) if call.dtype == torch.bfloat16 else (5, 0)
    if reason := needs_gpu(call, oldest):
        return reason
    if call.softcap:
        return "has no softcap"
    if call.dtype not in (*HALF, torch.float32):
        return f"needs fp32, fp16 or bf16, got {call.dtype}"
    step = 16 // call.dtype.itemsize
    if call.head_dim % step or call.v_head_dim % step:
        return (
            f"needs head sizes that are multiples of {step}, got {call.head_dim}, {call.v_head_dim}"
        )
    if call.dropout and call.packed:
        return "is not known to replay dropout in the backward pass of a pack"
    if call.window and not call.causal:
        return "has no bidirectional window"
    if call.window and call.backward and not call.square:
        return "cannot train a window when query and key lengths differ"
    return None


def _efficient_op(
    q: Tensor, k: Tensor, v: Tensor, bounds: Bounds, config: AttentionConfig, with_lse: bool
) -> tuple[Tensor, ...]:
    """The output, the padded log-sum-exp, and dropout's seed and offset."""
    mask_type = CAUSAL_BOTTOM_RIGHT if config.causal else NO_MASK
    results: tuple[Tensor, ...] = torch.ops.aten._efficient_attention_forward(
        *(q, k, v, None, *bounds, config.dropout, mask_type, with_lse),
        scale=config.scale,
        window_size=config.sliding_window,
    )
    return results[:4]


def _efficient_backward_op(
    grad: Tensor, saved: Sequence[Tensor], bounds: Bounds, config: AttentionConfig
) -> tuple[Tensor, ...]:
    """The gradients, given q, k, v and the results of `_efficient_op`."""
    q, k, v, out, lse, seed, offset = saved
    mask_type = CAUSAL_BOTTOM_RIGHT if config.causal else NO_MASK
    grads: tuple[Tensor, ...] = torch.ops.aten._efficient_attention_backward(
        *(grad.contiguous(), q, k, v, None, out, *bounds, lse),
        *(config.dropout, seed, offset, mask_type, False),
        scale=config.scale,
        window_size=config.sliding_window,
    )
    return grads[:3]


class _Efficient(torch.autograd.Function):
    """The op's own autograd formula forgets the window, and so gives wrong gradients."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Bounds, config: AttentionConfig
    ) -> Tensor:
        results = _efficient_op(q, k, v, bounds, config, any(ctx.needs_input_grad))
        ctx.save_for_backward(q, k, v, *results)
        ctx.bounds, ctx.config = bounds, config
        return results[0]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_efficient_backward_op(grad, ctx.saved_tensors, ctx.bounds, ctx.config), None, None


def _efficient(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo | None, config: AttentionConfig
) -> Tensor:
    rows = (None, None, q.shape[1], k.shape[1])
    bounds = rows if seq_info is None else varlen_arguments(seq_info)
    k, v = repeat_heads(k, q.shape[2]), repeat_heads(v, q.shape[2])
    out: Tensor = _Efficient.apply(q, k, v, bounds, config)
    return out


def _efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    k, v = repeat_heads(k[None], q.shape[1]), repeat_heads(v[None], q.shape[1])
    out, lse, _, _ = _efficient_op(q[None], k, v, varlen_arguments(seq_info), config, True)
    return out[0], unpad_lse(lse, seq_info)


def _efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seq_info: SeqInfo,
    config: AttentionConfig,
) -> Gradients:
    heads, kv_heads = q.shape[1], k.shape[1]
    inputs = q[None], repeat_heads(k[None], heads), repeat_heads(v[None], heads)
    no_dropout = torch.zeros((), dtype=torch.int64, device="cpu")
    saved = *inputs, out[None], pad_lse(lse, seq_info), no_dropout, no_dropout
    dq, dk, dv = _efficient_backward_op(grad[None], saved, varlen_arguments(seq_info), config)
    return dq[0], sum_heads(dk[0], kv_heads), sum_heads(dv[0], kv_heads)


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


KERNELS = (
    Kernel(
        name="torch flash",
        unsupported=_flash_unsupported,
        differentiable=_flash,
        passes=Passes(forward=_flash_forward, backward=_flash_backward, pads_heads=True),
        traceable=True,
    ),
    with_bounded_padding(
        Kernel(
            name="torch memory-efficient",
            unsupported=_efficient_unsupported,
            differentiable=_efficient,
            passes=Passes(forward=_efficient_forward, backward=_efficient_backward),
        )
    ),
)
