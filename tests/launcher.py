"""`python -m tests.launcher RANKS MODULE ARG...` runs a module on several processes, with gloo.

It stands in for torchrun, and forks, since importing takes longer than most cases do. A forked
process also ends without finalising Python. gloo's threads may still be freeing the last
collective's tensors then, which now and again aborts a process whose work is done.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.utils import logging


def launch(ranks, work):
    """Run `work()` on each rank, and say whether all succeeded. One that fails ends the others."""
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        running = [
            fork.Process(target=_run_rank, args=(rank, ranks, store, work)) for rank in range(ranks)
        ]
        for process in running:
            process.start()
        wait([process.sentinel for process in running])
        # Once one has ended, the others have finished or would wait for it.
        for process in running:
            process.join(10)
            process.kill()
    return all(process.exitcode == 0 for process in running)


def _run_rank(rank, ranks, store, work):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    work()
    dist.barrier()


if __name__ == "__main__":
    import hf_attn.training.trainer  # noqa: F401
    import tests.helpers  # noqa: F401

    torch.set_num_threads(1)
    logging.disable_progress_bar()
    _, count, *sys.argv = sys.argv
    sys.exit(not launch(int(count), lambda: runpy.run_module(sys.argv[0], run_name="__main__")))
