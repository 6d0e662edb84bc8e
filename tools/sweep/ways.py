"""The ways into hf_attn, and the cases that the sweep tries beyond those of `hf-attn check`."""

from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import PreTrainedModel, PrinterCallback

from hf_attn import PackedTrainer, PackedTrainingArguments, PackingCollator, patch
from hf_attn.checks.model import (
    FLAG_CASES,
    PACK,
    PATCH_CASES,
    SHARING_CASES,
    CaseResult,
    RelativeErrors,
    compare,
    logit_errors,
    own_loss,
)
from hf_attn.checks.oracle import Expected
from hf_attn.checks.reference import relative_error

Load = Callable[[str], PreTrainedModel]  # from the name of an attention implementation


def numbered_mask(model: PreTrainedModel, expected: Expected) -> RelativeErrors:
    batch = PackingCollator()(expected.samples)
    numbers = (batch["position_ids"] == 0).cumsum(1)
    inputs = {key: batch[key] for key in ("input_ids", "position_ids")}
    logits = model(**inputs, attention_mask=numbers, use_cache=False).logits
    return logit_errors(model, logits[0], expected)


def compiled(model: PreTrainedModel, expected: Expected) -> RelativeErrors:
    """Tracing is what takes another route through hf_attn, so no code needs to be generated."""
    torch.compiler.reset()
    batch = PackingCollator()(expected.samples)
    forward = torch.compile(model, backend="eager")
    logits = forward(**{key: batch[key] for key in PACK}, use_cache=False).logits
    return logit_errors(model, logits[0], expected)


def trained_for_a_step(
    model: PreTrainedModel, expected: Expected, *, share_prefixes: bool
) -> RelativeErrors | None:
    """With plain SGD and a learning rate of 1, the weights move by their gradient."""
    if not expected.training:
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
            share_prefixes=share_prefixes,
        )
        rows = [{"input_ids": ids.tolist()} for ids in expected.samples]
        trainer = PackedTrainer(model, args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    moved = before - _trained_weights(model)
    return RelativeErrors(gradients=relative_error(moved, expected.gradients))


def _trained_weights(model: PreTrainedModel) -> Tensor:
    return torch.cat([x.detach().flatten() for x in model.parameters() if x.requires_grad])


def _flag(load: Load, expected: Expected) -> Iterator[CaseResult]:
    more = {"packed, numbered mask": numbered_mask, "packed, with its loss": own_loss}
    return compare(lambda: load("hf_attn"), {**FLAG_CASES, **more}, expected)


def _patch(load: Load, expected: Expected) -> Iterator[CaseResult]:
    return compare(lambda: patch(load("eager")), PATCH_CASES, expected)


def _sharing(load: Load, expected: Expected) -> Iterator[CaseResult]:
    return compare(lambda: patch(load("eager")), SHARING_CASES, expected)


def _trainer(load: Load, expected: Expected) -> Iterator[CaseResult]:
    for case, shared in (("a step", False), ("a step with shared prefixes", True)):
        cases = {case: partial(trained_for_a_step, share_prefixes=shared)}
        yield from compare(lambda: load("eager"), cases, expected)


def _compile(load: Load, expected: Expected) -> Iterator[CaseResult]:
    return compare(lambda: patch(load("eager")), {"packed": compiled}, expected)


WAYS = {
    "flag": _flag,
    "patch": _patch,
    "sharing": _sharing,
    "trainer": _trainer,
    "compile": _compile,
}
