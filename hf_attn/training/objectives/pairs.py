"""`PairObjective`: a loss over preference pairs, wherever their tokens are computed.

The loss is a function of each sample's summed log-probability. A pass may hold only some of a
sample's tokens, but by the time that it has gradients, previews have added up the rest. The loss of
the whole sum, differentiated through this pass's part alone, is then this pass's exact gradient.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, TrainingArguments

from hf_attn.attention.boundaries import upload
from hf_attn.errors import InputError
from hf_attn.parallel.carry import Carry
from hf_attn.patches.logprobs import sequence_logprobs, token_logprobs
from hf_attn.planning.passes import EarlierPasses, GlobalBatch, Purpose
from hf_attn.training.micro_batch import MicroBatch
from hf_attn.training.objectives.base import Loss, Objective

NOISE_SETTINGS = re.compile("drop|jitter")


class Pairs(NamedTuple):
    """Some pairs, as tensors of [pairs, 2]: the chosen answer, and then the rejected one."""

    logprobs: Tensor  # each answer's sum over its targets
    targets: Tensor  # how many those are
    reference: Tensor  # the same sums under the reference; 0 for an objective without one


class StepSums:
    """The summed log-probabilities of one step's pairs, as far as this rank has computed them."""

    def __init__(self, batch: GlobalBatch) -> None:
        self.batch = batch
        self._sums: dict[bool, Tensor] = {}  # by whether they are the reference's

    def add(self, part: Tensor, *, of_reference: bool) -> None:
        self._sums[of_reference] = part.detach() + self._sums.get(of_reference, 0)

    def total(self, *, of_reference: bool) -> Tensor:
        """[examples, 2]."""
        return self._sums[of_reference]

    @cached_property
    def mean_chosen_targets(self) -> float:
        count = len(self.batch.lengths)
        return sum(self.batch.fetch(index)[0].targets for index in range(count)) / count


class PairObjective(Objective, ABC):
    """The base of the preference objectives. A subclass gives `pair_losses`.

    Dropout and router jitter are off in its steps, or the two answers would differ by chance.

    Attributes:
        sft_weight: The weight of an added loss: the mean over the step's chosen targets.
    """

    sides = ("chosen", "rejected")
    uses_model_loss = False
    sft_weight = 0.0

    @abstractmethod
    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and its margin: the chosen answer's reward less the rejected one's."""

    def loss_count(self, examples: int, targets: int) -> int:
        return examples

    def takes_pieces(self, model: nn.Module) -> bool:
        return True

    def prepare(self, model: nn.Module, args: TrainingArguments) -> None:
        if args.neftune_noise_alpha:
            raise InputError(f"{type(self).__name__} takes no neftune_noise_alpha")
        self._unwrapped: Any = model
        if self.reference is not None and not hasattr(model, "disable_adapter"):
            self.reference.is_precomputed = True

    @contextmanager
    def in_step(self, model: nn.Module, batch: GlobalBatch) -> Iterator[None]:
        self.sums = StepSums(batch)
        with _without_noise(model):
            yield

    def preview(self, model: nn.Module, batch: MicroBatch) -> None:
        if batch.plan.purpose is Purpose.REFERENCE:
            with self._unwrapped.disable_adapter():
                self.sums.add(self._logprobs(self._unwrapped, batch), of_reference=True)
        else:
            self.sums.add(self._logprobs(model, batch), of_reference=False)

    def loss(self, model: nn.Module, batch: MicroBatch) -> Loss:
        own, counted = self._logprobs(model, batch), batch.plan.examples
        if not (isinstance(batch.remote, Carry) and batch.remote.is_replay):
            self.sums.add(own, of_reference=False)
        # Pairs that count in another pass need their gradient here, but not their value.
        others = set()
        if isinstance(batch.plan.past, EarlierPasses) and torch.is_grad_enabled():
            others = {piece.example for piece in batch.plan.pieces} - set(counted)
        pairs = self._pairs([*counted, *sorted(others)], own)
        losses, margins = self.pair_losses(pairs)
        chosen_losses, here = -pairs.logprobs[:, 0], slice(len(counted))
        sums = {"reward_accuracy": (margins[here] > 0).sum(), "reward_margin": margins[here].sum()}
        if self.sft_weight:
            sums["chosen_loss"] = chosen_losses[here].sum()
            sums["chosen_targets"] = pairs.targets[here, 0].sum()
        if self.sft_weight and model.training:
            losses = losses + self.sft_weight * chosen_losses / self.sums.mean_chosen_targets
        elsewhere = losses[len(counted) :].sum()
        return Loss(losses[here].sum() + (elsewhere - elsewhere.detach()), sums)

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """In evaluation, the SFT term is a mean over all chosen targets, and not step by step."""
        if self.sft_weight:
            means["sft_loss"] = means.pop("chosen_loss") / means.pop("chosen_targets")
            if "loss" in means:
                means["loss"] += self.sft_weight * means["sft_loss"]
        return means

    def record_reference(self, examples: Sequence[int]) -> None:
        """After previews of a whole step, keep these pairs' sums. Every rank calls this."""
        assert self.reference is not None
        samples = [sample for index in examples for sample in self.sums.batch.fetch(index)]
        logprobs = self.sums.total(of_reference=False)[list(examples)]
        self.reference.add(samples, logprobs.flatten().tolist())

    def _logprobs(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        """[the step's examples, 2]: what this pass adds to each sample's sum."""
        if isinstance(batch.plan.past, EarlierPasses):
            by_token = token_logprobs(model, batch.inputs)[0, 1:]
            places = [2 * piece.example + piece.side for piece in batch.plan.pieces]
            values, samples = by_token, np.repeat(places, list(map(len, batch.samples)))
        else:  # Of a sample that is cut over the ranks, this gives one rank the whole sum.
            values = sequence_logprobs(model, batch.inputs)
            samples = (2 * np.array(batch.plan.examples, np.int64)[:, None] + (0, 1)).ravel()
        sums = values.new_zeros(2 * len(self.sums.batch.lengths))
        return sums.index_add(0, upload(samples, values.device), values).view(-1, 2)

    def _pairs(self, examples: list[int], own: Tensor) -> Pairs:
        def uploaded(values: list[float]) -> Tensor:
            return upload(np.array(values, np.float32).reshape(-1, 2), own.device)

        rows = upload(np.array(examples, np.int64), own.device)
        samples = [sample for index in examples for sample in self.sums.batch.fetch(index)]
        logprobs = (self.sums.total(of_reference=False) + (own - own.detach()))[rows]
        if self.reference is None:
            reference = torch.zeros_like(logprobs)
        elif self.reference.is_precomputed:
            reference = uploaded([self.reference.logprob(sample) for sample in samples])
        else:
            reference = self.sums.total(of_reference=True)[rows]
        return Pairs(logprobs, uploaded([sample.targets for sample in samples]), reference)


@contextmanager
def _without_noise(model: nn.Module) -> Iterator[None]:
    """Set every rate of dropout and jitter to 0, for a while.

    Models keep them in dropout modules, as plain attributes and in their configurations. Eval mode
    would switch them off too, but gradient checkpointing with them.
    """
    holders: dict[int, object] = {id(module): module for module in model.modules()}
    configs = (vars(module).get("config") for module in model.modules())
    holders |= {id(x): x for x in configs if isinstance(x, PreTrainedConfig)}
    rates = [
        (vars(holder), name, value)
        for holder in holders.values()
        for name, value in vars(holder).items()
        if isinstance(value, float)
        and NOISE_SETTINGS.search(type(holder).__name__.lower() if name == "p" else name)
    ]
    try:
        for settings, name, _ in rates:
            settings[name] = 0.0
        yield
    finally:
        for settings, name, value in rates:
            settings[name] = value
