"""`hf-attn`: hands over to the subcommand's module."""

import argparse
import importlib
import sys
import warnings
from functools import cache

import torch
from safetensors import SafetensorError

from hf_attn import __version__

COMMANDS = {
    "train": "fine-tune a model on a file of samples",
    "inspect": "show what a model would learn from a file, without loading its weights",
    "check": "compare a model's packed, padded and generated results with eager attention",
    "doctor": "say which attention backends work on this machine, and test them",
    "bench": "measure hf_attn beside the alternatives, on this machine",
}
MISTAKE, INTERRUPTED = 2, 130
BAD_INPUT = (ValueError, OSError, ImportError, SafetensorError)  # as we and transformers report it


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="hf-attn", description="Fast, exact fine-tuning.")
    parser.add_argument("--version", action="version", version=f"hf-attn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command

    @cache  # each message once
    def say(message: str) -> None:
        print(f"warning: {message.removeprefix('hf_attn: ')}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(str(message))
            status: int = importlib.import_module(f"hf_attn.cli.{command}").main(argv[1:])
    except BAD_INPUT as error:
        print(f"hf-attn {command}: error: {error}", file=sys.stderr)
        return MISTAKE
    except torch.OutOfMemoryError as error:
        fix = "Lower --max_tokens or --max_length, or use the qlora or the fsdp recipe."
        print(f"hf-attn {command}: error: {error}\n{fix}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    return status
