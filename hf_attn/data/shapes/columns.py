"""The shapes of record that are understood, and which of them a record's columns make."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from hf_attn.data.records import JsonObject, is_blank, is_null
from hf_attn.data.shapes.unused import may_matter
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


@lru_cache(maxsize=1024)
def tidy(name: str) -> str:
    """A column's or a role's name without its letter case and stray spaces."""
    return re.sub(r"[\s-]+", "_", str(name).replace("\ufeff", "").strip().lower())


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
            raise InputError(
                f"columns maps our names to the file's, and {unknown[0]!r} is not one of ours: "
                f"{', '.join(sorted(NAMES))}."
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
        return name in NAMES or (may_matter(name) and name not in self._asked_for)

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
