"""Records to rows of tokens, a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from hf_attn.data.columns import PAIR, Columns, is_blank, tidy
from hf_attn.data.records import Record, checked
from hf_attn.data.report import Report
from hf_attn.data.shapes import Drafter
from hf_attn.data.sources import Source
from hf_attn.data.tokens import Draft, Tokens, tokenise
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX

Row = dict[str, Any]
BATCH_ROWS, BATCH_CHARACTERS = 1000, 500_000
SKIPPED = "Bad rows skipped"
TRAIN_ON = ("assistant", "last", "all")
OWN_COLUMNS = ("input_ids", "labels", "is_text", "where")


@dataclass(frozen=True, kw_only=True)
class Options:
    tokenizer: Any
    columns: Columns
    train_on: str
    skip_bad_rows: bool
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

    @cached_property
    def special(self) -> frozenset[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return frozenset(token.content for token in added if token.special)


class _Pending(NamedTuple):
    where: str
    drafts: list[Draft | Tokens]  # one, or a pair
    kept: Row


def batches(source: Source, options: Options, report: Report) -> Iterator[list[Row]]:
    """At least one batch, none of them empty."""
    tokenizer = options.tokenizer
    pending: list[_Pending] = []
    size, empty = 0, True
    for record in source.records(options.columns, report):
        try:
            pending.append(_draft(record, options, report))
        except ValueError as error:
            if not options.skip_bad_rows:
                raise InputError(f"{record.where}: {error}") from None
            report.add(SKIPPED, f"{record.where}: {error}")
            continue
        empty = False
        size += sum(len(d.text if isinstance(d, Draft) else d.labels) for d in pending[-1].drafts)
        if len(pending) == BATCH_ROWS or size >= BATCH_CHARACTERS:
            yield _rows(pending, tokenizer, report)
            pending, size = [], 0
    if pending:
        yield _rows(pending, tokenizer, report)
    if empty and SKIPPED in report.firsts:
        raise InputError(f"Every row is bad. The first is {report.firsts[SKIPPED]}")
    if empty:
        raise InputError(f"{source.name} has no records.")


def _draft(record: Record, options: Options, report: Report) -> _Pending:
    raw, columns = checked(record), options.columns
    fields, kept = columns.select(raw)
    note = partial(report.add, where=record.where)
    drafter = Drafter(
        tokenizer=options.tokenizer, special=options.special, train_on=options.train_on, note=note
    )
    drafts: list[Draft | Tokens]
    if options.pairs:
        drafts = [*drafter.pair(fields)]
    else:
        drafts = [drafter.sample(fields, columns.shape(fields, raw))]
    for name, value in fields.items():
        if not is_blank(value) and name not in map(tidy, columns.keep):
            note(f"Rows whose column {name!r} is not used")
    for name in columns.absent(raw):
        note(f"Rows without the column {name!r}")
    return _Pending(record.where, drafts, kept)


def _to_end(sample: Tokens) -> list[int]:
    """As in TRL, a pair's answer includes what the template writes after its end-of-turn token."""
    targets = [place for place, label in enumerate(sample.labels) if label != IGNORE_INDEX]
    stop = targets[-1] + 1 if targets else len(sample.labels)
    return sample.labels[:stop] + sample.input_ids[stop:]


def _rows(pending: list[_Pending], tokenizer: Any, report: Report) -> list[Row]:
    tokens = iter(tokenise([draft for item in pending for draft in item.drafts], tokenizer))
    rows = []
    for where, drafts, kept in pending:
        samples = [next(tokens) for _ in drafts]
        if not all(sample.has_target() for sample in samples):
            report.add("Rows without a target", where)
        row: Row = {}
        if len(samples) == 1:
            row.update(vars(samples[0]))
        else:
            for side, sample in zip(PAIR, samples, strict=True):
                row[f"{side}_input_ids"], row[f"{side}_labels"] = sample.input_ids, _to_end(sample)
        rows.append({**row, "where": where, **kept})
    return rows
