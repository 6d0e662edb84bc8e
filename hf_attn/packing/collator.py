"""`PackingCollator`: samples in, one row without padding out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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
}
# Qwen-VL's patches, and the grids that they form.
PIXELS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
MEDIA = (*PIXELS, *PIXELS.values(), "second_per_grid_ts")


class Part(NamedTuple):
    """One sample, without its padding."""

    ids: Ints
    labels: Ints
    positions: Ints  # [1, T], or [4, T] for token count, time, height and width
    lengths: Ints  # of the segments that it holds
    kinds: Ints  # its mm_token_type_ids
    media: dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class PackingCollator:
    """Lays samples end to end, and says where they meet.

    A sample is a mapping with `input_ids`, or just the ids: a list, an array or a tensor. Its
    `labels` default to the ids. Tokens that its `attention_mask` marks as padding are dropped. If
    it is a pack already, its `position_ids` say so. Other keys, and empty samples, are ignored.

    A Qwen-VL sample brings its pixel inputs, and `position_ids` from `multimodal_position_ids`.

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
        total = sum(len(part.ids) for part in parts)
        if not total:
            raise ValueError(f"nothing to pack: got {len(parts)} samples, and no tokens")
        if filler := -total % (self.pad_to_multiple_of or 1):
            rest = {"input_ids": [self.pad_token_id] * filler, "labels": [IGNORE] * filler}
            parts.append(_read(rest, "the filler"))
        labels = np.concatenate([part.labels for part in parts])
        lengths = np.concatenate([part.lengths for part in parts])
        # The model predicts each label from the token before it, which here is another sample's.
        labels[lengths.cumsum() - lengths] = IGNORE
        segments = tuple(lengths.tolist())
        return {
            "input_ids": _row([part.ids for part in parts]),
            "position_ids": _joined_positions(parts),
            "labels": torch.from_numpy(labels)[None],
            "seq_info": SeqInfo(segments, segments, filler),
            **_joined_media(parts),
        }


def _row(columns: list[Ints]) -> Tensor:
    return torch.from_numpy(np.concatenate(columns))[None]


def _joined_positions(parts: list[Part]) -> Tensor:
    """[1, T], or [4, 1, T] if any sample has several axes. Text counts alike on all of them."""
    axes = max(len(part.positions) for part in parts)
    spread = [np.broadcast_to(part.positions, (axes, len(part.ids))) for part in parts]
    positions = torch.from_numpy(np.concatenate(spread, axis=1))
    return positions if axes == 1 else positions[:, None]


def _joined_media(parts: list[Part]) -> dict[str, Tensor]:
    media = {
        key: torch.cat(tensors)
        for key in MEDIA
        if (tensors := [part.media[key] for part in parts if key in part.media])
    }
    return media and {**media, "mm_token_type_ids": _row([part.kinds for part in parts])}


def _read(sample: Any, where: str) -> Part:
    if not isinstance(sample, Mapping):
        sample = {"input_ids": sample}
    if "input_ids" not in sample:
        raise ValueError(f"{where} has no input_ids, only {list(sample)}. Tokenise it first.")
    for key, fix in UNSUPPORTED.items():
        if sample.get(key) is not None:
            raise ValueError(f"{where} has {key}, which PackingCollator cannot honour: {fix}")
    ids = read_column(sample, "input_ids", where, None)
    labels, numbers, kinds = (
        default if sample.get(key) is None else read_column(sample, key, where, len(ids))
        for key, default in (
            ("labels", ids),
            ("attention_mask", np.ones_like(ids)),
            ("mm_token_type_ids", np.zeros_like(ids)),
        )
    )
    real = numbers != 0
    positions, lengths = _read_positions(sample, numbers, where)
    return Part(
        ids[real], labels[real], positions, lengths, kinds[real], _read_media(sample, where)
    )


def _read_positions(sample: Mapping[str, Any], numbers: Ints, where: str) -> tuple[Ints, Ints]:
    """The real tokens' positions, and the lengths of the segments that they form."""
    if sample.get("position_ids") is None:
        lengths = boundaries.segment_lengths(numbers[None])
        return boundaries.ranks(lengths)[None], lengths
    given = boundaries.read_integers(sample["position_ids"], f"position_ids of {where}")
    tokens = len(numbers)
    leading = ((), (1,), (3,), (4,), (3, 1), (4, 1))
    if given.shape not in [(*axes, tokens) for axes in leading]:
        raise ValueError(
            f"position_ids of {where} must have one value for each of its {tokens} tokens, on 1, "
            f"3 or 4 axes, got shape {given.shape}"
        )
    given = given.reshape(len(given) if given.ndim > 1 else 1, 1, tokens)
    lengths = boundaries.segment_lengths(numbers[None], boundaries.read_positions(given))
    positions = given[:, 0, numbers != 0]
    if len(positions) == 3:
        positions = np.concatenate([boundaries.ranks(lengths)[None], positions])
    return positions, lengths


def _read_media(sample: Mapping[str, Any], where: str) -> dict[str, Tensor]:
    present = [key for key in MEDIA if sample.get(key) is not None and len(sample[key])]
    for pixels, grids in PIXELS.items():
        if pixels in present and grids not in present:
            raise ValueError(
                f"{where} has {pixels} but no {grids}. PackingCollator packs the images and "
                "videos of Qwen-VL models only: pad the batches of other models."
            )
    media = {key: torch.as_tensor(sample[key]) for key in present}
    for pixels, grids in PIXELS.items():
        if grids not in media:
            continue
        media[grids] = media[grids].reshape(-1, 3)
        needed, found = int(media[grids].prod(dim=1).sum()), len(media.get(pixels, ()))
        if needed != found:
            raise ValueError(
                f"{grids} of {where} counts {needed} patches, but its {pixels} has {found} rows. "
                "Keep both as the processor returns them for this one sample."
            )
        if sample.get("position_ids") is None:
            raise ValueError(
                f"{where} has {pixels} but no position_ids, and only the model knows an image's. "
                'Set sample["position_ids"] = hf_attn.multimodal_position_ids(model, sample).'
            )
    return media


def read_column(sample: Mapping[str, Any], key: str, where: str, length: int | None) -> Ints:
    """One integer for each token."""
    array = boundaries.to_host(sample[key])
    if array.ndim == 2 and len(array) == 1:  # as a tokenizer returns one text with return_tensors
        array = array[0]
    if key == "attention_mask":
        array = boundaries.read_mask(array.reshape(1, -1))[0]
    if array.ndim != 1 or length not in (None, len(array)):
        wanted = "one dimension" if length is None else f"one value for each of its {length} tokens"
        raise ValueError(f"{key} of {where} must have {wanted}, got shape {array.shape}")
    return boundaries.read_integers(array, f"{key} of {where}")
