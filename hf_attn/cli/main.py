"""`hf-attn`: hands over to the command's module, and keeps expected errors short."""

import argparse
import importlib
import os
import sys

from hf_attn import __version__
from hf_attn._launch import HELP_FLAGS
from hf_attn.cli import terminal
from hf_attn.cli.usage import HELP
from hf_attn.errors import InputError, is_full_disk

COMMANDS = {
    "inspect": "show what a model would learn from a file, without loading its weights",
    "train": "fine-tune a model on a file of samples",
    "eval": "measure a model's loss, perplexity and token accuracy on a file",
    "generate": "answer a prompt, or hold a conversation",
    "merge": "save an adapter and its base model as one plain model",
    "check": "compare a model's packed, padded and generated results with eager attention",
    "doctor": "say which attention backends work on this machine, and test them",
    "bench": "measure hf_attn beside the alternatives, on this machine",
}
FAILED, MISTAKE, INTERRUPTED = 1, 2, 130


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="hf-attn", description="Fast, exact fine-tuning.")
    parser.add_argument("--version", action="version", version=f"hf-attn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    if command in HELP and not HELP_FLAGS.isdisjoint(argv):
        print(HELP[command], end="")
        parser.exit()
    try:
        with terminal.plain_warnings(), terminal.bars_only_for_waits():
            status: int = importlib.import_module(f"hf_attn.cli.{command}").main(argv[1:])
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`. Python would flush the output again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
        if (message := _short_message(error, command)) is None:
            raise
        terminal.complain(f"hf-attn {command}: error: {message}")
        return MISTAKE if isinstance(error, InputError) else FAILED
    return status


def _short_message(error: Exception, command: str) -> str | None:
    """None for a bug, which keeps its traceback."""
    from torch import OutOfMemoryError

    from hf_attn.training.finite import NonFiniteError

    if isinstance(error, InputError | NonFiniteError):
        return str(error)
    if isinstance(error, OutOfMemoryError):
        return f"{error}\nLower --max_tokens or --max_length, or use the qlora or the fsdp recipe."
    if is_full_disk(error):
        resume = " If training had begun, add --resume_from_checkpoint last." * (command == "train")
        cause = str(error).partition("\n")[0]
        return f"the disk is full ({cause}). Free some space, and run this again.{resume}"
    return None
