"""Sweeps one model type, in a process of its own so that nothing it does can end the sweep."""

import json
import multiprocessing
import resource
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory

import torch
from transformers import PreTrainedModel

from hf_attn import UnsupportedError
from hf_attn.checks.oracle import (
    CaseResult,
    Expected,
    RelativeErrors,
    load_for_comparison,
    run_alone,
)
from hf_attn.models.capabilities import capabilities
from tools.sweep.model_types import save_tiny_model
from tools.sweep.ways import WAYS, Load

MOST_CPU_SECONDS = 120
MOST_BYTES = 6 * 2**30
WORST_FIRST = ("WRONG", "FAILED", "refused", "exact", "skipped")
FEATURES = ("pack", "unpad", "fuse_loss", "share", "chunk", "slice")


@dataclass(kw_only=True)
class TypeReport:
    """What the sweep has found out about one model type.

    Attributes:
        not_buildable: Why stock transformers cannot run the tiny model, if it cannot.
        is_listed: Whether its text decoder is in `FAMILIES`.
        features: Those of `FEATURES` that it gets.
        results: The results of each way's cases.
    """

    name: str
    not_buildable: str = ""
    is_listed: bool = True
    features: list[str] = field(default_factory=list)
    results: dict[str, list[CaseResult]] = field(default_factory=dict)

    def verdict(self, way: str | None = None) -> str:
        """The worst verdict of one way's cases, or of all."""
        if self.not_buildable:
            return "not buildable"
        ways = [way] if way else self.results
        verdicts = [result.verdict for way in ways for result in self.results.get(way, [])]
        return min(verdicts, key=WORST_FIRST.index, default="skipped")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, line: str) -> "TypeReport":
        fields = json.loads(line)
        results = {
            way: [CaseResult(**x | {"errors": RelativeErrors(*x["errors"])}) for x in cases]
            for way, cases in fields.pop("results").items()
        }
        return cls(**fields, results=results)


def sweep_type(name: str, ways: Sequence[str], folder: str) -> Iterator[TypeReport]:
    """Yields the report each time that it has grown. The tiny model is saved in `folder`."""
    try:
        load = partial(load_for_comparison, folder, model_class=save_tiny_model(name, folder))
        expected, eager = _expected(load), load("eager")
    except Exception as error:  # Only stock transformers has run so far.
        yield TypeReport(name=name, not_buildable=f"{type(error).__name__}: {error}")
        return
    yield (report := _with_features(name, eager))
    for way in ways:
        report.results[way] = list(WAYS[way](name, load, expected))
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


def _with_features(name: str, model: PreTrainedModel) -> TypeReport:
    report = TypeReport(name=name)
    with suppress(UnsupportedError):  # It cannot be patched, which the ways report.
        can = capabilities(model)
        report.is_listed = can.checked
        report.features = [x for x in FEATURES if getattr(can, f"why_not_{x}") is None]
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
