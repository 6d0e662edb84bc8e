"""A mixture's experts, with LoRA computed on the tokens that each expert gets.

The (token, expert) pairs are sorted by expert, so each stack of matrices takes one grouped product,
and its adapter two small ones. The sorted copies of the tokens and the activation are not kept for
backward, but computed again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.attention.first_order import first_order_only
from hf_attn.layers.linear import Adapter
from hf_attn.layers.saved_tensors import recomputed, recomputer

BLOCK, SCALES_BLOCK = 64, 256  # bitsandbytes scales so many weights together, and so many scales
MOST_AT_ONCE = 2**30  # weights. Its kernels count them in 32 bits.
ALIGNMENT = 16  # bytes. torch's grouped product takes only rows that are a multiple of this.


@dataclass(frozen=True, kw_only=True, eq=False)
class FourBitStack:
    """NF4 weights with double quantisation. It can be read like the tensor that it stands for.

    Attributes:
        packed: Two weights in each byte. This and the scales have a row for each expert.
        scale_codes: For each block of weights, the place of its scale in `scale_table`.
        scale_factors, scale_offsets: What turns the table's values into the scales.
        stored_shape: That of the tensor, which `is_transposed` leaves as it was.
    """

    packed: Tensor
    scale_codes: Tensor
    scale_table: Tensor
    scale_factors: Tensor
    scale_offsets: Tensor
    stored_shape: torch.Size
    dtype: torch.dtype
    is_transposed: bool = False

    @classmethod
    def of(cls, stack: Tensor) -> "FourBitStack":
        """Each matrix of the stack must be a whole number of blocks."""
        from bitsandbytes.functional import quantize_4bit

        experts = [
            quantize_4bit(
                x.contiguous(), blocksize=BLOCK, compress_statistics=True, quant_type="nf4"
            )
            for x in stack
        ]
        packed, states = zip(*experts, strict=True)
        return cls(
            packed=torch.stack(packed).flatten(1),
            scale_codes=torch.stack([state.absmax for state in states]),
            scale_table=states[0].state2.code,
            scale_factors=torch.stack([state.state2.absmax for state in states]),
            scale_offsets=torch.stack([state.offset for state in states])[:, None],
            stored_shape=stack.shape,
            dtype=stack.dtype,
        )

    @property
    def shape(self) -> torch.Size:
        experts, rows, columns = self.stored_shape
        return torch.Size([experts, columns, rows]) if self.is_transposed else self.stored_shape

    @property
    def mT(self) -> "FourBitStack":
        return replace(self, is_transposed=not self.is_transposed)

    def __getitem__(self, expert: int) -> Tensor:
        return self._dequantised(slice(expert, expert + 1), self.dtype)[0]

    def to(self, dtype: torch.dtype) -> Tensor:
        """All experts, dequantised."""
        step = max(1, MOST_AT_ONCE // self.stored_shape[1:].numel())
        starts = range(0, len(self.packed), step)
        parts = [self._dequantised(slice(start, start + step), dtype) for start in starts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _dequantised(self, experts: slice, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        packed, codes = self.packed[experts], self.scale_codes[experts]
        factors = self.scale_factors[experts].repeat_interleave(SCALES_BLOCK, dim=1)
        scales = self.scale_table[codes.int()] * factors[:, : codes.shape[1]]
        scales = (scales + self.scale_offsets[experts]).flatten()
        shape = torch.Size([len(scales), BLOCK])
        state = QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        weights: Tensor = dequantize_4bit(packed.view(-1, 1), state)
        weights = weights.view(-1, *self.stored_shape[1:])
        return weights.mT if self.is_transposed else weights


Weights = Tensor | FourBitStack


class Stack(NamedTuple):
    """One linear layer of every expert. Each tensor has the experts as its first dimension."""

    weight: Weights  # [experts, out, in]
    bias: Tensor | None = None
    adapters: Sequence[Adapter] = ()


class Routing(NamedTuple):
    """The (token, expert) pairs of one forward, sorted by expert."""

    experts: Tensor  # [pairs]
    order: Tensor  # [pairs]: each one's place in the router's flattened choices
    places: Tensor  # [tokens, k]: the way back
    ends: Tensor  # [experts]: where each one's pairs end

    @classmethod
    def of(cls, chosen: Tensor, count: int) -> "Routing":
        """From each token's k experts out of `count`. Nothing here waits for the device."""
        experts, order = chosen.flatten().sort(stable=True)
        numbers = partial(torch.arange, device=chosen.device)
        places = torch.empty_like(order).scatter_(0, order, numbers(len(order)))
        ends = torch.searchsorted(experts, numbers(count), right=True, out_int32=True)
        return cls(experts, order, places.view_as(chosen), ends)

    def rows_of(self, x: Tensor) -> Tensor:
        """From a row for each token to a row for each pair."""
        return x.index_select(0, self.order // self.places.shape[1])

    def sum_by_token(self, rows: Tensor) -> Tensor:
        """The reverse, in one kernel that sums in fp32 and always in the same order."""
        if torch.compiler.is_compiling():  # which fuses this with the steps around it
            return rows[self.places].sum(dim=1).to(rows.dtype)
        return F.embedding_bag(self.places, rows.detach(), mode="sum")


def mix_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    *,
    up: Stack,
    activation: Callable[[Tensor], Tensor],
    down: Stack,
    norm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """For x [tokens, width], the weighted sum of each token's `chosen` experts, in x's dtype.

    `norm` takes the experts' results, and the expert of each.

    >>> stack = Stack(torch.tensor([[[1.0]], [[10.0]]]))
    >>> x, chosen, weights = torch.ones(1, 1), torch.tensor([[1, 0]]), torch.tensor([[0.5, 2.0]])
    >>> mix_experts(x, chosen, weights, up=stack, activation=torch.relu, down=stack)
    tensor([[52.]])
    """
    routing = Routing.of(chosen, up.weight.shape[0])
    weights = weights.flatten().gather(0, routing.order).to(x.dtype)[:, None]
    inner = _project(recomputed(partial(_Regroup.apply, routing, True), x), up, routing)

    def activate(inner: Tensor, factor: Tensor | None = None) -> Tensor:
        result = activation(inner).to(x.dtype)  # Autocast runs some activations in fp32.
        return result if factor is None else result * factor

    if down.bias is None and norm is None:  # Weighed this early, the results need not be kept.
        rows = _project(recomputed(activate, inner, weights), down, routing)
    else:
        rows = _project(recomputed(activate, inner), down, routing)
        rows = weights * (rows if norm is None else norm(rows, routing.experts))
    mixed: Tensor = _Regroup.apply(routing, False, rows)
    return mixed


def _project(rows: Tensor, stack: Stack, routing: Routing) -> Tensor:
    out = _grouped_linear(rows, stack.weight, routing)
    if stack.bias is not None:
        out = out + stack.bias.to(out.dtype).index_select(0, routing.experts)
    for adapter in stack.adapters:
        spare = -adapter.down.shape[1] % (ALIGNMENT // out.itemsize)  # Zeros fill the rank up.
        down = F.pad(adapter.down.to(out.dtype), (0, 0, 0, spare)).contiguous()
        up = F.pad(adapter.up.to(out.dtype), (0, spare)).contiguous()
        seen = F.dropout(rows, adapter.dropout) if adapter.dropout else rows
        low = _grouped_linear(seen, down, routing) * adapter.scale
        out = _grouped_linear(low, up, routing).add_(out)
    return out


def _grouped_linear(rows: Tensor, weight: Weights, routing: Routing) -> Tensor:
    out: Tensor = _GroupedLinear.apply(rows, weight, routing.ends, recomputer(rows))
    return out


class _Regroup(torch.autograd.Function):
    """Copies each token `to_pairs`, or sums each token's pairs. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, routing: Routing, to_pairs: bool, x: Tensor) -> Tensor:
        ctx.routing, ctx.to_pairs = routing, to_pairs
        return routing.rows_of(x) if to_pairs else routing.sum_by_token(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        routing = ctx.routing
        return None, None, routing.sum_by_token(grad) if ctx.to_pairs else routing.rows_of(grad)


class _GroupedLinear(torch.autograd.Function):
    """Each row times its expert's matrix. It keeps no cast or dequantised copy of the weights."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Weights,
        ends: Tensor,
        recompute: Callable[[], Tensor] | None,
    ) -> Tensor:
        plain = weight if isinstance(weight, Tensor) else None
        keeps_rows = plain is not None and plain.requires_grad and recompute is None
        ctx.save_for_backward(rows if keeps_rows else None, plain, ends)
        ctx.quantised, ctx.get_rows = weight if plain is None else None, recompute
        return _product(rows, weight, ends)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (rows, plain, ends), grad = ctx.saved_tensors, grad.contiguous()
        of_rows = of_weight = None
        if ctx.needs_input_grad[0]:
            of_rows = _product(grad, (ctx.quantised if plain is None else plain).mT, ends)
        if ctx.needs_input_grad[1]:
            outer = _opaque_outer if torch.compiler.is_compiling() else _outer
            of_weight = outer(grad, ctx.get_rows() if rows is None else rows, ends).to(plain.dtype)
        return of_rows, of_weight, None, None


def _product(rows: Tensor, weight: Weights, ends: Tensor) -> Tensor:
    """[pairs, in] and [experts, out, in] give [pairs, out]."""
    if torch.compiler.is_compiling():
        return _opaque_product(rows, weight.to(rows.dtype), ends)  # type: ignore[no-any-return]
    if _has_grouped_kernel(rows, weight.shape[1]):
        return F.grouped_mm(rows.contiguous(), weight.to(rows.dtype).mT, offs=ends)
    out = rows.new_empty(len(rows), weight.shape[1])
    for expert, own in _groups(ends):
        torch.mm(rows[own], weight[expert].to(rows.dtype).T, out=out[own])
    return out


def _outer(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """[pairs, out] and [pairs, in] give the weights' gradient, [experts, out, in]."""
    if _has_grouped_kernel(rows, grad.shape[1]):
        return F.grouped_mm(grad.T, rows.contiguous(), offs=ends)
    out = rows.new_zeros(len(ends), grad.shape[1], rows.shape[1])
    for expert, own in _groups(ends):
        torch.mm(grad[own].T, rows[own], out=out[expert])
    return out


def _has_grouped_kernel(rows: Tensor, outputs: int) -> bool:
    aligned = not any(size * rows.itemsize % ALIGNMENT for size in (rows.shape[1], outputs))
    return aligned and rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (8, 0)


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and those."""
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, stop)) for expert, (start, stop) in bounds if start < stop)


# The compiler takes these as they are. It would trace neither the loops nor any dtype but bf16.


@torch.library.custom_op("hf_attn::grouped_product", mutates_args=())
def _opaque_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _product(rows, weight, ends)


@torch.library.custom_op("hf_attn::grouped_outer", mutates_args=())
def _opaque_outer(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    return _outer(grad, rows, ends)


_opaque_product.register_fake(lambda rows, weight, _: rows.new_empty(rows.size(0), weight.size(1)))
_opaque_outer.register_fake(
    lambda grad, rows, ends: rows.new_empty(ends.size(0), grad.size(1), rows.size(1))
)
