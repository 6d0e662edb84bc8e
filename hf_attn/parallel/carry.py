"""The carry: a shared prefix's keys and values, and their gradients, kept across forwards.

1. The trunk, which holds the prefixes, runs without gradients and leaves its keys and values.
2. Each forward of branches attends to them, and its backward adds to their gradients.
3. The trunk runs again, and its backward takes those gradients in.

So only one forward's activations exist at a time, with or without checkpointing.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import UnsupportedError
from hf_attn.parallel.remote import RemoteKeys, attend_to, fetch, summing_dtype


@dataclass
class _CarriedLayer:
    """One layer's states in the trunk. To the branches it is their `KeySource`."""

    states: Tensor
    grad: Tensor | None = None

    def fetch(self, own: Tensor) -> Tensor:
        return torch.cat([self.states, own])

    def give_back(self, grad: Tensor) -> Tensor:
        carried = grad[: len(self.states)].to(summing_dtype(grad), copy=True)
        self.grad = carried if self.grad is None else self.grad.add_(carried)
        return grad[len(self.states) :]


@dataclass
class _OwedGradient:
    """The trunk's `KeySource`. It needs only its own states, but the branches have used them."""

    grad: Tensor | None

    def fetch(self, own: Tensor) -> Tensor:
        return own.view_as(own)

    def give_back(self, grad: Tensor) -> Tensor:
        return grad if self.grad is None else (self.grad + grad).to(grad.dtype)


class Trunk(RemoteKeys):
    """Attention in the trunk's two forwards: one under `previewing`, and one under `replaying`."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, deque[_CarriedLayer]] = {}
        self._is_preview = False

    @contextmanager
    def previewing(self, model: nn.Module) -> Iterator[None]:
        """Around the forward that only leaves its keys and values."""
        weights = {weight.device: weight for weight in model.parameters()}.values()
        self._random_state = torch.get_rng_state(), get_device_states(*weights)
        self._layers, self._is_preview = {}, True
        with torch.compiler.set_stance("force_eager"):  # Two graphs could draw different masks.
            yield
        self._is_preview = False

    @contextmanager
    def replaying(self, device_type: str) -> Iterator[None]:
        """Around the last forward and its backward. Dropout must repeat the preview's masks."""
        host, (devices, states) = self._random_state
        with (
            torch.random.fork_rng(devices, device_type=device_type),
            torch.compiler.set_stance("force_eager"),
        ):
            torch.set_rng_state(host)
            set_device_states(devices, states, device_type=device_type)
            yield
        self._layers = {}

    def _attend(
        self,
        module: nn.Module,
        q: Tensor,
        own: Tensor,
        config: AttentionConfig,
        context: AttentionContext,
    ) -> Tensor:
        if not self._is_preview:
            own = fetch(_OwedGradient(self._next_layer(module).grad), own)
        elif module in self._layers and module is not next(reversed(self._layers)):
            raise UnsupportedError(
                f"this model runs the same {type(module).__name__} at several depths, so its keys "
                "cannot be carried to another forward. Raise max_tokens, or switch "
                "share_prefixes off."
            )
        else:
            self._layers.setdefault(module, deque()).append(_CarriedLayer(own))
        return attend_to(q, own, config, context)

    def _next_layer(self, module: nn.Module) -> _CarriedLayer:
        """A module may attend several times in a row, as DiffLlama's do."""
        self._layers[module].rotate(-1)
        return self._layers[module][-1]


class Branches(RemoteKeys):
    """Attention in a forward whose samples begin in `trunk`.

    `seq_info` is a tree whose first segments are the trunk's, with keys and no queries.
    """

    def __init__(self, trunk: Trunk, seq_info: SeqInfo) -> None:
        self._trunk, self._seq_info = trunk, seq_info

    def _attend(
        self,
        module: nn.Module,
        q: Tensor,
        own: Tensor,
        config: AttentionConfig,
        context: AttentionContext,
    ) -> Tensor:
        states = fetch(self._trunk._next_layer(module), own)
        context = AttentionContext(seq_info=self._seq_info, sinks=context.sinks)
        return attend_to(q, states, config, context)
