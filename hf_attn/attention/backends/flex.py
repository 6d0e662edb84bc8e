"""The `flex` backend: a softcap on a GPU without flash-attn, through torch's flex attention.

Flex attention compiles a kernel for each size, so packs are padded to a power of two. The blocks of
padding are in no list, and the kernel skips them.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils._triton import has_triton

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends import common, sdpa
from hf_attn.attention.backends.common import HALF, Call, Kernel, needs_gpu
from hf_attn.attention.boundaries import Ints, positions_within, upload
from hf_attn.attention.lse_merge import Gradients, Passes
from hf_attn.attention.seq_info import SeqInfo, whole_rows

BLOCK = 128  # the size that all of flex attention's own kernel settings divide
FEWEST_BLOCKS = 8  # in a padded pack
MOST_GRAPHS = 256  # Each size, head count, dtype and mode is a graph. The default allows eight.
# For heads above 128 on a card with little shared memory, where torch's own choice does not fit.
SMALL_BACKWARD_BLOCKS = {"BLOCK_M1": 32, "BLOCK_N1": 32, "BLOCK_M2": 32, "BLOCK_N2": 32}
P = ParamSpec("P")
R = TypeVar("R")
_failures: list[str] = []  # Once compiling has failed, it is not tried again.


def _import_problem() -> str | None:
    return None if has_triton() else "needs Triton and a GPU that it supports"


def _unsupported(call: Call) -> str | None:
    if reason := needs_gpu(call, (8, 0)) or _import_problem():
        return reason
    if not call.softcap:
        return "is used only for a softcap"
    if call.dropout:
        return "has no dropout"
    if call.dtype not in (*HALF, torch.float32):
        return f"needs fp32, fp16 or bf16, got {call.dtype}"
    if not 16 <= call.padded_dim <= (256 if call.dtype in HALF else 128):
        return f"needs a head size from 16 to 256, or to 128 in fp32, got {call.padded_dim}"
    if not (call.square or call.backward or call.merged):
        return "is not used on a cache, whose growing length would compile it again and again"
    return None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo | None, config: AttentionConfig
) -> Tensor:
    seq_info = seq_info or whole_rows(q, k)
    out, _ = _forward(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), seq_info, config)
    return out.view(*q.shape[:-1], v.shape[-1])


def _forward(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    key = ("flex", config.causal, config.sliding_window, q.device)
    block_mask = seq_info.segments.cached(key, lambda: _block_mask(seq_info, config, q.device))
    queries, keys = block_mask.seq_lengths
    padded_q, padded_k, padded_v = (
        F.pad(x, (0, 0, 0, 0, 0, length - len(x)))
        for x, length in ((q, queries), (k, keys), (v, keys))
    )
    out, lse = attend_blocks(padded_q, padded_k, padded_v, block_mask, config)
    return out[: len(q)], lse[: len(q)]


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seq_info: SeqInfo,
    config: AttentionConfig,
) -> Gradients:
    """Flex attention's backward pass is reached only through autograd, so forward runs again."""
    with torch.inference_mode(False), torch.enable_grad():  # Both are needed inside a custom op.
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        own_out, own_lse = _forward(q, k, v, seq_info, config)
        own_grad = grad * (own_lse.detach() - lse).exp().unsqueeze(-1)
        lse_grad = (own_grad * (own_out.detach().to(lse.dtype) - out)).sum(dim=-1)
        dq, dk, dv = torch.autograd.grad(
            (own_out, own_lse), (q, k, v), (own_grad.to(q.dtype), lse_grad)
        )
    return dq, dk, dv


def attend_blocks(
    q: Tensor, k: Tensor, v: Tensor, block_mask: BlockMask, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp under a block mask. Tensors are [tokens, heads, dim]."""
    is_tight = q.shape[-1] > 128 and common.has_small_shared_memory(common.capability(q.device))
    options = SMALL_BACKWARD_BLOCKS if is_tight else None
    inputs = (x[None].transpose(1, 2) for x in (q, k, v))
    with (
        torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS),
        # Backward is compiled together with forward, so that its failure too reaches `or_on_sdpa`.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        out, lse = _compiled()(*inputs, block_mask, config.scale, config.softcap, options)
    return out.squeeze(0).transpose(0, 1), lse.squeeze(0).T


@cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    """Uncompiled, flex attention builds all scores. `fullgraph` makes that an error."""
    return torch.compile(_kernel, fullgraph=True, dynamic=False)


def _kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: BlockMask,
    scale: float | None,
    softcap: float | None,
    kernel_options: Any,
) -> tuple[Tensor, Tensor]:
    def cap(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if softcap is None else torch.tanh(score / softcap) * softcap

    grouped = q.shape[1] != k.shape[1]
    out, more = flex_attention(
        *(q, k, v, cap, block_mask, scale),
        enable_gqa=grouped,
        kernel_options=kernel_options,
        return_aux=AuxRequest(lse=True),
    )
    assert more.lse is not None
    return out, more.lse


def _block_mask(seq_info: SeqInfo, config: AttentionConfig, device: torch.device) -> BlockMask:
    """Each query sees one run of keys, so its first and last key describe the whole mask."""
    lengths, kv_lengths = np.array(seq_info.lengths), np.array(seq_info.kv_lengths)
    ends = np.repeat(kv_lengths.cumsum(), lengths)
    own = ends - np.repeat(lengths, lengths) + positions_within(lengths)
    first, last = ends - np.repeat(kv_lengths, lengths), own if config.causal else ends - 1
    if (window := config.sliding_window) is not None:
        first, last = np.maximum(first, own - window + 1), np.minimum(last, own + window - 1)

    rows, lowest, highest = np.unique(np.stack([np.arange(len(own)), first, last]) // BLOCK, axis=1)
    counts = highest - lowest + 1
    pairs = np.repeat((rows << 32) + lowest, counts) + positions_within(counts)
    q_blocks, kv_blocks = (
        max(FEWEST_BLOCKS, 2 ** ((total - 1) // BLOCK).bit_length())
        for total in seq_info.segments.totals
    )
    padding = 0, q_blocks * BLOCK - len(own)
    first_key, last_key = (
        upload(np.pad(keys, padding, constant_values=-1).astype(np.int32), device)
        for keys in (first, last)
    )

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first_key[query] <= key) & (key <= last_key[query])

    return listed_blocks(np.divmod(np.unique(pairs), 2**32), (q_blocks, kv_blocks), sees, device)


def listed_blocks(
    pairs: tuple[Ints, Ints],
    shape: tuple[int, int],
    sees: Callable[..., Tensor],
    device: torch.device,
) -> BlockMask:
    """The mask that applies `sees` within the given pairs of a query block and a key block.

    `BlockMask.from_kv_blocks` would go through a table with `shape`, of all blocks by all blocks.
    """
    key_counts, key_blocks = _lists(*pairs, *shape, device)
    query_counts, query_blocks = _lists(*pairs[::-1], *shape[::-1], device)
    return BlockMask(
        seq_lengths=(shape[0] * BLOCK, shape[1] * BLOCK),
        kv_num_blocks=key_counts,
        kv_indices=key_blocks,
        full_kv_num_blocks=None,
        full_kv_indices=None,
        q_num_blocks=query_counts,
        q_indices=query_blocks,
        full_q_num_blocks=None,
        full_q_indices=None,
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=sees,
    )


def _lists(
    rows: Ints, columns: Ints, row_count: int, column_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """From pairs of blocks: each row's count [1, 1, rows] and its columns [1, 1, rows, width]."""
    counts, order = np.bincount(rows, minlength=row_count), rows.argsort(kind="stable")
    width = min(column_count, max(32, 2 ** int(counts.max() - 1).bit_length()))
    table = np.zeros((row_count, width), np.int32)
    table[np.arange(width) < counts[:, None]] = columns[order]
    return upload(counts.astype(np.int32), device)[None, None], upload(table, device)[None, None]


def or_on_sdpa(on_flex: Callable[P, R], on_sdpa: Callable[P, R]) -> Callable[P, R]:
    """`on_flex`, or `on_sdpa` if this machine cannot compile it, which only a call can show."""

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _failures:
            try:
                return on_flex(*args, **kwargs)
            except BackendCompilerFailed as failure:
                _failures.append(str(failure))
                warnings.warn(
                    "Flex attention failed to compile, so its work runs on sdpa, which is much "
                    f"slower. For a softcap, flash-attn would do too. The cause: {failure}",
                    stacklevel=1,
                )
        return on_sdpa(*args, **kwargs)

    return run


KERNELS = (
    Kernel(
        name="flex attention",
        unsupported=_unsupported,
        differentiable=or_on_sdpa(_attend, sdpa.KERNELS[0].differentiable),
        passes=Passes(
            forward=or_on_sdpa(_forward, sdpa.PASSES.forward),
            backward=or_on_sdpa(_backward, sdpa.PASSES.backward),
            pads_heads=True,
        ),
        import_problem=_import_problem,
    ),
)
