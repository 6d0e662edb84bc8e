"""What a record's columns mean: which shape they make, and what those beside it say.

Most columns that no shape reads are metadata. Some say that the sample is not as it was meant.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import lru_cache
from typing import Literal, NamedTuple

from hf_attn.data.records import JsonObject, is_blank, is_null
from hf_attn.errors import InputError
from hf_attn.packing.sample import SAMPLE_COLUMNS


class Shape(NamedTuple):
    """The columns that a record needs. An exchange is a prompt and its answer."""

    kind: Literal["tokens", "text", "chat", "exchange", "pair"]
    columns: tuple[str, ...]


def _shapes(kind: Literal["chat", "exchange", "pair"], *columns: str) -> list[Shape]:
    return [Shape(kind, tuple(names.split())) for names in columns]


# The first row that fits a record decides. Two fits in one row are ambiguous.
SHAPES: list[list[Shape]] = [
    [Shape("tokens", ("input_ids",))],
    _shapes("chat", "messages", "conversations", "conversation")
    + _shapes("exchange", "prompt completion", "question answer", "instruction output"),
    _shapes("exchange", "prompt response", "question response", "instruction response"),
    _shapes("exchange", "prompt answer", "prompt output", "question output"),
    _shapes("pair", "chosen rejected"),
    _shapes("exchange", "input output"),
    [Shape("text", ("text",))],
    _shapes("chat", "contents"),  # Gemini
    _shapes("exchange", "query response"),  # ms-swift
    _shapes("pair", "preferred_output non_preferred_output"),  # OpenAI
    _shapes("pair", "chosen_messages rejected_messages"),  # LLaMA-Factory
    _shapes("pair", "chosen_response rejected_response"),
    _shapes("pair", "response rejected_response"),  # ms-swift, as are the next three
    _shapes("pair", "conversation rejected_response"),
    _shapes("pair", "messages rejected_response"),
    _shapes("pair", "messages rejected_messages"),
]
ALL_SHAPES = [shape for row in SHAPES for shape in row]
SHAPES_HELP = (
    "Expected messages, conversations, prompt and completion, question and answer, instruction and "
    "output, text, or input_ids. Map other names, as in --columns prompt=q completion=a."
)
# Columns that may come with a conversation, each under the names that it goes by.
SYSTEM = "system system_prompt system_message system_instruction systeminstruction".split()
SYSTEM += ["instructions"]  # as the Responses API calls it
TOOLS = ("tools", "functions", "tool_config", "toolconfig")
REASONING = ("reasoning_content", "reasoning", "thinking")
OPTIONAL = {*SYSTEM, *TOOLS, *REASONING, "input", "context", "history", "image", "images"}
OPTIONAL |= {"chat_template_kwargs", "enable_thinking", *SAMPLE_COLUMNS} - {"input_ids"}
NAMES = OPTIONAL | {name for shape in ALL_SHAPES for name in shape.columns}

SPLIT = re.compile(r"(data(set)?_?)?split(_name)?|(sub)?set|partition|fold")
SWITCH = re.compile(  # says whether a record or a reply is learnt
    r"((sample|example|row|loss|train)_)?weight|loss|(step_)?loss_mask|train(ing|able)?|learn"
    r"|(is_)?desirable|(?P<off>masked|skip|ignore|exclude|undesirable)"
)
VERDICT = re.compile(r"labels?|kto_tag|(is_)?correct|reward|advantage")  # 0 or less: a bad answer
MEDIA = re.compile(r"(chosen_|rejected_)?(image|img|audio|video)s?(_(url|path|file)s?)?")
STEERING = re.compile(r"train_(on\w*|turns|detail)|\w+_to_train|(?!special)(\w+_)?(masks?|weights)")
BOUNDARIES = re.compile(r"lengths|\w+_(seq_lens|seqlens|boundaries)|positions|input_pos|doc_ids")
GROUNDS = re.compile(  # what an answer may rest on
    r"(context|passage|document|paragraph|article|choice|option|ending|candidate|hint)s?"
    r"|answer_(choices|options)|(choice|option)_?[a-e1-5]|op[a-d]|[b-d]|story|table|schema"
    r"|evidence|background|support|\w+_context|input|instructions?|history|tools|functions"
    r"|system(_?prompt|_message|_?instruction)?"
)
ASKED = re.compile(r"prompt|question|query")
REASONED = re.compile(r"reasoning(_content)?|thinking|rationale|solution|(\w+_)?cot")
ANSWERED = re.compile(r"completion|answer|output|response")
REPLIED = re.compile(r"completion|response")  # where `answer` may be a reference to grade by
NEEDED_BY = {  # for each kind of shape, the columns without which its sample is not whole
    "tokens": [BOUNDARIES],
    "chat": [GROUNDS, REPLIED, re.compile("reasoning_content|thinking")],
    "pair": [GROUNDS, ASKED],
    "exchange": [GROUNDS, ASKED, REASONED, REPLIED],
    "text": [GROUNDS, ASKED, REASONED, ANSWERED],
}
TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@lru_cache(maxsize=1024)
def tidy(name: str) -> str:
    """A column's or a role's name without its letter case and stray spaces."""
    return re.sub(r"[\s-]+", "_", str(name).replace("\ufeff", "").strip().lower())


@lru_cache(maxsize=1024)
def _may_matter(name: str) -> bool:
    """Whether a column of this name has to be looked at, even if no shape reads it."""
    kinds = (SPLIT, SWITCH, VERDICT, MEDIA, STEERING, BOUNDARIES, GROUNDS, REASONED)
    return any(kind.fullmatch(name) for kind in kinds)


class Columns:
    """Finds our names in a record, given the user's mapping from ours to the source's.

    A name that is mapped to nothing is `left_out`: a column, or a key or role of messages.
    """

    def __init__(self, mapping: Mapping[str, str | None] | None, keep: Iterable[str] = ()) -> None:
        given = {tidy(ours): theirs for ours, theirs in (mapping or {}).items()}
        self.mapping = {ours: theirs for ours, theirs in given.items() if theirs}
        self.left_out = frozenset(given.keys() - self.mapping.keys())
        self.keep = (keep,) if isinstance(keep, str) else tuple(keep)
        if unknown := sorted(self.mapping.keys() - NAMES):
            swapped = tidy(self.mapping[unknown[0]])
            fix = f"Swap the sides: {swapped}={unknown[0]}" if swapped in NAMES else None
            raise InputError(
                f"columns maps our names to the file's, and {unknown[0]!r} is not one of ours. "
                f"{fix or 'Those are ' + ', '.join(sorted(NAMES))}."
            )
        self._taken = set(map(tidy, self.mapping.values()))
        self._asked_for = self._taken | set(map(tidy, self.keep))
        needed = (theirs for ours, theirs in self.mapping.items() if ours not in OPTIONAL)
        self._needed = (*needed, *self.keep)
        # Whoever keeps a column, or chooses among a record's shapes, knows what is not learnt.
        rivals = NAMES - OPTIONAL - self.mapping.keys() if self.mapping.keys() - OPTIONAL else set()
        self.passed_over = rivals | set(map(tidy, self.keep))

    def reads(self, name: str) -> bool:
        return tidy(name) in self._asked_for or self._is_ours(tidy(name))

    def _is_ours(self, name: str) -> bool:
        if name in self.left_out or name in self._taken:
            return False
        return name in NAMES or (_may_matter(name) and name not in self._asked_for)

    def check_media_is_read(self, name: str, where: str = "") -> None:
        if not self.reads(name) and tidy(name) not in self.left_out:
            raise InputError(
                f"{where}{name} holds media, and is not read. If those are images, map it with "
                f"--columns images={name}. Or do without it: --columns {name}="
            )

    def split_column(self, record: JsonObject) -> str | None:
        """The column that says which split this record belongs to."""
        names = [x for x in record if _may_matter(tidy(x)) and SPLIT.fullmatch(tidy(x))]
        own = [x for x in names if self._is_ours(tidy(x)) and isinstance(record[x], str)]
        return max(own, key=lambda name: "split" in tidy(name), default=None)

    def fit(self, names: Iterable[str]) -> bool:
        """Whether these are the columns of some shape."""
        found = set(map(tidy, names))
        ours = (found - self._taken - self.left_out) | set(self.mapping)
        return self._taken <= found and any(ours.issuperset(s.columns) for s in ALL_SHAPES)

    def select(self, record: object) -> tuple[JsonObject, JsonObject]:
        """The values that are not null under our names, and those of the columns to keep."""
        if not isinstance(record, dict):
            raise InputError(
                f"got {record!r:.60}. A record must be an object with named columns, such as "
                '{"messages": [...]} or {"text": "..."}.'
            )
        found: JsonObject = {}
        for name, value in record.items():
            is_read = self.reads(name) and not is_null(value)
            if is_read and found.setdefault(tidy(name), value) != value:
                raise InputError(f"two columns are named {tidy(name)!r}. Rename one.")
        for name in self._needed:
            if tidy(name) not in found:
                raise InputError(f"there is no value for {name!r}. {_listed(record)}")
        fields = {name: x for name, x in found.items() if self._is_ours(name)}
        for ours, theirs in self.mapping.items():
            fields.pop(ours, None)
            if tidy(theirs) in found:
                fields[ours] = found[tidy(theirs)]
        return fields, {name: found[tidy(name)] for name in self.keep}

    def shape(self, fields: JsonObject, record: JsonObject) -> Shape:
        blank = frozenset(name for name, value in fields.items() if is_blank(value))
        fits = _best_fits(frozenset(fields), blank, frozenset(self.mapping))
        if not fits:
            raise InputError(f"the record has no known shape. {_listed(record)} {SHAPES_HELP}")
        if len(fits) > 1:
            first, second = (" and ".join(shape.columns) for shape in fits[:2])
            choice = " ".join(f"{name}={name}" for name in fits[0].columns)
            raise InputError(
                f"the record has both {first}, and {second}. Choose, as in --columns {choice}."
            )
        return fits[0]


@lru_cache(maxsize=256)
def _best_fits(names: frozenset[str], blank: frozenset[str], mapped: frozenset[str]) -> list[Shape]:
    """Shapes with mapped columns come first, then those that are not all blank."""
    ranked: dict[tuple[int, ...], list[Shape]] = {}
    for index, row in enumerate(SHAPES):
        for shape in row:
            if names.issuperset(needed := shape.columns):
                rank = (-len(mapped.intersection(needed)), blank.issuperset(needed), index)
                ranked.setdefault(rank, []).append(shape)
    return ranked[min(ranked)] if ranked else []


def _listed(record: JsonObject) -> str:
    names = [f"{name} (null)" if value is None else str(name) for name, value in record.items()]
    return f"Its columns are: {', '.join(names) or 'none':.300}."


def number_in(value: object) -> float | None:
    """A number or a yes-or-no, however it is spelled. None for anything else."""
    text = "" if isinstance(value, list | dict) else str(value).strip().lower()
    return float(text) if re.fullmatch(r"-?\d*\.?\d+(e[+-]?\d+)?", text) else TRUTH.get(text)


def switch_of(fields: JsonObject) -> bool | None:
    """Whether the file wants this record or message learnt. None if it does not say."""
    says = []
    for name in filter(_may_matter, fields):
        if not (switch := SWITCH.fullmatch(name)) or (number := number_in(fields[name])) is None:
            continue
        if number in (0, 1):
            says.append(bool(number) != bool(switch["off"]))
        elif name.endswith("weight"):
            raise _refusal(name, f"is {fields[name]}, but what is learnt weighs 1. Use 0 or 1")
    return all(says) if says else None


def check_steering(fields: JsonObject) -> None:
    """Refuse a record or a message that has media, or that picks its targets in its own way."""
    for name in filter(_may_matter, fields):
        if is_blank(value := fields[name]):
            continue
        if MEDIA.fullmatch(name):
            raise _refusal(name, "holds media, and only a chat's images are read. Remove such rows")
        if STEERING.fullmatch(name) and not (SWITCH.fullmatch(name) and number_in(value) in (0, 1)):
            raise _refusal(name, "may say what to learn, in a form that is not read. Convert it")


def check_verdict(fields: JsonObject) -> None:
    """Refuse a record or a reply that is marked as bad."""
    for name in filter(VERDICT.fullmatch, fields):
        if (number := number_in(fields[name])) is not None and number <= 0:
            verdict = str(fields[name]).lower()
            raise _refusal(name, f"is {verdict}, which may mark a bad answer. Remove such rows")


def check_unused(fields: JsonObject, kind: str, sample: str, used: Set[str]) -> None:
    """Refuse a sample of this `kind` of shape if one of the remaining `fields` belongs in it."""
    check_steering(fields)
    if kind in ("chat", "exchange"):
        check_verdict(fields)
    for name, value in fields.items():
        needed = any(pattern.fullmatch(name) for pattern in NEEDED_BY[kind])
        if needed and not all(text.strip() in sample for text in _texts_in(value)):
            fix = _how_to_map(name, used) if kind == "exchange" else "Convert it"
            raise _refusal(name, f"is not part of the sample, which may rest on it. {fix}")


def _how_to_map(name: str, used: Set[str]) -> str:
    """A mapping replaces the column of that name, so it must not suggest one that is in use."""
    if REPLIED.fullmatch(name):
        free = sorted(filter(ANSWERED.fullmatch, used))
    elif REASONED.fullmatch(name):
        free = ["reasoning_content"]
    else:
        free = sorted({"context", "input"} - used)
    return f"Map it, as in --columns {free[0]}={name}" if free else "Convert it"


def _refusal(name: str, problem_and_fix: str) -> InputError:
    return InputError(f"{name} {problem_and_fix}, or do without it: --columns {name}=")


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(str(item) if isinstance(item, int | float) else item)
