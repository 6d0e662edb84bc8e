"""The two sizes of batch: an optimizer step's over all ranks, and one forward's on one rank."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hf_attn.attention.boundaries import Ints
from hf_attn.packing.collator import ModelInputs
from hf_attn.packing.sample import Sample
from hf_attn.parallel.remote import RemoteKeys

Example = tuple[Sample, ...]  # what must share a forward: one sample, or a preference pair
IDLE_TOKENS = 2  # what a rank without samples runs, to keep in step with the others


@dataclass(frozen=True, kw_only=True)
class GlobalBatch:
    """The examples of one optimizer step. A rank fetches only those that it runs."""

    lengths: Ints  # each example's tokens
    fetch: Callable[[int], Example]
    checksum: int  # of all the data, or of a stream up to here
    ends_epoch: bool
    source: str | None = None  # in evaluation, the source that all its examples come from


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """The samples that one rank runs in one forward pass.

    A sample that is cut is in the `samples` of just one of the forwards that compute it.
    """

    inputs: ModelInputs
    samples: list[Sample]  # empty when the rank is idle
    global_batch: GlobalBatch
    example_indices: list[int]  # into the global batch
    loss_count: int  # the number of targets (or pairs) that its loss averages over
    remote: RemoteKeys | None = None  # its attention, if that involves other ranks or forwards
    slices: list[Sample] | None = None  # what its row holds, if samples are cut over the ranks
    idle_tower: Callable[[Tensor], Tensor] | None = None  # for the images that other ranks have
    preview: "MicroBatch | None" = None  # to run first, without gradients, for its keys and values

    @property
    def pieces(self) -> list[Sample]:
        """Its share of the step's tokens."""
        return self.samples if self.slices is None else self.slices


def count_tokens(example: Example) -> int:
    return sum(map(len, example))


def count_targets(example: Example) -> int:
    return sum(sample.targets for sample in example)
