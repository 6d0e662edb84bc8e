"""`PackingCollator`: samples in, one row without padding out."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hf_attn.attention.boundaries import Ints
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing import pixels
from hf_attn.packing.pixels import Decode, ImageRef
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.packing.sample import (
    BOUNDARY_COLUMNS,
    SAMPLE_COLUMNS,
    TARGET_MASKS,
    Row,
    Sample,
    checked_keep_columns,
    read_sample,
)

ModelInputs = dict[str, Any]  # the keywords of one forward


@dataclass(frozen=True, kw_only=True)
class PackingCollator:
    """Lays samples end to end, and says where they meet.

    A sample is a mapping with `input_ids`, or just the ids: a list, an array or a tensor. Its
    `labels` default to the ids. Tokens that its `attention_mask` marks as padding are dropped, and
    those where `completion_mask`, `assistant_masks` or `loss_mask` is 0 are no targets. If it is a
    pack already, a column such as `seq_lengths` or `position_ids` says so. Other keys are ignored.

    A sample with images is a row of `load_samples`, or what a processor returns for one chat.
    Qwen-VL's also needs `position_ids` from `multimodal_position_ids`.

    >>> batch = PackingCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> batch["position_ids"].tolist(), batch["labels"].tolist(), batch["seq_info"]
    ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]], SeqInfo(lengths=[3, 2]))

    Attributes:
        pad_to_multiple_of: Round the row up with one last segment that has no targets.
        pad_token_id: The token that fills that segment.
        share_prefixes: Give `input_ids` each distinct token once, for a patched model. `labels`,
            `seq_info` and the model's outputs stay as they are without sharing.
        keep_columns: Columns of numbers that reach the batch, shaped like `labels`. A sample's
            single number is spread over its tokens.
    """

    pad_to_multiple_of: int | None = None
    pad_token_id: int = 0
    share_prefixes: bool = False
    keep_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "keep_columns", checked_keep_columns(self.keep_columns))
        _make_trainer_keep_columns()
        multiple = self.pad_to_multiple_of
        if multiple is not None and (not isinstance(multiple, int) or multiple < 1):
            raise InputError(f"pad_to_multiple_of must be a positive integer, got {multiple!r}")
        if multiple is not None and self.share_prefixes:
            raise InputError("share_prefixes cannot round its row up: unset pad_to_multiple_of")

    @property
    def packed_columns(self) -> tuple[str, ...]:
        """The columns that it reads. Trainer is told to keep them."""
        return (*SAMPLE_COLUMNS, *self.keep_columns)

    def __call__(self, samples: Sequence[Row]) -> ModelInputs:
        read = [
            read_sample(row, f"sample {index}", self.keep_columns)
            for index, row in enumerate(samples)
        ]
        total = sum(map(len, read))
        if not total:
            raise InputError(f"nothing to pack: got {len(read)} samples, and no tokens")
        if filler := -total % (self.pad_to_multiple_of or 1):
            read.append(filler_sample(filler, self.pad_token_id, IGNORE_INDEX, self.keep_columns))
        inputs = collate(read, filler=filler, share_prefixes=self.share_prefixes)
        return inputs | media_inputs(read, inputs, pixels.decode)


@cache
def _make_trainer_keep_columns() -> None:
    """Trainer drops each column that the model's forward does not name, and has no hook for this.

    Training would go on without a row's boundaries or masks, and nothing could notice. A collator
    that is not ours may wrap one, so it gets a warning.
    """
    from transformers import Trainer  # This takes a second, so it waits until a collator is built.

    stock = Trainer._set_signature_columns_if_needed

    @wraps(stock)
    def set_signature_columns(trainer: Trainer) -> None:
        stock(trainer)
        kept = trainer._signature_columns or ()
        if ours := getattr(trainer.data_collator, "packed_columns", ()):
            vars(trainer)["_signature_columns"] = list({*kept, *ours})
            return
        present = getattr(trainer.train_dataset, "column_names", None) or ()
        telling = (*BOUNDARY_COLUMNS, *TARGET_MASKS)
        if lost := [name for name in telling if name in present and name not in kept]:
            warnings.warn(
                f"hf_attn: Trainer drops {' and '.join(lost)} before its collator sees the rows. "
                "If that calls a PackingCollator, set remove_unused_columns=False.",
                stacklevel=1,
            )

    setattr(Trainer, stock.__name__, set_signature_columns)


def filler_sample(length: int, token: int, label: int, keep_columns: Sequence[str]) -> Sample:
    """Tokens that only fill a row up. Its kept columns are 0."""
    row = {"input_ids": [token] * length, "labels": [label] * length}
    return read_sample(row | dict.fromkeys(keep_columns, False), "the filler", keep_columns)


def collate(samples: list[Sample], *, filler: int = 0, share_prefixes: bool = False) -> ModelInputs:
    """Lay samples end to end. If the last one only fills the row up, `filler` is its length."""
    lengths = np.concatenate([sample.segment_lengths for sample in samples])
    segments = tuple(lengths[lengths > 0].tolist())
    ids, positions = _joined([sample.ids for sample in samples]), _joined_positions(samples)
    inputs = {
        "input_ids": ids,
        "position_ids": positions,
        "labels": _joined([sample.labels for sample in samples]),
        "seq_info": SeqInfo(segments, segments, filler, tuple(lengths.tolist())),
        **{name: _joined([x.kept[name] for x in samples]) for name in samples[0].kept},
    }
    if not share_prefixes:
        return inputs
    if any(x.media or not (x.can_share or (x.positions == x.positions[0]).all()) for x in samples):
        raise InputError(
            "share_prefixes goes by token ids, which do not tell images apart. Switch it off, or "
            "read the chats with load_samples."
        )
    keys = np.concatenate([sample.keys for sample in samples])
    tree = PrefixTree(keys, positions.squeeze(-2).numpy(), lengths)
    return inputs | {"input_ids": ids[:, tree.source], "position_ids": tree}


def images_in_row(samples: list[Sample], inputs: ModelInputs) -> dict[int, ImageRef]:
    """The images of collated samples, by their places in the row. A shared one is there once."""
    offsets, tree = np.cumsum([0, *map(len, samples)]), inputs["position_ids"]
    images = {
        int(offset) + image.start: image
        for offset, sample in zip(offsets, samples, strict=False)
        for image in sample.images
    }
    if isinstance(tree, PrefixTree):
        images = {int(tree.path[place]): image for place, image in images.items()}
    return dict(sorted(images.items()))


def media_inputs(samples: list[Sample], inputs: ModelInputs, decode: Decode) -> dict[str, Tensor]:
    """The pixels that collated samples need, in the row's order, and which tokens they are for."""
    decoded = {place: decode(image) for place, image in images_in_row(samples, inputs).items()}
    parts = {place: each.tensors for place, each in decoded.items()}
    ids, start = inputs["input_ids"][0].numpy(), 0
    types = pixels.token_types(ids, list(decoded.values()))
    for sample in samples:
        if sample.media:  # which is never shared, so the row is the pack
            parts[start] = sample.media
        for name, values in sample.token_types.items():
            types.setdefault(name, np.zeros_like(ids))[start : start + len(sample)] = values
        start += len(sample)
    media = pixels.join([parts[place] for place in sorted(parts)])
    for sample in samples if "image_grid_thw" in media else ():
        if sample.images and len(sample.positions) == 1:
            raise InputError(
                f"{sample.where} has an image, whose positions only the model knows. Set "
                'row["position_ids"] = hf_attn.multimodal_position_ids(model, row).'
            )
    return media | {name: _joined([values]) for name, values in types.items()}


def collate_pieces(pieces: list[Sample]) -> ModelInputs:
    """Lay the results of `Sample.piece` end to end. The model's loss reads `shift_labels`.

    `labels` and the kept columns are aligned as in any batch, so they have one more entry than the
    row has tokens. Code that shifts them by hand then fails, where it would have lost a target.
    """
    inputs = collate(pieces)
    inputs |= {name: F.pad(inputs[name], (1, 0)) for name in pieces[0].kept}
    inputs["shift_labels"] = inputs["labels"]
    inputs["labels"] = F.pad(inputs["labels"], (1, 0), value=IGNORE_INDEX)
    return inputs


def collate_branches(pieces: list[Sample], depths: list[int]) -> tuple[ModelInputs, Ints]:
    """Pieces that continue one prefix after `depths` of its tokens, as a prefix tree.

    Also returns the token before each of the row's, as `Carry` takes it.
    """
    inputs = collate_pieces(pieces)
    ids, lengths = inputs["input_ids"][0].numpy().copy(), np.array(inputs["seq_info"].lengths)
    starts = lengths.cumsum() - lengths
    continues = np.zeros_like(ids)  # The later samples of a row that came packed continue nothing.
    continues[np.cumsum([0, *map(len, pieces)])[:-1]] = depths
    # Pieces that look alike are the same only if they leave the prefix at the same token.
    ids[starts] = np.unique((continues[starts] << 32) + ids[starts], return_inverse=True)[1]
    tree = PrefixTree(ids, inputs["position_ids"][0].numpy(), lengths)
    previous, firsts = np.arange(len(tree.source)) - 1, tree.lengths.cumsum() - tree.lengths
    previous[firsts] = np.where(tree.parents < 0, -1 - continues[tree.source[firsts]], tree.parents)
    inputs |= {"input_ids": inputs["input_ids"][:, tree.source], "position_ids": tree}
    return inputs, previous


def collate_chunk(pieces: list[Sample], depths: list[int]) -> tuple[ModelInputs, Ints]:
    """As `collate_branches`, for pieces that lie within the first and only bring their targets."""
    first, previous = collate_branches(pieces[:1], depths[:1])
    starts, lengths = np.array(depths) - depths[0], np.array([len(piece) for piece in pieces])
    tree = first["position_ids"].with_runs(starts[1:], lengths[1:])
    shared = {"input_ids": first["input_ids"], "position_ids": tree}
    return collate_pieces(pieces) | shared, previous


def _joined(columns: list[NDArray[np.generic]]) -> Tensor:
    row = np.concatenate(columns)
    return torch.from_numpy(row.astype(np.float32) if row.dtype.kind == "f" else row)[None]


def _joined_positions(samples: list[Sample]) -> Tensor:
    """[1, T], or [4, 1, T] if any sample has several axes. Text counts alike on all of them."""
    axes = max(len(sample.positions) for sample in samples)
    spread = [np.broadcast_to(sample.positions, (axes, len(sample))) for sample in samples]
    positions = torch.from_numpy(np.concatenate(spread, axis=1))
    return positions if axes == 1 else positions[:, None]
