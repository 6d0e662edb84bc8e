"""The two sizes of batch: an optimizer step's over all ranks, and one forward's on one rank."""

from collections.abc import Callable
from dataclasses import dataclass

from hf_attn.attention.boundaries import Ints
from hf_attn.packing.collator import ModelInputs
from hf_attn.packing.sample import Sample

Example = tuple[Sample, ...]  # what must share a forward: one sample, or a preference pair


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
    """The samples that one rank runs in one forward pass."""

    inputs: ModelInputs
    samples: list[Sample]  # empty when the rank is idle
    global_batch: GlobalBatch
    example_indices: list[int]  # into the global batch
    loss_count: int  # the number of targets (or pairs) that its loss averages over


def count_tokens(example: Example) -> int:
    return sum(map(len, example))


def count_targets(example: Example) -> int:
    return sum(sample.targets for sample in example)
