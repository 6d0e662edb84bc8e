"""Saves and loads a tiny model of each type, and compares it with each sample run alone."""

import argparse
import gc
import math
import sys
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from tools.sweep.model_types import VARIED, all_names
from tools.sweep.report import FEATURES, TypeReport, sweep_type, sweep_type_apart
from tools.sweep.ways import WAYS

UNSAFE = ("WRONG", "FAILED")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    reports, deadline = _load(options.results), time.monotonic() + 60 * options.minutes
    left = {name: _ways_left(reports.get(name), options.ways) for name in options.types}
    if sum(map(bool, left.values())) > 2:
        _warm_up(options.ways)
    print(f"{'':38}", *(f"{way:8}" for way in options.ways))
    for name, ways in left.items():
        if ways and time.monotonic() > deadline:
            print(f"\nStopped before {name}. Run again with the same --results to go on.")
            return 2
        if ways:
            earlier = reports[name].results if name in reports else {}
            reports[name] = sweep_type_apart(name, ways)
            reports[name].results = earlier | reports[name].results
            _save(reports[name], options.results)
        print(_describe(reports[name], options.ways, options.refusals), flush=True)
    swept = [reports[name] for name in options.types]
    _print_totals(swept, options.ways)
    return int(any(report.verdict() in UNSAFE for report in swept))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    parser.add_argument(
        "types", nargs="*", default=all_names(), help=f"such as llama, or llama{VARIED}; else all"
    )
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    parser.add_argument("--refusals", action="store_true", help="also print why a case is refused")
    parser.add_argument(
        "--results", type=Path, help="a file to add results to. What it has as safe is not rerun"
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after about so long")
    options = parser.parse_args(argv)
    if unknown := sorted(set(options.types) - set(all_names())):
        parser.error(f"this transformers has no language model of type {', '.join(unknown)}")
    return options


def _load(path: Path | None) -> dict[str, TypeReport]:
    """The last report on each type."""
    lines = path.read_text().splitlines() if path is not None and path.exists() else []
    return {report.name: report for report in map(TypeReport.from_json, lines)}


def _save(report: TypeReport, path: Path | None) -> None:
    if path is not None:
        with path.open("a") as file:
            print(report.to_json(), file=file)


def _ways_left(report: TypeReport | None, ways: Sequence[str]) -> list[str]:
    if report is None:
        return list(ways)
    if report.not_buildable:
        return []
    return [way for way in ways if way not in report.results or report.verdict(way) in UNSAFE]


def _warm_up(ways: Sequence[str]) -> None:
    """Whatever the libraries load on first use is then loaded once, and not in every process."""
    with TemporaryDirectory() as folder:
        list(sweep_type("llama", ways, folder))
    gc.freeze()


def _describe(report: TypeReport, ways: Sequence[str], with_refusals: bool) -> str:
    if report.not_buildable:
        return f"{report.name:38} not buildable: {_one_line(report.not_buildable)}"
    columns = [f"{report.name:38}", *(f"{report.verdict(way):8}" for way in ways)]
    gets = "everything" if len(report.features) == len(FEATURES) else " ".join(report.features)
    lines = [" ".join([*columns, gets if report.is_listed else "(not in FAMILIES)"])]
    for way, results in report.results.items():
        for result in results:
            if not result.is_safe or (with_refusals and result.verdict == "refused"):
                errors = result.errors._asdict().items()
                off = ", ".join(f"{what} off by {x:.0e}" for what, x in errors if x is not None)
                detail = _one_line(result.reason or off)
                lines.append(f"    {way}, {result.case}: {result.verdict}: {detail}")
    return "\n".join(lines)


def _print_totals(reports: list[TypeReport], ways: Sequence[str]) -> None:
    print(f"\n{len(reports)} models of transformers {transformers.__version__}")
    for way in (*ways, None):
        counts = Counter(report.verdict(way) for report in reports)
        totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        print(f"{way or 'all ways'}: {totals}")
    whole = [x for x in reports if VARIED not in x.name and len(x.features) == len(FEATURES)]
    print(f"{len(whole)} types get everything")


def _one_line(text: str) -> str:
    return " ".join(text.split())[:240]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    sys.exit(main())
