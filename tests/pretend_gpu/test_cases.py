import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_the_cases_pass_on_the_pretend_gpu():
    command = [sys.executable, "-m", "tests.pretend_gpu", "pytest", "-q", HERE / "cases"]
    ended = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
