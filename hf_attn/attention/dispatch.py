"""`run_attention`: check the call, and run it with or without torch.compile."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_attn.attention import eager, opaque, sparse
from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.boundaries import BUILD_BEFOREHAND
from hf_attn.attention.selection import select
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.attention.slices import Slices, check_totals, seq_info_of
from hf_attn.errors import InputError


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionContext:
    """What one call to `run_attention` needs besides q, k and v.

    >>> q = k = v = torch.ones(1, 1, 3, 8)
    >>> last_is_padding = AttentionContext(attention_mask=torch.tensor([[1, 1, 0]]))
    >>> run_attention(q, k, v, context=last_is_padding)[0, :, 0, 0].tolist()
    [1.0, 1.0, 0.0]

    Attributes:
        seq_info: The samples, over the rows laid end to end. `None` makes each row a sample.
        attention_mask: [B, S] with 0 for padding. The queries are its last T columns, and padded
            ones give zeros; in bidirectional attention with T != S it marks the keys alone.
            Or [B, 1 or H, T, S], boolean or additive, which replaces causality, window and chunks.
        sinks: [H], a logit for each head that joins every softmax and carries no value.
        indices: [B, T, k], for top-k attention: the places in its row of the keys that each query
            has chosen. It attends to those of them that it would see anyway, and to no other. An
            index that is out of range chooses nothing, and a query left with no key gives zeros.
    """

    seq_info: SeqInfo | None = None
    attention_mask: Tensor | None = None
    sinks: Tensor | None = None
    indices: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class SlicedContext(AttentionContext):
    """The context of a call from a model, whose entry has already read the batch into `Slices`."""

    slices: Slices | None = None  # in place of `seq_info`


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
    q, k, v = checked_inputs(q, k, v, context)
    attend = _compiled if torch.compiler.is_compiling() else eager.attend
    given = _slices_of(context, q, k), context.attention_mask, context.sinks, context.indices
    if torch.is_autocast_enabled(q.device.type):
        with torch.autocast(q.device.type, enabled=False):
            return attend(q, k, v, config, *given)
    return attend(q, k, v, config, *given)


def select_attention_backend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    config: AttentionConfig | None = None,
    context: AttentionContext | None = None,
) -> str:
    """The name of the backend that `run_attention` would use for the same arguments.

    >>> q = k = v = torch.randn(1, 4, 5, 8)  # on the CPU
    >>> select_attention_backend(q, k, v)
    'sdpa'
    """
    config, context = config or AttentionConfig(), context or AttentionContext()
    q, k, v = checked_inputs(q, k, v, context)
    given = _slices_of(context, q, k), context.attention_mask
    slices, mask = eager.slices_or_mask(q, k, config, *given)
    config, seq_info = eager.kernel_config(q, k, slices, config), seq_info_of(slices)
    masked = mask is not None
    if context.indices is not None and not masked:  # Samples above k keys need the blocks of sdpa.
        masked = (seq_info.max_seqlen_k if seq_info else k.shape[1]) > context.indices.shape[2]
    return select(q, k, v, seq_info, config, context.sinks, masked)[0]


def _slices_of(context: AttentionContext, q: Tensor, k: Tensor) -> Slices | None:
    if isinstance(context, SlicedContext) and context.slices is not None:
        return context.slices
    if context.seq_info is None:
        return None
    if context.attention_mask is None or context.attention_mask.ndim != 2:  # so there is no padding
        check_totals(context.seq_info, q.shape[0] * q.shape[1], k.shape[0] * k.shape[1])
    return Slices(context.seq_info)


def _compiled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig,
    slices: Slices | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor | None,
) -> Tensor:
    """`eager.attend`, reading so little of the boundaries that a new packing reuses the graph."""
    seq_info = seq_info_of(slices)
    if slices is not None and slices.depends_on_places(config):
        out: Tensor = _uncompiled(q, k, v, config, slices, mask, sinks, indices)
        return out
    if mask is not None and mask.ndim == 4 and slices is None:
        return eager.under_mask(q, k, v, config, mask, sinks, indices)
    if mask is not None:
        return opaque.attend(q, k, v, config, seq_info, mask, sinks, indices)
    plain = sinks is None and indices is None and config.chunk_size is None
    if slices is None:
        plain = plain and q.shape[1] <= k.shape[1]
    else:
        is_tree = slices.seq_info.segments.is_tree
        plain = plain and not is_tree and slices.suits_kernels(config, q.device)
    if plain and (kernel := select(q, k, v, seq_info, config, None)[1]).traceable:
        return eager.on_gathered_tokens(
            q, k, v, slices, lambda q, k, v: kernel.attend(q, k, v, seq_info, config, None)
        )
    if slices is not None and indices is not None:
        indices = sparse.packed_indices(indices, slices, k.shape[1])

    def in_one_op(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return opaque.attend(q, k, v, config, seq_info, None, sinks, indices)

    return eager.on_gathered_tokens(q, k, v, slices, in_one_op)


_uncompiled = torch.compiler.disable(eager.attend, reason=BUILD_BEFOREHAND)


def checked_inputs(
    q: Tensor, k: Tensor, v: Tensor, context: AttentionContext
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, checked, in one dtype, and viewed as [B, length, heads, dim]."""
    _check_shapes(q, k, v, context)
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise InputError(
            f"q, k and v need one floating dtype, got {q.dtype}, {k.dtype} and {v.dtype}. "
            "Cast them, or run under torch.autocast."
        )
    if not q.device == k.device == v.device:
        raise InputError(f"q, k and v are on {q.device}, {k.device} and {v.device}: use one device")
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
        raise InputError(
            "expected q [B, H, T, D], k [B, Hkv, S, D] and v [B, Hkv, S, Dv], with H a multiple of "
            f"Hkv, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    mask, sinks, full = context.attention_mask, context.sinks, (*q.shape[:3], k.shape[2])
    if context.seq_info is not None and not isinstance(context.seq_info, SeqInfo):
        raise InputError(f"seq_info must be a SeqInfo, got {type(context.seq_info).__name__}")
    if sinks is not None and sinks.shape != (q.shape[1],):
        raise InputError(
            f"sinks must be [{q.shape[1]}], one for each head, got {tuple(sinks.shape)}"
        )
    if (indices := context.indices) is not None and (
        indices.ndim != 3 or indices.shape[:2] != (full[0], full[2]) or indices.is_floating_point()
    ):
        raise InputError(
            f"indices must be integers [{full[0]}, {full[2]}, k], with k keys for each query, got "
            f"{indices.dtype} {tuple(indices.shape)}"
        )
    if mask is None or mask.shape == (full[0], full[3]):
        return
    # Not `n in (1, size)`, which torch.compile finds false if only `size` is symbolic.
    fits = (n == 1 or n == size for n, size in zip(mask.shape, full, strict=False))
    if mask.ndim != 4 or not all(fits):
        raise InputError(
            f"attention_mask must be {(full[0], full[3])} or broadcast to {full}, "
            f"got {tuple(mask.shape)}"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise InputError(f"a 4-D attention_mask must be boolean or additive, got {mask.dtype}")
