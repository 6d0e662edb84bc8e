"""Starting a gated delta-rule layer from given states, and reading its last ones, with gradients.

The layer takes states only from a cache, and transformers' caches overwrite theirs in place.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from hf_attn.attention.boundaries import upload
from hf_attn.integration.layout import Arguments


@dataclass(frozen=True, kw_only=True)
class RecurrentState:
    """All that the layer needs to know about the tokens so far."""

    history: Tensor  # [1, channels, kernel size - 1]: the convolution's last inputs
    memory: Tensor  # [1, heads, key size, value size]


class BranchCache:
    """Passes for the cache in one call of a layer, on pieces that each continue from a state.

    fla's kernel takes several pieces `together`, with a state for each. The convolution does not,
    so each piece is followed by a gap, which is then filled with the next piece's history. To the
    recurrence a gap is a sequence of its own, and its outputs are dropped. The last gap keeps a
    single token from the decoding kernel, which has no backward pass.

    Attributes:
        starts: Each piece's state. None at the start of a sample, and then for all the pieces.
        sizes: The lengths of the pieces and the gaps, as they lie in the call's row.
    """

    record_past = True  # Without it, the layer would update the history in place.

    def __init__(
        self,
        layer: nn.Module,
        pieces: list[Tensor],
        starts: list[RecurrentState | None],
        together: bool,
    ) -> None:
        self.pieces, self.together = pieces, together
        self.starts = [state for state in starts if state is not None]
        self.reach: int = vars(layer)["conv_kernel_size"] - 1
        gap = [self.reach] if together else []
        self.sizes = [size for piece in pieces for size in (piece.shape[1], *gap)]

    def arguments(self) -> Arguments:
        """The layer's arguments, apart from this cache."""
        if not self.together:
            return {"hidden_states": self.pieces[0]}
        gap = self.pieces[0].new_zeros(1, self.reach, self.pieces[0].shape[2])
        ends = np.array([0, *accumulate(self.sizes)], np.int32)
        return {
            "hidden_states": torch.cat([x for piece in self.pieces for x in (piece, gap)], dim=1),
            "cu_seq_lens_q": upload(ends, gap.device),
        }

    def split(self, row: Tensor, *, dim: int) -> tuple[Tensor, ...]:
        """Each piece's part of a tensor that runs along the call's row."""
        return torch.split(row, self.sizes, dim=dim)[::2]

    def end_states(self) -> list[RecurrentState]:
        """After the call, the state at the end of each piece."""
        return [
            RecurrentState(history=history, memory=memory)
            for history, memory in zip(self.histories, self.memories, strict=True)
        ]

    # The rest is what the layer asks of a cache.

    def update_conv_state(self, inputs: Tensor, *_: object, **__: object) -> Tensor:
        """The convolution's inputs [1, channels, T], behind the first piece's history."""
        nothing = inputs.new_zeros(*inputs.shape[:2], self.reach)
        histories = [state.history for state in self.starts] or [nothing] * len(self.pieces)
        pairs = zip(histories, self.split(inputs, dim=2), strict=True)
        runs = [torch.cat(pair, dim=2) for pair in pairs]
        self.histories = [run[..., run.shape[2] - self.reach :] for run in runs]
        return torch.cat([*runs, nothing], dim=2) if self.together else runs[0]

    def get_recurrent_state(self, *_: object, **__: object) -> Tensor | None:
        if not self.starts:
            return None
        gap = [torch.zeros_like(self.starts[0].memory)] if self.together else []
        return torch.cat([x for state in self.starts for x in (state.memory, *gap)])

    def update_recurrent_state(self, memories: Tensor, *_: object, **__: object) -> None:
        self.memories = memories.split(1)[::2]

    def get_conv_state(self, *_: object, **__: object) -> None:
        """None, so that the layer asks `update_conv_state` even for a single token."""

    def get_recurrent_states_to_keep(self, *_: object) -> int:
        return 0

    # transformers 5.17 reads `cache.layers[index].recurrent_states[0]`.

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return bool(self.starts)

    @property
    def layers(self) -> "defaultdict[int, BranchCache]":
        return defaultdict(lambda: self)

    @property
    def recurrent_states(self) -> list[Tensor | None]:
        return [self.get_recurrent_state()]
