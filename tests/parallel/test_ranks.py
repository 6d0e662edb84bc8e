"""Real processes on gloo. A case that hangs ends its launch after a minute."""

import pytest

from tests.parallel.cases import CASES
from tests.short_runs import run_module


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliced")
    return folder, run_module("tests.parallel.launch", folder)


@pytest.mark.parametrize(
    ("name", "ranks"), [(name, ranks) for name, (_, counts) in CASES.items() for ranks in counts]
)
def test_every_rank_passes(name, ranks, launched):
    folder, ended = launched
    passed = [(folder / f"passed-{ranks}-{rank}-{name}").exists() for rank in range(ranks)]
    assert all(passed), ended.stderr
