"""`Objective`: what the step and the trainer need to know about a loss."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from torch import Tensor, nn
from transformers import TrainingArguments

from hf_attn.integration.layout import CONTEXT, request_in
from hf_attn.packing.pixels import TOKEN_TYPES
from hf_attn.packing.sample import MEDIA
from hf_attn.planning.passes import GlobalBatch
from hf_attn.training.micro_batch import MicroBatch
from hf_attn.training.objectives.reference import Reference
from hf_attn.training.rows import ONE_SAMPLE


class Loss(NamedTuple):
    """What one forward gives. The loss and the metrics are sums over its targets, or its pairs."""

    total: Tensor
    metric_sums: Mapping[str, Tensor] = {}
    logits: Tensor | None = None


def targets_or_one(batch: MicroBatch) -> int:
    """The weight of a pass's mean loss. Tokens without a target may still have a router loss."""
    return max(batch.targets, 1) if batch.samples else 0


class Objective:
    """A mean over the targets of a step, which the caller computes, as in a loop of one's own.

    A subclass computes it, and may change what it is a mean over.

    Attributes:
        sides: The names of a row's samples.
        reference: The model that its loss compares with, if there is one.
        uses_model_loss: Its loss is the one that the model returns, with any router loss in it.
    """

    sides: tuple[str, ...] = ONE_SAMPLE
    reference: Reference | None = None
    uses_model_loss = True

    def loss(self, model: nn.Module, batch: MicroBatch) -> Loss:
        """Run one forward of `model`, which may be wrapped. An idle pass's sums must be finite."""
        raise NotImplementedError

    def loss_count(self, examples: int, targets: int) -> int:
        """How many things the loss of so many examples and targets is a mean over."""
        return targets

    def takes_pieces(self, model: nn.Module) -> bool:
        """Whether a sample's tokens may lie in several passes of a rank.

        Not in a caller's loop, which may run a batch through a second model or without gradients.
        """
        return False

    def preview(self, model: nn.Module, batch: MicroBatch) -> None:
        """Run a pass that has no loss. It only leaves what its layers computed."""
        names = ("input_ids", "position_ids", "seq_info", "use_cache", *MEDIA, *TOKEN_TYPES)
        inputs = {name: batch.inputs[name] for name in names if name in batch.inputs}
        # Unless something takes the hidden states, they are copied for each sample that has them.
        inputs[CONTEXT] = request_in(batch.inputs).replace(score=lambda *_: None)
        model(**inputs, logits_to_keep=1)

    def in_step(self, model: nn.Module, batch: GlobalBatch) -> AbstractContextManager[None]:
        """Around all the passes of one step."""
        return nullcontext()

    def prepare(self, model: nn.Module, args: TrainingArguments) -> None:
        """Refuse settings that do not suit. It is called again for each new model."""

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the means of the metrics and, in evaluation, of the loss."""
        return means
