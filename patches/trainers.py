"""`patch_trainer`: the patch for a whole trainer of TRL or transformers."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from hf_attn.errors import InputError
from hf_attn.integration.forward_context import CONTEXT, Arguments
from hf_attn.models.parts import is_stock, model_parts
from hf_attn.patches import grpo
from hf_attn.patches.apply import patch

if TYPE_CHECKING:  # Importing it takes seconds.
    from transformers import Trainer

AnyTrainer = TypeVar("AnyTrainer", bound="Trainer")
SAVINGS = "_hf_attn_savings"


def patch_trainer(trainer: AnyTrainer) -> AnyTrainer:
    """Make a trainer skip padding and repeated prompts, in place. Returns the trainer.

    It suits `Trainer`, and TRL's `SFTTrainer`, `DPOTrainer` and `GRPOTrainer`. The model and any
    reference model are patched with `share_prefixes=True`. The logs gain `tokens_saved`: the
    tokens, padding included, that were not computed since the last entry. For GRPO, the rows of
    each optimizer step are regrouped so that a prompt's completions share a micro-batch.

    >>> import tempfile
    >>> from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    >>> args = TrainingArguments(tempfile.mkdtemp())
    >>> trainer = patch_trainer(Trainer(LlamaForCausalLM(config), args))
    """
    if not isinstance(getattr(trainer, "model", None), nn.Module) or not hasattr(trainer, "log"):
        raise InputError(
            f"patch_trainer needs a trainer, got {type(trainer).__name__}. For a model, use patch."
        )
    if getattr(trainer, "model_init", None) is not None:
        raise InputError("this trainer builds its model anew in train(): patch it in model_init")
    models = [x for x in (trainer.model, getattr(trainer, "ref_model", None)) if x is not None]
    reads_logits = not is_stock(type(trainer).compute_loss)  # or may
    for model in models:
        patch(model, share_prefixes=True, fused_loss=not reads_logits)
    if SAVINGS in vars(trainer):
        return trainer
    savings = vars(trainer)[SAVINGS] = Savings()
    for model in models:
        model_parts(model)[1].register_forward_pre_hook(savings.count, with_kwargs=True)
    vars(trainer)["log"] = partial(_log, trainer, trainer.log, savings)
    if any(cls.__name__ == "GRPOTrainer" for cls in type(trainer).__mro__):
        grpo.regroup_rows(trainer)
    return trainer


class Savings:
    """Counts the tokens that the entry took out of the batches."""

    def __init__(self) -> None:
        self.tokens = 0

    def count(self, backbone: nn.Module, args: object, kwargs: Arguments) -> None:
        if CONTEXT not in kwargs or torch.compiler.is_compiling():
            return
        if (repacking := kwargs[CONTEXT]._repacking) is not None and repacking.shape:
            rows, width = repacking.shape
            self.tokens += rows * width - repacking.source.numel()


def _log(
    trainer: "Trainer",
    log: Callable[..., None],
    savings: Savings,
    logs: dict[str, float],
    *args: object,
    **kwargs: object,
) -> None:
    if "loss" in logs:  # Every rank logs these, so they can add their counts up.
        own, savings.tokens = torch.tensor(savings.tokens, device=trainer.args.device), 0
        logs["tokens_saved"] = trainer.accelerator.reduce(own).item()
    log(logs, *args, **kwargs)
