"""Attention whose queries see keys that another rank, or an earlier pass, has computed.

Keys and values travel together, as one tensor of states: [tokens, KV heads, D + Dv].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext, run_attention
from hf_attn.errors import UnsupportedError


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
                f"{type(module).__name__} attends in both directions, so its samples cannot be "
                "cut. Raise max_tokens, and switch context_parallel and share_prefixes off."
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
    ) -> Tensor:
        """`own` holds the states that this forward has computed."""

    @abstractmethod
    def sum_slices(self, sums: Tensor) -> Tensor:
        """From a sum over each segment of this forward to a sum over each whole sample."""


def attend_to(
    q: Tensor,
    states: Tensor,
    fetch_again: Callable[[], Tensor],
    config: AttentionConfig,
    context: AttentionContext,
) -> Tensor:
    """Attention on fetched states. They are not kept for the backward, which fetches them again.

    Kept, they would be a copy of a whole sample's keys and values, for all layers at once.
    """
    widths = [q.shape[-1], states.shape[-1] - q.shape[-1]]
    k, v = (part.transpose(1, 2) for part in states[None].split(widths, dim=-1))
    if not torch.is_grad_enabled() or _is_checkpointed():
        return run_attention(q, k, v, config=config, context=context)
    address = states.untyped_storage().data_ptr()
    fetched: list[Tensor] = []

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        if saved.untyped_storage().data_ptr() != address:
            return saved.detach().detach
        view = saved.shape, saved.stride(), saved.storage_offset()
        return lambda: fetched[-1].as_strided(*view)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        out = run_attention(q, k, v, config=config, context=context)
    if out.requires_grad:
        out.register_hook(lambda _: fetched.append(fetch_again()))
    if states.requires_grad:
        states.register_hook(lambda _: fetched.clear())
    return out


def summing_dtype(grad: Tensor) -> torch.dtype:
    """Many passes or ranks add to a key's gradient, and half precision would lose the later."""
    return torch.promote_types(grad.dtype, torch.float32)


def _is_checkpointed() -> bool:
    """Whether checkpointing drops what this layer saves, or is now computing it again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or torch._C._current_graph_task_id() != -1
