"""`python -m hf_attn` is `hf-attn`, for launchers that want a module."""

import sys

from hf_attn.cli.main import run_as_program

if __name__ == "__main__":
    sys.exit(run_as_program(sys.argv[1:]))
