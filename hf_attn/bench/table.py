"""A benchmark's results, as text and as a chart."""

from dataclasses import dataclass, field
from pathlib import Path

from hf_attn.errors import InputError

FORMATS = {  # by a column's name; any other is a count
    "seconds": ".4g",
    "speedup": ".2f",
    "lowest": ".2f",
    "highest": ".2f",
    "loss": ".5f",
    "gradient norm": ".5f",
    "of floor": ".0%",
    "peak share": ".0%",
    "added share": ".0%",
    "imbalance": ".1%",
}


@dataclass
class Table:
    title: str
    rows: dict[str, dict[str, float]] = field(default_factory=dict)  # by contender, then by column
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, figures: dict[str, float]) -> None:
        self.rows.setdefault(name, {}).update(figures)

    def __str__(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        cells = [["", *columns]] + [
            [name, *(format(row[x], FORMATS.get(x, ",.0f")) if x in row else "" for x in columns)]
            for name, row in self.rows.items()
        ]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = ["  ".join([x.ljust(first), *map(str.rjust, rest, widths)]) for x, *rest in cells]
        return "\n  ".join([self.title, *lines, *self.notes])


def plot(tables: list[Table], file: Path) -> None:
    """A bar for each speedup, with its range."""
    from matplotlib.figure import Figure

    timed = {x.title: {n: row for n, row in x.rows.items() if "speedup" in row} for x in tables}
    timed = {title: rows for title, rows in timed.items() if rows}
    if not timed:
        raise InputError("these benchmarks have no speedups to plot")
    heights = [0.9 + 0.3 * len(rows) for rows in timed.values()]
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    panels = figure.subplots(len(timed), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, rows) in zip(panels, timed.items(), strict=True):
        speedups = [row["speedup"] for row in rows.values()]
        below = [row["speedup"] - row["lowest"] for row in rows.values()]
        above = [row["highest"] - row["speedup"] for row in rows.values()]
        colours = ["tab:orange" if "hf_attn" in name else "silver" for name in rows]
        bars = panel.barh(list(rows), speedups, xerr=[below, above], color=colours)
        panel.bar_label(bars, [f"{speedup:.1f}x" for speedup in speedups], padding=4)
        panel.set_title(title, fontsize=9, loc="right")
        panel.set_xlabel(f"speed against {next(iter(rows))}")
        panel.margins(x=0.1)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
