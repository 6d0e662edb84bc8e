"""`PackedTrainingArguments`."""

from dataclasses import dataclass, field, fields
from typing import Any

import torch
from transformers import TrainingArguments

from hf_attn.training.options import OVERLONG, PackingOptions


def flag(default: object, text: str, **more: Any) -> Any:
    """A setting, with what `--help` says of it."""
    return field(default=default, metadata={"help": text, **more})


@dataclass
class PackedTrainingArguments(TrainingArguments):
    """`TrainingArguments`, and how samples form optimizer steps and forward passes.

    >>> PackedTrainingArguments("out", tokens_per_step=65536, share_prefixes=True).overlong
    'error'
    """

    tokens_per_step: int | None = flag(
        None,
        "About this many tokens form an optimizer step, over all ranks. Unset, a step holds "
        "per_device_train_batch_size x gradient_accumulation_steps x ranks samples.",
    )
    max_tokens: int | None = flag(
        None,
        "The most tokens in one forward pass on one device. It sets the memory use, and never the "
        "result. Unset, it suits the device and the model.",
    )
    max_length: int | None = flag(None, "The longest sample. Unset, it is the model's context.")
    overlong: str = flag(
        "error", "What to do with a longer sample. split is for plain text.", choices=OVERLONG
    )
    share_prefixes: bool = flag(False, "Compute a prefix that several samples have only once.")
    context_parallel: bool = flag(
        False,
        "Cut a sample over several ranks if it exceeds max_tokens or keeps the others waiting.",
    )
    group_column: str | None = flag(None, "Rows with the same value in this column share a step.")
    keep_columns: list[str] | None = flag(
        None, "Columns of numbers that reach a loss of your own, shaped like the labels."
    )

    def __post_init__(self) -> None:
        self._packing()
        if not torch.accelerator.is_available():
            self.dataloader_pin_memory = False
        super().__post_init__()

    def _packing(self) -> dict[str, Any]:
        """The keywords of `PackedLoader`, checked."""
        names = {setting.name for setting in fields(PackingOptions)} & vars(self).keys()
        given = {name: getattr(self, name) for name in names}
        if self.data_seed is not None:
            given["seed"] = self.data_seed
        if self.train_sampling_strategy == "sequential":
            given["seed"] = None
        PackingOptions(**given)
        return given
