"""What a model must compute: the results of each sample run alone through eager attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.generation.utils import GenerateDecoderOnlyOutput

# Each sample's length, and how many of its first tokens it has in common with the others.
SAMPLES = ((13, 6), (2, 0), (19, 6), (7, 3))
NEW_TOKENS = 5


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
