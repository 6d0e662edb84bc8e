"""`launch.py FOLDER` runs every case of `cases.py` on 1, 2 and 3 processes.

Each rank leaves a file for each case that it has passed.
"""

import faulthandler
import os
import sys
from functools import partial
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from transformers.utils import logging

from tests.launcher import launch
from tests.parallel.cases import CASES, prepare

SECONDS = 60  # for one case


def run_cases(ranks, folder, names):
    rank = int(os.environ.get("RANK", 0))
    for name, (case, counts) in CASES.items():
        if ranks in counts and (not names or any(word in name for word in names)):
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            case(rank, ranks, folder / f"{ranks}-{name}")
            (folder / f"passed-{ranks}-{rank}-{name}").touch()
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    prepare()
    given = Path(sys.argv[1]), sys.argv[2:]
    run_cases(1, *given)  # which also imports what the others need
    AcceleratorState._reset_state(reset_partial_state=True)
    for count in (2, 3):
        launch(count, partial(run_cases, count, *given))
