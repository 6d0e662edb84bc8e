"""Cross-entropy through a language-model head, a few rows of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_attn.layers.products import compute_dtype, is_bare_linear, linear

CHUNK_BYTES = 128 * 2**20  # of fp32 logits
CPU_ROWS = 160  # More are slower there: each large chunk comes as fresh pages from the system.
IGNORE_INDEX = -100  # the label of a token that is no target
Head = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Logits:
    """What a model does to its head's output: scale it, then cap it."""

    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    def rows(self, hidden: Tensor) -> int:
        """In one chunk."""
        rows = max(1, CHUNK_BYTES // (4 * self.vocabulary))
        return min(rows, CPU_ROWS) if hidden.is_cpu else rows


def summed_loss(head: Any, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """The fp32 sum of the losses of `hidden` [N, width] against `targets` [N]."""
    # torch's op finds a trained head's gradient in the forward pass, which saves a quarter of the
    # products. It does not know fp16's loss scale by then.
    suits = _is_plain(head, logits) and _is_trained(head) and hasattr(F, "linear_cross_entropy")
    if suits and compute_dtype(head.weight) == torch.float32:
        return _torch_op(head, hidden, targets, logits.rows(hidden))
    return token_losses(head, hidden, targets, logits).sum()


def token_losses(head: Any, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """Each row's loss [N] in fp32, and 0 where there is no target."""
    if not _is_plain(head, logits) or _is_trained(head):
        return _recomputed(head, hidden, targets, logits)
    dtype = compute_dtype(head.weight)
    weight, bias = (None if x is None else x.detach().to(dtype) for x in (head.weight, head.bias))
    slopes = torch.is_grad_enabled() and hidden.requires_grad
    rows = logits.rows(hidden)
    losses: Tensor = _FrozenHead.apply(hidden.to(dtype), weight, bias, targets, rows, slopes)
    return losses


def _is_plain(head: Any, logits: Logits) -> bool:
    unchanged = logits.scale == 1 and logits.softcap is None
    return unchanged and is_bare_linear(head) and not torch.compiler.is_compiling()


def _is_trained(head: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in head.parameters())


class _FrozenHead(torch.autograd.Function):
    """Finds each row's gradient while its logits are at hand, so that backward only scales it."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rows: int,
        needs_slopes: bool,
    ) -> Tensor:
        losses, slopes = [], []
        wanted = targets != IGNORE_INDEX
        for states, labels in zip(hidden.split(rows), (targets * wanted).split(rows), strict=True):
            scores, labels = linear(states, weight, bias).float(), labels[:, None]
            scores -= scores.amax(dim=1, keepdim=True)
            chosen = scores.gather(1, labels)
            total = scores.exp_().sum(dim=1, keepdim=True)
            losses.append(total.log() - chosen)
            if needs_slopes:  # softmax minus one-hot, through the head
                scores.div_(total).scatter_add_(1, labels, torch.full_like(chosen, -1))
                slopes.append(linear(scores.to(weight.dtype), weight.T))
        if needs_slopes:
            ctx.save_for_backward(torch.cat(slopes), wanted)
        return torch.cat(losses).squeeze(1) * wanted

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slopes, wanted = ctx.saved_tensors
        return (slopes * (grad * wanted)[:, None]).to(slopes.dtype), None, None, None, None, None


def _recomputed(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """For any head: backward runs each chunk again, with the loss scale already known."""

    def chunk_losses(states: Tensor, labels: Tensor) -> Tensor:
        scores = head(states)
        if logits.scale != 1:
            scores = scores * logits.scale
        if logits.softcap is not None:
            scores = torch.tanh(scores / logits.softcap) * logits.softcap
        return F.cross_entropy(scores.float(), labels.to(scores.device), reduction="none")

    rows = logits.rows(hidden)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in chunks])


def _torch_op(head: Any, hidden: Tensor, targets: Tensor, rows: int) -> Tensor:
    options = nn.LinearCrossEntropyOptions(
        batch_chunk_size=rows, chunking_method=None, allow_retain_graph=True
    )
    return F.linear_cross_entropy(
        hidden, head.weight, targets, linear_bias=head.bias, reduction="sum", options=options
    )
