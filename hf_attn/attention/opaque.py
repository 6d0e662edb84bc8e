"""Attention as one op that torch.compile does not look into.

Whatever depends on the lengths themselves (a loop over segments, a tree, chunks) would tie a graph
to one packing. It runs here instead, uncompiled. The op keeps its output and log-sum-exp for the
kernel's backward pass. Under a mask, top-k indices or dropout, and on a device whose fused kernel
gives no log-sum-exp, backward repeats the forward instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_attn.attention import eager, lse_merge
from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends import common
from hf_attn.attention.seq_info import SeqInfo, shared_seq_info
from hf_attn.attention.slices import Slices
from hf_attn.errors import UnsupportedError

_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? mask, Tensor? indices, "
    "Tensor? boundaries, Tensor? seed, str backend, bool causal, int? window, int? chunk, "
    "float? scale, float? softcap, float dropout, bool training"
)
_TENSORS = _SCHEMA.count("Tensor")


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig,
    seq_info: SeqInfo | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor | None,
) -> Tensor:
    """`eager.attend`, for compiled code."""
    if mask is not None and mask.requires_grad:
        raise UnsupportedError(
            "under torch.compile, put seq_info's boundaries into a learned mask yourself"
        )
    boundaries = None if seq_info is None else seq_info.segments.host_table
    seed = torch.randint(2**62, (), device="cpu") if config.dropout else None
    training = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (q, k, v, sinks)
    )
    out: Tensor = torch.ops.hf_attn.attention(
        *(q, k, v, sinks, mask, indices, boundaries, seed, config.backend, config.causal),
        *(config.sliding_window, config.chunk_size, config.scale, config.softcap, config.dropout),
        training,
    )[0]
    return out


class _OpArguments(NamedTuple):
    """The op's arguments, as `_SCHEMA` lists them."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    mask: Tensor | None
    indices: Tensor | None
    boundaries: Tensor | None
    seed: Tensor | None
    backend: str
    causal: bool
    window: int | None
    chunk: int | None
    scale: float | None
    softcap: float | None
    dropout: float
    training: bool

    @property
    def config(self) -> AttentionConfig:
        return AttentionConfig(
            backend=self.backend,
            causal=self.causal,
            sliding_window=self.window,
            chunk_size=self.chunk,
            scale=self.scale,
            softcap=self.softcap,
            dropout=self.dropout,
        )

    @property
    def seq_info(self) -> SeqInfo | None:
        if self.boundaries is None:
            return None
        return shared_seq_info(self.q.device, *(tuple(row[1:]) for row in self.boundaries.tolist()))

    @property
    def keeps_lse(self) -> bool:
        fused = self.q.is_cpu or common.capability(self.q.device) is not None
        return fused and self.mask is None and self.indices is None and not self.dropout

    def plan(self) -> tuple[lse_merge.Passes, list[lse_merge.Part], AttentionConfig]:
        inputs = self.q, self.k, self.v
        return eager.plan_parts(*inputs, self.config, self.seq_info, self.sinks, self.training)

    def run_with_autograd(self) -> tuple[Tensor, list[Tensor]]:
        """The output, and the leaves that it was computed from."""
        # Leaving inference mode also turns autograd back on, which is off inside an op. Forward
        # needs that too, so as to choose the kernel that backward will, and draw the same dropout.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self.training),
            _seeded(self.seed, self.q.device),
        ):
            given = [x for x in (self.q, self.k, self.v, self.sinks) if x is not None]
            q, k, v, *sinks = [x.detach().requires_grad_() if self.training else x for x in given]
            slices = None if (seq_info := self.seq_info) is None else Slices(seq_info)
            more = slices, self.mask, sinks[0] if sinks else None, self.indices
            return eager.attend(q, k, v, self.config, *more), [q, k, v, *sinks]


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


@torch.library.custom_op(
    "hf_attn::attention", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)"
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = _OpArguments(*arguments)
    with torch.autocast(given.q.device.type, enabled=False):
        if not given.keeps_lse:
            return given.run_with_autograd()[0].detach().contiguous(), _empty_lse(given.q)
        passes, parts, config = given.plan()
        q, k, v = (x.flatten(0, 1) for x in arguments[:3])
        out, lse = lse_merge.forward(passes, q, k, v, parts, config, given.sinks)
    return out.unflatten(0, given.q.shape[:2]), lse.unflatten(0, given.q.shape[:2]).contiguous()


@torch.library.custom_op(
    "hf_attn::attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor out, Tensor lse, {_SCHEMA}) -> Tensor[]",
)
def _backward(grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    given = _OpArguments(*arguments)
    with torch.autocast(given.q.device.type, enabled=False):
        if not given.keeps_lse:
            again, leaves = given.run_with_autograd()
            with torch.inference_mode(False):
                found = torch.autograd.grad(again, leaves, grad)
            return [x.clone(memory_format=torch.contiguous_format) for x in found]
        passes, parts, config = given.plan()
        grad, q, k, v, out, lse = (x.flatten(0, 1) for x in (grad, *arguments[:3], out, lse))
        grads = lse_merge.backward(passes, grad, q, k, v, out, lse, parts, config, given.sinks)
    pairs = zip(grads, arguments, strict=False)
    return [x.contiguous().view(like.shape) for x, like in pairs if x is not None]


def _empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))


@_forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), _empty_lse(q)


@_backward.register_fake
def _backward_shapes(grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4] if x is not None]


def _save(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grads = _backward(grad, *ctx.saved_tensors, *ctx.settings)
    return *grads, *[None] * (len(_OpArguments._fields) - len(grads))


_forward.register_autograd(_gradients, setup_context=_save)
