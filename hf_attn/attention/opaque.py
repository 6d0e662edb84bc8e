"""Attention as one op that torch.compile does not look into.

Whatever depends on the lengths themselves (a loop over segments, unpadding, chunks) would tie a
graph to one packing. It runs here instead, uncompiled. The op keeps only its inputs, and backward
repeats the forward.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hf_attn.attention import eager
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.seq_info import SeqInfo

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? mask, Tensor? cu_seqlens, Tensor? seed, "
    "str backend, bool causal, int? window, int? chunk, float? scale, float? softcap, float "
    "dropout, bool training"
)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig,
    seq_info: SeqInfo | None,
    mask: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """`run_attention`, for q, k and v as [B, length, heads, dim]."""
    if mask is not None and mask.requires_grad:
        raise ValueError(
            "under torch.compile, put seq_info's boundaries into a learned mask yourself"
        )
    cu_seqlens = None if seq_info is None else seq_info._host_cu_seqlens
    seed = torch.randint(2**62, (), device="cpu") if config.dropout else None
    training = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (q, k, v, sinks)
    )
    out: Tensor = torch.ops.hf_attn.attention(
        *(q, k, v, sinks, mask, cu_seqlens, seed, config.backend, config.causal),
        *(config.sliding_window, config.chunk_size, config.scale, config.softcap, config.dropout),
        training,
    )
    return out


def _run(*arguments: Any) -> tuple[Tensor, list[Tensor]]:
    """The output, and the leaves that it was computed from."""
    *inputs, mask, cu_seqlens, seed, backend, causal = arguments[:9]
    window, chunk, scale, softcap, dropout, training = arguments[9:]
    config = AttentionConfig(
        backend=backend,
        causal=causal,
        sliding_window=window,
        chunk_size=chunk,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
    )
    device = inputs[0].device
    seq_info = None
    if cu_seqlens is not None:
        seq_info = _seq_info(*map(tuple, cu_seqlens.diff().tolist()), device)
    # Leaving inference mode also turns autograd back on, which is off inside an op. Forward needs
    # that too, so as to choose the kernel that backward will, and draw the same dropout.
    with torch.inference_mode(False), torch.set_grad_enabled(training), _seeded(seed, device):
        leaves = [x.detach().requires_grad_() if training else x for x in inputs if x is not None]
        sinks = leaves[3] if len(leaves) > 3 else None
        return eager.attend(leaves[0], leaves[1], leaves[2], config, seq_info, mask, sinks), leaves


@lru_cache(maxsize=8)
def _seq_info(
    lengths: tuple[int, ...], kv_lengths: tuple[int, ...], device: torch.device
) -> SeqInfo:
    """One object for all layers, so that they share what it has worked out."""
    with torch.inference_mode(False):
        return SeqInfo(lengths, kv_lengths).to(device, non_blocking=True)


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    if seed is None:
        yield
        return
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(int(seed))
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(int(seed)).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield


@torch.library.custom_op("hf_attn::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
def _forward(*arguments: Any) -> Tensor:
    return _run(*arguments)[0].detach().contiguous()


@torch.library.custom_op(
    "hf_attn::attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]",
)
def _backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    out, leaves = _run(*arguments)
    with torch.inference_mode(False):
        grads = torch.autograd.grad(out, leaves, grad)
    return [x.clone(memory_format=torch.contiguous_format) for x in grads]


@_forward.register_fake
def _forward_shape(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


@_backward.register_fake
def _backward_shapes(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.settings = inputs[7:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    arguments = (*ctx.saved_tensors, *ctx.settings)
    grads = _backward(grad, *arguments)
    return *grads, *[None] * (len(arguments) - len(grads))


_forward.register_autograd(_gradients, setup_context=_save)
