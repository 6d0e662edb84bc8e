"""`neighborhood_attention`: check the call, and send each sample to the kernel that suits it."""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.flex import or_on_sdpa
from hf_attn.attention.boundaries import upload
from hf_attn.attention.dispatch import AttentionContext, checked_inputs, run_attention
from hf_attn.attention.selection import requested_backend
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import InputError
from hf_attn.grids import tiles
from hf_attn.grids.info import Axis, Grid, GridInfo, GridLayout, size

Kind = Literal["whole", "causal", "local"]


class Split(NamedTuple):
    """A pack's grids, by the kind of attention that their windows come to."""

    parts: dict[Kind, list[Grid]]
    sizes: list[int]
    order: tuple[Tensor, Tensor] | None  # puts each part's tokens side by side; and its inverse


def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, grid_info: GridInfo, scale: float | None = None
) -> Tensor:
    """Each token attends to a window around itself, within its own grid.

    Takes q [B, H, T, D], k [B, Hkv, T, D] and v [B, Hkv, T, Dv]. Returns [B, T, H, Dv]. The grids
    run over the rows laid end to end. At an edge a window shifts, and keeps its size:

        window=3       causal         stride=2       dilation=2
        x x x . . .    x . . . . .    x x x . . .    x . x . x .
        x x x . . .    x x . . . .    x x x . . .    . x . x . x
        . x x x . .    x x x . . .    . . x x x .    x . x . x .
        . . x x x .    . x x x . .    . . x x x .    . x . x . x
        . . . x x x    . . x x x .    . . . x x x    x . x . x .
        . . . x x x    . . . x x x    . . . x x x    . x . x . x

    >>> grid_info = GridInfo.from_shapes([(8, 8), (6, 12)], window=(3, 5))
    >>> q = k = v = torch.randn(1, 4, 8 * 8 + 6 * 12, 16)
    >>> neighborhood_attention(q, k, v, grid_info).shape
    torch.Size([1, 136, 4, 16])
    """
    if not isinstance(grid_info, GridInfo):
        raise InputError(
            f"grid_info must be a GridInfo, got {type(grid_info).__name__}. Build one with "
            "GridInfo.from_shapes."
        )
    config = AttentionConfig(causal=False, scale=scale)
    q, k, v = checked_inputs(q, k, v, AttentionContext())
    rows = q.shape[:2]
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    if torch.compiler.is_compiling():
        out: Tensor = torch.ops.hf_attn.neighborhood(q, k, v, grid_info.layout.table, scale)
    else:
        out = _attend(q, k, v, grid_info.layout, config)
    return out.reshape(*rows, *out.shape[1:])


def _attend(q: Tensor, k: Tensor, v: Tensor, layout: GridLayout, config: AttentionConfig) -> Tensor:
    """Tensors are [tokens, heads, dim], here and below."""
    if not len(q) == len(k) == layout.tokens:
        raise InputError(
            f"{GridInfo(layout.grids)} holds {layout.tokens} tokens, but there are {len(q)} "
            f"queries and {len(k)} keys. Pass the grids' tokens alone, without padding or class "
            "tokens."
        )
    parts, sizes, order = layout.cached(q.device, lambda: _split(layout.grids, q.device))
    with torch.autocast(q.device.type, enabled=False):
        if order is None:
            return _attend_part(q, k, v, layout, *next(iter(parts.items())), config)
        pieces = (x.index_select(0, order[0]).split(sizes) for x in (q, k, v))
        outputs = [
            _attend_part(queries, keys, values, layout, kind, grids, config)
            for (kind, grids), queries, keys, values in zip(parts.items(), *pieces, strict=True)
        ]
        return torch.cat(outputs).index_select(0, order[1])


def _attend_part(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: GridLayout,
    kind: Kind,
    grids: list[Grid],
    config: AttentionConfig,
) -> Tensor:
    device = q.device
    if kind != "local":
        seq_info = layout.cached(
            (kind, device),
            lambda: SeqInfo.from_lengths(map(size, grids)).to(device, non_blocking=True),
        )
        return run_attention(
            *(x[None].transpose(1, 2) for x in (q, k, v)),
            config=replace(config, causal=kind == "causal"),
            context=AttentionContext(seq_info=seq_info),
        ).squeeze(0)

    def on_flex() -> Tensor:
        plan = layout.cached(("flex", device), lambda: tiles.plan_blocks(grids, device))
        return tiles.attend_on_flex(q, k, v, plan, config)

    def on_sdpa() -> Tensor:
        groups = layout.cached(("tiles", device), lambda: tiles.plan_groups(grids, device))
        return tiles.attend_on_sdpa(q, k, v, groups, config)

    if tiles.flex_supports(q, v) and requested_backend("auto") != "sdpa":
        return or_on_sdpa(on_flex, on_sdpa)()
    return on_sdpa()


def _kind(grid: Grid) -> Kind:
    """Whether a grid's windows come to ordinary attention over the sample."""
    if any(axis.window < axis.length for axis in grid):
        return "local"
    if not any(axis.causal for axis in grid):
        return "whole"
    return "causal" if any(axis.length == size(grid) for axis in grid) else "local"


def _split(grids: tuple[Grid, ...], device: torch.device) -> Split:
    kinds = [_kind(grid) for grid in grids]
    parts: dict[Kind, list[Grid]] = defaultdict(list)
    for kind, grid in zip(kinds, grids, strict=True):
        parts[kind].append(grid)
    sizes = [sum(map(size, part)) for part in parts.values()]
    if len(parts) == 1:
        return Split(parts, sizes, None)
    numbers = np.repeat([list(parts).index(kind) for kind in kinds], list(map(size, grids)))
    order = numbers.argsort(kind="stable")
    return Split(parts, sizes, (upload(order, device), upload(order.argsort(), device)))


# Under torch.compile all of the above is one opaque op, so that no graph is tied to one packing.
# The op keeps only its inputs, and backward repeats the forward.


@torch.library.custom_op("hf_attn::neighborhood", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float | None) -> Tensor:
    with torch.no_grad():
        return _attend(q, k, v, *_restored(table, scale)).contiguous()


@torch.library.custom_op("hf_attn::neighborhood_backward", mutates_args=())
def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float | None
) -> list[Tensor]:
    with torch.inference_mode(False):  # which turns autograd back on inside an op
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        grads = torch.autograd.grad(_attend(q, k, v, *_restored(table, scale)), (q, k, v), grad)
    return [x.clone(memory_format=torch.contiguous_format) for x in grads]


def _restored(table: Tensor, scale: float | None) -> tuple[GridLayout, AttentionConfig]:
    grids = tuple(tuple(Axis(*axis) for axis in grid) for grid in table.tolist())
    return _shared_layout(grids), AttentionConfig(causal=False, scale=scale)


@lru_cache(maxsize=16)
def _shared_layout(grids: tuple[Grid, ...]) -> GridLayout:
    """One object for all layers, so that they share what it has worked out."""
    return GridLayout(grids)


@_forward.register_fake
def _forward_shape(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


@_backward.register_fake
def _backward_shapes(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:3]]


def _save(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.scale = inputs[4]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


_forward.register_autograd(_gradients, setup_context=_save)
