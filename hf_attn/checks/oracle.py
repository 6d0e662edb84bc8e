"""Judging a model's results on batches against each sample run alone through eager attention."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hf_attn.checks.conformance import relative_error
from hf_attn.errors import UnsupportedError
from hf_attn.models.parts import auto_class
from hf_attn.packing.collator import PackingCollator

MOST_WITH_ALL_GRADIENTS = 50_000_000  # parameters
# Each sample's length, and how many of its first tokens it has in common with the others.
SAMPLES = ((13, 6), (2, 0), (19, 6), (7, 3))
NEW_TOKENS = 5
TOLERANCE = 1e-3  # in fp32, rounding stays near 1e-5 and a leak between samples is 1e-2 or more
PACK = ("input_ids", "position_ids", "seq_info")


def load_for_comparison(
    name: str,
    attention: str,
    *,
    device: str = "cpu",
    model_class: type[PreTrainedModel] | None = None,
) -> PreTrainedModel:
    """The model in fp32 and without dropout. A large one trains only its norms and biases."""
    config = AutoConfig.from_pretrained(name)
    _remove_noise(config)
    torch.manual_seed(0)  # for weights that the checkpoint lacks
    model: PreTrainedModel = (model_class or auto_class(config)).from_pretrained(
        name, config=config, attn_implementation=attention, dtype=torch.float32
    )
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if model.num_parameters() > MOST_WITH_ALL_GRADIENTS:
        # Norms and biases sit in every layer, and their gradients take no room.
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.ndim == 1)
    model.to(device)
    return model


def _remove_noise(config: PreTrainedConfig) -> None:
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _remove_noise(value)
        elif isinstance(value, float) and ("drop" in name or name == "router_jitter_noise"):
            setattr(config, name, 0.0)


@dataclass(frozen=True, kw_only=True)
class Expected:
    """The results that every way of batching `samples` must reproduce."""

    samples: list[Tensor]
    logits: Tensor  # [all tokens, vocabulary]
    gradients: Tensor  # of `next_token_loss`, for all trained weights end to end
    generated: Tensor | None  # [samples, NEW_TOKENS, vocabulary]; None if it is not compared
    training: bool  # False if the model is random in training mode, so that it cannot be compared


def run_alone(eager: PreTrainedModel, *, generate: bool = True) -> Expected:
    samples = _random_samples(eager)

    def logits_of(ids: Tensor) -> Tensor:
        logits: Tensor = eager(input_ids=ids[None], use_cache=False).logits[0]
        return logits

    with torch.no_grad():
        eager.eval()
        generated = torch.cat([greedy_logits(eager, [x]) for x in samples]) if generate else None
        eager.train()
        training = torch.equal(logits_of(samples[0]), logits_of(samples[0]))
    eager.train(training)
    logits = torch.cat([logits_of(ids) for ids in samples])
    return Expected(
        samples=samples,
        logits=logits.detach(),
        gradients=gradients(eager, next_token_loss(logits, samples)),
        generated=generated,
        training=training,
    )


def next_token_loss(logits: Tensor, samples: list[Tensor]) -> Tensor:
    """The mean cross-entropy of `logits`, which are [all tokens, vocabulary]."""
    by_sample = logits.float().split([len(ids) for ids in samples])
    targets = torch.cat([ids[1:] for ids in samples])
    return F.cross_entropy(torch.cat([rows[:-1] for rows in by_sample]), targets)


def gradients(model: PreTrainedModel, loss: Tensor) -> Tensor:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    grads = torch.autograd.grad(loss, trained, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def pad(samples: list[Tensor], side: str) -> dict[str, Tensor]:
    ids = pad_sequence(samples, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def greedy_logits(model: PreTrainedModel, prompts: list[Tensor]) -> Tensor:
    """The logits of each step of greedy generation from left-padded prompts."""
    generate = cast(Callable[..., GenerateDecoderOnlyOutput], model.generate)
    output = generate(
        **pad(prompts, "left"),
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits or (), dim=1)


def _random_samples(model: PreTrainedModel) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    highest = min(model.config.get_text_config().vocab_size, 1000)
    samples = [torch.randint(3, highest, (length,), generator=generator) for length, _ in SAMPLES]
    for ids, (_, common) in zip(samples, SAMPLES, strict=True):
        ids[:common] = samples[0][:common]
    return [ids.to(model.device) for ids in samples]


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
    found = gradients(model, next_token_loss(logits, expected.samples))
    return RelativeErrors(
        relative_error(logits, expected.logits), relative_error(found, expected.gradients)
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


def padded(model: PreTrainedModel, expected: Expected) -> RelativeErrors:
    batch = pad(expected.samples, "right")
    logits = model(**batch, use_cache=False).logits
    return logit_errors(model, logits[batch["attention_mask"].bool()], expected)


def generated(model: PreTrainedModel, expected: Expected) -> RelativeErrors | None:
    if expected.generated is None:
        return None
    logits = greedy_logits(model.eval(), expected.samples)
    return RelativeErrors(logits=relative_error(logits, expected.generated))


def own_loss(
    model: PreTrainedModel, expected: Expected, *, share_prefixes: bool = False
) -> RelativeErrors:
    """The model computes the loss from the collator's labels, which the patch does in chunks."""
    batch = PackingCollator(share_prefixes=share_prefixes)(expected.samples)
    loss = model(**{key: x.to(model.device) for key, x in batch.items()}, use_cache=False).loss
    return RelativeErrors(gradients=relative_error(gradients(model, loss), expected.gradients))


# All run in training mode, unless their name says otherwise or they generate.
FLAG_CASES: dict[str, ModelCase] = {
    "packed": packed,
    "packed, in eval mode": lambda model, expected: packed(model.eval(), expected),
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
