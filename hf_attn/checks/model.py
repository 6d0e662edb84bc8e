"""Runs a model on batches of several kinds, and judges each against the samples run alone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from hf_attn.checks import oracle
from hf_attn.checks.oracle import Expected
from hf_attn.checks.reference import relative_error
from hf_attn.errors import UnsupportedError
from hf_attn.packing.collator import PackingCollator

TOLERANCE = 1e-3  # in fp32, rounding stays near 1e-5 and a leak between samples is 1e-2 or more
PACK = ("input_ids", "position_ids", "seq_info")


class RelativeErrors(NamedTuple):
    """How far a case is from the expected results. None stands for what it does not produce."""

    logits: float | None = None
    gradients: float | None = None


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    case: str
    verdict: Literal["exact", "refused", "skipped", "WRONG", "FAILED"]
    errors: RelativeErrors = field(default_factory=RelativeErrors)
    reason: str = ""

    @property
    def is_safe(self) -> bool:
        return self.verdict not in ("WRONG", "FAILED")


# A case returns None if there is nothing to compare it with.
ModelCase = Callable[[PreTrainedModel, Expected], RelativeErrors | None]


def compare(
    load: Callable[[], PreTrainedModel], cases: Mapping[str, ModelCase], expected: Expected
) -> Iterator[CaseResult]:
    """Loads the model once, and gives a result for each case, or one for a failure to load."""
    model = None
    for case, run in cases.items():
        try:
            model = load() if model is None else model
            errors = run(model.train(expected.training), expected)
        except Exception as error:  # Whatever a model raises is a finding, and is reported.
            yield _unfinished("loading" if model is None else case, error)
            if model is None:
                return
        else:
            yield _judged(case, errors)


def _unfinished(case: str, error: Exception) -> CaseResult:
    if isinstance(error, UnsupportedError):
        return CaseResult(case=case, verdict="refused", reason=str(error))
    if isinstance(error, KeyError) and error.args == ("hf_attn",):
        reason = "the model chooses from a fixed list of attention classes"
        return CaseResult(case=case, verdict="refused", reason=reason)
    return CaseResult(case=case, verdict="FAILED", reason=f"{type(error).__name__}: {error}")


def _judged(case: str, errors: RelativeErrors | None) -> CaseResult:
    if errors is None:
        return CaseResult(case=case, verdict="skipped", reason="nothing to compare it with")
    exact = all(error < TOLERANCE for error in errors if error is not None)
    return CaseResult(case=case, verdict="exact" if exact else "WRONG", errors=errors)


def logit_errors(model: PreTrainedModel, logits: Tensor, expected: Expected) -> RelativeErrors:
    """Judges `logits`, which are [all tokens, vocabulary], and the gradients that they lead to."""
    gradients = oracle.gradients(model, oracle.next_token_loss(logits, expected.samples))
    return RelativeErrors(
        relative_error(logits, expected.logits), relative_error(gradients, expected.gradients)
    )


def packed(
    model: PreTrainedModel,
    expected: Expected,
    *,
    keys: tuple[str, ...] = PACK,
    use_cache: bool = False,
) -> RelativeErrors | None:
    if use_cache and expected.generated is None:  # The model's cache does not work at all.
        return None
    batch = PackingCollator()(expected.samples)
    inputs = {key: batch[key].to(model.device) for key in keys}
    return logit_errors(model, model(**inputs, use_cache=use_cache).logits[0], expected)


def packed_in_eval_mode(model: PreTrainedModel, expected: Expected) -> RelativeErrors | None:
    return packed(model.eval(), expected)


def padded(model: PreTrainedModel, expected: Expected) -> RelativeErrors:
    batch = oracle.pad(expected.samples, "right")
    logits = model(**batch, use_cache=False).logits
    return logit_errors(model, logits[batch["attention_mask"].bool()], expected)


def generated(model: PreTrainedModel, expected: Expected) -> RelativeErrors | None:
    if expected.generated is None:
        return None
    logits = oracle.greedy_logits(model.eval(), expected.samples)
    return RelativeErrors(logits=relative_error(logits, expected.generated))


def own_loss(
    model: PreTrainedModel, expected: Expected, *, share_prefixes: bool = False
) -> RelativeErrors:
    """The model computes the loss from the collator's labels, which the patch does in chunks."""
    batch = PackingCollator(share_prefixes=share_prefixes)(expected.samples)
    loss = model(**{key: x.to(model.device) for key, x in batch.items()}, use_cache=False).loss
    return RelativeErrors(
        gradients=relative_error(oracle.gradients(model, loss), expected.gradients)
    )


# All run in training mode, unless their name says otherwise or they generate.
FLAG_CASES: dict[str, ModelCase] = {
    "packed": packed,
    "packed, in eval mode": packed_in_eval_mode,
    "packed, positions only, cache on": partial(
        packed, keys=("input_ids", "position_ids"), use_cache=True
    ),
    "padded": padded,
    "generated, left-padded": generated,
}
PATCH_CASES: dict[str, ModelCase] = {
    "packed": packed,
    "padded": padded,
    "packed, with its loss": own_loss,
}
SHARING_CASES: dict[str, ModelCase] = {
    "shared prefixes, with its loss": partial(own_loss, share_prefixes=True),
}
