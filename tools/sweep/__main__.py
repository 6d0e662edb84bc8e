"""Saves and loads a tiny model of each type, and compares it with each sample run alone."""

import argparse
import gc
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import transformers

from tools.sweep.model_types import all_names
from tools.sweep.report import TypeReport, sweep_type, sweep_type_apart
from tools.sweep.ways import WAYS


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", default=all_names(), help="by default, all")
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    parser.add_argument("--refusals", action="store_true", help="also print why a case is refused")
    options = parser.parse_args(argv)
    if unknown := sorted(set(options.types) - set(all_names())):
        parser.error(f"this transformers has no language model of type {', '.join(unknown)}")

    if len(options.types) > 2:
        _warm_up(options.ways)
    print(f"{'':30}", *(f"{way:8}" for way in options.ways))
    reports = []
    for name in options.types:
        reports.append(sweep_type_apart(name, options.ways))
        print(_describe(reports[-1], options.ways, options.refusals), flush=True)
    print(f"\n{len(reports)} types of transformers {transformers.__version__}")
    for way in (*options.ways, None):
        counts = Counter(report.verdict(way) for report in reports)
        totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        print(f"{way or 'all ways'}: {totals}")
    return int(any(report.verdict() in ("WRONG", "FAILED") for report in reports))


def _warm_up(ways: Sequence[str]) -> None:
    """Whatever the libraries load on first use is then loaded once, and not in every process."""
    with TemporaryDirectory() as folder:
        list(sweep_type("llama", ways, folder))
    gc.freeze()


def _describe(report: TypeReport, ways: Sequence[str], with_refusals: bool) -> str:
    if report.not_buildable:
        return f"{report.name:30} not buildable: {_one_line(report.not_buildable)}"
    lines = [" ".join([f"{report.name:30}", *(f"{report.verdict(way):8}" for way in ways)])]
    if report.warns_unchecked:
        lines[0] += " (warns that it is unchecked)"
    for way, results in report.results.items():
        for result in results:
            if not result.is_safe or (with_refusals and result.verdict == "refused"):
                errors = result.errors._asdict().items()
                off = ", ".join(f"{what} off by {x:.0e}" for what, x in errors if x is not None)
                detail = _one_line(result.reason or off)
                lines.append(f"    {way}, {result.case}: {result.verdict}: {detail}")
    return "\n".join(lines)


def _one_line(text: str) -> str:
    return " ".join(text.split())[:240]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    sys.exit(main())
