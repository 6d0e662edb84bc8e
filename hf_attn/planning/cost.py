"""What a forward may hold, and what it costs. The unit is one token's matrix products."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hf_attn.attention.boundaries import Ints
from hf_attn.packing.pixels import ImageRef

Costs = NDArray[np.float64]
FORWARD_OVERHEAD = 64  # what one more forward costs
# Shared tokens are computed once, but each copy gets its own logits or loss. A forward has at most
# this many such rows for each token of `max_tokens`.
COPIES_PER_TOKEN = 8


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The ranks that a step is divided over, and the size of their forwards."""

    ranks: int
    max_tokens: int
    attention: float = 0.0  # a sample of n tokens costs n + attention * n**2
    tower: float = 0.0  # what the vision tower spends on each number of an image

    def cost(self, lengths: Ints) -> Costs:
        return lengths + self.attention * lengths.astype(np.float64) ** 2

    def cost_of_images(self, images: Iterable[ImageRef]) -> float:
        return self.tower * sum(image.values for image in images)
