"""Runs the tests of the real kernels, in one process for each card."""

import argparse
import subprocess
import sys
from pathlib import Path

CARDS = (75, 86, 90, 120)  # T4; RTX 3090; H100; RTX 5090
HERE = Path(__file__).parent
# With pytest's log handlers attached, the compiler would format a trace of all that it does.
PYTEST = ("pytest", "-q", "-p", "no:logging", "--disable-plugin-autoload")


def run_on(sm, *pytest_arguments, **options):
    pytest = [*PYTEST, HERE, *pytest_arguments]
    command = [sys.executable, "-m", "tests.pretend_gpu", "--sm", str(sm), *pytest]
    return subprocess.run(command, cwd=HERE.parents[2], **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--sm", type=int, nargs="+", default=CARDS)
    options, others = parser.parse_known_args()
    failed = []
    for sm in options.sm:
        print(f"sm{sm}", flush=True)
        if run_on(sm, *others).returncode:
            failed.append(f"sm{sm}")
    sys.exit(f"failed on {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
