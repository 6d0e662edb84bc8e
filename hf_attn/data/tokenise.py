"""Records to rows of tokens, a chunk of records at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_attn.attention.boundaries import positions_within
from hf_attn.data import images
from hf_attn.data.chat.replies import Span
from hf_attn.data.chat.targets import TRAIN_ON, SampleText, TargetFinder
from hf_attn.data.chat.template import checked_variables
from hf_attn.data.records import Record, Report, Unreadable, is_blank, parsed, text_of
from hf_attn.data.shapes import conversations
from hf_attn.data.shapes.columns import Columns, check_unused, switch_of
from hf_attn.data.shapes.conversations import Conversation
from hf_attn.data.shapes.messages import unfilled, was_filled
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import IMAGES, ImageRef
from hf_attn.packing.sample import MEDIA, SAMPLE_COLUMNS, TARGET_MASKS, TURN_GROUP, read_sample

Row = dict[str, Any]
Chunk = list[tuple[int, Record]]  # neighbouring records, with their numbers in the source
Tokens = tuple[list[int], list[int], list[ImageRef]]  # a sample's ids, labels and images
BATCH_CHARACTERS = 1_000_000  # for one call of the tokenizer
SKIPPED = "Bad rows skipped"
OWN_COLUMNS = ("input_ids", "labels", "is_text", "where", TURN_GROUP, IMAGES)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Everything but the source that decides what the rows are."""

    preprocessor: PreTrainedTokenizerBase | images.LazyProcessor
    columns: Columns
    train_on: str = "assistant"
    skip_bad_rows: bool = False
    variables: Mapping[str, object] | None = None  # for the chat template
    max_pixels: int | None = None
    streaming: bool = False
    pairs: bool = False

    def __post_init__(self) -> None:
        if not getattr(self.tokenizer, "is_fast", False):
            raise InputError(
                f"A {type(self.tokenizer).__name__} cannot say which characters a token covers. "
                "Pass a tokenizer backed by the tokenizers library, as AutoTokenizer gives."
            )
        if self.train_on not in TRAIN_ON:
            raise InputError(f"train_on must be one of {TRAIN_ON}, got {self.train_on!r}.")
        if clash := [name for name in self.columns.keep if name in OWN_COLUMNS]:
            raise InputError(f"Cannot keep the column {clash[0]!r}: the result has its own.")
        if self.max_pixels is not None and self.max_pixels < 1:
            raise InputError(f"max_pixels must be positive, got {self.max_pixels}.")
        checked_variables(self.variables or {})

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        given = self.preprocessor
        return given.tokenizer if isinstance(given, images.LazyProcessor) else given

    @cached_property
    def image_reader(self) -> images.ImageReader | None:
        if not isinstance(self.preprocessor, images.LazyProcessor):
            return None
        return images.ImageReader(self.preprocessor, self.max_pixels, self.variables or {})

    @cached_property
    def finder(self) -> TargetFinder | None:
        has_template = self.tokenizer.chat_template is not None
        return TargetFinder(self.tokenizer, self.variables or {}) if has_template else None

    @cached_property
    def vocabulary(self) -> int:
        return len(self.tokenizer)


class _Pending(NamedTuple):
    """A row that waits for the tokenizer."""

    texts: list[SampleText]  # one, or a pair, or none if it came as tokens
    columns: Row  # all the others


def rows_of(chunk: Chunk, options: LoadOptions, report: Report) -> Iterator[list[Row]]:
    """The chunk's rows, in several lists if the samples have much more text than the records."""
    pending: list[_Pending] = []
    size = 0
    for number, record in chunk:
        own: Row = {"where": record.where}
        own |= {TURN_GROUP: number} if options.train_on == "each_turn" else {}
        try:
            rows = _read(record, options, report)
        except ValueError as error:
            if not options.skip_bad_rows or isinstance(error, UnsupportedError):
                raise InputError(f"{record.where}: {error}") from None
            report.add(SKIPPED, f"{record.where}: {error}")
            continue
        for texts, columns in rows:
            pending.append(_Pending(texts, own | columns))
            size += sum(len(sample.text) for sample in texts)
            if size >= BATCH_CHARACTERS:
                yield _tokenised(pending, options, report)
                pending, size = [], 0
    if pending:
        yield _tokenised(pending, options, report)


def _read(record: Record, options: LoadOptions, report: Report) -> list[_Pending]:
    """The rows of one record."""
    if isinstance(record.fields, Unreadable):
        raise InputError(record.fields.problem)
    columns, note = options.columns, partial(report.add, where=record.where)
    fields, kept = columns.select(record.fields)
    if record.from_arrow or was_filled(fields):
        fields = unfilled(fields)
    if switch_of(fields) is False:
        note("Records that are switched off, skipped")
        return []
    shape = None if options.pairs else columns.shape(fields, record.fields)
    kind = shape.kind if shape else "pair"
    name, column = images.pop_column({} if kind in ("tokens", "text") else fields)

    def samples(chat: Conversation) -> list[SampleText]:
        reader, train_on = options.image_reader, options.train_on
        if column or any("images" in message for message in chat.messages):
            if not reader:
                raise InputError(
                    "images need a model that sees, and this one reads only text. Use another (in "
                    f"Python, pass its processor), or do without them: --columns {name}="
                )
            return reader.samples(chat, column, record, train_on, report)
        if reader:
            images.check_none_is_meant(chat, record.fields, columns)
        if chat.messages and options.finder:
            return options.finder.samples(chat, train_on, note)
        return [_without_template(chat, train_on)]

    given = set(fields)  # Reading takes the columns that it uses out of `fields`.
    if shape is None:
        chosen, rejected = map(samples, conversations.read_pair(fields, columns.left_out))
        if len(chosen + rejected) > 2:
            raise InputError(
                "the two sides part before their last replies, and the chat template rewrites the "
                "earlier ones. End both sides with the first reply that differs."
            )
        rows = [_Pending(chosen + rejected, kept)]
    elif kind == "tokens":
        rows = [_Pending([], row) for row in _token_rows(fields, kept, options)]
    elif kind == "text":
        rows = [_Pending([_document(fields.pop("text"), options.tokenizer)], kept)]
    else:
        chat = conversations.ConversationReader(fields, columns.left_out).read(shape)
        rows = [_Pending([text], kept) for text in samples(chat)]
    if unused := {name: x for name, x in fields.items() if name not in columns.passed_over}:
        shown = "\n".join(sample.text for row in rows for sample in row.texts)
        check_unused(unused, kind, shown, given - fields.keys())
    return rows


def _document(value: object, tokenizer: PreTrainedTokenizerBase) -> SampleText:
    if conversations.MESSAGES_AS_TEXT.match(text := text_of(value, "text")):
        raise InputError("text spells messages. Read them with --columns messages=text.")
    if (eos := tokenizer.eos_token) and text.rstrip().endswith(str(eos)):
        text = text.rstrip()  # or it would get a second end token
    return SampleText(text=text, targets=None if text.strip() else [], is_text=True)


def _without_template(chat: Conversation, train_on: str) -> SampleText:
    if not chat.as_text or chat.tools:
        raise InputError(
            "this is a conversation, and the tokenizer has no chat template. Use an instruct "
            "model's tokenizer, or give one with --chat_template."
        )
    prompt, answer = chat.as_text
    targets = [(len(prompt), len(prompt + answer))] if answer.strip() else []
    return SampleText(text=prompt + answer, targets=None if train_on == "all" else targets)


def _token_rows(fields: Row, kept: Row, options: LoadOptions) -> Iterator[Row]:
    """A row for each sample in a record of token ids, with its share of the `kept` columns."""
    given = {name: fields.pop(name) for name in SAMPLE_COLUMNS if name in fields}
    lists = {n: parsed(x, n) for n, x in given.items() if n == "input_ids" or not is_blank(x)}
    for name, values in lists.items():
        if name in (*MEDIA, IMAGES):
            raise InputError(f"{name} is not read from files. Give such rows to the trainer.")
        items = values if isinstance(values, list) else [None]
        if not all(isinstance(x, int | float) and abs(x) < 2**31 for x in items):
            raise InputError(f"{name} must be a list of integers, but is {values!r:.60}.")
    total = len(lists["input_ids"])
    sample = read_sample(lists | {"place": np.arange(total)}, "the row", ["place"])
    if not np.array_equal(sample.positions[0], positions_within(sample.segment_lengths)):
        raise InputError("position_ids must count each sample's tokens from 0. Mend or drop them.")
    places = sample.kept["place"].astype(int)  # of the tokens that are no padding
    has_masks = not lists.keys().isdisjoint(TARGET_MASKS)
    labels = sample.labels if has_masks else np.array(lists.get("labels", lists["input_ids"]))
    labels = sample.ids if options.train_on == "all" else labels if has_masks else labels[places]
    tokens = np.append(sample.ids, labels[labels != IGNORE_INDEX])
    if len(unknown := tokens[(tokens < 0) | (tokens >= options.vocabulary)]):
        raise InputError(
            f"the token {unknown[0]} is not among the tokenizer's {options.vocabulary:,}. Tokenise "
            "the data with this model's tokenizer."
        )
    is_text = not has_masks and "labels" not in lists
    per_token = {name: x for name, x in kept.items() if isinstance(x, list) and len(x) == total}
    for own in np.split(np.arange(len(sample)), sample.segment_lengths.cumsum()[:-1]):
        row = {"input_ids": sample.ids[own].tolist(), "labels": labels[own].tolist()}
        shares = {name: [x[place] for place in places[own]] for name, x in per_token.items()}
        yield row | {"is_text": is_text} | kept | shares


def _tokenised(pending: list[_Pending], options: LoadOptions, report: Report) -> list[Row]:
    tokens = tokens_of([sample for row in pending for sample in row.texts], options.tokenizer)
    sides, rows = ("chosen_", "rejected_") if options.pairs else ("",), []
    names = ["input_ids", "labels"] if options.pairs else ["input_ids", "labels", "is_text"]
    names += [IMAGES] if options.image_reader else []
    for texts, columns in pending:
        row: Row = {side + name: None for side in sides for name in names}  # in one order for all
        for side, sample, (ids, labels, shown) in zip(sides, texts, tokens, strict=False):
            row[f"{side}input_ids"] = ids
            row[f"{side}labels"] = _to_the_end(ids, labels) if side else labels
            row |= {} if side else {"is_text": sample.is_text}
            row |= {side + IMAGES: [image._asdict() for image in shown]} if shown else {}
        rows.append(row := row | columns)
        # The first token is never a target.
        if any(set(row[f"{side}labels"][1:]) <= {IGNORE_INDEX} for side in sides):
            report.add("Rows without a target", row["where"])
    return rows


def tokens_of(samples: list[SampleText], tokenizer: PreTrainedTokenizerBase) -> Iterator[Tokens]:
    """Each run of chats, or of plain texts, takes one call of the tokenizer."""
    ends = tokenizer.bos_token_id, tokenizer.eos_token_id
    for escaper, group in groupby(samples, lambda sample: sample.escaper):
        run = list(group)
        texts = [sample.text for sample in run]
        if escaper:
            yield from map(_label_chat, run, escaper.encode(texts))
        else:
            yield from map(
                partial(_label_text, *ends), run, tokenizer(texts, verbose=False).encodings
            )


def _label_chat(sample: SampleText, encoded: tuple[list[int], Any]) -> Tokens:
    """No token of an image is a target."""
    (ids, encoding), placed = encoded, []
    labels = list(ids) if sample.targets is None else [IGNORE_INDEX] * len(ids)
    for span in sample.targets or ():
        start, stop = _tokens_in(span, encoding)
        labels[start:stop] = ids[start:stop]
    for image, span in sample.images:
        start, stop = _tokens_in(span, encoding)
        labels[start:stop] = [IGNORE_INDEX] * (stop - start)
        placed.append(image._replace(start=start, stop=stop))
    return ids, labels, placed


def _tokens_in(span: Span, encoding: Any) -> tuple[int, int]:
    """The tokens of which any part lies in the span. Bisection spares listing all offsets."""
    places, characters = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(places, span[0], key=lambda place: characters(place)[1])
    return first, bisect_left(places, span[1], first, key=lambda place: characters(place)[0])


def _label_text(bos: int | None, eos: int | None, sample: SampleText, encoding: Any) -> Tokens:
    """One start token if the tokenizer adds it, and one end token. A span runs to the end."""
    ids, added = encoding.ids, encoding.special_tokens_mask
    if eos is not None and ids[-1:] != [eos]:
        ids.append(eos)
    elif ids[-2:] == [eos, eos] and added[-1]:
        ids.pop()
    first = 0 if sample.targets is None else len(ids)
    if sample.targets:
        start = sample.targets[0][0]
        first = next((n for n, (_, end) in enumerate(encoding.offsets) if end > start), first)
    labels = [IGNORE_INDEX] * first + ids[first:]
    doubled = ids[:2] == [bos, bos] and added[:2] == [1, 0]
    return ids[doubled:], labels[doubled:], []


def _to_the_end(ids: list[int], labels: list[int]) -> list[int]:
    """As in TRL, a pair's answer includes what the template writes after its end-of-turn token."""
    targets = [place for place, label in enumerate(labels) if label != IGNORE_INDEX]
    stop = targets[-1] + 1 if targets else len(labels)
    return labels[:stop] + ids[stop:]
