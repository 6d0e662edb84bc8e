"""Attention outside torch.compile: slice the call, gather its tokens, run a kernel, scatter back.

Tensors are [B, length, heads, dim].
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_attn.attention import boundaries, lse_merge, sparse, tree_parts
from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.sdpa_blocks import attend_masked, chosen_mask
from hf_attn.attention.selection import on_best_kernel, select
from hf_attn.attention.seq_info import SeqInfo, whole_rows
from hf_attn.attention.slices import Slices, seq_info_of
from hf_attn.errors import InputError, UnsupportedError


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig,
    slices: Slices | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor | None,
) -> Tensor:
    """`run_attention`, for arguments that have been checked."""
    slices, mask = slices_or_mask(q, k, config, slices, mask)
    seq_info, asked = seq_info_of(slices), config
    config = kernel_config(q, k, slices, asked)
    if mask is not None:
        return under_mask(q, k, v, config, mask, sinks, indices)
    if not (q.shape[0] * q.shape[1] if seq_info is None else seq_info.segments.totals[0]):
        # Zeros, tied to the inputs so that their gradients exist.
        nothing = sum(x[:0].sum() for x in (q, k, v, sinks) if x is not None)
        return q.new_zeros(*q.shape[:-1], v.shape[-1]) + nothing

    if seq_info is not None and seq_info.segments.is_tree and indices is not None:
        if not asked.causal or asked.sliding_window or asked.chunk_size:
            raise UnsupportedError(
                "top-k attention with a window, chunks or no causality cannot follow shared "
                "prefixes: switch them off"
            )
        run = partial(sparse.attend, indices=indices, seq_info=sparse.whole_trees(seq_info))
    elif seq_info is not None and seq_info.segments.is_tree:
        parts = tree_parts.plan(seq_info, asked, q.device)
        run = partial(_on_tree, tree=seq_info, parts=parts)
    elif indices is not None:
        slices = slices or Slices(whole_rows(q, k))
        indices = sparse.packed_indices(indices, slices, k.shape[1])
        run = partial(sparse.attend, indices=indices, seq_info=slices.seq_info)
    else:
        run = partial(on_best_kernel, seq_info=seq_info)
    return on_gathered_tokens(q, k, v, slices, partial(run, config=config, sinks=sinks))


def under_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig,
    mask: Tensor,
    sinks: Tensor | None,
    indices: Tensor | None,
) -> Tensor:
    """Attention under a 4-D mask. Only `sdpa` takes one, so another backend's name is refused."""
    select(q, k, v, None, config, sinks, masked=True)
    if indices is not None:
        mask = boundaries.restrict(mask, chosen_mask(indices, k.shape[1])[:, None])
    return attend_masked(q, k, v, mask, config, sinks)


def plan_parts(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig,
    seq_info: SeqInfo | None,
    sinks: Tensor | None,
    backward: bool,
) -> tuple[lse_merge.Passes, list[lse_merge.Part], AttentionConfig]:
    """What `lse_merge.forward` and `lse_merge.backward` need to run a call that has no mask."""
    rows = seq_info or whole_rows(q, k)
    slices = Slices(rows).for_kernels(config, q.device)
    if rows.segments.is_tree:
        parts = tree_parts.plan(rows, config, q.device)
    else:
        part = lse_merge.Part(
            seq_info=slices.seq_info, q_index=slices.q_index, kv_index=slices.kv_index
        )
        parts = [part] if slices.seq_info.lengths else []
    config = kernel_config(q, k, slices, config)
    packing = seq_info if slices.seq_info is rows else slices.seq_info  # None for plain rows
    _, kernel = select(q, k, v, packing, config, sinks, merged=True, backward=backward)
    return kernel.passes, parts, config


def _on_tree(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: SeqInfo,
    parts: list[lse_merge.Part],
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    """Attention over a tree of shared prefixes, in the kernel calls that `tree_parts.plan` gave."""
    merged = len(parts) > 1 and not config.dropout
    _, kernel = select(q, k, v, tree, config, sinks, merged=merged)
    q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
    if merged:
        return lse_merge.attend(kernel.passes, q, k, v, parts, config, sinks)[None]

    # Here each query is in one part, so autograd can follow. It sums the gradients of a key's
    # copies in the dtype that they were copied from.
    def run(part: lse_merge.Part, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (lse_merge.take(x, part.kv_index).to(q.dtype)[None] for x in (k, v))
        return kernel.attend(
            lse_merge.take(q, part.q_index)[None], k, v, part.seq_info, config, sinks
        )

    if any(part.kv_index is not None for part in parts):
        exact = torch.promote_types(q.dtype, torch.float32)
        k, v = (x.to(exact) if x.requires_grad else x for x in (k, v))
    if len(parts) == 1:
        return run(parts[0], q, k, v)
    return torch.cat([checkpoint(run, part, q, k, v, use_reentrant=False) for part in parts], dim=1)


def slices_or_mask(
    q: Tensor, k: Tensor, config: AttentionConfig, slices: Slices | None, mask: Tensor | None
) -> tuple[Slices | None, Tensor | None]:
    """Slices that any kernel can run, or a 4-D mask. With neither, each row is a sample."""
    seq_info = seq_info_of(slices)
    if mask is not None and seq_info is not None and seq_info.segments.is_tree:
        raise UnsupportedError("an attention mask cannot follow shared prefixes: switch them off")
    if mask is not None and mask.ndim == 2:
        slices, mask = _slices_of_padded_rows(mask, q, config, seq_info), None
    if mask is not None:
        return None, mask if slices is None else boundaries.restrict(mask, slices.same_slice(q, k))
    if slices is None:
        if config.chunk_size is None and q.shape[1] <= k.shape[1]:
            return None, None
        slices = Slices(whole_rows(q, k))
    if slices.needs_dense_mask(config):
        return None, slices.dense_mask(config, q, k)
    return slices.for_kernels(config, q.device), None


def kernel_config(
    q: Tensor, k: Tensor, slices: Slices | None, config: AttentionConfig
) -> AttentionConfig:
    """The config for a kernel: no chunks, which are slices by now, and no needless window."""
    window, info = config.sliding_window, seq_info_of(slices)
    if window is not None:
        longest = (info.max_seqlen_q, info.max_seqlen_k) if info else (q.shape[1], k.shape[1])
        window = window if window < max(longest) else None
    if window == config.sliding_window and config.chunk_size is None:
        return config
    return replace(config, sliding_window=window, chunk_size=None)


def on_gathered_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slices: Slices | None,
    kernel: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Run `kernel` on the slices' tokens as one row. Other queries give zeros."""
    if slices is None:
        return kernel(q, k, v)
    out = kernel(_row(q, slices.q_index), _row(k, slices.kv_index), _row(v, slices.kv_index))
    if slices.q_index is not None:
        padded = out.new_zeros(q.shape[0] * q.shape[1], *out.shape[2:])
        out = padded.index_copy(0, slices.q_index.to(out.device), out.squeeze(0))
    return out.reshape(*q.shape[:-1], v.shape[-1])


def _row(rows: Tensor, index: Tensor | None) -> Tensor:
    tokens = rows.flatten(0, 1)
    return (tokens if index is None else tokens.index_select(0, index.to(rows.device)))[None]


def _slices_of_padded_rows(
    mask: Tensor, q: Tensor, config: AttentionConfig, seq_info: SeqInfo | None
) -> Slices | None:
    numbers, queries = boundaries.read_mask(mask), q.shape[1]
    (rows, keys), kv_real = numbers.shape, numbers > 0
    if seq_info is None and numbers.max(initial=0) > 1:
        if queries != keys:
            raise InputError(
                f"a mask of segment numbers needs as many queries as keys, got {queries} and "
                f"{keys}. Pass a SeqInfo with kv_lengths."
            )
        seq_info = SeqInfo.from_lengths(boundaries.segment_lengths(numbers))
    if seq_info is None and kv_real.all():
        return None
    q_real = np.pad(kv_real, ((0, 0), (queries, 0)))[:, keys:]
    if queries != keys and not (config.causal or config.sliding_window or config.chunk_size):
        q_real = np.ones((rows, queries), bool)  # The mask marks the keys alone.
    return Slices.of_rows(q_real, kv_real, seq_info, q.device)
