"""`Sample`, and the one reader of token rows: for the collator, the trainer and `load_samples`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import IMAGE_INPUTS, IMAGES, TOKEN_TYPES, VIDEO_INPUTS, ImageRef

Columns = Mapping[str, Any]
Row = Columns | ArrayLike | Tensor  # a data set's row: its columns, or just the token ids

MEDIA = (*IMAGE_INPUTS, *VIDEO_INPUTS)
# Qwen-VL's patches, and the grids that they form.
GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # 0 where there is no target

# The ways in which a row that is packed already says where its samples meet.
LENGTHS = ("seq_lengths", "seq_lens", "doc_lens", "sequence_lengths", "document_lengths")
STARTS = "seq_start_id"  # NeMo's offsets, which lack the row's end
OFFSETS = ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens", "cu_seq_lens_q", "seq_boundaries", STARTS)
SAMPLE_NUMBERS = ("segment_ids", "document_ids", "sequence_ids", "seq_idx")
BOUNDARY_COLUMNS = ("position_ids", *LENGTHS, *OFFSETS, *SAMPLE_NUMBERS)

TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", *TOKEN_TYPES, *TARGET_MASKS)
SAMPLE_COLUMNS = (*TOKEN_COLUMNS, *BOUNDARY_COLUMNS, "shift_labels", *MEDIA, IMAGES)
# Two columns that loading may add, and the trainer reads.
TURN_GROUP = "turn_group"  # the same for the samples of one conversation
SOURCE_NAME = "source_name"  # where there are several sources


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One token sequence without its padding. If it came packed, it has several segments."""

    ids: Ints
    labels: Ints  # unshifted; a segment's first token is never a target
    positions: Ints  # [1, T], or [4, T] for token count, time, height and width
    segment_lengths: Ints
    images: tuple[ImageRef, ...]  # as `load_samples` lists them
    media: dict[str, Tensor]  # or else pixels that the row came with
    token_types: dict[str, Ints]  # which of its tokens stand for those
    kept: dict[str, NDArray[np.generic]]  # the user's own columns, with a value for each token
    where: str  # names its row in messages

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def targets(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE_INDEX))

    @property
    def is_text(self) -> bool:
        """Whether its ids and one row of positions say all about its tokens."""
        return not self.images and self.can_share

    @property
    def can_share(self) -> bool:
        """Whether its `keys` do. Positions on several axes follow from the images before them."""
        return not self.media and (len(self.positions) == 1 or bool(self.images))

    @property
    def keys(self) -> Ints:
        """Its ids, with each image's content added to its first, so that equal means the same."""
        if not self.images:
            return self.ids
        keys = self.ids.copy()
        keys[[image.start for image in self.images]] += [image.key for image in self.images]
        return keys

    @property
    def content(self) -> bytes:
        """What it is recognised by in checkpoints, so for text this must never change."""
        checksums = "".join(image.checksum for image in self.images)
        return self.ids.tobytes() + self.labels.tobytes() + checksums.encode()

    def truncated(self, limit: int) -> "Sample":
        """At most its first `limit` tokens. An image is kept whole, or not at all."""
        limit = min([limit, *(image.start for image in self.images if image.stop > limit)])
        return replace(self.cut(0, limit), images=tuple(x for x in self.images if x.stop <= limit))

    def cut(self, start: int, stop: int) -> "Sample":
        """The text tokens from `start` to `stop`, as a sample of their own."""
        lengths = np.diff(self.segment_lengths.cumsum().clip(start, stop), prepend=start)
        lengths = lengths[lengths > 0]
        restarted = boundaries.positions_within(lengths)[None]
        return Sample(
            ids=self.ids[start:stop],
            labels=_without_first_labels(self.labels[start:stop], lengths),
            positions=restarted if start else self.positions[:, :stop],
            segment_lengths=lengths,
            images=(),
            media={},
            token_types={},
            kept={name: values[start:stop] for name, values in self.kept.items()},
            where=self.where,
        )

    def piece(self, start: int, stop: int) -> "Sample":
        """The text tokens from `start` to `stop`, for a forward that does not hold the others.

        They keep their positions. The last of them predicts the next piece's first, so labels and
        kept columns are shifted: each token has those of the token after it.
        """

        def shifted(values: NDArray[Any], last: int) -> NDArray[Any]:
            return np.append(values[start + 1 : stop + 1], values.dtype.type(last))[: stop - start]

        return replace(
            self.cut(start, stop),
            positions=self.positions[:, start:stop],
            labels=shifted(self.labels, IGNORE_INDEX),
            kept={name: shifted(values, 0) for name, values in self.kept.items()},
        )


def as_columns(row: Row) -> Columns:
    return row if isinstance(row, Mapping) else {"input_ids": row}


def read_sample(row: Row, where: str, keep_columns: Sequence[str] = ()) -> Sample:
    """Check a row, and drop its padding. `where` names the row in errors.

    >>> row = {"input_ids": [5, 6, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0], "seq_lens": [2, 2]}
    >>> sample = read_sample(row, "row 0")
    >>> sample.labels.tolist(), sample.segment_lengths.tolist()
    ([-100, 6, -100, 8], [2, 2])
    """
    given = as_columns(row)
    if "input_ids" not in given:
        raise InputError(f"{where} has no input_ids, only {list(given)}. Tokenise it first.")
    ids = read_column(given, "input_ids", where, None)
    columns = {name: given[name] for name in SAMPLE_COLUMNS if given.get(name) is not None}
    if "shift_labels" in columns:
        raise InputError(
            f"{where} has shift_labels, which hf_attn cannot pack: give unshifted labels"
        )

    def column(name: str, default: Ints) -> Ints:
        return read_column(columns, name, where, len(ids)) if name in columns else default

    labels, media = column("labels", ids), _read_media(columns, where)
    types = {name: column(name, ids) for name in TOKEN_TYPES if media and name in columns}
    for mask in columns.keys() & TARGET_MASKS:
        labels = np.where(read_column(columns, mask, where, len(ids)), labels, IGNORE_INDEX)
    kept = {name: _read_kept(given, name, where, len(ids)) for name in keep_columns}
    positions, lengths = np.arange(len(ids))[None], np.array([len(ids)])
    if not columns.keys().isdisjoint(("attention_mask", *BOUNDARY_COLUMNS)):
        numbers = _number_segments(columns, column("attention_mask", np.ones_like(ids)), where)
        positions, lengths = _read_positions(columns, numbers, where)
        ids, labels = ids[numbers != 0], labels[numbers != 0]
        kept, types = ({name: x[numbers != 0] for name, x in d.items()} for d in (kept, types))
    lengths = lengths if len(ids) else np.array([0])
    return Sample(
        ids=ids,
        labels=_without_first_labels(labels, lengths),
        positions=positions,
        segment_lengths=lengths,
        images=_read_images(columns, where, len(ids)),
        media=media,
        token_types=types,
        kept=kept,
        where=where,
    )


def checked_keep_columns(names: Sequence[str] | None) -> tuple[str, ...]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names or ()):
        raise InputError(f"keep_columns must be a list of column names, got {names!r}")
    for name in names or ():
        if name in ("input_ids", "labels", "attention_mask", "position_ids", "seq_info", *MEDIA):
            raise InputError(f"cannot keep {name!r}, which the model reads. Rename the column.")
    return tuple(names or ())


def _without_first_labels(labels: Ints, lengths: Ints) -> Ints:
    """A segment's first label would be predicted from the token before it: another sample's."""
    labels = labels.copy()
    if len(labels):
        labels[lengths.cumsum() - lengths] = IGNORE_INDEX
    return labels


def _number_segments(columns: Columns, mask: Ints, where: str) -> Ints:
    """0 for padding, and else a number that changes wherever a column starts a new sample."""
    real = np.flatnonzero(mask)
    numberings = [mask]
    for name in columns:
        if name in SAMPLE_NUMBERS:
            numberings.append(read_column(columns, name, where, len(mask)))
        elif name in LENGTHS or name in OFFSETS:
            numberings.append(_number_by_lengths(columns[name], name, mask, where))
    changes = np.diff(np.stack(numberings)[:, real]).any(axis=0)
    numbers = np.zeros_like(mask)
    numbers[real] = 1 + np.append(0, changes.cumsum())[: len(real)]
    return numbers


def _number_by_lengths(given: ArrayLike | Tensor, name: str, mask: Ints, where: str) -> Ints:
    """Each token's sample, from lengths or offsets. They may count the padding or leave it out."""
    values = boundaries.read_integers(given, f"{name} of {where}").ravel()
    ends = values.cumsum() if name in LENGTHS else values
    lengths = np.diff(np.append(ends, len(mask)) if name == STARTS else ends, prepend=0)
    counted = np.arange(len(mask)) if lengths.sum() == len(mask) else np.flatnonzero(mask)
    if lengths.sum() != len(counted) or (lengths < 0).any():
        raise InputError(
            f"{name} of {where} must {'add' if name in LENGTHS else 'count'} up to its "
            f"{len(counted)} tokens, got {boundaries.preview(values)}. If the row was cut, cut "
            f"{name} too."
        )
    numbers = np.zeros_like(mask)
    numbers[counted] = np.repeat(np.arange(len(lengths)), lengths)
    return numbers


def _read_kept(columns: Columns, name: str, where: str, tokens: int) -> NDArray[np.generic]:
    """One number for each token. A single number is spread over them all."""
    value = columns.get(name)
    values = boundaries.to_host(np.nan if value is None else value)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} of {where} must hold numbers to be kept, got {value!r:.60}")
    if values.ndim == 0 and np.isnan(values):  # which is also how datasets gives an empty cell
        raise InputError(
            f"{where} has no value for {name!r}, which keep_columns names. With load_samples, name "
            "it in that keep_columns too."
        )
    if values.shape not in [(), (1,), (tokens,), (1, tokens)]:
        raise InputError(
            f"{name} of {where} must be one number, or one for each of its {tokens} tokens, got "
            f"shape {values.shape}"
        )
    return np.broadcast_to(values.ravel(), tokens)


def _read_positions(columns: Columns, numbers: Ints, where: str) -> tuple[Ints, Ints]:
    """The real tokens' positions, and the lengths of the segments that they form."""
    if "position_ids" not in columns:
        lengths = boundaries.segment_lengths(numbers[None])
        return boundaries.positions_within(lengths)[None], lengths
    given = boundaries.read_integers(columns["position_ids"], f"position_ids of {where}")
    tokens = len(numbers)
    leading = ((), (1,), (3,), (4,), (3, 1), (4, 1))
    if given.shape not in [(*axes, tokens) for axes in leading]:
        raise InputError(
            f"position_ids of {where} must have one value for each of its {tokens} tokens, on 1, "
            f"3 or 4 axes, got shape {given.shape}"
        )
    given = given.reshape(len(given) if given.ndim > 1 else 1, 1, tokens)
    lengths = boundaries.segment_lengths(numbers[None], boundaries.read_positions(given))
    positions, numbers = given[:, 0, numbers != 0], numbers[numbers != 0]
    if len(positions) == 3:
        return np.concatenate([boundaries.positions_within(lengths)[None], positions]), lengths
    for start in lengths.cumsum()[:-1]:
        before, after = positions[0, start - 1 : start + 1]
        if after > before and numbers[start] == numbers[start - 1]:
            raise InputError(
                f"position_ids of {where} jump from {before} to {after}, which could be a gap in "
                "one sample or the start of another. Count each sample's positions from 0."
            )
    return positions, lengths


def _read_images(columns: Columns, where: str, tokens: int) -> tuple[ImageRef, ...]:
    listed = columns.get(IMAGES)
    if listed is None or not np.ndim(listed) or not len(listed):  # An empty cell may be NaN.
        return ()
    kinds = ImageRef.__annotations__
    images = tuple(ImageRef(**{name: kinds[name](x[name]) for name in kinds}) for x in listed)
    if images[-1].stop > tokens or not np.all(columns.get("attention_mask", 1)):
        raise InputError(
            f"{where} has been cut or padded, so its images have lost their places. Keep its "
            "input_ids as load_samples gave them, and use max_length."
        )
    return images


def _read_media(columns: Columns, where: str) -> dict[str, Tensor]:
    media = {key: torch.as_tensor(columns[key]) for key in MEDIA if len(columns.get(key, ()))}
    for pixels, grids in GRIDS.items():
        is_flat = pixels in media and (media[pixels].ndim < 3 or pixels in VIDEO_INPUTS)
        if is_flat and grids not in media:
            raise InputError(
                f"{where} has {pixels} but no {grids}. Keep all that the processor returns. Of "
                "videos, only Qwen-VL's can be packed."
            )
        if grids not in media:
            continue
        media[grids] = media[grids].reshape(-1, 3)
        needed, found = int(media[grids].prod(dim=1).sum()), len(media.get(pixels, ()))
        if needed != found:
            raise InputError(
                f"{grids} of {where} counts {needed} patches, but its {pixels} has {found} rows. "
                "Keep both as the processor returns them for this one sample."
            )
        if "position_ids" not in columns:
            raise InputError(
                f"{where} has {pixels} but no position_ids, and only the model knows an image's. "
                'Set sample["position_ids"] = hf_attn.multimodal_position_ids(model, sample).'
            )
    return media


def read_column(columns: Columns, name: str, where: str, length: int | None) -> Ints:
    """A column that holds one integer for each token."""
    array = boundaries.to_host(columns[name])
    if array.ndim == 2 and len(array) == 1:  # as a tokenizer returns one text with return_tensors
        array = array[0]
    if name in TARGET_MASKS and array.dtype.kind in "bf" and np.isin(array, (0, 1)).all():
        array = array.astype(np.int64)
    if name == "attention_mask":
        array = boundaries.read_mask(array.reshape(1, -1))[0]
    if array.ndim != 1 or length not in (None, len(array)):
        wanted = "one dimension" if length is None else f"one value for each of its {length} tokens"
        raise InputError(f"{name} of {where} must have {wanted}, got shape {array.shape}")
    return boundaries.read_integers(array, f"{name} of {where}")
