"""Which card the pretend GPU is, and what it has been asked to do."""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tools.roofline import Launch

HERE = Path(__file__).parent
PACKAGE = tuple(f"{HERE.parents[1] / folder}/" for folder in ("hf_attn", "patches"))
TORCH = f"{Path(torch.__file__).parent}/"


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory: int  # bytes
    count: int = 1


H100 = Card(name="pretend H100", capability=(9, 0), memory=80 * 2**30)
T4 = Card(name="pretend T4", capability=(7, 5), memory=15 * 2**30)


@dataclass(kw_only=True)
class Recording:
    """What happened inside `with GPU.recording()`. A place is the caller's `file:line`."""

    launches: list[Launch] = field(default_factory=list)
    waits: list[tuple[str, str]] = field(default_factory=list)  # (place, operation)
    uploads: list[str] = field(default_factory=list)  # places
    # Both count from what was allocated at the start, over all devices.
    peak_bytes: int = 0
    kept_bytes: int = 0

    @property
    def launch_counts(self):
        return Counter(launch.name for launch in self.launches)

    @property
    def our_waits(self):
        """The waits that hf_attn's own code asked for."""
        return [wait for wait in self.waits if wait[0].startswith(PACKAGE)]


class PretendGPU:
    """The device's state. Set `card` to become another GPU."""

    def __init__(self):
        self.installed = False
        self.allocated = Counter()  # bytes, by device index
        self.reset()

    def reset(self):
        self.card, self.memory_fraction = H100, 1.0
        self.computes = self.counts_launches = True
        self.sync_debug_mode = "default"
        self.peak = self.allocated.copy()
        self.recordings = []

    @contextmanager
    def recording(self):
        self.recordings.append(recording := Recording())
        try:
            yield recording
        finally:
            self.recordings.pop()

    @contextmanager
    def without_computing(self):
        """Floating-point operations give only shapes, and touch no page, so real sizes fit."""
        before, self.computes = self.computes, False
        try:
            yield
        finally:
            self.computes = before

    def allocate(self, index, size):
        if self.allocated[index] + size > self.memory_fraction * self.card.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._change_allocation(index, size)

    def free(self, index, size):
        self._change_allocation(index, -size)

    def launch(self, launch):
        for recording in self.recordings if self.counts_launches else ():
            recording.launches.append(launch)

    def upload(self):
        for recording in self.recordings:
            recording.uploads.append(_calling_place())

    def wait(self, operation):
        """The host needs a value from the device, and would stall until its queue is empty."""
        for recording in self.recordings:
            recording.waits.append((_calling_place(), operation))
        message = f"called a synchronizing CUDA operation: {operation}"
        if self.sync_debug_mode == "error":
            raise RuntimeError(message)
        if self.sync_debug_mode == "warn":
            file, line = _calling_place().split(":")
            warnings.warn_explicit(message, UserWarning, file, int(line))

    def _change_allocation(self, index, size):
        self.allocated[index] += size
        self.peak[index] = max(self.peak[index], self.allocated[index])
        for recording in self.recordings:
            recording.kept_bytes += size
            recording.peak_bytes = max(recording.peak_bytes, recording.kept_bytes)


def _calling_place():
    """The innermost line that is neither torch's nor the pretend GPU's."""
    frame = sys._getframe()
    while (file := frame.f_code.co_filename).startswith(TORCH) or Path(file).parent == HERE:
        frame = frame.f_back
    return f"{file}:{frame.f_lineno}"


GPU = PretendGPU()
