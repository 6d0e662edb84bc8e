"""From text and its target spans to `input_ids` and `labels`."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tokenizers import Encoding
from transformers import PreTrainedTokenizerBase

from hf_attn.data.chat.replies import Span
from hf_attn.loss.chunked import IGNORE_INDEX


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A sample before it is tokenised."""

    text: str
    spans: list[Span] | None  # None: all of it is a target
    templated: bool  # A chat template has written the special tokens.
    is_text: bool = False


@dataclass(frozen=True, kw_only=True)
class Tokenised:
    input_ids: list[int]
    labels: list[int]
    is_text: bool

    def has_target(self) -> bool:
        """Nothing predicts the first token."""
        return self.labels[1:].count(IGNORE_INDEX) < len(self.labels) - 1


def tokenise(
    drafts: Sequence[Draft | Tokenised], tokenizer: PreTrainedTokenizerBase
) -> list[Tokenised]:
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
        if isinstance(draft, Tokenised):
            done.append(draft)
        elif draft.templated:
            done.append(_chat(draft, next(encodings[True])))
        else:
            done.append(_plain(draft, next(encodings[False]), bos, eos))
    return done


def _chat(draft: Draft, encoding: Encoding) -> Tokenised:
    """A token is a target if any of it lies in a span."""
    ids = encoding.ids
    if draft.spans is None:
        return Tokenised(input_ids=ids, labels=list(ids), is_text=False)
    labels, places = [IGNORE_INDEX] * len(ids), range(len(ids))

    def characters(place: int) -> Span:  # A few look-ups cost less than the list of all offsets.
        return cast(Span, encoding.token_to_chars(place))

    for start, end in draft.spans:
        first = bisect_right(places, start, key=lambda place: characters(place)[1])
        last = bisect_left(places, end, first, key=lambda place: characters(place)[0])
        labels[first:last] = ids[first:last]
    return Tokenised(input_ids=ids, labels=labels, is_text=False)


def _plain(draft: Draft, encoding: Encoding, bos: int | None, eos: int | None) -> Tokenised:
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
    return Tokenised(input_ids=ids, labels=labels, is_text=draft.is_text)
