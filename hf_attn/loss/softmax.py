"""From one chunk of logits to its losses and their gradient, uncompiled and compiled."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed


def in_place(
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


def for_inductor(
    scores: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: float,
    softcap: float | None,
    dtype: torch.dtype,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    """The same as `in_place`, in a form that compiles to one kernel."""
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
    """`for_inductor`, compiled when first used. If that fails, the uncompiled way runs."""

    def __init__(self) -> None:
        self.function: Callable[..., tuple[Tensor, Tensor]] | None = None

    def __call__(
        self, scores: Tensor, bias: Tensor | None, labels: Tensor, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        self.function = self.function or torch.compile(for_inductor)
        # Compiled code would guard on the tensors that these are views of, and on their flags.
        bias, labels = None if bias is None else bias.detach(), labels.clone()
        for tensor in (scores, labels):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return self.function(scores, bias, labels, *settings)
        except BackendCompilerFailed as failure:
            warnings.warn(f"The loss runs uncompiled, which is slower: {failure}", stacklevel=1)
            self.function = in_place
            return self.function(scores, bias, labels, *settings)


compiled = _CompiledSoftmax()
