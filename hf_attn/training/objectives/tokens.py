"""Objectives that are sums over tokens, so that it does not matter which pass computes which."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX, Head, Logits, chunk_rows, summed_loss
from hf_attn.models.capabilities import has_stock_loss, why_row_wise
from hf_attn.models.parts import model_parts
from hf_attn.patches.fused_loss import TargetScorer, can_fuse, has_known_forward, shifted_labels
from hf_attn.patches.logprobs import token_logprobs
from hf_attn.training.micro_batch import MicroBatch
from hf_attn.training.objectives.base import Loss, Objective, targets_or_one

TokenLossFunction = Callable[[Tensor, dict[str, Tensor]], Tensor]


class NextToken(Objective):
    """The model's own loss, by way of Trainer's `compute_loss`, which users may override."""

    compute_loss: Callable[..., Any]  # The trainer sets it.

    def takes_pieces(self, model: nn.Module) -> bool:
        """A forward or a loss that someone gave the model may shift the labels by itself."""
        root = model_parts(model)[0]
        return has_known_forward(root) and has_stock_loss(root)

    def loss(self, model: nn.Module, batch: MicroBatch) -> Loss:
        inputs, count = dict(batch.inputs), targets_or_one(batch)
        if "return_logits" not in inputs:
            return Loss(self.compute_loss(model, inputs, num_items_in_batch=count or 1) * count)
        mean, outputs = self.compute_loss(  # as Trainer calls it in evaluation
            model, inputs, return_outputs=True, num_items_in_batch=count or 1
        )
        logits = outputs["logits"] if batch.inputs["return_logits"] else None
        return Loss(mean * count, logits=logits)


class TokenLoss(Objective):
    """A user's function of each token's log-probability."""

    uses_model_loss = False

    def __init__(self, function: TokenLossFunction, keep_columns: Sequence[str]) -> None:
        if not callable(function):
            raise InputError(f"token_loss must be a function of logprobs and columns: {function!r}")
        self.function, self.keep_columns = function, keep_columns

    def takes_pieces(self, model: nn.Module) -> bool:
        return True

    def loss(self, model: nn.Module, batch: MicroBatch) -> Loss:
        inputs = dict(batch.inputs)
        columns = {name: inputs.pop(name) for name in self.keep_columns}
        logprobs = token_logprobs(model, inputs)
        if not batch.targets:  # The filler's columns are 0, which the function may divide by.
            return Loss(0 * logprobs.sum())
        losses = self.function(logprobs, send_to_device(columns, logprobs.device))
        if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise InputError(
                f"token_loss must return a loss for each token, shaped {tuple(logprobs.shape)} "
                f"like logprobs, but returned {found}. The trainer takes the mean."
            )
        is_target = inputs["labels"].to(losses.device) != IGNORE_INDEX
        return Loss(losses.where(is_target, 0).sum())


class TokenAccuracy(Objective):
    """For evaluation: the usual loss, and the share of targets that are the model's first guess."""

    def takes_pieces(self, model: nn.Module) -> bool:
        return True

    def loss(self, model: nn.Module, batch: MicroBatch) -> Loss:
        root, inputs = model_parts(model)[0], dict(batch.inputs)
        if can_fuse(root) and not any(map(why_row_wise, model.modules())):
            scorer = TargetScorer(root, inputs, _loss_and_hits)
            with scorer.scoring(inputs) as without_labels:
                model(**without_labels)
            sums = scorer.take_result()
        else:  # Only the model knows its logits, so one forward's are held at once.
            targets = shifted_labels(inputs)[0]
            logits = model(**{name: x for name, x in inputs.items() if "labels" not in name}).logits
            logits = logits[0, -len(targets) :]  # without a prompt's virtual tokens
            unchanged = Logits(vocabulary=logits.shape[1])
            sums = _loss_and_hits(nn.Identity(), logits, targets.to(logits.device), unchanged)
        total, hits = sums
        return Loss(total, {"token_accuracy": hits})


def _loss_and_hits(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """Two sums over the targets. Scaling and capping logits does not change their order."""
    chunks = hidden.split(chunk_rows(logits.vocabulary, hidden.device))
    guesses = torch.cat([head(chunk).argmax(dim=-1).to(targets.device) for chunk in chunks])
    total = summed_loss(head, hidden, targets, logits)
    return torch.stack([total, (guesses == targets).sum().to(total)])
