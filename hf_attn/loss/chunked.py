"""Cross-entropy through a language-model head, a few rows of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

CHUNK_BYTES = 128 * 2**20  # of fp32 logits
IGNORE = -100  # the label of a token that is no target


@dataclass(frozen=True, kw_only=True)
class Logits:
    """What a model does to its head's output: scale it, then cap it."""

    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None


def summed_loss(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, logits: Logits
) -> Tensor:
    """The fp32 sum of the losses of `hidden` [N, width] against `targets` [N]."""
    rows = max(1, CHUNK_BYTES // (4 * logits.vocabulary))
    if _suits_torch_op(head, hidden, logits):
        return _torch_op(head, hidden, targets, rows)
    return _recomputed(head, hidden, targets=targets, logits=logits, rows=rows)


def _recomputed(
    head: Callable[[Tensor], Tensor], hidden: Tensor, *, targets: Tensor, logits: Logits, rows: int
) -> Tensor:
    """For any head: backward runs each chunk again, with the loss scale already known."""

    def chunk_loss(states: Tensor, labels: Tensor) -> Tensor:
        scores = head(states)
        if logits.scale != 1:
            scores = scores * logits.scale
        if logits.softcap is not None:
            scores = torch.tanh(scores / logits.softcap) * logits.softcap
        return F.cross_entropy(scores.float(), labels.to(scores.device), reduction="sum")

    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.stack(
        [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]
    ).sum()


def _suits_torch_op(head: Any, hidden: Tensor, logits: Logits) -> bool:
    """torch's op finds the gradients in the forward pass, which saves a third of the products.

    It takes bare weights, and does not know fp16's loss scale by then.
    """
    if type(head) is not nn.Linear:
        return False
    if not hasattr(F, "linear_cross_entropy") or torch.compiler.is_compiling():
        return False
    hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
    bare = type(head.weight) is nn.Parameter and not hooked
    plain = logits.scale == 1 and logits.softcap is None
    return bare and plain and _compute_dtype(head) == torch.float32


def _compute_dtype(head: Any) -> Any:
    device = head.weight.device.type
    return (
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    )


def _torch_op(head: Any, hidden: Tensor, targets: Tensor, rows: int) -> Tensor:
    options = nn.LinearCrossEntropyOptions(
        batch_chunk_size=rows, chunking_method=None, allow_retain_graph=True
    )
    return F.linear_cross_entropy(
        hidden, head.weight, targets, linear_bias=head.bias, reduction="sum", options=options
    )
