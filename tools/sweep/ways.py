"""The ways into hf_attn, and the cases that the sweep tries beyond those of `hf-attn check`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel, PrinterCallback

from hf_attn import PackedTrainer, PackedTrainingArguments, PackingCollator, UnsupportedError, patch
from hf_attn.checks import oracle
from hf_attn.checks.conformance import relative_error
from hf_attn.checks.oracle import (
    FLAG_CASES,
    PACK,
    PATCH_CASES,
    SHARING_CASES,
    CaseResult,
    Expected,
    ModelCase,
    RelativeErrors,
    compare,
    logit_errors,
    own_loss,
    packed,
    padded,
)
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.models.capabilities import capabilities
from hf_attn.models.families import family_of
from tools.sweep.job import check_job
from tools.sweep.model_types import VARIED, model_type

Load = Callable[[str], PreTrainedModel]  # from the name of an attention implementation


def numbered_mask(model: PreTrainedModel, expected: Expected) -> RelativeErrors:
    batch = PackingCollator()(expected.samples)
    numbers = (batch["position_ids"] == 0).cumsum(1)
    inputs = {key: batch[key] for key in ("input_ids", "position_ids")}
    logits = model(**inputs, attention_mask=numbers, use_cache=False).logits
    return logit_errors(model, logits[0], expected)


def without_positions(model: PreTrainedModel, expected: Expected) -> RelativeErrors | None:
    """Only a keyword has the boundaries. Models that need positions must refuse it."""
    try:
        return packed(model, expected, keys=("input_ids", "seq_info"))
    except UnsupportedError:
        return None


def padded_on_the_left(
    model: PreTrainedModel, expected: Expected, *, stock: PreTrainedModel
) -> RelativeErrors:
    """Without position_ids. Learned positions then go by the column, as they do in stock."""
    batch = oracle.pad(expected.samples, "left")
    real = batch["attention_mask"].bool()
    with torch.no_grad():
        logits = model(**batch, use_cache=False).logits[real]
        error = relative_error(logits, expected.logits)
        if capabilities(model).rope is None:
            error = min(error, relative_error(logits, stock(**batch, use_cache=False).logits[real]))
    return RelativeErrors(logits=error)


def stock_loss(
    model: PreTrainedModel, expected: Expected, *, stock: PreTrainedModel
) -> RelativeErrors | None:
    """The loss is the model's own, with its router loss and whatever else it adds."""
    batch = oracle.pad(expected.samples, "right")
    inputs = {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, IGNORE_INDEX)}
    routed = hasattr(model.config.get_text_config(), "output_router_logits")
    options = {"use_cache": False, **({"output_router_logits": True} if routed else {})}
    try:
        theirs = oracle.gradients(stock, stock(**batch, **inputs, **options).loss)
    except ValueError:  # GIT's loss needs an image.
        return None
    ours = oracle.gradients(model, model(**batch, **inputs, **options).loss)
    return RelativeErrors(gradients=relative_error(ours, theirs))


def hidden_states(
    model: PreTrainedModel, expected: Expected, *, stock: PreTrainedModel
) -> RelativeErrors | None:
    batch = oracle.pad(expected.samples, "right")
    with torch.no_grad():
        ours, theirs = (
            x(**batch, use_cache=False, output_hidden_states=True).hidden_states
            for x in (model, stock)
        )
    if not theirs:
        return None

    def real(states: Tensor) -> Tensor:  # Some models have several streams, in another dimension.
        mask = batch["attention_mask"].bool()
        return states[mask] if states.shape[:2] == mask.shape else states[:, mask]

    pairs = zip(ours, theirs, strict=True)
    return RelativeErrors(max(relative_error(real(a), real(b)) for a, b in pairs if b is not None))


def continued(
    model: PreTrainedModel, expected: Expected, *, stock: PreTrainedModel
) -> RelativeErrors | None:
    """A padded batch fills a cache that the model makes, and each row then gets its last token."""
    if expected.generated is None:
        return None

    @torch.no_grad()
    def last_logits(each: PreTrainedModel, samples: list[Tensor]) -> Tensor:
        batch = oracle.pad(samples, "left")
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        first = each.eval()(**{name: x[:, :-1] for name, x in batch.items()}, use_cache=True)
        cache = {name: x for name, x in first.items() if isinstance(x, Cache)}
        step = {name: batch[name][:, -1:] for name in ("input_ids", "position_ids")}
        logits: Tensor = each(**step, attention_mask=batch["attention_mask"], **cache).logits
        return logits

    # The stock model gets each alone, since padding moves Llama 4's scale on the queries.
    samples = [sample for sample in expected.samples if len(sample) > 1]
    alone = torch.cat([last_logits(stock, [sample]) for sample in samples])
    return RelativeErrors(logits=relative_error(last_logits(model, samples), alone))


def compiled(model: PreTrainedModel, expected: Expected) -> RelativeErrors:
    """Tracing is what takes another route through hf_attn, so no code needs to be generated."""
    torch.compiler.reset()
    batch = PackingCollator()(expected.samples)
    forward = torch.compile(model, backend="eager")
    logits = forward(**{key: batch[key] for key in PACK}, use_cache=False).logits
    return logit_errors(model, logits[0], expected)


def trained_for_a_step(
    model: PreTrainedModel, expected: Expected, **options: Any
) -> RelativeErrors | None:
    """With plain SGD and a learning rate of 1, the weights move by their gradient."""
    z_loss: float = getattr(model.config, "z_loss_coefficient", 0.0)  # which the oracle lacks
    if z_loss or not expected.training:
        return None
    before = _trained_weights(model)
    with TemporaryDirectory() as folder:
        args = PackedTrainingArguments(
            folder,
            use_cpu=True,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0.0,
            max_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        rows = [{"input_ids": ids.tolist()} for ids in expected.samples]
        trainer = PackedTrainer(model, args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    moved = before - _trained_weights(model)
    return RelativeErrors(gradients=relative_error(moved, expected.gradients))


def _trained_weights(model: PreTrainedModel) -> Tensor:
    return torch.cat([x.detach().flatten() for x in model.parameters() if x.requires_grad])


def _flag(name: str, load: Load, expected: Expected) -> Iterator[CaseResult]:
    more: dict[str, ModelCase] = {
        "packed, numbered mask": numbered_mask,
        "packed, with its loss": own_loss,
        "packed, seq_info alone": without_positions,
    }
    return compare(lambda: load("hf_attn"), {**FLAG_CASES, **more}, expected)


def _patch(name: str, load: Load, expected: Expected) -> Iterator[CaseResult]:
    stock = load("eager").train(expected.training)
    cases: dict[str, ModelCase] = {
        **PATCH_CASES,
        "padded on the left": partial(padded_on_the_left, stock=stock),
        "padded, with the stock loss": partial(stock_loss, stock=stock),
        "padded, with hidden states": partial(hidden_states, stock=stock),
    }
    if family_of(stock.config.get_text_config().model_type).attention_only is None:
        cases["padded, and its cache continued"] = partial(continued, stock=stock)
    return compare(lambda: patch(load("eager")), cases, expected)


def _sharing(name: str, load: Load, expected: Expected) -> Iterator[CaseResult]:
    cases = {**SHARING_CASES, "shared prefixes, padded": padded}
    return compare(lambda: patch(load("eager"), share_prefixes=True), cases, expected)


def _trainer(name: str, load: Load, expected: Expected) -> Iterator[CaseResult]:
    steps: dict[str, dict[str, Any]] = {
        "a step": {},
        "a step with shared prefixes": {"share_prefixes": True},
        "a step cut over passes": {"share_prefixes": True, "max_tokens": 8},
    }
    with suppress(UnsupportedError):
        if capabilities(load("eager")).why_not_chunk:
            del steps["a step cut over passes"]
    for case, options in steps.items():
        cases = {case: partial(trained_for_a_step, **options)}
        yield from compare(lambda: load("eager"), cases, expected)


def _compile(name: str, load: Load, expected: Expected) -> Iterator[CaseResult]:
    return compare(lambda: patch(load("eager")), {"packed": compiled}, expected)


def _job(name: str, load: Load, expected: Expected) -> Iterator[CaseResult]:
    """For each type that the patch repacks. What is saved does not depend on varied settings."""
    if VARIED not in name and family_of(model_type(name)).attention_only is None:
        problem = check_job(name)
        verdict: Literal["FAILED", "exact"] = "FAILED" if problem else "exact"
        yield CaseResult(case="train, resume and merge", verdict=verdict, reason=problem or "")


WAYS = {
    "flag": _flag,
    "patch": _patch,
    "sharing": _sharing,
    "trainer": _trainer,
    "compile": _compile,
    "job": _job,
}
