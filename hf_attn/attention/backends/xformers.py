"""xformers' `memory_efficient_attention`, with its block-diagonal biases."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.common import Call, Kernel, load, needs_gpu, repeat_heads, sum_heads
from hf_attn.attention.backends.torch_varlen import pad_lse, unpad_lse, with_bounded_padding
from hf_attn.attention.first_order import without_second_order
from hf_attn.attention.lse_merge import Gradients, Passes
from hf_attn.attention.seq_info import SeqInfo


def _fmha() -> Any:
    return load("xformers.ops.fmha", "pip install xformers")


def _import_problem() -> str | None:
    fmha = _fmha()
    return fmha if isinstance(fmha, str) else None


def _unsupported(family: str, call: Call) -> str | None:
    if reason := needs_gpu(call, (5, 0)) or _import_problem():
        return reason
    if call.softcap:
        return "has no softcap"
    if call.window and not call.causal:
        return "has no bidirectional window"
    if call.dropout and family == "cutlass":
        return "is not known to replay dropout in the backward pass of a pack"
    if call.backward and call.dropout and call.padded_dim > 192:
        return "cannot train head sizes above 192 with dropout on every GPU"
    # The rest depends on how xformers was built, so ask it, about a small call of the same kind.
    fmha, keys = _fmha(), 2 if call.square else 3
    if not hasattr(fmha, family):
        return "is not part of this xformers"
    config = AttentionConfig(causal=call.causal, sliding_window=2 if call.window else None)
    empty = partial(torch.empty, device=call.device, dtype=call.dtype)
    dim, v_dim = [call.padded_dim] * 2 if family == "flash" else (call.head_dim, call.v_head_dim)
    inputs = fmha.Inputs(
        query=empty(1, 4, 1, dim),
        key=empty(1, 2 * keys, 1, dim),
        value=empty(1, 2 * keys, 1, v_dim),
        attn_bias=_bias([2, 2], [keys, keys], config, call.device),
        p=0.1 if call.dropout else 0.0,
        scale=1.0,
    )
    ops = getattr(fmha, family)
    reasons = ops.FwOp.not_supported_reasons(inputs)
    if call.backward and not reasons:
        reasons = ops.BwOp.not_supported_reasons(inputs)
    return f"has no kernel for this call: {'; '.join(reasons)}" if reasons else None


def _bias(
    lengths: Sequence[int], kv_lengths: Sequence[int], config: AttentionConfig, device: torch.device
) -> Any:
    # Built on the CPU and sent without waiting: xformers' own copy would synchronise.
    bias = _fmha().attn_bias.BlockDiagonalMask.from_seqlens(
        list(lengths), list(kv_lengths), device=torch.device("cpu")
    )
    for side in (bias.q_seqinfo, bias.k_seqinfo):
        side.seqstart = side.seqstart.to(device, non_blocking=True)
    if not config.causal:
        return bias
    square, window = lengths == kv_lengths, config.sliding_window
    if window is None:
        return bias.make_causal() if square else bias.make_causal_from_bottomright()
    if square:
        return bias.make_local_attention(window)
    return bias.make_local_attention_from_bottomright(window)


def _bias_of(seq_info: SeqInfo, config: AttentionConfig, device: torch.device) -> Any:
    key = ("xformers", config.causal, config.sliding_window, device)
    return seq_info.segments.cached(
        key, lambda: _bias(seq_info.lengths, seq_info.kv_lengths, config, device)
    )


def _attend(
    family: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
) -> Tensor:
    rows, queries, heads, _ = q.shape
    if seq_info is None:
        bias = _bias([queries] * rows, [k.shape[1]] * rows, config, q.device)
    else:
        bias = _bias_of(seq_info, config, q.device)
    ops = getattr(_fmha(), family)
    # xformers' own GQA layout has no backward, so the KV heads are repeated.
    tokens = (x.flatten(0, 1)[None] for x in (q, repeat_heads(k, heads), repeat_heads(v, heads)))
    out: Tensor = _fmha().memory_efficient_attention(
        *tokens, attn_bias=bias, p=config.dropout, scale=config.scale, op=(ops.FwOp, ops.BwOp)
    )
    return without_second_order(out.reshape(rows, queries, heads, -1))


def _forward(
    family: str, q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    op = getattr(_fmha(), family).FwOp
    out, lse = _fmha().memory_efficient_attention_forward_requires_grad(
        *(q[None], repeat_heads(k[None], q.shape[1]), repeat_heads(v[None], q.shape[1])),
        attn_bias=_bias_of(seq_info, config, q.device),
        scale=config.scale,
        op=op,
    )
    return out[0], lse[0].T if op.VARLEN_LSE_PACKED else unpad_lse(lse, seq_info)


def _backward(
    family: str,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seq_info: SeqInfo,
    config: AttentionConfig,
) -> Gradients:
    op, heads, kv_heads = getattr(_fmha(), family).BwOp, q.shape[1], k.shape[1]
    lse = lse.T.contiguous()[None] if op.VARLEN_LSE_PACKED else pad_lse(lse, seq_info)
    dq, dk, dv = _fmha().memory_efficient_attention_backward(
        *(grad[None], out[None], lse),
        *(q[None], repeat_heads(k[None], heads), repeat_heads(v[None], heads)),
        attn_bias=_bias_of(seq_info, config, q.device),
        scale=config.scale,
        op=op,
    )
    return dq[0], sum_heads(dk[0], kv_heads), sum_heads(dv[0], kv_heads)


def _kernel(family: str) -> Kernel:
    return Kernel(
        name=f"xformers {family}",
        unsupported=partial(_unsupported, family),
        differentiable=partial(_attend, family),
        passes=Passes(
            forward=partial(_forward, family),
            backward=partial(_backward, family),
            pads_heads=family == "flash",
        ),
        import_problem=_import_problem,
    )


KERNELS = (_kernel("flash"), with_bounded_padding(_kernel("cutlass")))
