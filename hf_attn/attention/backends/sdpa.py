"""The backend that runs everywhere: torch's fused kernel, one batch of equal segments at a time."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.backends.sdpa_blocks import attend_rows
from hf_attn.attention.call import Kernel
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.layout import upload
from hf_attn.attention.seq_info import SeqInfo

# Batching costs a copy of q, k, v and the output. Above this mean length, that outweighs the calls
# that it saves.
BATCH_BELOW = 64


@dataclass(frozen=True, kw_only=True)
class Plan:
    groups: list[tuple[int, int, int]]  # how many segments, their query length, their key length
    q_order: tuple[Tensor, Tensor] | None  # puts equal segments side by side; and its inverse
    kv_order: tuple[Tensor, Tensor] | None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    if seq_info is None:
        return attend_rows(q, k, v, config, sinks)
    plan = seq_info._once(("sdpa", q.device), lambda: _plan(seq_info, q.device))
    q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
    if plan.q_order and plan.kv_order:
        q = _reorder(q, *plan.q_order)
        k, v = _reorder(k, *plan.kv_order), _reorder(v, *plan.kv_order)
    # One split, not a slice for each segment: a slice's backward fills a tensor as big as the pack.
    q_sizes = [count * length for count, length, _ in plan.groups]
    kv_sizes = [count * length for count, _, length in plan.groups]
    parts = zip(plan.groups, q.split(q_sizes), k.split(kv_sizes), v.split(kv_sizes), strict=True)
    outputs = []
    for (count, _, _), *tensors in parts:
        q_rows, k_rows, v_rows = (tensor.unflatten(0, (count, -1)) for tensor in tensors)
        outputs.append(attend_rows(q_rows, k_rows, v_rows, config, sinks).flatten(0, 1))
    out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    if plan.q_order:
        out = _reorder(out, *reversed(plan.q_order))
    return out.unsqueeze(0)


def _plan(seq_info: SeqInfo, device: torch.device) -> Plan:
    shapes = list(zip(seq_info.lengths, seq_info.kv_lengths, strict=True))
    members = defaultdict(list)
    for index, shape in enumerate(shapes):
        members[shape].append(index)
    calls_saved = len(shapes) - len(members)
    if len(members) == 1 or calls_saved * BATCH_BELOW < seq_info._totals[1]:
        groups: list[tuple[int, int, int]] = []
        for shape in shapes:  # equal neighbours are batched for free
            count = groups.pop()[0] if groups and groups[-1][1:] == shape else 0
            groups.append((count + 1, *shape))
        return Plan(groups=groups, q_order=None, kv_order=None)

    group_of = {shape: number for number, shape in enumerate(members)}

    def order(lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        forward = np.repeat([group_of[shape] for shape in shapes], lengths).argsort(kind="stable")
        return upload(forward, device), upload(forward.argsort(), device)

    return Plan(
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

KERNELS = (Kernel(name="scaled_dot_product_attention", unsupported=lambda _: None, attend=attend),)
