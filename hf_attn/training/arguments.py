"""What a user chooses about packing: `PackedTrainingArguments`, and `PackedLoader`'s keywords."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from transformers import TrainingArguments

from hf_attn.errors import InputError
from hf_attn.packing.sample import checked_keep_columns
from hf_attn.planning.epoch import StepSize

OVERLONG = ("error", "truncate", "drop", "split")


def flag(default: object, text: str, **more: Any) -> Any:
    """A setting, with what `--help` says of it."""
    return field(default=default, metadata={"help": text, **more})


@dataclass(frozen=True, kw_only=True)
class PackingOptions:
    """See `PackedTrainingArguments`. Without a seed, the samples keep their order."""

    tokens_per_step: int | None = None
    samples_per_step: int | None = None
    max_tokens: int | None = None
    max_length: int | None = None
    overlong: str = "error"
    share_prefixes: bool = False
    context_parallel: bool = False
    group_column: str | None = None
    keep_columns: Sequence[str] | None = None
    seed: int | None = 42

    def __post_init__(self) -> None:
        checked_keep_columns(self.keep_columns)
        least = {"tokens_per_step": 1, "samples_per_step": 1, "max_tokens": 1, "max_length": 2}
        for name, lowest in least.items():
            if getattr(self, name) is not None:
                _check_integer(name, getattr(self, name), lowest)
        if self.overlong not in OVERLONG:
            raise InputError(
                f"overlong must be one of {', '.join(OVERLONG)}, got {self.overlong!r}"
            )
        if self.tokens_per_step is None and self.samples_per_step is None:
            raise InputError("give tokens_per_step or samples_per_step")

    @property
    def step_size(self) -> StepSize:
        return StepSize(tokens=self.tokens_per_step, samples=self.samples_per_step or 0)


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
    expert_parallel: int = flag(
        1, "Spread a mixture's experts over this many ranks, and shard its other weights over all."
    )
    group_column: str | None = flag(None, "Rows with the same value in this column share a step.")
    keep_columns: list[str] | None = flag(
        None, "Columns of numbers that reach a loss of your own, shaped like the labels."
    )

    def __post_init__(self) -> None:
        self.packing_options()
        _check_integer("expert_parallel", self.expert_parallel, 1)
        if not torch.accelerator.is_available():
            self.dataloader_pin_memory = False
        if self.tf32 is None and (self.torch_compile or self.torch_compile_backend):
            self.tf32 = False  # Compiling would otherwise round all fp32 products of the process.
        super().__post_init__()

    def __getstate__(self) -> dict[str, object]:
        """Trainer pickles its arguments into every checkpoint, which must hold no secret."""
        return vars(self) | {"hub_token": None}

    @property
    def samples_per_rank(self) -> int:
        """In a step that is not sized by `tokens_per_step`."""
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    def packing_options(self, ranks: int = 1) -> PackingOptions:
        """These settings as `PackedLoader` takes them, for so many data-parallel ranks."""
        seed = self.seed if self.data_seed is None else self.data_seed
        return PackingOptions(
            tokens_per_step=self.tokens_per_step,
            samples_per_step=self.samples_per_rank * ranks,
            max_tokens=self.max_tokens,
            max_length=self.max_length,
            overlong=self.overlong,
            share_prefixes=self.share_prefixes,
            context_parallel=self.context_parallel,
            group_column=self.group_column,
            keep_columns=self.keep_columns,
            seed=None if self.train_sampling_strategy == "sequential" else seed,
        )

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """A warm-up starts at a learning rate of 0, so a run of one step has none."""
        return 0 if num_training_steps == 1 else super().get_warmup_steps(num_training_steps)


def _check_integer(name: str, value: Any, lowest: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < lowest:
        raise InputError(f"{name} must be an integer, {lowest} or more, got {value!r}")
