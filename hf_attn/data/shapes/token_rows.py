"""Records that are already token ids, and may be padded or hold several packed samples."""

from collections.abc import Iterator

import numpy as np

from hf_attn.attention.boundaries import positions_within
from hf_attn.data.records import JsonObject, is_blank, parsed
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import IMAGES
from hf_attn.packing.sample import MEDIA, SAMPLE_COLUMNS, TARGET_MASKS, read_sample


def token_rows(
    fields: JsonObject, kept: JsonObject, vocabulary: int, *, learn_all: bool
) -> Iterator[JsonObject]:
    """A row for each sample, with its share of the `kept` columns. Removes the fields it reads."""
    given = {name: fields.pop(name) for name in SAMPLE_COLUMNS if name in fields}
    lists = {n: parsed(x, n) for n, x in given.items() if n == "input_ids" or not is_blank(x)}
    for name, values in lists.items():
        if name in (*MEDIA, IMAGES):
            raise InputError(f"{name} is not read from files. Give such rows to the trainer.")
        if not isinstance(values, list) or not all(
            isinstance(x, int | float) and abs(x) < 2**31 for x in values
        ):
            raise InputError(f"{name} must be a list of integers, but is {values!r:.60}.")
    total = len(lists["input_ids"])
    sample = read_sample(lists | {"place": np.arange(total)}, "the row", ["place"])
    if not np.array_equal(sample.positions[0], positions_within(sample.segment_lengths)):
        raise InputError("position_ids must count each sample's tokens from 0. Mend or drop them.")
    places = sample.kept["place"].astype(int)  # of the tokens that are no padding
    has_masks = not lists.keys().isdisjoint(TARGET_MASKS)
    labels = sample.labels if has_masks else np.array(lists.get("labels", lists["input_ids"]))
    labels = sample.ids if learn_all else labels if has_masks else labels[places]
    tokens = np.append(sample.ids, labels[labels != IGNORE_INDEX])
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise InputError(
            f"the token {unknown[0]} is not among the tokenizer's {vocabulary:,}. Tokenise the "
            "data with this model's tokenizer."
        )
    is_text = not has_masks and "labels" not in lists
    for own in np.split(np.arange(len(sample)), sample.segment_lengths.cumsum()[:-1]):
        row = {"input_ids": sample.ids[own].tolist(), "labels": labels[own].tolist()}
        shares = {
            name: [values[place] for place in places[own]]
            for name, values in kept.items()
            if isinstance(values, list) and len(values) == total
        }
        yield row | {"is_text": is_text} | shares
