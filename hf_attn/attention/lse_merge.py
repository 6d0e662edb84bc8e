"""Attention in parts, merged by their log-sum-exp.

A query's log-sum-exp (`lse`) is the logarithm of its softmax's denominator. When its keys are
spread over several kernel calls, the whole result is the mean of the calls' outputs, weighted by
`exp(lse)`. An attention sink is one more such part, whose output is zero.

Most kernels pass no gradient through their log-sum-exp, so autograd cannot follow that merge. It
need not: a kernel's backward pass, given the merged output and log-sum-exp in place of its own,
returns exactly its part's share of the gradients.

Tensors are [tokens, heads, dim] here, and a log-sum-exp is [tokens, heads] in at least fp32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig, seeded
from hf_attn.attention.first_order import first_order_only
from hf_attn.attention.seq_info import SeqInfo, whole_rows

Gradients = tuple[Tensor, Tensor, Tensor]
Index = Tensor | slice | None  # which tokens; `None` is all of them


@dataclass(frozen=True, kw_only=True)
class Passes:
    """A kernel's forward and backward pass over one pack, outside autograd."""

    # (q, k, v, seq_info, config) -> (out, lse)
    forward: Callable[[Tensor, Tensor, Tensor, SeqInfo, AttentionConfig], tuple[Tensor, Tensor]]
    # (grad, q, k, v, out, lse, seq_info, config) -> (dq, dk, dv)
    backward: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, SeqInfo, AttentionConfig], Gradients
    ]
    pads_heads: bool = False  # The kernel needs K and V heads of one size.


@dataclass(frozen=True, kw_only=True)
class Part:
    """One kernel call. It holds a query at most once, and a key any number of times."""

    seq_info: SeqInfo
    q_index: Index = None
    kv_index: Index = None
    unmasked: bool = False  # Each query sees all of its segment's keys, whatever the config says.


def attend(
    passes: Passes,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    parts: Sequence[Part],
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    """Differentiable attention over the parts. Backward keeps no copy of a query or a key."""
    out: Tensor = _Merged.apply(q, k, v, sinks, passes, parts, seeded(config))
    return out


def attend_whole(
    passes: Passes,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    """`attend` with one part, for tensors as `Kernel.attend` takes and returns them."""
    part = Part(seq_info=seq_info or whole_rows(q, k))
    out = attend(passes, q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), [part], config, sinks)
    return out.view(*q.shape[:-1], v.shape[-1])


def forward(
    passes: Passes,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    parts: Sequence[Part],
    config: AttentionConfig,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp, outside autograd. A query in no part gives zeros."""
    v_dim = v.shape[-1]
    if passes.pads_heads:
        config, q, k, v = pad_heads(config, q, k, v)

    def run(part: Part) -> tuple[Tensor, Tensor]:
        inputs = take(q, part.q_index), take(k, part.kv_index), take(v, part.kv_index)
        return passes.forward(*inputs, part.seq_info, _config_of(part, config))

    if parts and parts[0].q_index is None:
        (out, lse), others = run(parts[0]), parts[1:]
    else:
        (out, lse), others = _result_without_keys(q, v), parts
    for part in others:
        out, at = out.to(lse.dtype), slice(None) if part.q_index is None else part.q_index
        out[at], lse[at] = combine(take(out, at), take(lse, at), *run(part))
    if sinks is not None:
        without_sinks, lse = lse, torch.logaddexp(lse, sinks.to(lse.dtype))
        out *= (without_sinks - lse).exp_().unsqueeze(-1)
    return out[..., :v_dim].to(q.dtype).contiguous(), lse


def backward(
    passes: Passes,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    parts: Sequence[Part],
    config: AttentionConfig,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, k, v and the sinks, given what `forward` returned.

    Gradients from several parts, or from several copies of a key, are summed in fp32.
    """
    grad, sizes, sinks_grad = grad.contiguous(), [x.shape[-1] for x in (q, k, v)], None
    if sinks is not None:
        share = (sinks.to(lse.dtype) - lse).exp_()
        sinks_grad = -(share * (grad.to(lse.dtype) * out).sum(-1)).sum(0).to(sinks.dtype)
    if passes.pads_heads:
        config, q, k, v, grad, out = pad_heads(config, q, k, v, grad, out)

    def run(part: Part) -> Gradients:
        own_grad, own_q, own_out, own_lse = (take(x, part.q_index) for x in (grad, q, out, lse))
        inputs = own_q, take(k, part.kv_index), take(v, part.kv_index), own_out, own_lse
        return passes.backward(own_grad, *inputs, part.seq_info, _config_of(part, config))

    totals: Sequence[Tensor]
    if len(parts) == 1 and parts[0].q_index is None and parts[0].kv_index is None:
        totals = run(parts[0])
    else:
        totals = [x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v)]
        for part in parts:
            indices = part.q_index, part.kv_index, part.kv_index
            for total, index, own in zip(totals, indices, run(part), strict=True):
                _add(total, index, own)
    dq, dk, dv = (x[..., :size].to(q.dtype) for x, size in zip(totals, sizes, strict=True))
    return dq, dk, dv, sinks_grad


def _result_without_keys(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp before any key. The latter is finite, to keep NaN away."""
    exact = torch.promote_types(q.dtype, torch.float32)
    lse = q.new_full(q.shape[:-1], torch.finfo(exact).min, dtype=exact)
    return q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=exact), lse


def combine(out: Tensor, lse: Tensor, more: Tensor, more_lse: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp over the keys of two results. It overwrites `out`."""
    total = torch.logaddexp(lse, more_lse)
    return out.lerp_(more.to(out.dtype), (more_lse - total).exp_().unsqueeze(-1)), total


def pad_heads(config: AttentionConfig, q: Tensor, *others: Tensor) -> tuple[Any, ...]:
    """The config and the tensors, with all heads padded to one size. Zeros change no score."""
    size = max(x.shape[-1] for x in (q, *others))
    if size != q.shape[-1]:
        config = replace(config, scale=scale_of(config, q))
    padded = (x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in (q, *others))
    return config, *padded


def scale_of(config: AttentionConfig, q: Tensor) -> float:
    """The factor on the scores."""
    return float(q.shape[-1] ** -0.5) if config.scale is None else config.scale


def _config_of(part: Part, config: AttentionConfig) -> AttentionConfig:
    return replace(config, causal=False, sliding_window=None) if part.unmasked else config


def take(tokens: Tensor, index: Index) -> Tensor:
    """The tokens at `index`. Only a tensor of indices copies them."""
    if index is None:
        return tokens
    return tokens[index] if isinstance(index, slice) else tokens.index_select(0, index)


def _add(total: Tensor, index: Index, tokens: Tensor) -> None:
    if isinstance(index, Tensor):
        total.index_add_(0, index, tokens.to(total.dtype))
    else:
        take(total, index).add_(tokens)


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        passes: Passes,
        parts: Sequence[Part],
        config: AttentionConfig,
    ) -> Tensor:
        out, lse = forward(passes, q, k, v, parts, config, sinks)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.passes, ctx.parts, ctx.config = passes, parts, config
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            grads = backward(ctx.passes, grad, q, k, v, out, lse, ctx.parts, ctx.config, sinks)
        return *grads, None, None, None
