"""Refusing second derivatives in a hand-written backward."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from hf_attn.errors import UnsupportedError

P = ParamSpec("P")
T = TypeVar("T")


def first_order_only(backward: Callable[P, T]) -> Callable[P, T]:
    """A decorator for a backward that records no graph.

    Under torch's `once_differentiable`, its gradients can silently count as constants.
    """

    @wraps(backward)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise UnsupportedError(
                "hf_attn has no second derivatives, which create_graph=True asks for. Use an "
                'unpatched model with attn_implementation="eager" for this loss.'
            )
        return backward(*args, **kwargs)

    return checked


def without_second_order(out: Tensor) -> Tensor:
    """The same refusal, on the output of a library whose own backward records no graph."""
    if out.requires_grad and not torch.compiler.is_compiling():
        out.register_hook(first_order_only(lambda grad: None))
    return out
