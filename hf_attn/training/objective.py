"""`Objective`: which samples go together, their loss, and its metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import Trainer

from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX, Head, Logits, chunk_rows, summed_loss
from hf_attn.models.capabilities import why_row_wise
from hf_attn.models.parts import model_parts
from hf_attn.packing.sample import Columns, Row, as_columns
from hf_attn.patches.logprobs import token_logprobs
from hf_attn.patches.loss import TargetScorer, can_fuse, shifted_labels
from hf_attn.training.batches import MicroBatch

TokenLossFunction = Callable[[Tensor, dict[str, Tensor]], Tensor]


class Loss(NamedTuple):
    """What one forward gives. Both the loss and the metrics are means over the same things."""

    mean: Tensor
    metric_sums: Mapping[str, Tensor] = {}
    logits: Tensor | None = None


class Objective:
    """Next-token prediction, and the base class of other kinds of training."""

    samples_per_row = 1

    def split_row(self, row: Row, where: str) -> list[Columns]:
        """The samples that a row holds. They always share a forward."""
        return [as_columns(row)]

    def loss_count(self, samples: int, targets: int) -> int:
        """How many things the loss of that many samples and targets is a mean over."""
        return targets

    def loss(self, trainer: Trainer, model: nn.Module, batch: MicroBatch) -> Loss:
        """Run one forward of `model`, which may be wrapped. An idle rank's loss must be finite."""
        inputs, count = dict(batch.inputs), batch.loss_count or 1
        if "return_logits" not in inputs:
            return Loss(cast(Tensor, trainer.compute_loss(model, inputs, num_items_in_batch=count)))
        mean, outputs = trainer.compute_loss(
            model, inputs, return_outputs=True, num_items_in_batch=count
        )
        return Loss(mean, logits=outputs["logits"] if batch.inputs["return_logits"] else None)

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the means of the metrics and, in evaluation, of the loss."""
        return means

    def prepare(self, trainer: Trainer) -> None:
        """Refuse settings that do not suit, and set the model up. It may be called again."""

    @property
    def reads_beforehand(self) -> bool:
        """Whether `before_first_update` must see all the data."""
        return False

    def before_first_update(self, model: nn.Module, batches: Iterable[MicroBatch]) -> None:
        """Run the starting weights over this rank's share of one step of a data set."""

    def save(self, folder: Path) -> None:
        """Add to a checkpoint what resuming needs."""

    def load(self, folder: Path) -> None:
        """Read back what `save` wrote."""


class TokenLoss(Objective):
    """The mean over the targets of a user's function of each token's log-probability."""

    def __init__(self, function: TokenLossFunction, keep_columns: Sequence[str]) -> None:
        if not callable(function):
            raise InputError(f"token_loss must be a function of logprobs and columns: {function!r}")
        self.function, self.keep_columns = function, keep_columns

    def loss(self, trainer: Trainer, model: nn.Module, batch: MicroBatch) -> Loss:
        inputs = dict(batch.inputs)
        columns = {name: inputs.pop(name) for name in self.keep_columns}
        logprobs = token_logprobs(model, inputs)
        if not batch.loss_count:  # The filler's columns are 0, which the function may divide by.
            return Loss(logprobs.sum())
        losses = self.function(logprobs, send_to_device(columns, logprobs.device))
        if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise InputError(
                f"token_loss must return a loss for each token, shaped {tuple(logprobs.shape)} "
                f"like logprobs, but returned {found}. The trainer takes the mean."
            )
        is_target = inputs["labels"].to(losses.device) != IGNORE_INDEX
        return Loss(losses.where(is_target, 0).sum() / batch.loss_count)


class TokenAccuracy(Objective):
    """For evaluation: the usual loss, and the share of targets that are the model's first guess."""

    def loss(self, trainer: Trainer, model: nn.Module, batch: MicroBatch) -> Loss:
        root, inputs = model_parts(model)[0], dict(batch.inputs)
        if can_fuse(root) and not any(map(why_row_wise, model.modules())):
            scorer = TargetScorer(root, inputs, _loss_and_hits)
            with scorer.scoring(inputs) as without_labels:
                model(**without_labels)
            total, hits = scorer.take_result()
        else:  # Only the model knows its logits, so one forward's are held at once.
            targets = shifted_labels(inputs)[0]
            logits = model(**{name: x for name, x in inputs.items() if "labels" not in name}).logits
            logits = logits[0, -len(targets) :]  # without a prompt's virtual tokens
            unchanged = Logits(vocabulary=logits.shape[1])
            total, hits = _loss_and_hits(
                nn.Identity(), logits, targets.to(logits.device), unchanged
            )
        return Loss(total / max(batch.loss_count, 1), {"token_accuracy": hits})


def _loss_and_hits(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """Two sums over the targets. Scaling and capping logits does not change their order."""
    chunks = hidden.split(chunk_rows(logits.vocabulary, hidden.device))
    guesses = torch.cat([head(chunk).argmax(dim=-1).to(targets.device) for chunk in chunks])
    total = summed_loss(head, hidden, targets, logits)
    return torch.stack([total, (guesses == targets).sum().to(total)])
