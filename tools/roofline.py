"""A roofline model of an H100: each operation takes as long as its bytes or its products need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BYTES_PER_SECOND = 3e12
HALF_FLOPS, FP32_FLOPS = 700e12, 50e12  # what large products sustain, which is below the peak

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
GATHERS = {"gather", "index", "index_select", "embedding"}
SCATTERS = {"scatter_", "scatter_add_", "index_add_", "index_copy_", "_index_put_impl_"}
OVERWRITING = {"fill_", "zero_", "bernoulli_", "normal_", "uniform_"}


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One operation that would start a kernel."""

    name: str
    bytes_moved: int  # read and written, with each tensor counted once
    flops: int  # of a matrix product, and 0 for anything else
    dtype: torch.dtype | None  # of a product's factors, or else of the first input


def describe(name: str, read: Sequence[Tensor], written: Sequence[Tensor]) -> Launch:
    """The launch of the aten op `name` that reads and writes these tensors."""
    dtype = read[0].dtype if read else None
    flops = 0
    if name in PRODUCTS:
        dtype, flops = read[-1].dtype, 2 * written[0].numel() * read[-1].shape[-2]
    elif name == "_grouped_mm":
        flops = 2 * read[0].numel() * read[1].shape[-1]
    elif name in OVERWRITING:
        read = []
    elif name in GATHERS:  # These touch only the elements that their index names.
        read = written
    elif name in SCATTERS:
        read, written = read[1:], read[-1:]
    moved = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in (*read, *written))
    return Launch(name=name, bytes_moved=moved, flops=flops, dtype=dtype)


def modelled_seconds(launches: Iterable[Launch]) -> float:
    total = 0.0
    for launch in launches:
        rate = FP32_FLOPS if launch.dtype == torch.float32 else HALF_FLOPS
        total += max(launch.bytes_moved / BYTES_PER_SECOND, launch.flops / rate)
    return total
