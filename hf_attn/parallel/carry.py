"""Carrying what a chunk's layers have computed to later passes, and their gradients back.

1. A chunk's preview leaves its keys and values, as tensors that collect gradients.
2. Later passes attend to them, and their backward adds to those gradients.
3. The chunk runs again with the same dropout masks, and its backward takes the gradients in.

So only one forward's activations exist at a time, with or without checkpointing.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from hf_attn.attention.boundaries import Ints
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext
from hf_attn.attention.seq_info import SeqInfo, tree_seq_info
from hf_attn.errors import UnsupportedError
from hf_attn.parallel.remote import RemoteKeys, attend_to, summing_dtype

RandomState = tuple[Tensor, tuple[list[int], list[Tensor]]]  # the host's, and the devices'


@dataclass(kw_only=True, eq=False)
class Chunk:
    """A run of a prefix's tokens, and what its first pass has left.

    Attributes:
        parent: The chunk that holds the tokens before it.
        start: How many those are.
        learns: Whether it will run again, to take in gradients.
    """

    parent: "Chunk | None"
    start: int
    learns: bool
    left: dict[Hashable, Tensor] = field(default_factory=dict)
    random_state: RandomState | None = None

    def path(self) -> list["Chunk"]:
        """The chunks from the prefix's first to this one."""
        chunks = [self]
        while chunks[-1].parent is not None:
            chunks.append(chunks[-1].parent)
        return chunks[::-1]


class Carry(RemoteKeys):
    """One pass's view of the chunks: those that its tokens continue, and its own if it is one.

    Args:
        previous: For each token of the row, the one before it. A token that continues the prefix
            after its first n tokens has -1 - n, and so one that starts a sample has -1.
        parent: The prefix's last chunk.
        own: The chunk that this pass computes.
        is_replay: Whether `own` has run before, as a preview.
    """

    def __init__(
        self, previous: Ints, parent: Chunk | None, own: Chunk | None, *, is_replay: bool
    ) -> None:
        self.previous, self.own, self.is_replay = previous, own, is_replay
        self.path = [] if parent is None else parent.path()
        self._calls: Counter[nn.Module] = Counter()
        self._last_module: nn.Module | None = None
        self._seq_infos: dict[int | None, tuple[range, SeqInfo]] = {}

    @contextmanager
    def running(self, model: nn.Module, device_type: str) -> Iterator[None]:
        """Around the pass's forward and backward. A replay draws its preview's random numbers."""
        self._calls.clear()
        if self.own is None or not self.own.learns:
            yield
        elif not self.is_replay:
            weights = {weight.device: weight for weight in model.parameters()}.values()
            self.own.random_state = torch.get_rng_state(), get_device_states(*weights)
            with torch.compiler.set_stance("force_eager"):  # Two graphs could draw other masks.
                yield
        else:
            assert self.own.random_state is not None
            host, (devices, states) = self.own.random_state
            with (
                torch.random.fork_rng(devices, device_type=device_type),
                torch.compiler.set_stance("force_eager"),
            ):
                torch.set_rng_state(host)
                set_device_states(devices, states, device_type=device_type)
                yield

    def earlier(self, key: Hashable, tokens: range) -> list[Tensor]:
        """These tokens of the prefix, out of what its chunks have left, one row for each token."""
        parts = []
        for chunk in self.path:
            rows = chunk.left[key]
            low, high = (
                min(max(x - chunk.start, 0), len(rows)) for x in (tokens.start, tokens.stop)
            )
            if low < high:
                parts.append(rows if high - low == len(rows) else rows[low:high])
        return parts

    def leave(self, tensors: Mapping[Hashable, Tensor], output: Tensor) -> Tensor:
        """Keep a layer's `tensors` for later passes. The layer must go on with what this returns.

        In a replay, the backward of that result gives them the gradients that those passes left.
        """
        if self.own is None:
            return output
        if self.is_replay:
            kept = [self.own.left[key] for key in tensors]
            result: Tensor = _TakeInGradients.apply(kept, output, *tensors.values())
            return result
        for key, tensor in tensors.items():
            self.own.left[key] = left = tensor.detach()
            if self.own.learns and left.is_floating_point():
                left.requires_grad_().grad_dtype = summing_dtype(left)
        return output

    def sum_slices(self, sums: Tensor) -> Tensor:
        raise UnsupportedError(
            "this batch's samples are spread over several forwards, so their sums are not known "
            "here. Raise max_tokens, and switch share_prefixes off."
        )

    def _attend(
        self,
        module: nn.Module,
        q: Tensor,
        own: Tensor,
        config: AttentionConfig,
        context: AttentionContext,
    ) -> Tensor:
        key = self._key_of_call(module)
        tokens, seq_info = self._tree(None if config.chunk_size else config.sliding_window)
        earlier, detached = self.earlier(key, tokens), own.detach()
        out = attend_to(
            q,
            torch.cat([*earlier, own]),
            lambda: torch.cat([*earlier, detached]),
            config,
            AttentionContext(seq_info=seq_info, sinks=context.sinks),
        )
        return self.leave({key: own}, out)

    def _key_of_call(self, module: nn.Module) -> Hashable:
        """A module may attend several times in a row, as DiffLlama's do."""
        known = self.own if self.is_replay else next(iter(self.path), None)
        call = self._calls[module]
        if known is not None and (module, call) not in known.left:
            call = 0  # Checkpointing is running the layer again.
        if call and module is not self._last_module:
            raise UnsupportedError(
                f"this model runs the same {type(module).__name__} at several depths, so its keys "
                "cannot be carried to another forward. Raise max_tokens, and switch "
                "share_prefixes off."
            )
        self._calls[module], self._last_module = call + 1, module
        return module, call

    def _tree(self, window: int | None) -> tuple[range, SeqInfo]:
        """The prefix's tokens that the row can see, and the row as a tree that hangs from them."""
        if window not in self._seq_infos:
            count = len(self.previous)
            depths = -1 - self.previous[self.previous < -1]
            first = max(0, int(depths.min()) - window + 1) if window and len(depths) else 0
            tokens = range(first, int(depths.max(initial=0)))
            starts = np.union1d(0, np.flatnonzero(self.previous != np.arange(count) - 1))
            lengths, before = np.diff(starts, append=count), self.previous[starts]
            parents = np.where(
                before < 0, np.maximum(-2 - before - first, -1), before + len(tokens)
            )
            seq_info = tree_seq_info([0, *lengths], [len(tokens), *lengths], [-1, *parents])
            self._seq_infos[window] = tokens, seq_info
        return self._seq_infos[window]


class _TakeInGradients(torch.autograd.Function):
    """Returns `output`. Its backward also gives each tensor the gradient of its kept copy."""

    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], output: Tensor, *tensors: Tensor) -> Tensor:
        ctx.kept = kept
        return output.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad, *(copy.grad for copy in ctx.kept)
