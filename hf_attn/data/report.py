"""What loading skipped, left out or assumed, counted so that each kind is one warning."""

import warnings
from dataclasses import dataclass, field
from typing import Protocol


class Note(Protocol):
    """Counts one more case of `what` against the record that is being read."""

    def __call__(self, what: str, *, advice: str = "") -> None: ...


@dataclass(kw_only=True)
class Report:
    """For each kind of finding: how often it came up, where it first did, and what to do."""

    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, str] = field(default_factory=dict)
    advice: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, where: str, *, advice: str = "", count: int = 1) -> None:
        self.counts[what] = self.counts.get(what, 0) + count
        self.firsts.setdefault(what, where)
        self.advice.setdefault(what, advice)

    def extend(self, later: "Report") -> None:
        for what, count in later.counts.items():
            self.add(what, later.firsts[what], advice=later.advice[what], count=count)

    def warn(self, stacklevel: int) -> None:
        for what, count in self.counts.items():
            message = f"{what}: {count:,} (first: {self.firsts[what]})"
            advice = self.advice[what]
            warnings.warn(f"{message}. {advice}" if advice else message, stacklevel=stacklevel + 1)
