"""Attention whose queries see keys that another rank, or an earlier forward, has computed.

Keys and values travel together, as one tensor of states: [tokens, KV heads, D + Dv].
"""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext, run_attention
from hf_attn.errors import UnsupportedError


class KeySource(Protocol):
    """How one layer's states get to a forward, and their gradients back."""

    def fetch(self, own: Tensor) -> Tensor:
        """From the states that this forward has computed to all those that its queries see."""

    def give_back(self, grad: Tensor) -> Tensor:
        """From the gradient of what `fetch` returned to the whole gradient of what it was given."""


class RemoteKeys(ABC):
    """Travels with a batch, and takes the place of `run_attention` in each of its layers."""

    @torch.compiler.disable
    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        config: AttentionConfig,
        context: AttentionContext,
    ) -> Tensor:
        """The arguments are those of `run_attention`, for the tokens of this forward."""
        if not config.causal:
            raise UnsupportedError(
                f"{type(module).__name__} attends in both directions, so its samples cannot be cut "
                "into slices. Switch context_parallel and share_prefixes off."
            )
        if torch.is_autocast_enabled(k.device.type) and k.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(k.device.type)
            k, v = k.to(dtype), v.to(dtype)
        own = torch.cat([k[0].transpose(0, 1), v[0].transpose(0, 1)], dim=-1)
        return self._attend(module, q, own, config, context)

    @abstractmethod
    def _attend(
        self,
        module: nn.Module,
        q: Tensor,
        own: Tensor,
        config: AttentionConfig,
        context: AttentionContext,
    ) -> Tensor: ...

    def sum_slices(self, sums: Tensor) -> Tensor:
        """From a sum over each segment of this forward to a sum over each whole sample."""
        raise UnsupportedError(
            "this batch's samples began in another forward, so their sums are not known here. "
            "Switch share_prefixes off."
        )


def fetch(source: KeySource, own: Tensor) -> Tensor:
    """`source.fetch`, with `source.give_back` as its gradient.

    The result holds the forward's own states too. So a backward always comes through here, also
    on a rank that needs nothing from the others and that they would otherwise wait for.
    """
    states: Tensor = _Fetch.apply(own, source)
    return states


def attend_to(
    q: Tensor, states: Tensor, config: AttentionConfig, context: AttentionContext
) -> Tensor:
    widths = [q.shape[-1], states.shape[-1] - q.shape[-1]]
    k, v = (part.transpose(1, 2) for part in states[None].split(widths, dim=-1))
    return run_attention(q, k, v, config=config, context=context)


def summing_dtype(grad: Tensor) -> torch.dtype:
    """Many forwards or ranks add to a key's gradient, and half precision would lose the later."""
    return torch.promote_types(grad.dtype, torch.float32)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, source: KeySource) -> Tensor:
        ctx.source = source
        return source.fetch(own)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.source.give_back(grad), None
