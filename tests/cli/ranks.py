"""Runs several commands in one launch, and notes what each rank saw.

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
from tests.cli.support import skip_what_is_slow

if __name__ == "__main__":
    folder, *commands = sys.argv[1:]
    skip_what_is_slow()
    os.chdir(folder)
    seen = []
    for command in commands:
        if "--save_on_each_node" in command:  # From here on, each rank is a node with its own disk.
            os.environ["LOCAL_RANK"] = "0"
            command += f" --output_dir node{dist.get_rank()}/{len(seen)}"
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
            seen.append([main(command.split()), out.getvalue(), errors.getvalue()])
        dist.barrier()
        AcceleratorState._reset_state()  # which would keep the first command's precision
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    os._exit(0)  # gloo's threads now and again abort a process as Python finalises.
