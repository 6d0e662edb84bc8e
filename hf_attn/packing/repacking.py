"""`Repacking`: between the batch that a caller gave and the one row that a backbone computes."""

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.boundaries import Ints, upload, varying
from hf_attn.attention.slices import Slices


class Repacking:
    """The row of tokens to compute, the way there from the inputs, and the way on to the outputs.

    Attributes:
        slices: The row's samples, or its branches if prefixes are shared.
        source: Each token's place in the flattened inputs. None if those are the row already.
        positions: [1, tokens] or [4, 1, tokens], unless they are gathered from the caller's.
        path: For each real token of the outputs, the token that computes it. None without sharing.
        real: The places in the outputs that are not padding. None if the outputs are one full row.
        shape: The outputs' rows and length, if there is `real`.
    """

    def __init__(
        self,
        slices: Slices,
        *,
        source: Ints | None = None,
        positions: Ints | None = None,
        path: Ints | None = None,
        real: Ints | None = None,
        shape: tuple[int, ...] = (),
    ) -> None:
        def uploaded(values: Ints | None) -> Tensor | None:
            device = slices.seq_info.cu_seqlens_q.device
            return None if values is None else varying(upload(values, device))

        self.slices, self.shape = slices, shape
        self.source, self.path, self.real = uploaded(source), uploaded(path), uploaded(real)
        self.positions = uploaded(None if positions is None else positions[..., np.newaxis, :])

    def gather(self, given: Tensor) -> Tensor:
        """[B, T, ...] to [1, tokens, ...]."""
        if self.source is None:
            return given
        return given.flatten(0, 1).index_select(0, self.source.to(given.device))[None]

    def scatter(self, row: Tensor) -> Tensor:
        """[1, tokens, ...] to [B, T, ...], with zeros for the padding."""
        if self.path is not None:
            row = row.index_select(1, self.path.to(row.device))
        if self.real is None:
            return row
        padded = row.new_zeros(*self.shape, *row.shape[2:])
        padded.flatten(0, 1).index_copy_(0, self.real.to(row.device), row[0])
        return padded  # not a view, which FSDP warns of

    def token_of_each_position(self) -> Tensor | None:
        """With sharing, the token of the row that stands at each flattened output position."""
        if self.path is None or self.real is None:
            return self.path
        places = torch.zeros(self.shape, dtype=torch.long, device=self.path.device)
        return places.flatten().index_copy(0, self.real, self.path)
