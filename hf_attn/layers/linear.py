"""Linear layers that read one input, with their LoRA updates, as one autograd step.

Each update is added inside a product, and so is each layer's share of the input's gradient. The
input is kept once for all of them, or not at all if it can be recomputed. Of dropout, only the
masks are kept.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_attn.attention.first_order import first_order_only
from hf_attn.layers.saved_tensors import recomputer

SMALLEST = 2**22  # multiplications. Below that, oneDNN's set-up costs more than it saves.
THIN = 128  # input columns. Up to so many, a product takes less than a pass over its result.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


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


class _Bundle(NamedTuple):
    """Adapters that see the same input, and so share the product with their `down` matrices."""

    members: list[int]  # the indices of their projections
    dropout: float


def project(x: Tensor, projections: Sequence[Projection], dtype: torch.dtype) -> list[Tensor]:
    """Each projection of x [..., in], computed in `dtype`.

    >>> adapter = Adapter(down=torch.ones(1, 2), up=torch.ones(1, 1), scale=10)
    >>> project(torch.ones(1, 2), [Projection(torch.ones(1, 2), None, adapter)], torch.float32)
    [tensor([[22.]])]
    """
    tensors: list[Tensor | None] = []
    for weight, bias, adapter in projections:
        if isinstance(weight, Tensor):
            tensors += [weight, bias]
        else:  # Its result enters as a bias that differs from token to token.
            tensors += [None, weight(x).flatten(0, -2).to(dtype)]
        tensors += [None, None] if adapter is None else [adapter.down * adapter.scale, adapter.up]
    outs = _Project.apply(_bundles(projections), dtype, recomputer(x), x.flatten(0, -2), *tensors)
    return [out.unflatten(0, x.shape[:-1]) for out in outs]


def _bundles(projections: Sequence[Projection]) -> list[_Bundle]:
    """Each adapter with dropout draws its own mask, in the order in which peft's layers would."""
    rates = {n: x.adapter.dropout for n, x in enumerate(projections) if x.adapter is not None}
    alone = [_Bundle([n], rate) for n, rate in rates.items() if rate]
    shared = [n for n, rate in rates.items() if not rate]
    return [*alone, _Bundle(shared, 0.0)] if shared else alone


class _Project(torch.autograd.Function):
    """After x [N, in], it takes four tensors for each projection: weight, bias, down and up."""

    @staticmethod
    def forward(
        ctx: Any,
        bundles: list[_Bundle],
        dtype: torch.dtype,
        get_x: Callable[[], Tensor] | None,
        x: Tensor,
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        weights, biases, downs, ups = _by_kind(tensors)
        x, kept = x.to(dtype), []
        terms = [[] if weight is None else [(x, weight)] for weight in weights]
        for members, dropout in bundles:
            seen, mask = torch.native_dropout(x, dropout, True) if dropout else (x, None)
            down = _joined([downs[n] for n in members], dim=0)
            low = linear(seen, down)
            parts = low.split([downs[n].shape[0] for n in members], dim=1)
            for n, part in zip(members, parts, strict=True):
                terms[n].append((part, ups[n]))
            kept += [down, low, mask]
        for_weights, _, for_downs, _ = _by_kind(ctx.needs_input_grad[4:])
        needs_x = any(for_weights + for_downs)
        ctx.bundles, ctx.get_x = bundles, get_x if needs_x else None
        ctx.save_for_backward(x if needs_x and get_x is None else None, *weights, *ups, *kept)
        return tuple(_sum_of_linears(*each) for each in zip(terms, biases, strict=True))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        grads, count, (x, *saved) = [g.contiguous() for g in given], len(given), ctx.saved_tensors
        weights, ups, kept = saved[:count], saved[count : 2 * count], saved[2 * count :]
        if ctx.get_x is not None:
            x = ctx.get_x().flatten(0, -2).to(grads[0].dtype)
        for_weights, for_biases, for_downs, for_ups = _by_kind(ctx.needs_input_grad[4:])
        of_weights, of_biases, of_downs, of_ups = _by_kind([None] * (4 * count))
        shares = []  # of x's gradient: two factors, and dropout's mask on their product
        with torch.autocast(grads[0].device.type, enabled=False):
            for n, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
                if weight is not None:
                    shares.append((grad, weight.T, None))
                if for_weights[n]:
                    of_weights[n] = linear(grad.T, x.T)
                if for_biases[n]:
                    of_biases[n] = grad if weight is None else grad.sum(dim=0)
            for (members, dropout), down, low, mask in zip(
                ctx.bundles, kept[0::3], kept[1::3], kept[2::3], strict=True
            ):
                ranks = [ups[n].shape[1] for n in members]
                for n, part in zip(members, low.split(ranks, dim=1), strict=True):
                    if for_ups[n]:
                        of_ups[n] = linear(part.T, grads[n].T).T
                of_low = _joined([linear(grads[n], ups[n].T) for n in members], dim=1)
                of_low = of_low / (1 - dropout) if dropout else of_low
                shares.append((of_low, down.T, mask))
                if any(for_downs[n] for n in members):
                    of_down = linear(of_low.T, (x if mask is None else x * mask).T)
                    for n, part in zip(members, of_down.split(ranks), strict=True):
                        of_downs[n] = part
            of_x = _sum_of_shares(shares) if ctx.needs_input_grad[3] else None
        by_projection = zip(of_weights, of_biases, of_downs, of_ups, strict=True)
        return None, None, None, of_x, *(grad for four in by_projection for grad in four)


def _sum_of_shares(shares: Sequence[tuple[Tensor, Tensor, Tensor | None]]) -> Tensor | None:
    unmasked = [(grad, weight) for grad, weight, mask in shares if mask is None]
    total = _sum_of_linears(unmasked, None) if unmasked else None
    for grad, weight, mask in shares:
        if mask is not None:
            share = linear(grad, weight)
            total = share.mul_(mask) if total is None else total.addcmul_(share, mask)
    return total


def _by_kind(flat: Sequence[Any]) -> list[list[Any]]:
    return [list(flat[kind::4]) for kind in range(4)]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


# Matrix products, outside autograd


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [N, in]. `weight` may be a transposed view."""
    by_column = bias is None or bias.ndim == 1
    if not (_prefers_onednn(x) and by_column and x.numel() * len(weight) >= SMALLEST):
        return F.linear(x, weight, bias)
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


def _sum_of_linears(terms: Sequence[tuple[Tensor, Tensor]], bias: Tensor | None) -> Tensor:
    """The sum of `linear(x, weight)` for each term, and the bias.

    The compiler gets it as one op, or it would write each product out and add them afterwards.
    """
    is_opaque = torch.compiler.is_compiling() and len(terms) > 1
    function = _opaque_accumulate if is_opaque else _accumulate
    total: Tensor = function([x for x, _ in terms], [weight for _, weight in terms], bias)
    return total


def _accumulate(inputs: list[Tensor], weights: list[Tensor], bias: Tensor | None) -> Tensor:
    """A wide product adds to a result at no cost, while a thin one is bound by reading it. So the
    thinnest goes first, except with oneDNN, which cannot add in place."""
    onednn, terms = _prefers_onednn(inputs[0]), zip(inputs, weights, strict=True)
    first, *others = sorted(terms, key=lambda term: term[1].shape[1], reverse=onednn)
    total = linear(*first, bias)
    for x, weight in others:
        if onednn and x.shape[1] > THIN:
            total.add_(linear(x, weight))
        else:
            total.addmm_(x, weight.T)
    return total


_opaque_accumulate = torch.library.custom_op("hf_attn::accumulate", _accumulate, mutates_args=())
_opaque_accumulate.register_fake(lambda inputs, weights, _: F.linear(inputs[0], weights[0]))


def _prefers_onednn(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (x.is_cpu and x.dtype == torch.float32):
        return False
    return _is_amd_with_avx512() and bool(torch.backends.mkldnn.enabled)


@cache
def _is_amd_with_avx512() -> bool:
    """torch's fp32 products go to MKL, which leaves AVX-512 unused on AMD's processors, while
    oneDNN uses it. On those that have only AVX2, MKL is the faster."""
    facts = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in facts.get("cpu_name", "") and is_wide and has_both


# What a module's call does


def is_stock_linear(module: nn.Module) -> bool:
    """Whether it is torch's own linear layer, with a whole weight."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and _linear_is_stock()


@torch.compiler.assume_constant_result
def _linear_is_stock() -> bool:
    """Whether nobody has replaced `nn.Linear.forward` or `F.linear`."""
    own_forward = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    return own_forward and F.linear is torch._C._nn.linear


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook, its own or a global one, would see a call of it."""
    own, everywhere = vars(module), vars(nn.modules.module)
    return any(own[name] or everywhere[f"_global{name}"] for name in HOOKS)


def compute_dtype(weight: Tensor) -> torch.dtype:
    """That of a product with this tensor, under the present autocast."""
    device = weight.device.type
    cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(device) if cast else weight.dtype
