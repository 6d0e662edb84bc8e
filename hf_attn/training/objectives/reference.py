"""`Reference`: the model as training starts, without a second copy of it in memory."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from hf_attn.errors import InputError
from hf_attn.packing.sample import Sample
from hf_attn.parallel.ranks import from_all

REFERENCE_FILE = "reference_logprobs.safetensors"


class Reference:
    """A PEFT model without its adapter, which each step then runs once more.

    Or, if it `is_precomputed`, each sample's log-probability under the starting weights. Those are
    computed before the first update, and saved with each checkpoint.
    """

    def __init__(self, *, is_precomputed: bool) -> None:
        self.is_precomputed = is_precomputed
        self._logprobs: dict[int, float] = {}

    def add(self, samples: Sequence[Sample], logprobs: Sequence[float]) -> None:
        """Every rank calls this with its own samples, and gets those of all."""
        for found in from_all(dict(zip(map(_key, samples), logprobs, strict=True))):
            self._logprobs.update(found)

    def logprob(self, sample: Sample) -> float:
        if (found := self._logprobs.get(_key(sample))) is None:
            raise InputError(
                f"{sample.where} was not in the data when training started, and the reference's "
                "weights have been trained since. Give it in train_dataset or eval_dataset from "
                "the start, or start a new run."
            )
        return found

    def save(self, checkpoint: Path) -> None:
        if self.is_precomputed:
            keys, values = np.array([*self._logprobs]), np.array([*self._logprobs.values()])
            tensors = {"keys": keys, "logprobs": values.astype(np.float32)}
            save_file(tensors, checkpoint / REFERENCE_FILE)

    def load(self, checkpoint: Path) -> None:
        if self.is_precomputed != (checkpoint / REFERENCE_FILE).exists():
            was = "the model without its adapter" if self.is_precomputed else "its starting weights"
            raise InputError(
                f"cannot resume: the reference of {checkpoint} was {was}, or its {REFERENCE_FILE} "
                "was moved. Resume with the run's own settings, or start anew from its weights."
            )
        if self.is_precomputed:
            saved = load_file(checkpoint / REFERENCE_FILE)
            keys, values = saved["keys"].tolist(), saved["logprobs"].tolist()
            self._logprobs.update(zip(keys, values, strict=True))


def _key(sample: Sample) -> int:
    """By content, so that any subset or order of the data finds its log-probabilities."""
    digest = hashlib.blake2b(sample.content, digest_size=8)
    return int.from_bytes(digest.digest(), "little", signed=True)
