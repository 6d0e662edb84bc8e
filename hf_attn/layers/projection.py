"""Linear layers that read one input, with their LoRA updates, as one autograd step.

Each update is added inside a product, and so is each layer's share of the input's gradient. The
input is kept once for all of them, or not at all if it can be recomputed. Of dropout, only the
masks are kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.attention.first_order import first_order_only
from hf_attn.layers.products import add_linear, linear
from hf_attn.layers.recompute import recomputer


class Adapter(NamedTuple):
    """LoRA's update: `scale * dropout(x) @ down.T @ up.T`."""

    down: Tensor  # A, [rank, in]
    up: Tensor  # B, [out, rank]
    scale: float = 1.0
    dropout: float = 0.0


class Projection(NamedTuple):
    """`x @ weight.T + bias`, plus the adapter's update. All tensors have one dtype."""

    # A layer that computes its own product, such as a quantised one, stands in for the weight.
    weight: Tensor | Callable[[Tensor], Tensor]
    bias: Tensor | None = None
    adapter: Adapter | None = None


def project(x: Tensor, projections: Sequence[Projection], dtype: torch.dtype) -> list[Tensor]:
    """Each projection of x [..., in], computed in `dtype`.

    >>> adapter = Adapter(down=torch.ones(1, 2), up=torch.ones(1, 1), scale=10)
    >>> project(torch.ones(1, 2), [Projection(torch.ones(1, 2), None, adapter)], torch.float32)
    [tensor([[22.]])]
    """
    if torch.compiler.is_compiling():
        return [_in_plain_steps(x, projection, dtype) for projection in projections]
    tensors: list[Tensor | None] = []
    for weight, bias, adapter in projections:
        if isinstance(weight, Tensor):
            tensors += [weight, bias]
        else:  # Its result enters as a bias that differs from token to token.
            tensors += [None, weight(x).flatten(0, -2).to(dtype)]
        tensors += [None, None] if adapter is None else [adapter.down, adapter.up]
    plan = _Plan(dtype=dtype, bundles=_bundles(projections), recompute=recomputer(x))
    return [out.unflatten(0, x.shape[:-1]) for out in _Project.apply(plan, x, *tensors)]


def _in_plain_steps(x: Tensor, projection: Projection, dtype: torch.dtype) -> Tensor:
    """For the compiler to fuse. Unlike peft's, this scales the small tensor and not the result."""
    weight, bias, adapter = projection
    out = F.linear(x, weight, bias) if isinstance(weight, Tensor) else weight(x).to(dtype)
    if adapter is None:
        return out
    seen = F.dropout(x, adapter.dropout) if adapter.dropout else x
    return out + F.linear(F.linear(seen, adapter.down) * adapter.scale, adapter.up)


@dataclass(frozen=True, kw_only=True)
class _Bundle:
    """Adapters that see the same input, and so share the product with their `down` matrices."""

    scales: dict[int, float]  # by the index of the projection
    dropout: float


@dataclass(frozen=True, kw_only=True)
class _Plan:
    dtype: torch.dtype
    bundles: list[_Bundle]
    recompute: Callable[[], Tensor] | None


def _bundles(projections: Sequence[Projection]) -> list[_Bundle]:
    """Each adapter with dropout draws its own mask, in the order in which peft's layers would."""
    adapters = {n: each.adapter for n, each in enumerate(projections) if each.adapter is not None}
    alone = [
        _Bundle(scales={n: adapter.scale}, dropout=adapter.dropout)
        for n, adapter in adapters.items()
        if adapter.dropout
    ]
    shared = {n: adapter.scale for n, adapter in adapters.items() if not adapter.dropout}
    return [*alone, _Bundle(scales=shared, dropout=0.0)] if shared else alone


class _Project(torch.autograd.Function):
    """Takes a plan, x, and four tensors for each projection: weight, bias, down and up."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        weights, biases, downs, ups = _by_kind(tensors)
        ctx.plan, ctx.shape = plan, x.shape
        ctx.bias_shapes = [None if bias is None else bias.shape for bias in biases]
        x = x.flatten(0, -2).to(plan.dtype)
        outs = [
            bias.clone() if weight is None else linear(x, weight, bias)
            for weight, bias in zip(weights, biases, strict=True)
        ]
        kept: list[Tensor | None] = []
        for bundle in plan.bundles:
            seen, mask = (
                torch.native_dropout(x, bundle.dropout, True) if bundle.dropout else (x, None)
            )
            down = _joined([downs[n] for n in bundle.scales], dim=0)
            low = linear(seen, down)
            parts = low.split([len(downs[n]) for n in bundle.scales], dim=1)
            for (n, scale), part in zip(bundle.scales.items(), parts, strict=True):
                outs[n].addmm_(part, ups[n].T, alpha=scale)
            kept += [down, low, mask]
        for_weights, _, for_downs, _ = _by_kind(ctx.needs_input_grad[2:])
        ctx.needs_x = any(for_weights + for_downs)
        keeps_x = ctx.needs_x and plan.recompute is None
        ctx.save_for_backward(x if keeps_x else None, *weights, *ups, *kept)
        return tuple(outs)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        plan, count, (x, *saved) = ctx.plan, len(given), ctx.saved_tensors
        weights, ups, kept = saved[:count], saved[count : 2 * count], saved[2 * count :]
        if ctx.needs_x and x is None:
            x = plan.recompute().flatten(0, -2).to(plan.dtype)
        grads, for_x = [grad.contiguous() for grad in given], ctx.needs_input_grad[1]
        for_weights, for_biases, for_downs, for_ups = _by_kind(ctx.needs_input_grad[2:])
        of_x: Tensor | None = None
        of_weights, of_biases, of_downs, of_ups = _by_kind([None] * (4 * count))
        with torch.autocast(grads[0].device.type, enabled=False):
            for n, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
                if for_x and weight is not None:
                    of_x = add_linear(of_x, grad, weight.T)
                if for_weights[n]:
                    of_weights[n] = linear(grad.T, x.T)
                if for_biases[n]:
                    of_biases[n] = grad.sum_to_size(ctx.bias_shapes[n])
            for bundle, down, low, mask in zip(
                plan.bundles, kept[0::3], kept[1::3], kept[2::3], strict=True
            ):
                ranks, parts = [ups[n].shape[1] for n in bundle.scales], []
                for (n, scale), part in zip(
                    bundle.scales.items(), low.split(ranks, 1), strict=True
                ):
                    parts.append(linear(grads[n], ups[n].T).mul_(scale / (1 - bundle.dropout)))
                    if for_ups[n]:
                        of_ups[n] = linear(part.T, grads[n].T).mul_(scale).T
                of_low = _joined(parts, dim=1)
                if any(for_downs[n] for n in bundle.scales):
                    of_down = linear(of_low.T, (x if mask is None else x * mask).T)
                    for n, part in zip(bundle.scales, of_down.split(ranks), strict=True):
                        of_downs[n] = part
                if for_x:
                    of_x = _add_update(of_x, of_low, down, mask)
        by_projection = zip(of_weights, of_biases, of_downs, of_ups, strict=True)
        of_x = None if of_x is None else of_x.view(ctx.shape)
        return None, of_x, *(grad for four in by_projection for grad in four)


def _add_update(total: Tensor | None, of_low: Tensor, down: Tensor, mask: Tensor | None) -> Tensor:
    """Adds a bundle's share to the gradient of x."""
    if total is not None and mask is None:
        return total.addmm_(of_low, down)
    share = of_low @ down
    if mask is None:
        return share
    return share.mul_(mask) if total is None else total.addcmul_(share, mask)


def _by_kind(flat: Sequence[Any]) -> list[list[Any]]:
    return [list(flat[kind::4]) for kind in range(4)]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
