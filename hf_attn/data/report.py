"""What loading skipped, left out or assumed, counted so that each kind is one warning."""

import warnings
from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Report:
    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, where: str) -> None:
        self.counts[what] = self.counts.get(what, 0) + 1
        self.firsts.setdefault(what, where)

    def warn(self, stacklevel: int) -> None:
        for what, count in self.counts.items():
            message = f"{what}: {count:,} (first: {self.firsts[what]})"
            warnings.warn(message, stacklevel=stacklevel + 1)
