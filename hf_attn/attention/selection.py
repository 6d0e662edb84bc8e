"""Choosing the kernel for a call, from what each one says it cannot do."""

import logging
import operator
import os
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends import common, flash, flex, sdpa, torch_varlen, xformers
from hf_attn.attention.backends.common import Call, Kernel
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import InputError, UnsupportedError

logger = logging.getLogger("hf_attn")

BACKENDS: dict[str, tuple[Kernel, ...]] = {  # in the order that "auto" tries them
    "flash_dense": flash.DENSE_KERNELS,
    "flash_varlen": flash.VARLEN_KERNELS,
    "torch_varlen": torch_varlen.KERNELS,
    "xformers": xformers.KERNELS,
    "flex": flex.KERNELS,
    "sdpa": sdpa.KERNELS,
}


@torch.compiler.assume_constant_result
def requested_backend(backend: str) -> str:
    """`HF_ATTN_BACKEND` stands in for "auto"; a name in the config stands."""
    return (os.environ.get("HF_ATTN_BACKEND") or "auto") if backend == "auto" else backend


def select(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
    sinks: Tensor | None,
    masked: bool = False,
    merged: bool = False,
    backward: bool | None = None,
) -> tuple[str, Kernel]:
    """The backend and its kernel, for q, k and v as [B, length, heads, dim].

    `masked` says that a 4-D mask must be applied, and `merged` that the kernel's `passes` are used.
    `backward` says whether a backward pass will follow, where autograd cannot tell.
    """
    inputs = (q, k, v) if sinks is None else (q, k, v, sinks)
    if backward is None:
        backward = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    if seq_info is None:
        square, surplus = _constant(q.shape[1] == k.shape[1]), _constant(q.shape[1] > k.shape[1])
    elif seq_info.segments.is_tree:  # A branch has more keys than queries.
        square, surplus = False, False
    else:
        square, surplus = seq_info.segments.is_square, not seq_info.segments.is_regular
    backend, index = _constant_choice(
        requested_backend(config.backend),
        device=q.device,
        dtype=q.dtype,
        # Under torch.compile, `index` and the conditionals turn symbolic sizes into constants.
        head_dim=operator.index(q.shape[-1]),
        v_head_dim=operator.index(v.shape[-1]),
        packed=seq_info is not None,
        square=square,
        surplus_queries=surplus,
        masked=masked,
        causal=config.causal,
        window=config.sliding_window is not None,
        softcap=config.softcap is not None,
        merged=merged or sinks is not None,
        dropout=_constant(config.dropout > 0),
        backward=backward,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return backend, BACKENDS[backend][index]


def on_best_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
    sinks: Tensor | None,
) -> Tensor:
    """`Kernel.attend` on the kernel that `select` chooses."""
    return select(q, k, v, seq_info, config, sinks)[1].attend(q, k, v, seq_info, config, sinks)


def agree_on_kernels(device: torch.device) -> None:
    """Have all ranks use the same flash kernels, although a download may fail on only some.

    All ranks must call it together, before their first forward.
    """
    capability = common.capability(device)
    if capability is not None and dist.is_initialized() and dist.get_world_size() > 1:
        flash.agree_on_builds(capability)
        choose.cache_clear()


def _constant(condition: bool) -> bool:
    """A plain bool, also where torch.compile has made the condition symbolic."""
    return True if condition else False  # noqa: SIM210


@torch.compiler.assume_constant_result
def _constant_choice(requested: str, **facts: Any) -> tuple[str, int]:
    return choose(requested, **facts)


@cache
def choose(requested: str, **facts: Any) -> tuple[str, int]:
    """The backend and the index of its kernel, for the `Call` that has these facts."""
    if requested != "auto" and requested not in BACKENDS:
        raise InputError(f"HF_ATTN_BACKEND is {requested!r}: use auto or one of {tuple(BACKENDS)}")
    call = Call(capability=common.capability(facts["device"]), **facts)
    reasons: list[str] = []
    for backend in BACKENDS if requested == "auto" else [requested]:
        for index, kernel in enumerate(BACKENDS[backend]):
            if (reason := kernel.unsupported(call)) is None:
                logger.info("attention backend: %s (%s)", backend, kernel.name)
                logger.debug("for %s, passed over:%s", call, "".join(reasons))
                return backend, index
            reasons.append(f"\n  {kernel.name} {reason}")
    raise UnsupportedError(
        f"the {requested} backend cannot run this call:{''.join(reasons)}\n"
        'Use backend="auto", with HF_ATTN_BACKEND unset, to get the best one that can.'
    )
