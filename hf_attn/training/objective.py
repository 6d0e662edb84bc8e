"""`Objective`: which samples go together, their loss, and its metrics."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from transformers import Trainer

from hf_attn.packing.sample import Columns, Row, as_columns
from hf_attn.training.batches import MicroBatch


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
            return Loss(trainer.compute_loss(model, inputs, num_items_in_batch=count))
        mean, outputs = trainer.compute_loss(
            model, inputs, return_outputs=True, num_items_in_batch=count
        )
        return Loss(mean, logits=outputs["logits"] if batch.inputs["return_logits"] else None)

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the means of the metrics and, in evaluation, of the loss."""
        return means

    def prepare(self, trainer: Trainer) -> None:
        """Refuse settings that do not suit, and set the model up. It may be called again."""

    def before_first_update(self, model: nn.Module, batches: Iterable[MicroBatch]) -> None:
        """A chance to run the starting weights over this rank's share of a data set."""

    def save(self, folder: Path) -> None:
        """Add to a checkpoint what resuming needs."""

    def load(self, folder: Path) -> None:
        """Read back what `save` wrote."""
