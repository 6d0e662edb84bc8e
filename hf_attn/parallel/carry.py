"""Carrying what a chunk's layers have computed to later passes, and their gradients back.

1. A chunk's preview leaves its keys, values and states, as tensors that collect gradients.
2. Later passes read them, and their backward adds to those gradients.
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

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.boundaries import Ints
from hf_attn.attention.dispatch import AttentionContext
from hf_attn.attention.first_order import first_order_only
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
        will_replay: Whether it will run again, to take in gradients.
        forks: The lengths of the prefixes that end in it and that later passes continue.
    """

    parent: "Chunk | None"
    start: int
    will_replay: bool
    forks: set[int] = field(default_factory=set)
    saved: dict[Hashable, Tensor] = field(default_factory=dict)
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
        self._depths = np.unique(-1 - previous[previous < -1]).tolist()
        for depth in self._depths:
            self._ending(depth).forks.add(depth)
        self._calls: Counter[nn.Module] = Counter()
        self._last_module: nn.Module | None = None
        self._seq_infos: dict[int | None, tuple[range, SeqInfo]] = {}

    @contextmanager
    def running(self, model: nn.Module, device_type: str) -> Iterator[None]:
        """Around the pass's forward and backward. A replay draws its preview's random numbers."""
        self._calls.clear()
        if self.own is None or not self.own.will_replay:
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
            rows = chunk.saved[key]
            low, high = (
                min(max(x - chunk.start, 0), len(rows)) for x in (tokens.start, tokens.stop)
            )
            if low < high:
                parts.append(rows if high - low == len(rows) else rows[low:high])
        return parts

    def state_after(self, key: Hashable, depth: int) -> Tensor:
        """What a recurrent layer has left under `(key, depth)`, after so many of those tokens."""
        return self._ending(depth).saved[key, depth]

    def joined(self, reach: int | None) -> tuple[range, Ints]:
        """The prefix's tokens that the row needs, if a token looks `reach` tokens back.

        Also returns, for those tokens and then the row's, the one before each, or -1.
        """
        first = 0 if reach is None else max(0, min(self._depths, default=0) - reach)
        tokens = range(first, max(self._depths, default=0))
        in_prefix = np.maximum(-2 - self.previous - first, -1)
        own = np.where(self.previous < 0, in_prefix, self.previous + len(tokens))
        return tokens, np.append(np.arange(len(tokens)) - 1, own)

    def leave(self, tensors: Mapping[Any, Tensor], output: Tensor) -> Tensor:
        """Keep a layer's `tensors` for later passes. The layer must go on with what this returns.

        In a replay, the backward of that result gives them the gradients that those passes left.
        """
        if self.own is None:
            return output
        if self.is_replay:
            kept = [self.own.saved[key] for key in tensors]
            result: Tensor = _TakeInGradients.apply(kept, output, *tensors.values())
            return result
        for key, tensor in tensors.items():
            self.own.saved[key] = saved = tensor.detach()
            if self.own.will_replay and saved.is_floating_point():
                saved.requires_grad_().grad_dtype = summing_dtype(saved)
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
            AttentionContext(seq_info=seq_info, sinks=context.sinks, indices=context.indices),
        )
        return self.leave({key: own}, out)

    def _ending(self, depth: int) -> Chunk:
        return next(chunk for chunk in reversed(self.path) if chunk.start < depth)

    def _key_of_call(self, module: nn.Module) -> Hashable:
        """A module may attend several times in a row, as DiffLlama's do."""
        known = self.own if self.is_replay else next(iter(self.path), None)
        call = self._calls[module]
        if known is not None and (module, call) not in known.saved:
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
            tokens, previous = self.joined(window and window - 1)
            own, before = previous[len(tokens) :], len(tokens) - 1 + np.arange(len(self.previous))
            starts = np.union1d(0, np.flatnonzero(own != before))
            lengths = np.diff(starts, append=len(own))
            seq_info = tree_seq_info([0, *lengths], [len(tokens), *lengths], [-1, *own[starts]])
            self._seq_infos[window] = tokens, seq_info
        return self._seq_infos[window]


class _TakeInGradients(torch.autograd.Function):
    """Returns `output`. Its backward also gives each tensor the gradient of its kept copy."""

    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], output: Tensor, *tensors: Tensor) -> Tensor:
        ctx.kept = kept
        return output.clone()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad, *(copy.grad for copy in ctx.kept)
