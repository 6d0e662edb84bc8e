"""The last look at a result: loaded again from the disk, it must predict as the trained model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import get_max_memory
from torch import Tensor

from hf_attn.errors import InputError, ResultError
from hf_attn.runs.base_model import BaseModel
from hf_attn.runs.config import RunConfig
from hf_attn.runs.weights import read_shard

SAMPLES, TOKENS = 2, 48  # the last tokens of each, where the targets are
# The largest difference in a token's logits, as a share of the largest logit.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}
HEADROOM = 1.2  # of the weights' size, for a forward
TEXTS = (
    "The tide turns twice a day, and the harbour is dry for 3 hours at low water.",
    "def mean(values):\n    return sum(values) / len(values)\n",
)
Placement = dict[str, Any] | None  # the options with which a model loads, if it fits


@dataclass(frozen=True)
class SampleLogits:
    """A model's logits for a few samples, and the coarsest dtype that went into them."""

    samples: list[list[int]]
    logits: Tensor
    dtype: torch.dtype


@torch.no_grad()
def predict(model: Any, samples: Iterable[list[int]], dtype: torch.dtype) -> SampleLogits:
    """With transformers' own attention, one sample at a time. A sharded model needs every rank."""
    samples = [ids[-TOKENS:] for ids in islice(samples, SAMPLES)]
    model.eval()
    inputs = (torch.tensor([ids], device=model.device) for ids in samples)
    logits = [model(input_ids=ids, use_cache=False).logits[0].float().cpu() for ids in inputs]
    return SampleLogits(samples, torch.cat(logits), dtype)


def wherever_it_fits(base: BaseModel, dtype: torch.dtype | str) -> Placement:
    """Over this machine's accelerators, or else on the host. None if neither has room now."""
    growth = dtype.itemsize / base.dtype.itemsize if isinstance(dtype, torch.dtype) else 1
    needed = HEADROOM * growth * sum(file.stat().st_size for file in base.weight_files)
    accelerators = get_max_memory()
    host = accelerators.pop("cpu", 0)
    if needed < sum(accelerators.values()):
        return {"dtype": dtype, "device_map": "auto", "max_memory": accelerators}
    return {"dtype": dtype} if needed < host else None


def verify(
    folder: Path, base: BaseModel, expected: SampleLogits | None, placement: Placement
) -> float | None:
    """How far the result in the folder is from `expected`. It raises if that is beyond rounding.

    A model that there is no room to run is only loaded without its values, which gives None.
    """
    try:
        config = RunConfig(model=str(folder), trust_remote_code=base.trust_remote_code)
        saved = BaseModel.open(config, may_be_adapter=True)
        _compare_tokenizers(saved, base)
        if expected is None or placement is None:
            if saved.adapter is None:
                saved.load(device_map="meta")
            return None
        found = predict(saved.load(**placement), expected.samples, expected.dtype).logits
    except InputError as error:
        raise ResultError(f"the saved result does not load: {error}") from error
    if found.shape != expected.logits.shape:
        raise ResultError("the saved model has another vocabulary than the trained one")
    shares = (found - expected.logits).abs().amax(1) / expected.logits.abs().amax(1)
    # Not the worst token's: rounding alone can send a token to another expert.
    difference = shares.nan_to_num(torch.inf).median().item()
    dtypes = {expected.dtype}
    if saved.adapter is None:
        dtypes |= {x.dtype for file in saved.weight_files for x in read_shard(file).values()}
    tolerance = max(TOLERANCES.get(dtype, 0) for dtype in (*dtypes, torch.float32))
    if not difference <= tolerance:
        raise ResultError(
            f"the saved result's logits differ from the trained model's by {difference:.1e}, and "
            f"rounding explains only {tolerance:.0e}"
        )
    return difference


def describe(differences: Mapping[str, float | None]) -> str:
    """The one line about the check, from how far each thing that was saved is off.

    >>> describe({"result": 0.012, "merged model": None})
    'loaded again: the result matches to 1e-02; the merged model is too large to run'
    """
    findings = (
        f"the {name} is too large to run" if x is None else f"the {name} matches to {x:.0e}"
        for name, x in differences.items()
    )
    return f"loaded again: {'; '.join(findings)}"


def _compare_tokenizers(saved: BaseModel, trained: BaseModel) -> None:
    new = trained.tokenizer.get_added_vocab().keys() - trained.stock_tokenizer.get_added_vocab()
    texts = [*TEXTS, *(f"a{token}b" for token in (*trained.stop_tokens, *new))]
    found, expected = (
        (x.tokenizer(texts, add_special_tokens=False).input_ids, x.tokenizer.chat_template)
        for x in (saved, trained)
    )
    if found != expected:
        raise ResultError("the saved tokenizer reads text otherwise than that of training")
