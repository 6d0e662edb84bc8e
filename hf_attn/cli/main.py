"""`hf-attn`: hands over to the command's module, and keeps expected errors short."""

import importlib
import os
import sys

import torch.distributed as dist
from torch import OutOfMemoryError

from hf_attn import __version__
from hf_attn.cli import terminal
from hf_attn.errors import InputError, ResultError, is_full_disk
from hf_attn_help import read_command

FAILED, MISTAKE, INTERRUPTED = 1, 2, 130


def run_as_program(argv: list[str]) -> int:
    """`main` in a process that ends with it, and must leave its group before Python finalises."""
    status = main(argv)
    if status == 0 and dist.is_initialized():
        if argv[0] != "train":  # whose ranks have parted at a barrier, maybe long before the end
            dist.barrier()
        dist.destroy_process_group()
    return status


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    command = read_command(argv, __version__)
    try:
        with terminal.plain_output():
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
    from hf_attn.training.finite import NonFiniteError

    if isinstance(error, InputError | NonFiniteError | ResultError):
        return str(error)
    if isinstance(error, OutOfMemoryError):
        return f"{error}\nLower --max_tokens or --max_length, or use the qlora or the fsdp recipe."
    if is_full_disk(error):
        resume = " If training had begun, add --resume_from_checkpoint last." * (command == "train")
        cause = str(error).partition("\n")[0]
        return f"the disk is full ({cause}). Free some space, and run this again.{resume}"
    return None
