"""Runs several commands in one torchrun launch, and notes what each rank saw.

torchrun --nproc_per_node 2 -m tests.cli.ranks FOLDER COMMAND...
"""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch.distributed as dist
from accelerate.state import AcceleratorState

from hf_attn.cli.main import main

if __name__ == "__main__":
    folder, *commands = sys.argv[1:]
    os.chdir(folder)
    seen = []
    for command in commands:
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
            seen.append([main(command.split()), out.getvalue(), errors.getvalue()])
        dist.barrier()
        AcceleratorState._reset_state()  # which would keep the first command's precision
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
