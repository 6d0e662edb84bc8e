"""`PackingCollator`: samples in, one row without padding out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.loss.chunked import IGNORE

# Ignoring these would train on something other than what the sample says.
UNSUPPORTED = {
    "completion_mask": "set labels to -100 where it is 0",
    "assistant_masks": "set labels to -100 where it is 0",
    "shift_labels": "give unshifted labels",
    "seq_lengths": "give position_ids that restart with each sample",
    "pixel_values": "pad batches that hold images",
    "pixel_values_videos": "pad batches that hold videos",
}


@dataclass(frozen=True, kw_only=True)
class PackingCollator:
    """Lays samples end to end, and says where they meet.

    A sample is a mapping with `input_ids`, or just the ids: a list, an array or a tensor. Its
    `labels` default to the ids. Tokens that its `attention_mask` marks as padding are dropped. If
    it is a pack already, its `position_ids` say so. Other keys, and empty samples, are ignored.

    >>> batch = PackingCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> batch["position_ids"].tolist(), batch["labels"].tolist(), batch["seq_info"]
    ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]], SeqInfo(lengths=[3, 2]))

    Attributes:
        pad_to_multiple_of: Round the row up with one last segment that has no targets.
        pad_token_id: The token that fills that segment.
    """

    pad_to_multiple_of: int | None = None
    pad_token_id: int = 0

    def __post_init__(self) -> None:
        multiple = self.pad_to_multiple_of
        if multiple is not None and (not isinstance(multiple, int) or multiple < 1):
            raise ValueError(f"pad_to_multiple_of must be a positive integer, got {multiple!r}")

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        parts = [_read(sample, f"sample {index}") for index, sample in enumerate(samples)]
        total = sum(len(ids) for ids, *_ in parts)
        if not total:
            raise ValueError(f"nothing to pack: got {len(parts)} samples, and no tokens")
        if filler := -total % (self.pad_to_multiple_of or 1):
            ids = np.full(filler, self.pad_token_id)
            parts.append((ids, np.full(filler, IGNORE), np.arange(filler), np.array([filler])))
        ids, labels, positions, lengths = map(np.concatenate, zip(*parts, strict=True))
        # The model predicts each label from the token before it, which here is another sample's.
        labels[lengths.cumsum() - lengths] = IGNORE
        segments = tuple(lengths.tolist())
        return {
            "input_ids": torch.from_numpy(ids)[None],
            "position_ids": torch.from_numpy(positions)[None],
            "labels": torch.from_numpy(labels)[None],
            "seq_info": SeqInfo(segments, segments, filler),
        }


def _read(sample: Any, where: str) -> tuple[Ints, Ints, Ints, Ints]:
    """A sample's ids, labels and positions, and the lengths of the segments it holds."""
    if not isinstance(sample, Mapping):
        sample = {"input_ids": sample}
    if "input_ids" not in sample:
        raise ValueError(f"{where} has no input_ids, only {list(sample)}. Tokenise it first.")
    for key, fix in UNSUPPORTED.items():
        if sample.get(key) is not None:
            raise ValueError(f"{where} has {key}, which PackingCollator cannot honour: {fix}")
    ids = _column(sample, "input_ids", where, None)
    labels, positions, numbers = (
        None if sample.get(key) is None else _column(sample, key, where, len(ids))
        for key in ("labels", "position_ids", "attention_mask")
    )
    numbers = np.ones_like(ids) if numbers is None else numbers
    real = numbers != 0
    given = None if positions is None else positions[None, None]
    lengths = boundaries.segment_lengths(numbers[None], given)
    positions = boundaries.ranks(lengths) if positions is None else positions[real]
    return ids[real], (ids if labels is None else labels)[real], positions, lengths


def _column(sample: Mapping[str, Any], key: str, where: str, length: int | None) -> Ints:
    array = boundaries.to_host(sample[key])
    if array.ndim == 2 and len(array) == 1:  # as a tokenizer returns one text with return_tensors
        array = array[0]
    if key == "attention_mask":
        array = boundaries.read_mask(array.reshape(1, -1))[0]
    if array.ndim != 1 or length not in (None, len(array)):
        wanted = "one dimension" if length is None else f"one value for each of its {length} tokens"
        raise ValueError(f"{key} of {where} must have {wanted}, got shape {array.shape}")
    return boundaries.read_integers(array, f"{key} of {where}")
