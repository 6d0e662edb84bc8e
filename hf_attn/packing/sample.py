"""`Sample`: one token sequence, read from whatever form a data set gives it in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX

Columns = Mapping[str, Any]
Row = Columns | ArrayLike | Tensor  # a data set's row: its columns, or just the token ids

# Qwen-VL's patches, and the grids that they form.
PIXELS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
MEDIA = (*PIXELS, *PIXELS.values(), "second_per_grid_ts")
TARGET_MASKS = ("completion_mask", "assistant_masks")  # 0 for a token that is no target
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "mm_token_type_ids", *TARGET_MASKS)
SAMPLE_COLUMNS = (*TOKEN_COLUMNS, "position_ids", "seq_lengths", "shift_labels", *MEDIA)


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One token sequence without its padding. If it came packed, it has several segments."""

    ids: Ints
    labels: Ints  # unshifted; a segment's first token is never a target
    positions: Ints  # [1, T], or [4, T] for token count, time, height and width
    segment_lengths: Ints
    token_types: Ints  # its mm_token_type_ids
    media: dict[str, Tensor]
    kept: dict[str, NDArray[np.generic]]  # the user's own columns, with a value for each token
    where: str  # names its row in messages

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE_INDEX))

    @property
    def is_text(self) -> bool:
        """Whether its ids and one row of positions say all about its tokens."""
        return not self.media and len(self.positions) == 1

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
            token_types=self.token_types[start:stop],
            media={},
            kept={name: values[start:stop] for name, values in self.kept.items()},
            where=self.where,
        )


def as_columns(row: Row) -> Columns:
    return row if isinstance(row, Mapping) else {"input_ids": row}


def read_sample(row: Row, where: str, keep_columns: Sequence[str] = ()) -> Sample:
    """Check a row, and drop its padding. `where` names the row in errors."""
    columns = as_columns(row)
    if "input_ids" not in columns:
        raise InputError(f"{where} has no input_ids, only {list(columns)}. Tokenise it first.")
    if columns.get("shift_labels") is not None:
        raise InputError(
            f"{where} has shift_labels, which hf_attn cannot pack: give unshifted labels"
        )
    ids = read_column(columns, "input_ids", where, None)

    def column(key: str, default: Ints) -> Ints:
        return default if columns.get(key) is None else read_column(columns, key, where, len(ids))

    labels, types = column("labels", ids), column("mm_token_type_ids", np.zeros_like(ids))
    for mask in TARGET_MASKS:
        if columns.get(mask) is not None:
            labels = np.where(read_column(columns, mask, where, len(ids)), labels, IGNORE_INDEX)
    kept = {name: _read_kept(columns, name, where, len(ids)) for name in keep_columns}
    positions, lengths = np.arange(len(ids))[None], np.array([len(ids)])
    if any(
        columns.get(key) is not None for key in ("attention_mask", "position_ids", "seq_lengths")
    ):
        numbers = _number_segments(columns, column("attention_mask", np.ones_like(ids)), where)
        positions, lengths = _read_positions(columns, numbers, where)
        ids, labels, types = (x[numbers != 0] for x in (ids, labels, types))
        kept = {name: values[numbers != 0] for name, values in kept.items()}
    lengths = lengths if len(ids) else np.array([0])
    return Sample(
        ids=ids,
        labels=_without_first_labels(labels, lengths),
        positions=positions,
        segment_lengths=lengths,
        token_types=types,
        media=_read_media(columns, where),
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
    """The mask, with its number changing wherever `seq_lengths` starts a new sample."""
    if columns.get("seq_lengths") is None:
        return mask
    lengths = boundaries.read_integers(columns["seq_lengths"], f"seq_lengths of {where}").ravel()
    counted = np.flatnonzero(mask) if lengths.sum() != len(mask) else np.arange(len(mask))
    if lengths.sum() != len(counted) or (lengths < 0).any():
        raise InputError(
            f"seq_lengths of {where} must add up to its {len(counted)} tokens, got "
            f"{boundaries.preview(lengths)}. If the row was cut, cut seq_lengths too."
        )
    numbers = mask.copy()
    numbers[counted] += np.repeat(np.arange(len(lengths)), lengths) * (mask.max(initial=0) + 1)
    return np.where(mask != 0, numbers, 0)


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
    if columns.get("position_ids") is None:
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
    positions = given[:, 0, numbers != 0]
    if len(positions) == 3:
        positions = np.concatenate([boundaries.positions_within(lengths)[None], positions])
    return positions, lengths


def _read_media(columns: Columns, where: str) -> dict[str, Tensor]:
    present = [key for key in MEDIA if columns.get(key) is not None and len(columns[key])]
    if not present:
        return {}
    for pixels, grids in PIXELS.items():
        if pixels in present and grids not in present:
            raise InputError(
                f"{where} has {pixels} but no {grids}. PackingCollator packs the images and "
                "videos of Qwen-VL models only: pad the batches of other models."
            )
    media = {key: torch.as_tensor(columns[key]) for key in present}
    for pixels, grids in PIXELS.items():
        if grids not in media:
            continue
        media[grids] = media[grids].reshape(-1, 3)
        needed, found = int(media[grids].prod(dim=1).sum()), len(media.get(pixels, ()))
        if needed != found:
            raise InputError(
                f"{grids} of {where} counts {needed} patches, but its {pixels} has {found} rows. "
                "Keep both as the processor returns them for this one sample."
            )
        if columns.get("position_ids") is None:
            raise InputError(
                f"{where} has {pixels} but no position_ids, and only the model knows an image's. "
                'Set sample["position_ids"] = hf_attn.multimodal_position_ids(model, sample).'
            )
    return media


def read_column(columns: Columns, key: str, where: str, length: int | None) -> Ints:
    """A column that holds one integer for each token."""
    array = boundaries.to_host(columns[key])
    if array.ndim == 2 and len(array) == 1:  # as a tokenizer returns one text with return_tensors
        array = array[0]
    if key in TARGET_MASKS and array.dtype.kind in "bf" and np.isin(array, (0, 1)).all():
        array = array.astype(np.int64)
    if key == "attention_mask":
        array = boundaries.read_mask(array.reshape(1, -1))[0]
    if array.ndim != 1 or length not in (None, len(array)):
        wanted = "one dimension" if length is None else f"one value for each of its {length} tokens"
        raise InputError(f"{key} of {where} must have {wanted}, got shape {array.shape}")
    return boundaries.read_integers(array, f"{key} of {where}")
