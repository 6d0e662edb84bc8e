import subprocess
import sys
from pathlib import Path

from tests.pretend_gpu.real_kernels.__main__ import PYTEST, run_on

HERE = Path(__file__).parent


def test_the_cases_pass_on_the_pretend_gpu():
    command = [sys.executable, "-m", "tests.pretend_gpu", *PYTEST, HERE / "cases"]
    ended = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_one_real_kernel_of_each_kind_fits_a_consumer_card_and_is_right():
    """`make real-kernels` runs all their cases, on four cards."""
    ended = run_on(86, "-k", "quick", capture_output=True, text=True)
    assert ended.returncode == 0 and "5 passed" in ended.stdout, ended.stdout + ended.stderr
