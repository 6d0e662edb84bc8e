"""Cross-entropy through a language-model head, a few rows of logits at a time.

With a plain linear head, the gradients are found while the logits are at hand. Each chunk then
takes one product for its logits and one for each gradient, which is the least possible. Any other
head is called again in backward.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.overrides import TorchFunctionMode
from torch.utils._triton import has_triton
from torch.utils.checkpoint import checkpoint

from hf_attn.attention.first_order import first_order_only
from hf_attn.layers.linear import compute_dtype, has_hooks, is_stock_linear, linear

IGNORE_INDEX = -100  # the label of a token that is no target
CHUNK_BYTES = 128 * 2**20  # of fp32 logits, on anything but a CUDA device
CPU_ROWS = 160  # More are slower there: each large chunk comes as fresh pages from the system.
# Every chunk reads the head's weights and adds to their gradient. A GPU needs about a thousand rows
# for its products to take longer than that.
GPU_ROWS = 2048
GPU_SHARE = 1 / 40  # of the device's memory, for one chunk
LINEAR_BYTES, GENERAL_BYTES = 6, 16  # held for each logit of a chunk: by a plain head, by any other
COMPILED_CHUNKS = 8  # for a head that is not plain: a graph holds a fixed number of calls
Head = Callable[[Tensor], Tensor]
Settings = list[tuple[nn.Module, dict[str, object]]]  # modules, each with its attributes


@dataclass(frozen=True, kw_only=True)
class Logits:
    """What a model does to its head's output: scale it, then cap it."""

    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None


def summed_loss(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """The fp32 sum of the losses of `hidden` [N, width] against `targets` [N].

    For a trained head it takes three quarters of the products of `token_losses(...).sum()`.
    """
    return _losses(head, hidden, targets, logits, summed=True)


def token_losses(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """Each row's loss [N] in fp32, and 0 where there is no target."""
    return _losses(head, hidden, targets, logits, summed=False)


@torch.compiler.assume_constant_result
def chunk_rows(vocabulary: int, device: torch.device, bytes_per_logit: int = LINEAR_BYTES) -> int:
    """How many rows of logits the loss holds at once on this device."""
    if device.type == "cuda":
        budget = torch.cuda.get_device_properties(device).total_memory * GPU_SHARE
        rows = min(GPU_ROWS, max(1, int(budget) // (bytes_per_logit * vocabulary)))
        return rows // 128 * 128 or rows  # whole tiles of the products
    rows = max(1, CHUNK_BYTES // (4 * vocabulary))
    return min(rows, CPU_ROWS) if device.type == "cpu" else rows


def _losses(head: Head, hidden: Tensor, targets: Tensor, logits: Logits, summed: bool) -> Tensor:
    layer = _plain_layer(head)
    if layer is None:
        each = _recomputed(head, hidden, targets, logits)
        return each.sum() if summed else each
    tensors = hidden.to(compute_dtype(layer.weight)), layer.weight, layer.bias
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    compiled = torch.compiler.is_compiling() or layer._compiled_call_impl is not None
    settings = chunk_rows(layer.out_features, hidden.device), logits.scale, logits.softcap, compiled
    losses: Tensor = _LinearLoss.apply(*tensors, targets, wanted, summed, settings)
    return losses


def _plain_layer(head: Any) -> nn.Linear | None:
    """The linear layer, if calling `head` is nothing but a product with that layer's weights."""
    if isinstance(head, nn.Module):
        is_bare = is_stock_linear(head) and "forward" not in vars(head) and not has_hooks(head)
        return head if isinstance(head, nn.Linear) and is_bare else None
    # A sharded head comes as its bare `forward`, inside the call that has gathered its weights.
    if getattr(head, "__func__", None) is nn.Linear.forward:
        layer: nn.Linear = head.__self__
        return layer if type(layer.weight) is nn.Parameter else None
    return None


# Any head


def _recomputed(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """Backward runs each chunk again, through autograd."""
    count, compiling = hidden.shape[0], torch.compiler.is_compiling()
    precision = None if compiling or not torch.is_grad_enabled() else _SumInFp32()

    def chunk_losses(states: Tensor, labels: Tensor) -> Tensor:
        if precision is None:
            scores = head(states)
        else:
            with precision:
                scores = head(states)
        if logits.scale != 1:
            scores = scores * logits.scale
        if logits.softcap is not None:
            scores = torch.tanh(scores / logits.softcap) * logits.softcap
        return F.cross_entropy(scores.float(), labels.to(scores.device), reduction="none")

    if compiling:  # Chunks of at least two rows, because a size of 1 would get a graph of its own.
        size = count // COMPILED_CHUNKS + 2
        places = torch.arange(COMPILED_CHUNKS, device=hidden.device)[:, None] * size
        places = (places + torch.arange(size, device=hidden.device)).clamp(max=count - 1)
        chunks = zip(hidden[places].unbind(), targets[places].unbind(), strict=True)
    else:
        rows = chunk_rows(logits.vocabulary, hidden.device, GENERAL_BYTES)
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    replay: dict[str, Any] = {}
    if precision is not None:  # A compiled graph has the head's settings as its constants.
        settings = _settings_of(head)
        replay["context_fn"] = lambda: (nullcontext(), _Restored(settings))
    losses = torch.cat(
        [checkpoint(chunk_losses, *chunk, use_reentrant=False, **replay) for chunk in chunks]
    )
    return losses[torch.arange(count, device=losses.device)] if compiling else losses


def _settings_of(head: Head) -> Settings:
    """The attributes of the head's modules as they are now, with copies of their containers."""
    owner = getattr(head, "__self__", head)
    return [
        (
            part,
            {k: copy.copy(x) if isinstance(x, dict | list) else x for k, x in vars(part).items()},
        )
        for part in (owner.modules() if isinstance(owner, nn.Module) else ())
    ]


class _Restored:
    """A context in which a head has the settings of its forward again.

    By the time of backward, an adapter's scale, a hook or the training mode may have changed.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __enter__(self, *_: object) -> None:
        """Swap the modules' attributes with those kept here."""
        present = [(part, dict(vars(part))) for part, _ in self.settings]
        for part, attributes in self.settings:
            vars(part).clear()
            vars(part).update(attributes)
        self.settings = present

    __exit__ = __enter__


class _SumInFp32(TorchFunctionMode):
    """Has autograd sum a weight's gradients from all chunks in fp32.

    Each product gets its weight by way of one fp32 tensor, where the gradients meet. Otherwise they
    would meet in the half-precision weight, or in the copy of it that autocast keeps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_fp32: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        weight = args[1] if function is F.linear and len(args) > 1 else None
        if type(weight) is nn.Parameter and weight.requires_grad:
            if weight not in self.in_fp32:
                self.in_fp32[weight] = weight.to(torch.promote_types(weight.dtype, torch.float32))
            # Autocast keeps no copy of a view.
            args = args[0], self.in_fp32[weight].to(weight.dtype).view_as(weight), *args[2:]
        return function(*args, **(kwargs or {}))


# A plain linear head


class _LinearLoss(torch.autograd.Function):
    """Backward only scales the gradients that forward found.

    The exception is a trained head whose rows get different upstream gradients: its gradient is a
    sum weighted by them, so backward computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        wanted: list[bool],
        summed: bool,
        settings: tuple[int, float, float | None, bool],
    ) -> Tensor:
        ctx.wanted, ctx.settings = wanted, settings
        inputs = zip((hidden, weight, bias), wanted, strict=True)
        ctx.dtypes = [x.dtype for x, flag in inputs if x is not None and flag]
        ctx.deferred = not summed and any(wanted[1:])
        now = [False] * 3 if ctx.deferred else wanted
        losses, *grads = _run(hidden, weight, bias, targets, None, now, *settings)
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.deferred else grads))
        return losses.sum() if summed else losses

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.deferred:
            _, *found = _run(*ctx.saved_tensors, upstream, ctx.wanted, *ctx.settings)
            grads = [grad.to(dtype) for grad, dtype in zip(found, ctx.dtypes, strict=True)]
        else:
            pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
            grads = [_scaled(grad, upstream, dtype) for grad, dtype in pairs]
        return *(grads.pop(0) if flag else None for flag in ctx.wanted), None, None, None, None


def _scaled(grad: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
    # A factor without dimensions would be rounded to the gradient's dtype first.
    factor = upstream.reshape(upstream.numel(), *[1] * (grad.ndim - 1))
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


def _losses_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    upstream: Tensor | None,
    wanted: list[bool],
    rows: int,
    scale: float,
    softcap: float | None,
    compiled: bool,
) -> list[Tensor]:
    """Each row's loss, and then the wanted ones of the gradients of hidden, weight and bias.

    They are the gradients of the losses' sum, with each loss weighted by `upstream` if it is given.
    `compiled` has Inductor fuse the softmax on a GPU.
    """
    losses, *grads = results = _allocate(hidden, weight, bias, targets, upstream, wanted)
    hidden_grad, weight_grad, bias_grad = (grads.pop(0) if flag else None for flag in wanted)
    dtype, ignored = hidden.dtype, (targets == IGNORE_INDEX)[:, None]
    weight, labels = weight.to(dtype), targets[:, None].masked_fill(ignored, 0)
    factors = torch.where(ignored, 0.0, scale if upstream is None else upstream[:, None] * scale)
    fused = compiled and hidden.is_cuda and has_triton()
    losses_of = _compiled_softmax if fused else _softmax_in_place

    def add_chunk(at: slice) -> None:
        states = hidden[at].masked_fill(ignored[at], 0)
        scores = linear(states, weight) if fused else _wide_product(states, weight)
        losses[at], grad = losses_of(scores, bias, labels[at], scale, softcap, dtype, any(wanted))
        if hidden_grad is not None:
            torch.mul(linear(grad, weight.T), factors[at], out=hidden_grad[at])
        if weight_grad is not None:
            _add_product(weight_grad, grad.T, (states * factors[at]).to(dtype), first=not at.start)
        if bias_grad is not None:
            bias_grad.add_((grad * factors[at]).sum(dim=0))

    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, max(1, len(hidden)), rows):
            add_chunk(slice(start, start + rows))
    losses.masked_fill_(ignored.squeeze(1), 0)
    return results


def _allocate(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    upstream: Tensor | None,
    wanted: list[bool],
    *settings: object,
) -> list[Tensor]:
    exact = torch.promote_types(hidden.dtype, torch.float32)
    results = [hidden.new_empty(hidden.shape[0], dtype=torch.float32)]
    if wanted[0]:
        results.append(hidden.new_empty(hidden.shape))
    if wanted[1]:
        results.append(hidden.new_empty(weight.shape, dtype=exact))
    if wanted[2]:
        results.append(hidden.new_zeros(weight.shape[0], dtype=exact))
    return results


_opaque = torch.library.custom_op("hf_attn::linear_losses", _losses_and_gradients, mutates_args=())
_opaque.register_fake(_allocate)


def _run(*arguments: Any) -> list[Tensor]:
    """The compiler sees the loop over the chunks as one op, so more rows are no new graph."""
    function = _opaque if torch.compiler.is_compiling() else _losses_and_gradients
    results: list[Tensor] = function(*arguments)
    return results


def _wide_product(states: Tensor, weight: Tensor) -> Tensor:
    """The logits, straight in fp32 where the device can, which saves a pass over them."""
    if _has_wide_products(states.device, states.dtype):
        return torch.mm(states, weight.T, out_dtype=torch.float32)
    return linear(states, weight)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """`total += left @ right`, summed in the precision of `total`, which is unset at `first`."""
    beta = 0 if first else 1
    if _has_wide_products(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)
    elif left.dtype == torch.bfloat16:
        (total.copy_ if first else total.add_)(left @ right)
    else:  # In fp16 the product of a whole chunk could overflow.
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


@cache
def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device can write a product of half-precision matrices in fp32. Few can."""
    if dtype not in (torch.float16, torch.bfloat16):
        return False
    half, total = (torch.zeros(8, 8, device=device, dtype=kind) for kind in (dtype, torch.float32))
    try:
        torch.mm(half, half, out_dtype=torch.float32)
        torch.addmm(total, half, half, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return True


# From one chunk of logits to its losses and their gradient


def _softmax_in_place(
    scores: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: float,
    softcap: float | None,
    dtype: torch.dtype,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    """The losses [N], and their gradient in `dtype` with respect to the scaled logits [N, V].

    Uncompiled, each operation is a pass over the logits, so there are as few as can be.
    """
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    if bias is not None:
        scores += bias
    if softcap is not None:
        tanh = scores.mul_(scale / softcap).tanh_()
        scores = tanh * softcap
    elif scale != 1:
        scores *= scale
    chosen = torch.log_softmax(scores, 1, out=scores).gather(1, labels)
    if not with_grad:
        return -chosen.squeeze(1), scores.new_empty(0)
    # The gradient is the softmax, less 1 at the label. A GPU rounds it as it writes it.
    rounds = softcap is None and scores.dtype != dtype and not scores.is_cpu
    grad = torch.exp(scores, out=torch.empty_like(scores, dtype=dtype) if rounds else scores)
    grad.scatter_(1, labels, chosen.expm1().to(grad.dtype))
    if softcap is not None:
        grad.addcmul_(grad, tanh.square_(), value=-1)
    return -chosen.squeeze(1), grad.to(dtype)


def _softmax_for_inductor(
    scores: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: float,
    softcap: float | None,
    dtype: torch.dtype,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    """The same as `_softmax_in_place`, in a form that compiles to one kernel."""
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    scores = (scores if bias is None else scores + bias) * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    is_label = torch.arange(scores.shape[1], device=scores.device) == labels
    total = scores.logsumexp(dim=1, keepdim=True)
    losses = (total - scores.gather(1, labels)).squeeze(1)
    if not with_grad:
        return losses, scores.new_empty(0)
    grad = (scores - total).exp() - is_label.to(scores.dtype)
    if softcap is not None:
        grad = grad * (1 - (scores / softcap).square())
    return losses, grad.to(dtype)


class _CompiledSoftmax:
    """`_softmax_for_inductor`, compiled when first used. If that fails, the uncompiled way runs."""

    def __init__(self) -> None:
        self.function: Callable[..., tuple[Tensor, Tensor]] | None = None

    def __call__(
        self, scores: Tensor, bias: Tensor | None, labels: Tensor, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        self.function = self.function or torch.compile(_softmax_for_inductor)
        # Compiled code would guard on the tensors that these are views of, and on their flags.
        bias, labels = None if bias is None else bias.detach(), labels.clone()
        for tensor in (scores, labels):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return self.function(scores, bias, labels, *settings)
        except BackendCompilerFailed as failure:
            warnings.warn(f"The loss runs uncompiled, which is slower: {failure}", stacklevel=1)
            self.function = _softmax_in_place
            return self.function(scores, bias, labels, *settings)


_compiled_softmax = _CompiledSoftmax()
