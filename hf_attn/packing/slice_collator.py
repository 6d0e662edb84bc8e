"""Batches of slices: runs of tokens whose samples begin or go on somewhere else.

A slice's last token predicts the next slice's first, so labels are shifted before the cut.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.collator import ModelInputs, collate
from hf_attn.packing.sample import Sample


def slice_of(sample: Sample, start: int, stop: int) -> Sample:
    """Tokens at their own positions, each with the label and the kept values of the next one."""

    def ahead(values: NDArray[Any], last: int) -> NDArray[Any]:
        return np.append(values[start + 1 : stop + 1], values.dtype.type(last))[: stop - start]

    return replace(
        sample.cut(start, stop),
        positions=sample.positions[:, start:stop],
        labels=ahead(sample.labels, IGNORE_INDEX),
        kept={name: ahead(values, 0) for name, values in sample.kept.items()},
    )


def collate_slices(slices: list[Sample], *, share_prefixes: bool = False) -> ModelInputs:
    """Lay the results of `slice_of` end to end. The model's loss reads `shift_labels`.

    `labels` and the kept columns are aligned as in any batch, so they have one more entry than the
    row has tokens. Code that shifts them by hand then fails, where it would have lost a target.
    """
    inputs = collate(slices, share_prefixes=share_prefixes)
    inputs |= {name: F.pad(inputs[name], (1, 0)) for name in slices[0].kept}
    inputs["shift_labels"] = inputs["labels"]
    inputs["labels"] = F.pad(inputs["labels"], (1, 0), value=IGNORE_INDEX)
    return inputs
