"""Records to rows of tokens, a chunk of records at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from tokenizers import Encoding
from transformers import PreTrainedTokenizerBase

from hf_attn.data.chat.replies import Span
from hf_attn.data.chat.targets import TRAIN_ON, Note, SampleText, TargetFinder
from hf_attn.data.chat.template import checked_variables
from hf_attn.data.images import ImageReader, LazyProcessor
from hf_attn.data.records import MAX_CHARACTERS, Record, Report, text_of
from hf_attn.data.shapes import image_parts, unused
from hf_attn.data.shapes.columns import Columns
from hf_attn.data.shapes.conversations import (
    MESSAGES_AS_TEXT,
    Conversation,
    ConversationReader,
    read_pair,
)
from hf_attn.data.shapes.token_rows import token_rows
from hf_attn.data.shapes.tools import unfilled, was_filled
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import IMAGES, ImageRef
from hf_attn.packing.sample import TURN_GROUP

Row = dict[str, Any]
Chunk = list[tuple[int, Record]]  # neighbouring records, with their numbers in the source
BATCH_CHARACTERS = 1_000_000  # for one call of the tokenizer
MAX_SAMPLE_CHARACTERS = 16 * MAX_CHARACTERS  # in all the samples of one record
SKIPPED, SWITCHED_OFF = "Bad rows skipped", "Records that are switched off, skipped"
OWN_COLUMNS = ("input_ids", "labels", "is_text", "where", TURN_GROUP, IMAGES)
SIDES = ("chosen", "rejected")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Everything but the source that decides what the rows are."""

    tokenizer: PreTrainedTokenizerBase
    columns: Columns
    train_on: str
    skip_bad_rows: bool
    variables: Mapping[str, object]  # for the chat template
    processor: LazyProcessor | None = None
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
        checked_variables(self.variables)

    @cached_property
    def images(self) -> ImageReader | None:
        if self.processor is None:
            return None
        return ImageReader(self.processor, self.max_pixels, self.variables)

    @cached_property
    def finder(self) -> TargetFinder | None:
        has_template = self.tokenizer.chat_template is not None
        return TargetFinder(self.tokenizer, self.variables) if has_template else None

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
            rows = _read(record, own, options, report)
        except ValueError as error:
            if not options.skip_bad_rows or isinstance(error, UnsupportedError):
                raise InputError(f"{record.where}: {error}") from None
            report.add(SKIPPED, f"{record.where}: {error}")
            continue
        for row in rows:
            pending.append(row)
            size += sum(len(sample.text) for sample in row.texts)
            if size >= BATCH_CHARACTERS:
                yield _tokenised(pending, options, report)
                pending, size = [], 0
    if pending:
        yield _tokenised(pending, options, report)


def _read(record: Record, own: Row, options: LoadOptions, report: Report) -> list[_Pending]:
    """The rows of one record, with these columns of their `own`."""
    if record.problem:
        raise InputError(record.problem)
    columns, note = options.columns, partial(report.add, where=record.where)
    fields, kept = columns.select(record.fields)
    if record.from_arrow or was_filled(fields):
        fields = unfilled(fields)
    if unused.switch_of(fields) is False:
        note(SWITCHED_OFF)
        return []
    shape = None if options.pairs else columns.shape(fields, record.fields)
    is_chat = shape is None or shape.kind not in ("tokens", "text")
    name, column = image_parts.pop_column(fields if is_chat else {})

    def samples(conversation: Conversation) -> list[SampleText]:
        if not column and not any("images" in message for message in conversation.messages):
            if options.images:
                image_parts.check_none_is_meant(conversation, record.fields, columns)
            return _samples(conversation, options.finder, options.train_on, note)
        if (reader := options.images) is None:
            raise InputError(
                "images need a model that sees, and this one reads only text. Use another (in "
                f"Python, pass its processor), or do without them: --columns {name}="
            )
        conversation = image_parts.with_images(conversation, column)
        messages, images = reader.read(conversation.messages, record.folder, report)
        conversation = conversation._replace(messages=messages)
        texts = _samples(conversation, reader.finder, options.train_on, note)
        return [reader.expanded(text, images) for text in texts]

    given = set(fields)  # Reading takes the columns that it uses out of `fields`.
    if shape is None:
        if not (pair := read_pair(fields, columns.left_out))[0].messages:
            note("Pairs without a prompt, read as plain text whose common start is the prompt")
        sides = list(map(samples, pair))
        if max(map(len, sides)) > 1:
            raise InputError(
                "the two sides part before their last replies, and the chat template rewrites the "
                "earlier ones. End both sides with the first reply that differs."
            )
        rows = [_Pending([texts[0] for texts in sides], own | kept)]
    elif shape.kind == "tokens":
        ready = token_rows(fields, kept, options.vocabulary, learn_all=options.train_on == "all")
        rows = [_Pending([], own | kept | row) for row in ready]
    elif shape.kind == "text":
        if MESSAGES_AS_TEXT.match(text := text_of(fields.pop("text"), "text")):
            raise InputError("text spells messages. Read them with --columns messages=text.")
        if (eos := options.tokenizer.eos_token) and text.rstrip().endswith(str(eos)):
            text = text.rstrip()  # or it would get a second end token
        targets: Any = None if text.strip() else []
        document = SampleText(text=text, targets=targets, templated=False, is_text=True)
        rows = [_Pending([document], own | kept)]
    else:
        conversation = ConversationReader(fields, columns.left_out).read(shape)
        rows = [_Pending([text], own | kept) for text in samples(conversation)]
    used = given - fields.keys()
    if fields := {name: x for name, x in fields.items() if name not in columns.passed_over}:
        shown = "\n".join(sample.text for row in rows for sample in row.texts)
        unused.check_unused(fields, shape.kind if shape else "pair", shown, used)
    return rows


def _samples(
    record: Conversation, finder: TargetFinder | None, train_on: str, note: Note
) -> list[SampleText]:
    if record.messages and finder:
        if record.as_text and not record.as_text[0].strip():
            raise InputError("the prompt is empty. Add it, or skip such rows: --skip_bad_rows")
        samples, size = [], 0
        for sample in finder.samples(record, train_on, note):
            samples.append(sample)
            if (size := size + len(sample.text)) > MAX_SAMPLE_CHARACTERS:
                limit = f"{MAX_SAMPLE_CHARACTERS:,} characters"
                raise InputError(f"the record's samples are over the limit of {limit}. Split it.")
        return samples
    if not record.as_text or record.tools:
        raise InputError(
            "this is a conversation, and the tokenizer has no chat template. Use an instruct "
            "model's tokenizer, or give one with --chat_template."
        )
    prompt, answer = record.as_text
    targets = [(len(prompt), len(prompt + answer))] if answer.strip() else []
    spans = None if train_on == "all" else targets
    return [SampleText(text=prompt + answer, targets=spans, templated=False)]


def _tokenised(pending: list[_Pending], options: LoadOptions, report: Report) -> list[Row]:
    """One call of the tokenizer for all the chats, and one for all the plain text."""
    tokenizer, samples = options.tokenizer, [sample for row in pending for sample in row.texts]
    plain = [sample.text for sample in samples if not sample.templated]
    # This call also clears the truncation and padding that the caller's last one left behind.
    encodings = iter(tokenizer(plain or [""], verbose=False).encodings)
    texts = [sample.text for sample in samples if sample.templated and sample.images is None]
    chats = iter(options.finder.escaper.encode(texts) if options.finder else ())
    ends, rows = (tokenizer.bos_token_id, tokenizer.eos_token_id), []
    for own, columns in pending:
        row: Row = {}
        for side, sample in zip(SIDES, own, strict=False):
            images: list[ImageRef] = []
            if options.images and sample.images is not None:
                ids, labels, images = tokens_with_images(sample, options.images)
            elif sample.templated:
                ids, labels = _label_chat(sample, *next(chats))
            else:
                ids, labels = _label_text(sample, next(encodings), *ends)
            if options.pairs:
                row |= {f"{side}_input_ids": ids, f"{side}_labels": _to_the_end(ids, labels)}
            else:
                row = {"input_ids": ids, "labels": labels, "is_text": sample.is_text}
            if options.images:
                name = f"{side}_{IMAGES}" if options.pairs else IMAGES
                row[name] = [image._asdict() for image in images] or None
        row |= columns
        for name in [f"{side}_labels" for side in SIDES] if options.pairs else ["labels"]:
            if row[name][1:].count(IGNORE_INDEX) >= len(row[name]) - 1:  # The first is no target.
                report.add("Rows without a target", row["where"])
                break
        rows.append(row)
    return rows


def tokens_with_images(
    sample: SampleText, reader: ImageReader
) -> tuple[list[int], list[int], list[ImageRef]]:
    """Its ids, its labels and its images with their places. No token of an image is a target."""
    ((ids, encoding),) = reader.finder.escaper.encode([sample.text])
    labels, images = _label_chat(sample, ids, encoding)[1], []
    for image, span in sample.images or ():
        start, stop = _tokens_in(span, encoding)
        labels[start:stop] = [IGNORE_INDEX] * (stop - start)
        images.append(image._replace(start=start, stop=stop))
    return ids, labels, images


def _label_chat(sample: SampleText, ids: list[int], encoding: Any) -> tuple[list[int], list[int]]:
    if sample.targets is None:
        return ids, list(ids)
    labels = [IGNORE_INDEX] * len(ids)
    for span in sample.targets:
        first, last = _tokens_in(span, encoding)
        labels[first:last] = ids[first:last]
    return ids, labels


def _tokens_in(span: Span, encoding: Any) -> tuple[int, int]:
    """The tokens of which any part lies in the span. Bisection spares listing all offsets."""
    places, characters = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(places, span[0], key=lambda place: characters(place)[1])
    return first, bisect_left(places, span[1], first, key=lambda place: characters(place)[0])


def _label_text(
    sample: SampleText, encoding: Encoding, bos: int | None, eos: int | None
) -> tuple[list[int], list[int]]:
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
    return ids[doubled:], labels[doubled:]


def _to_the_end(ids: list[int], labels: list[int]) -> list[int]:
    """As in TRL, a pair's answer includes what the template writes after its end-of-turn token."""
    targets = [place for place, label in enumerate(labels) if label != IGNORE_INDEX]
    stop = targets[-1] + 1 if targets else len(labels)
    return labels[:stop] + ids[stop:]
