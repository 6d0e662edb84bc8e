"""How this process was started."""

import sys
from pathlib import Path

HELP_FLAGS = frozenset({"-h", "--help"})


def only_asks_for_help() -> bool:
    """Whether it is our own command line, about to print its help or its version and to end."""
    if HELP_FLAGS.isdisjoint(sys.argv[1:]) and sys.argv[1:] != ["--version"]:
        return False
    if sys.argv[0] == "-m":  # which it is while `python -m` imports the module's package
        return sys.orig_argv[-len(sys.argv)] == "hf_attn"
    return Path(sys.argv[0]).stem == "hf-attn"
