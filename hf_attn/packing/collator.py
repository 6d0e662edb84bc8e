"""`PackingCollator`: samples in, one row without padding out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.boundaries import Ints
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.part import MEDIA, Part, read_part
from hf_attn.packing.prefix_tree import PrefixTree


@dataclass(frozen=True, kw_only=True)
class PackingCollator:
    """Lays samples end to end, and says where they meet.

    A sample is a mapping with `input_ids`, or just the ids: a list, an array or a tensor. Its
    `labels` default to the ids. Tokens that its `attention_mask` marks as padding are dropped. If
    it is a pack already, its `position_ids` say so. Other keys are ignored.

    A Qwen-VL sample brings its pixel inputs, and `position_ids` from `multimodal_position_ids`.

    >>> batch = PackingCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> batch["position_ids"].tolist(), batch["labels"].tolist(), batch["seq_info"]
    ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]], SeqInfo(lengths=[3, 2]))

    Attributes:
        pad_to_multiple_of: Round the row up with one last segment that has no targets.
        pad_token_id: The token that fills that segment.
        share_prefixes: Give `input_ids` each distinct token once, for a patched model. `labels`,
            `seq_info` and the model's outputs stay as they are without sharing.
    """

    pad_to_multiple_of: int | None = None
    pad_token_id: int = 0
    share_prefixes: bool = False

    def __post_init__(self) -> None:
        multiple = self.pad_to_multiple_of
        if multiple is not None and (not isinstance(multiple, int) or multiple < 1):
            raise InputError(f"pad_to_multiple_of must be a positive integer, got {multiple!r}")
        if multiple is not None and self.share_prefixes:
            raise InputError("share_prefixes cannot round its row up: unset pad_to_multiple_of")

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        parts = [read_part(sample, f"sample {index}") for index, sample in enumerate(samples)]
        total = sum(len(part.ids) for part in parts)
        if not total:
            raise InputError(f"nothing to pack: got {len(parts)} samples, and no tokens")
        if filler := -total % (self.pad_to_multiple_of or 1):
            parts.append(filler_part(filler, self.pad_token_id, label=IGNORE_INDEX))
        return join(parts, filler=filler, share_prefixes=self.share_prefixes)


def filler_part(length: int, token: int, *, label: int) -> Part:
    return read_part({"input_ids": [token] * length, "labels": [label] * length}, "the filler")


def join(parts: list[Part], *, filler: int = 0, share_prefixes: bool = False) -> dict[str, Any]:
    """`filler` is the last part's length, if it is no sample."""
    lengths = np.concatenate([part.lengths for part in parts])
    segments = tuple(lengths[lengths > 0].tolist())
    ids, positions = _row([part.ids for part in parts]), _joined_positions(parts)
    batch = {
        "input_ids": ids,
        "position_ids": positions,
        "labels": _row([part.labels for part in parts]),
        "seq_info": SeqInfo(segments, segments, filler, tuple(lengths.tolist())),
        **_joined_media(parts),
    }
    if not share_prefixes:
        return batch
    if positions.ndim == 3 or "mm_token_type_ids" in batch:
        raise InputError(
            "share_prefixes goes by token ids, which do not tell images apart. Switch it off."
        )
    tree = PrefixTree(ids[0].numpy(), positions[0].numpy(), lengths)
    return batch | {"input_ids": ids[:, tree.source], "position_ids": tree}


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
