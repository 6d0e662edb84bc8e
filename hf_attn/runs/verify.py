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


def wherever_it_fits(dtype: torch.dtype | str) -> dict[str, object]:
    """The options that spread a model over all accelerators, and leave the rest on the host."""
    if not torch.accelerator.is_available():
        return {"dtype": dtype}
    # With no limit for the host, nothing is written to the disk: the weights are mapped from it.
    return {"dtype": dtype, "device_map": "auto", "max_memory": get_max_memory() | {"cpu": 2**60}}


def verify(folder: Path, base: BaseModel, expected: SampleLogits, **options: object) -> float:
    """How far the result in the folder is from `expected`. It raises if that is beyond rounding."""
    try:
        config = RunConfig(model=str(folder), trust_remote_code=base.trust_remote_code)
        saved = BaseModel.open(config, may_be_adapter=True)
        found = predict(saved.load(**options), expected.samples, expected.dtype).logits
    except InputError as error:
        raise ResultError(f"the saved result does not load: {error}") from error
    texts = [base.tokenizer.decode(ids) for ids in expected.samples]
    texts += [f"a{token}b" for token in (*base.stop_tokens, *_new_tokens(base))]
    theirs, ours = (x.tokenizer(texts, add_special_tokens=False).input_ids for x in (saved, base))
    if theirs != ours or saved.tokenizer.chat_template != base.tokenizer.chat_template:
        raise ResultError("the saved tokenizer reads text otherwise than that of training")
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


def describe(differences: Mapping[str, float]) -> str:
    """The one line about the check, from how far each thing that was saved is off.

    >>> describe({"result": 0.0, "merged model": 0.012})
    'loaded again: the result and the merged model match, with logits off by 0.0e+00 and 1.2e-02'
    """
    names = " and ".join(f"the {name}" for name in differences)
    verb = "matches" if len(differences) == 1 else "match"
    shares = " and ".join(f"{share:.1e}" for share in differences.values())
    return f"loaded again: {names} {verb}, with logits off by {shares}"


def _new_tokens(base: BaseModel) -> set[str]:
    return set(base.tokenizer.get_added_vocab()) - set(base.stock_tokenizer.get_added_vocab())
