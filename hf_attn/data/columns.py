"""Which columns of a record hold the sample."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from hf_attn.data.records import JsonObject
from hf_attn.data.shapes import ALL_SHAPES, NAMES, OPTIONAL, SHAPES, SHAPES_HELP, TELLING, Shape
from hf_attn.errors import InputError


@lru_cache(maxsize=1024)
def tidy(name: str) -> str:
    """A column's or a role's name without its letter case and stray spaces.

    >>> tidy(" Input IDs ")
    'input_ids'
    """
    return re.sub(r"[\s-]+", "_", str(name).replace("\ufeff", "").strip().lower())


@lru_cache(maxsize=1024)
def _is_known(name: str) -> bool:
    return name in NAMES or bool(TELLING.fullmatch(name))


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


class Columns:
    """Finds our names in a record, given the user's `mapping` from ours to the source's."""

    def __init__(self, mapping: Mapping[str, str] | None, keep: Iterable[str] = ()) -> None:
        self.mapping = {tidy(ours): theirs for ours, theirs in (mapping or {}).items()}
        self.keep = (keep,) if isinstance(keep, str) else tuple(keep)
        if unknown := sorted(set(self.mapping) - NAMES):
            raise InputError(
                f"columns maps our names to the file's, and {unknown[0]!r} is not one of ours: "
                f"{', '.join(sorted(NAMES))}."
            )
        self._asked_for = set(map(tidy, (*self.mapping.values(), *self.keep)))
        self._taken = set(map(tidy, self.mapping.values()))

    def reads(self, name: str) -> bool:
        return _is_known(tidy(name)) or tidy(name) in self._asked_for

    def fit(self, names: Iterable[str]) -> bool:
        """Whether these are the columns of some shape."""
        found = set(map(tidy, names))
        ours = (found - self._taken) | set(self.mapping)
        return self._taken <= found and any(ours.issuperset(s.columns) for s in ALL_SHAPES)

    def select(self, record: JsonObject) -> tuple[JsonObject, JsonObject]:
        """The values that are not null under our names, and those of the columns to keep."""
        found: JsonObject = {}
        for name, value in record.items():
            if value is None or (isinstance(value, float) and math.isnan(value)):
                continue
            if self.reads(name) and found.setdefault(tidy(name), value) != value:
                raise InputError(f"two columns are named {tidy(name)!r}. Rename one.")
        needed = [theirs for ours, theirs in self.mapping.items() if ours not in OPTIONAL]
        for name in (*needed, *self.keep):
            if tidy(name) not in found:
                raise InputError(f"there is no value for {name!r}. {_has(record)}")
        fields = {
            name: value
            for name, value in found.items()
            if _is_known(name) and name not in self._taken
        }
        for ours, theirs in self.mapping.items():
            fields.pop(ours, None)
            if tidy(theirs) in found:
                fields[ours] = found[tidy(theirs)]
        return fields, {name: found[tidy(name)] for name in self.keep}

    def absent(self, record: JsonObject) -> list[str]:
        """The mapped columns that the record does not have."""
        return [name for name in self.mapping.values() if tidy(name) not in map(tidy, record)]

    def shape(self, fields: JsonObject, record: JsonObject) -> Shape:
        """Shapes with mapped columns come first, then those that are not all blank."""
        rank, fits = min(
            _ranked(
                frozenset(fields),
                frozenset(name for name, value in fields.items() if is_blank(value)),
                frozenset(self.mapping),
            ),
            default=((), []),
        )
        if not rank:
            raise InputError(f"the record has no known shape. {_has(record)} {SHAPES_HELP}")
        if len(fits) > 1:
            first, second = (" and ".join(shape.columns) for shape in fits[:2])
            raise InputError(
                f"the record has both {first}, and {second}. Choose with columns, as in "
                f"{ {name: name for name in fits[0].columns} }."
            )
        return fits[0]


@lru_cache(maxsize=256)
def _ranked(
    names: frozenset[str], blank: frozenset[str], mapped: frozenset[str]
) -> list[tuple[tuple[int, ...], list[Shape]]]:
    ranked: dict[tuple[int, ...], list[Shape]] = {}
    for index, row in enumerate(SHAPES):
        for shape in row:
            if names.issuperset(needed := shape.columns):
                rank = (-len(mapped.intersection(needed)), blank.issuperset(needed), index)
                ranked.setdefault(rank, []).append(shape)
    return list(ranked.items())


def _has(record: JsonObject) -> str:
    names = [f"{name} (null)" if value is None else str(name) for name, value in record.items()]
    return f"Its columns are: {', '.join(names) or 'none':.300}."
