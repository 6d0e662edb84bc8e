"""Breaks a run at random points of its saving, and resumes it. `test_folder.py` launches this.

    python -m tests.cli.crashes TRIALS SEED OUTPUT_DIR FLAGS...

Each run is a forked process, so that it can be killed for real, and need not import torch again.
"""

import io
import os
import random
import resource
import shutil
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch

from hf_attn.cli.main import main
from tests.cli.support import skip_what_is_slow

FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")


def watch(folder, action):
    """Calls `action` before each thing that Python does to a file in the folder."""
    sys.addaudithook(
        lambda event, given: event in FILE_EVENTS and folder.name in str(given[0]) and action()
    )


def quietly(argv):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        return main(argv), errors.getvalue()


def broken_run(argv, folder, fault, events, size):
    """After that many events the process is killed, or no file may grow beyond `size` bytes."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    countdown = iter(range(events))

    def strike():
        if next(countdown, None) is not None:
            return
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN if fault == "full" else signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    watch(folder, strike)
    try:
        status, errors = quietly(argv)
        os._exit(status if status == 0 or "the disk is full" in errors else 3)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(4)


def try_faults(trials, rng, folder, argv):
    def result():
        return next(folder.glob("*model.safetensors")).read_bytes()

    events = []
    assert quietly(argv)[0] == 0  # which imports all that a run needs
    shutil.rmtree(folder)
    watch(folder, lambda: events.append(None))
    assert quietly(argv)[0] == 0
    unbroken, count = result(), len(events)
    for trial in range(trials):
        fault = ("kill", "full", "kill in a write")[trial % 3]
        status = 0
        while not status:  # No later file may have been as large as the limit.
            point = (fault, rng.randrange(count), int(2 ** rng.uniform(0, 15)))
            shutil.rmtree(folder)
            status = broken_run(argv, folder, *point)
        assert status in (1, -signal.SIGKILL, -signal.SIGXFSZ), (point, status)
        began = (folder / "settings.yaml").exists()
        again = ["train", f"{folder}/settings.yaml", "--resume_from_checkpoint", "last"]
        resumed, errors = quietly(again if began else argv)
        assert resumed == 0 and result() == unbroken, (point, errors)
        print(f"{point}: ended with {status}, and {'resumed' if began else 'began again'}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    skip_what_is_slow()
    trials, seed, folder, *flags = sys.argv[1:]
    argv = ["train", *flags, "--output_dir", folder]
    try_faults(int(trials), random.Random(int(seed)), Path(folder), argv)
