"""Records to rows of tokens, a chunk of records at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_attn.data.columns import Columns, is_blank, tidy
from hf_attn.data.drafts import Drafter
from hf_attn.data.messages import truth_of
from hf_attn.data.pretokenised import ready_samples
from hf_attn.data.records import Record, checked
from hf_attn.data.report import Report
from hf_attn.data.shapes import VERDICTS
from hf_attn.data.sources import Source
from hf_attn.data.targets import TRAIN_ON
from hf_attn.data.template import ChatTemplate, check_variables
from hf_attn.data.tokens import Draft, Tokenised, tokenise
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX

Row = dict[str, Any]
Chunk = list[tuple[int, Record]]  # neighbouring records, with their numbers in the source
BATCH_ROWS, BATCH_CHARACTERS = 1000, 500_000
SKIPPED = "Bad rows skipped"
TURN_GROUP = "turn_group"  # the column that is the same for all samples of one conversation
OWN_COLUMNS = ("input_ids", "labels", "is_text", "where", TURN_GROUP)
SIDES = ("chosen", "rejected")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything but the source that decides what the rows are."""

    tokenizer: PreTrainedTokenizerBase
    columns: Columns
    train_on: str
    skip_bad_rows: bool
    variables: Mapping[str, object]  # for the chat template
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
        check_variables(self.variables)

    @cached_property
    def template(self) -> ChatTemplate | None:
        return None if self.tokenizer.chat_template is None else ChatTemplate(self.tokenizer)

    @cached_property
    def special(self) -> frozenset[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return frozenset(token.content for token in added if token.special)

    @cached_property
    def vocabulary(self) -> int:
        return len(self.tokenizer)


class _Pending(NamedTuple):
    """A row that waits for the tokenizer."""

    drafts: list[Draft] | list[Tokenised]  # one, or a pair
    others: Row  # the rest of its columns


def batches(source: Source, options: Options, report: Report) -> Iterator[list[Row]]:
    """At least one batch, none of them empty."""
    empty = True
    for chunk in chunks(source, options, report):
        for batch in batches_of(chunk, options, report):
            empty = False
            yield batch
    if empty:
        raise nothing_read(source, report)


def nothing_read(source: Source, report: Report) -> InputError:
    if SKIPPED in report.firsts:
        return InputError(f"Every row is bad. The first is {report.firsts[SKIPPED]}")
    return InputError(f"{source.name} has no records.")


def chunks(source: Source, options: Options, report: Report) -> Iterator[Chunk]:
    """The source's records. One that is over the limits carries its problem, and no fields."""
    chunk: Chunk = []
    size = 0
    for number, record in enumerate(source.records(options.columns, report)):
        try:
            size += len(str(checked(record)))
        except InputError as error:
            record = Record(record.where, None, str(error))
        chunk.append((number, record))
        if len(chunk) == BATCH_ROWS or size >= BATCH_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def batches_of(chunk: Chunk, options: Options, report: Report) -> Iterator[list[Row]]:
    """Several, if the template or `each_turn` makes much more text than the records hold."""
    pending: list[_Pending] = []
    size = 0
    for number, record in chunk:
        try:
            drafted = _draft(number, record, options, report)
        except ValueError as error:
            if not options.skip_bad_rows:
                raise InputError(f"{record.where}: {error}") from None
            report.add(SKIPPED, f"{record.where}: {error}")
            continue
        for row in drafted:
            pending.append(row)
            size += sum(len(draft.text) for draft in row.drafts if isinstance(draft, Draft))
            if size >= 2 * BATCH_CHARACTERS:
                yield _rows(pending, options, report)
                pending, size = [], 0
    if pending:
        yield _rows(pending, options, report)


def _draft(number: int, record: Record, options: Options, report: Report) -> list[_Pending]:
    if record.problem:
        raise InputError(record.problem)
    columns, note = options.columns, partial(report.add, where=record.where)
    fields, kept = columns.select(record.fields)
    own: Row = {"where": record.where}
    if options.train_on == "each_turn":
        own[TURN_GROUP] = number
    drafter = Drafter(
        template=options.template,
        variables=options.variables,
        special=options.special,
        train_on=options.train_on,
        note=note,
    )
    shape = None if options.pairs else columns.shape(fields, record.fields)
    if shape is None:
        rows = [_Pending(drafter.pair(fields), own | kept)]
    elif shape.kind == "tokens":
        ready = ready_samples(
            fields, kept, options.vocabulary, everything=options.train_on == "all"
        )
        rows = [_Pending([sample], own | share) for sample, share in ready]
    else:
        rows = [_Pending([draft], own | kept) for draft in drafter.samples(fields, shape)]
    for name, value in fields.items():
        if is_blank(value) or name in map(tidy, columns.keep):
            continue
        answered = shape is not None and shape.kind in ("chat", "exchange")
        if answered and name in VERDICTS and not str(value).isdigit() and truth_of(value) is False:
            raise InputError(
                f"{name} is false, which marks an answer that should not be learnt. Remove such "
                "rows, or set skip_bad_rows to leave them out."
            )
        note(f"Rows whose column {name!r} is not used")
    for name in columns.absent(record.fields):
        note(f"Rows without the column {name!r}")
    return rows


def _to_end(sample: Tokenised) -> list[int]:
    """As in TRL, a pair's answer includes what the template writes after its end-of-turn token."""
    targets = [place for place, label in enumerate(sample.labels) if label != IGNORE_INDEX]
    stop = targets[-1] + 1 if targets else len(sample.labels)
    return sample.labels[:stop] + sample.input_ids[stop:]


def _rows(pending: list[_Pending], options: Options, report: Report) -> list[Row]:
    tokens = iter(tokenise([draft for row in pending for draft in row.drafts], options.tokenizer))
    rows = []
    for drafts, others in pending:
        samples = [next(tokens) for _ in drafts]
        if not all(sample.has_target() for sample in samples):
            report.add("Rows without a target", others["where"])
        row: Row = {}
        if options.pairs:
            for side, sample in zip(SIDES, samples, strict=True):
                row[f"{side}_input_ids"], row[f"{side}_labels"] = sample.input_ids, _to_end(sample)
        else:
            row.update(vars(samples[0]))
        rows.append(row | others)
    return rows
