"""Comparing a model on packed, padded and generated batches with each sample run alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_attn.checks.reference import relative_error
from hf_attn.packing.collator import PackingCollator

LENGTHS = (13, 2, 19, 7)
NEW_TOKENS = 5
TOLERANCE = 1e-3  # in fp32, rounding stays near 1e-5 and a leak between samples is 1e-2 or more
GUARDS = str(Path(__file__).parents[1] / "integration")


@dataclass(frozen=True, kw_only=True)
class Result:
    case: str
    verdict: Literal["exact", "refused", "WRONG", "FAILED"]
    logits: float | None = None  # relative errors
    gradients: float | None = None
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What eager attention gives for each sample alone."""

    samples: list[Tensor]
    logits: Tensor  # [all tokens, vocabulary]
    gradients: Tensor
    generated: Tensor | None  # [samples, NEW_TOKENS, vocabulary]


def run_alone(eager: Any, *, generate: bool = True) -> Expected:
    generator = torch.Generator().manual_seed(0)
    highest = min(eager.config.get_text_config().vocab_size, 1000)
    samples = [
        torch.randint(3, highest, (n,), generator=generator).to(eager.device) for n in LENGTHS
    ]
    logits = torch.cat([eager(input_ids=ids[None], use_cache=False).logits[0] for ids in samples])
    gradients = _gradients(eager, logits, samples)
    generated = torch.cat([_generate(eager, [ids]) for ids in samples]) if generate else None
    return Expected(
        samples=samples, logits=logits.detach(), gradients=gradients, generated=generated
    )


def compare(model: Any, expected: Expected) -> Iterator[Result]:
    for case, forward in FORWARDS.items():
        yield _judged(case, partial(_forward_errors, model, forward, expected))
    if (wanted := expected.generated) is not None:
        yield _judged(
            "generated, left-padded",
            lambda: (relative_error(_generate(model, expected.samples), wanted), None),
        )


def is_refusal(error: Exception) -> bool:
    """Whether hf_attn declined the model or the batch, as opposed to something breaking."""
    raised_in = extract_tb(error.__traceback__)[-1].filename
    return isinstance(error, ValueError) and raised_in.startswith(GUARDS)


def _judged(case: str, errors: Callable[[], tuple[float, float | None]]) -> Result:
    try:
        logits, gradients = errors()
    except Exception as error:  # Any failure of the model is a finding, and is reported.
        if is_refusal(error):
            return Result(case=case, verdict="refused", reason=str(error))
        return Result(case=case, verdict="FAILED", reason=f"{type(error).__name__}: {error}")
    exact = max(logits, gradients or 0.0) < TOLERANCE
    return Result(
        case=case, verdict="exact" if exact else "WRONG", logits=logits, gradients=gradients
    )


def _forward_errors(
    model: Any, forward: Callable[[Any, list[Tensor]], Tensor], expected: Expected
) -> tuple[float, float]:
    logits = forward(model, expected.samples)
    gradients = _gradients(model, logits, expected.samples)
    return relative_error(logits, expected.logits), relative_error(gradients, expected.gradients)


def _gradients(model: Any, logits: Tensor, samples: list[Tensor]) -> Tensor:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = F.cross_entropy(logits.float(), torch.cat(samples).roll(-1))
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def _packed(model: Any, samples: list[Tensor], *, keys: tuple[str, ...], **more: Any) -> Tensor:
    batch = PackingCollator()(samples)
    logits: Tensor = model(**{key: batch[key].to(model.device) for key in keys}, **more).logits
    return logits[0]


def _padded(model: Any, samples: list[Tensor]) -> Tensor:
    logits: Tensor = model(**(batch := _pad(samples, "right")), use_cache=False).logits
    return logits[batch["attention_mask"].bool()]


def _pad(samples: list[Tensor], side: str) -> dict[str, Tensor]:
    ids = pad_sequence(samples, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def _generate(model: Any, prompts: list[Tensor]) -> Tensor:
    """The logits of each greedy step."""
    output = model.generate(
        **_pad(prompts, "left"),
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits, dim=1)


FORWARDS: dict[str, Callable[[Any, list[Tensor]], Tensor]] = {
    "packed": partial(_packed, keys=("input_ids", "position_ids", "seq_info"), use_cache=False),
    "packed, positions only, cache on": partial(
        _packed, keys=("input_ids", "position_ids"), use_cache=True
    ),
    "padded": _padded,
}
