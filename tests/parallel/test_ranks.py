"""Real processes on gloo. A case that hangs ends its launch after a minute."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.parallel.cases import CASES


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliced")
    command = [sys.executable, "-m", "tests.parallel.launch", folder]
    root = Path(__file__).parents[2]
    return folder, subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    ("name", "ranks"), [(name, ranks) for name, (_, counts) in CASES.items() for ranks in counts]
)
def test_every_rank_passes(name, ranks, launched):
    folder, ended = launched
    passed = [(folder / f"passed-{ranks}-{rank}-{name}").exists() for rank in range(ranks)]
    assert all(passed), ended.stderr
