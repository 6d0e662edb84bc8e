"""`launch.py FOLDER` runs every case of `cases.py` on 1, 2 and 3 processes.

Each rank leaves a file for each case that it has passed. The processes are forked, since importing
takes longer than the cases do.
"""

import faulthandler
import gc
import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from transformers.utils import logging

from tests.parallel.cases import CASES, prepare

SECONDS = 60  # for one case


def run_rank(rank, ranks, folder, names):
    torch.set_num_threads(1)
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        store = (folder / f"store-{ranks}").as_uri()
        dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for name, (case, counts) in CASES.items():
        if ranks in counts and (not names or any(word in name for word in names)):
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            case(rank, ranks, folder / f"{ranks}-{name}")
            (folder / f"passed-{ranks}-{rank}-{name}").touch()
    if ranks > 1:
        dist.barrier()


def launch(ranks, folder, names):
    fork = multiprocessing.get_context("fork")
    running = [fork.Process(target=run_rank, args=(n, ranks, folder, names)) for n in range(ranks)]
    for process in running:
        process.start()
    wait([process.sentinel for process in running])
    for process in running:  # Once one has ended, the others have finished or would wait for it.
        process.join(5)
        process.kill()


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    prepare()
    run_rank(0, 1, Path(sys.argv[1]), sys.argv[2:])  # which also imports what the others need
    faulthandler.cancel_dump_traceback_later()
    AcceleratorState._reset_state(reset_partial_state=True)
    gc.freeze()
    for count in (2, 3):
        launch(count, Path(sys.argv[1]), sys.argv[2:])
