"""Records that are already token ids, and may be padded or hold several packed samples."""

from itertools import accumulate, pairwise
from typing import Any

from hf_attn.data.columns import is_blank
from hf_attn.data.records import JsonObject, unpacked
from hf_attn.data.shapes import LENGTHS, MASKS, OFFSETS, SAMPLE_NUMBERS, STARTS
from hf_attn.data.tokens import Tokenised
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX

PER_TOKEN = ("input_ids", "labels", "position_ids", *MASKS, *SAMPLE_NUMBERS)
Lists = dict[str, list[int]]


def ready_samples(
    fields: JsonObject, kept: JsonObject, vocabulary: int, *, everything: bool
) -> list[tuple[Tokenised, JsonObject]]:
    """Each sample in a record, with its share of the `kept` columns. Removes the fields it reads.

    >>> record = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 2, 0]}
    >>> [sample.input_ids for sample, _ in ready_samples(record, {}, 8, everything=False)]
    [[5, 6], [7]]
    """
    lists = _read_lists(fields)
    ids = lists["input_ids"]
    labels = lists.get("labels", ids)
    for token in set(ids) | (set(labels) - {IGNORE_INDEX}):
        if not 0 <= token < vocabulary:
            raise InputError(
                f"the token {token} is not among the tokenizer's {vocabulary:,}. Tokenise the data "
                "with this model's tokenizer."
            )
    for name in lists.keys() & MASKS:
        labels = [x if on else IGNORE_INDEX for x, on in zip(labels, lists[name], strict=True)]
    labels = ids if everything else labels
    is_text = lists.keys().isdisjoint(("labels", *MASKS))

    def cut(values: Any, places: list[int]) -> Any:
        per_token = isinstance(values, list) and len(values) == len(ids)
        return [values[place] for place in places] if per_token else values

    return [
        (
            Tokenised(input_ids=cut(ids, places), labels=cut(labels, places), is_text=is_text),
            {name: cut(values, places) for name, values in kept.items()},
        )
        for places in _places(lists)
    ]


def _read_lists(fields: JsonObject) -> Lists:
    lists: Lists = {}
    for name in (*PER_TOKEN, *LENGTHS, *OFFSETS):
        if name not in fields or (name != "input_ids" and is_blank(fields[name])):
            continue
        values = unpacked(fields.pop(name), name)
        if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
            raise InputError(f"{name} must be a list of integers, but is {values!r:.60}.")
        lists[name] = list(map(int, values))
        if name in PER_TOKEN and len(values) != len(lists["input_ids"]):
            raise InputError(
                f"{name} has {len(values)} items and input_ids {len(lists['input_ids'])}. "
                "Give one for each token."
            )
    numbers = lists.get("attention_mask") or [0]
    if not 0 <= min(numbers) <= max(numbers) <= len(numbers):
        raise InputError(
            f"attention_mask is {numbers!r:.60}. Give 0 for padding, and 1 or the number of its "
            "packed sample for each other token."
        )
    return lists


def _places(lists: Lists) -> list[list[int]]:
    """For each sample, the places of its tokens in the record. Padding belongs to none."""
    total = len(lists["input_ids"])
    real = [place for place, on in enumerate(lists.get("attention_mask", [1] * total)) if on]
    starts: set[int] = set()
    for name, values in lists.items():
        if name in SAMPLE_NUMBERS:
            starts.update(b for a, b in pairwise(real) if values[a] != values[b])
        elif name == "position_ids":
            starts.update(b for a, b in pairwise(real) if values[b] <= values[a])
        elif name in LENGTHS or name in OFFSETS:
            ends = [0, *(accumulate(values) if name in LENGTHS else values)]
            ends += [total] if name == STARTS else []
            if ends[-1] not in (total, len(real)) or ends != sorted(ends):
                raise InputError(
                    f"{name} is {values!r:.60}, which does not divide the row's {len(real)} "
                    "tokens into samples. Pack the data again."
                )
            counted = range(total) if ends[-1] == total else real  # with the padding, or without
            starts.update(counted[end] for end in ends if end < len(counted))
    samples: list[list[int]] = []
    is_real = set(real)
    for place in range(total):
        if place in starts or not samples:
            samples.append([])
        if place in is_real:
            samples[-1].append(place)
    return [places for places in samples if places] or [[]]
