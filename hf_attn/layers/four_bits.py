"""`FourBitStack`: a stack of experts' matrices, each quantised by bitsandbytes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

BLOCK, SCALES_BLOCK = 64, 256  # bitsandbytes scales so many weights together, and so many scales
MOST_AT_ONCE = 2**30  # weights. Its kernels count them in 32 bits.


@dataclass(frozen=True, kw_only=True, eq=False)
class FourBitStack:
    """NF4 weights with double quantisation. It can be read like the tensor that it stands for.

    Attributes:
        packed: Two weights in each byte. This and the scales have a row for each expert.
        scale_codes: For each block of weights, the place of its scale in `scale_table`.
        scale_factors, scale_offsets: What turns the table's values into the scales.
        stored_shape: That of the tensor, which `is_transposed` leaves as it was.
    """

    packed: Tensor
    scale_codes: Tensor
    scale_table: Tensor
    scale_factors: Tensor
    scale_offsets: Tensor
    stored_shape: torch.Size
    dtype: torch.dtype
    is_transposed: bool = False

    @classmethod
    def of(cls, stack: Tensor) -> "FourBitStack":
        """Each matrix of the stack must be a whole number of blocks."""
        from bitsandbytes.functional import quantize_4bit

        experts = [
            quantize_4bit(
                x.contiguous(), blocksize=BLOCK, compress_statistics=True, quant_type="nf4"
            )
            for x in stack
        ]
        packed, states = zip(*experts, strict=True)
        return cls(
            packed=torch.stack(packed).flatten(1),
            scale_codes=torch.stack([state.absmax for state in states]),
            scale_table=states[0].state2.code,
            scale_factors=torch.stack([state.state2.absmax for state in states]),
            scale_offsets=torch.stack([state.offset for state in states])[:, None],
            stored_shape=stack.shape,
            dtype=stack.dtype,
        )

    @property
    def shape(self) -> torch.Size:
        experts, rows, columns = self.stored_shape
        return torch.Size([experts, columns, rows]) if self.is_transposed else self.stored_shape

    @property
    def mT(self) -> "FourBitStack":
        return replace(self, is_transposed=not self.is_transposed)

    def __getitem__(self, expert: int) -> Tensor:
        return self._dequantised(slice(expert, expert + 1), self.dtype)[0]

    def to(self, dtype: torch.dtype) -> Tensor:
        """All experts, dequantised."""
        step = max(1, MOST_AT_ONCE // self.stored_shape[1:].numel())
        starts = range(0, len(self.packed), step)
        parts = [self._dequantised(slice(start, start + step), dtype) for start in starts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _dequantised(self, experts: slice, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        packed, codes = self.packed[experts], self.scale_codes[experts]
        factors = self.scale_factors[experts].repeat_interleave(SCALES_BLOCK, dim=1)
        scales = self.scale_table[codes.int()] * factors[:, : codes.shape[1]]
        scales = (scales + self.scale_offsets[experts]).flatten()
        shape = torch.Size([len(scales), BLOCK])
        state = QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        weights: Tensor = dequantize_4bit(packed.view(-1, 1), state)
        weights = weights.view(-1, *self.stored_shape[1:])
        return weights.mT if self.is_transposed else weights
