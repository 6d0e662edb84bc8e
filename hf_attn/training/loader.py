"""`PackedLoader`: the trainer's steps, for a training loop of one's own."""

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from torch import nn

from hf_attn.attention.selection import agree_on_kernels
from hf_attn.errors import InputError
from hf_attn.training.arguments import PackingOptions
from hf_attn.training.checkpoints import SavedState
from hf_attn.training.dataset import Rows
from hf_attn.training.objectives.base import Objective
from hf_attn.training.step import Step
from hf_attn.training.step_source import StepSource


class PackedLoader:
    """Yields a `Step` for each optimizer step. Each `for` loop over it runs to an epoch's end.

    >>> import hf_attn
    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=9)
    >>> accelerator = Accelerator()
    >>> model = accelerator.prepare(hf_attn.patch(LlamaForCausalLM(config)))
    >>> for step in PackedLoader([[5, 6, 7], [8, 5]], model, accelerator, tokens_per_step=8):
    ...     for batch, weight in step.accumulate(model):
    ...         accelerator.backward(model(**batch).loss * weight)
    ...     print(step.metadata.targets)  # An optimizer would step here.
    (3,)

    Every rank passes the whole data set, and a patched model. The keywords are those that
    `PackedTrainingArguments` adds, `seed`, and `samples_per_step` as the other way to size a step.
    """

    def __init__(
        self, dataset: Rows, model: nn.Module, accelerator: Accelerator, **packing: Any
    ) -> None:
        options = PackingOptions(**packing)
        if accelerator.gradient_accumulation_steps != 1:
            raise InputError(
                "a step accumulates its own forwards: leave the Accelerator's "
                "gradient_accumulation_steps at 1, and raise tokens_per_step."
            )
        self._source = StepSource(dataset, model, accelerator, options, Objective())
        agree_on_kernels(accelerator.device)

    def __len__(self) -> int:
        """The steps in an epoch."""
        return len(self._source)

    def __iter__(self) -> Iterator[Step]:
        return iter(self._source)

    def state_dict(self) -> SavedState:
        """Where the loader stands. `accelerator.register_for_checkpointing(loader)` saves it."""
        return self._source.state_dict()

    def load_state_dict(self, state: SavedState) -> None:
        """Continue with the next samples, on any number of ranks and with any `max_tokens`."""
        self._source.load_state_dict(state)
