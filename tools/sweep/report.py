"""Sweeps one model type, in a process of its own so that nothing it does can end the sweep."""

import multiprocessing
import resource
import signal
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory

import torch

from hf_attn.checks.loading import load_for_comparison
from hf_attn.checks.model import CaseResult
from hf_attn.checks.oracle import Expected, run_alone
from tools.sweep.model_types import save_tiny_model
from tools.sweep.ways import WAYS, Load

MOST_CPU_SECONDS = 120
MOST_BYTES = 6 * 2**30
WORST_FIRST = ("WRONG", "FAILED", "refused", "exact", "skipped")


@dataclass(kw_only=True)
class TypeReport:
    """What the sweep has found out about one model type."""

    name: str
    not_buildable: str = ""  # why stock transformers cannot run the tiny model, if it cannot
    results: dict[str, list[CaseResult]] = field(default_factory=dict)  # by way
    warns_unchecked: bool = False

    def verdict(self, way: str | None = None) -> str:
        """The worst verdict of one way's cases, or of all."""
        if self.not_buildable:
            return "not buildable"
        ways = [way] if way else self.results
        verdicts = [result.verdict for way in ways for result in self.results.get(way, [])]
        return min(verdicts, key=WORST_FIRST.index, default="skipped")


def sweep_type(name: str, ways: Sequence[str], folder: str) -> Iterator[TypeReport]:
    """Yields the report each time that it has grown. The tiny model is saved in `folder`."""
    report = TypeReport(name=name)
    try:
        load = partial(load_for_comparison, folder, model_class=save_tiny_model(name, folder))
        expected = _expected(load)
    except Exception as error:  # Only stock transformers has run so far.
        yield TypeReport(name=name, not_buildable=f"{type(error).__name__}: {error}")
        return
    yield report
    for way in ways:
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            report.results[way] = list(WAYS[way](load, expected))
        report.warns_unchecked |= any("hf-attn check" in str(each.message) for each in raised)
        yield report


def sweep_type_apart(name: str, ways: Sequence[str]) -> TypeReport:
    """Forks, so that the libraries are imported once for the whole sweep."""
    report = TypeReport(name=name, not_buildable="its process died")
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with TemporaryDirectory() as folder:
        arguments = (name, ways, folder, sender)
        process = multiprocessing.get_context("fork").Process(target=_send_reports, args=arguments)
        process.start()
        sender.close()
        try:
            while True:
                report = receiver.recv()
        except EOFError:
            process.join()
    unfinished = [way for way in ways if way not in report.results]
    if unfinished and not report.not_buildable:
        code = process.exitcode or 0
        reason = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        died = CaseResult(case="its process died", verdict="FAILED", reason=str(reason))
        report.results[unfinished[0]] = [died]
    return report


def _send_reports(name: str, ways: Sequence[str], folder: str, sender: Connection) -> None:
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for report in sweep_type(name, ways, folder):
        sender.send(report)


def _expected(load: Load) -> Expected:
    try:
        return run_alone(load("eager"))
    except Exception:  # Some tiny models can be trained although stock generation fails on them.
        return run_alone(load("eager"), generate=False)
