"""From text and its target spans to `input_ids` and `labels`."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from operator import itemgetter
from typing import Any

from hf_attn.data.chat import Span
from hf_attn.data.columns import MASKS
from hf_attn.data.records import unpacked
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX


@dataclass(frozen=True, kw_only=True)
class Draft:
    text: str
    spans: list[Span] | None  # None: all of it is a target
    templated: bool  # A chat template has written the special tokens.
    is_text: bool = False


@dataclass(frozen=True, kw_only=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]
    is_text: bool

    def has_target(self) -> bool:
        """Nothing predicts the first token."""
        return self.labels[1:].count(IGNORE_INDEX) < len(self.labels) - 1


def tokenise(drafts: Sequence[Draft | Tokens], tokenizer: Any) -> list[Tokens]:
    """One call of the tokenizer for all the chats, and one for all the plain text."""
    encodings = {}
    for templated in (True, False):
        texts = [d.text for d in drafts if isinstance(d, Draft) and d.templated == templated]
        if texts:
            batch = tokenizer(
                texts, add_special_tokens=not templated, return_attention_mask=False, verbose=False
            )
            encodings[templated] = iter(batch.encodings)
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    done = []
    for draft in drafts:
        if isinstance(draft, Tokens):
            done.append(draft)
        elif draft.templated:
            done.append(_chat(draft, next(encodings[True])))
        else:
            done.append(_plain(draft, next(encodings[False]), bos, eos))
    return done


def _chat(draft: Draft, encoding: Any) -> Tokens:
    """A token is a target if any of it lies in a span."""
    ids = encoding.ids
    if draft.spans is None:
        return Tokens(input_ids=ids, labels=list(ids), is_text=False)
    labels, offsets = [IGNORE_INDEX] * len(ids), encoding.offsets
    for start, end in draft.spans:
        first = bisect_right(offsets, start, key=itemgetter(1))
        last = bisect_left(offsets, end, key=itemgetter(0))
        labels[first:last] = ids[first:last]
    return Tokens(input_ids=ids, labels=labels, is_text=False)


def _plain(draft: Draft, encoding: Any, bos: int | None, eos: int | None) -> Tokens:
    """One start token if the tokenizer adds it, and one end token. A span runs to the end."""
    ids, added = encoding.ids, encoding.special_tokens_mask
    if eos is not None and ids[-1:] != [eos]:
        ids.append(eos)
    elif ids[-2:] == [eos, eos] and added[-1]:
        ids.pop()
    first = 0 if draft.spans is None else len(ids)
    if draft.spans:
        start = draft.spans[0][0]
        first = next((n for n, (_, end) in enumerate(encoding.offsets) if end > start), first)
    labels = [IGNORE_INDEX] * first + ids[first:]
    if ids[:2] == [bos, bos] and added[:2] == [1, 0]:
        ids, labels = ids[1:], labels[1:]
    return Tokens(input_ids=ids, labels=labels, is_text=draft.is_text)


def ready_tokens(fields: dict[str, Any], vocabulary: int, *, everything: bool) -> Tokens:
    """A record that is already tokenised, without its padding. Removes the columns it reads."""
    lists = {
        name: unpacked(fields.pop(name), name)
        for name in ("input_ids", "labels", "attention_mask", *MASKS)
        if name in fields
    }
    for name, values in lists.items():
        if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
            raise InputError(f"{name} must be a list of integers, but is {values!r:.60}.")
        if len(values) != len(lists["input_ids"]):
            raise InputError(
                f"{name} has {len(values)} items and input_ids {len(lists['input_ids'])}. "
                "Give one for each token."
            )
    ids = list(map(int, lists["input_ids"]))
    labels = list(map(int, lists.get("labels", ids)))
    for token in set(ids) | (set(labels) - {IGNORE_INDEX}):
        if not 0 <= token < vocabulary:
            raise InputError(
                f"the token {token} is not among the tokenizer's {vocabulary:,}. Tokenise the data "
                "with this model's tokenizer."
            )
    for name in lists.keys() & MASKS:
        labels = [
            label if on else IGNORE_INDEX for label, on in zip(labels, lists[name], strict=True)
        ]
    real = lists.get("attention_mask", [1] * len(ids))
    return Tokens(
        input_ids=list(compress(ids, real)),
        labels=list(compress(ids if everything else labels, real)),
        is_text=lists.keys().isdisjoint(("labels", *MASKS)),
    )
