"""xformers' `memory_efficient_attention`, with its block-diagonal biases."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_attn.attention.backends.libraries import load
from hf_attn.attention.call import Call, Kernel, needs_gpu, repeat_heads
from hf_attn.attention.config import AttentionConfig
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
    if call.sinks:
        return "has no attention sinks"
    if call.window and not call.causal:
        return "has no bidirectional window"
    if call.dropout and family == "cutlass":
        return "is not known to replay dropout in the backward pass of a pack"
    if call.backward and call.dropout and call.head_dim > 192:
        return "cannot train head sizes above 192 with dropout on every GPU"
    # The rest depends on how xformers was built, so ask it, about a small call of the same kind.
    fmha, keys = _fmha(), 2 if call.square else 3
    if not hasattr(fmha, family):
        return "is not part of this xformers"
    config = AttentionConfig(causal=call.causal, sliding_window=2 if call.window else None)
    empty = partial(torch.empty, device=call.device, dtype=call.dtype)
    inputs = fmha.Inputs(
        query=empty(1, 4, 1, call.head_dim),
        key=empty(1, 2 * keys, 1, call.head_dim),
        value=empty(1, 2 * keys, 1, call.v_head_dim),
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


def _attend(
    family: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    rows, queries, heads, _ = q.shape
    if seq_info is None:
        bias = _bias([queries] * rows, [k.shape[1]] * rows, config, q.device)
    else:
        key = ("xformers", config.causal, config.sliding_window, q.device)
        build = partial(_bias, seq_info.lengths, seq_info.kv_lengths, config, q.device)
        bias = seq_info._once(key, build)
    ops = getattr(_fmha(), family)
    # xformers' own GQA layout has no backward, so the KV heads are repeated.
    tokens = (x.flatten(0, 1)[None] for x in (q, repeat_heads(k, heads), repeat_heads(v, heads)))
    out: Tensor = _fmha().memory_efficient_attention(
        *tokens, attn_bias=bias, p=config.dropout, scale=config.scale, op=(ops.FwOp, ops.BwOp)
    )
    return out.reshape(rows, queries, heads, -1)


KERNELS = tuple(
    Kernel(
        name=f"xformers {family}",
        unsupported=partial(_unsupported, family),
        attend=partial(_attend, family),
        import_problem=_import_problem,
    )
    for family in ("flash", "cutlass")
)
