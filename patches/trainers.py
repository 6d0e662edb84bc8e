"""`patch_trainer`: the patch for a whole trainer of TRL or transformers."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_attn.errors import InputError, UnsupportedError
from hf_attn.integration.layout import Arguments, layout_in
from hf_attn.models.parts import is_stock, model_parts
from hf_attn.patches.apply import patch

if TYPE_CHECKING:  # Importing it takes seconds.
    from transformers import Trainer
    from trl import GRPOTrainer

AnyTrainer = TypeVar("AnyTrainer", bound="Trainer")
SAVINGS = "_hf_attn_savings"
Batch = dict[str, Any]  # a micro-batch as TRL makes it: tensors and lists, with an entry a row
# These weigh a row the same in whichever micro-batch it is.
ROW_WISE_LOSSES = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


def patch_trainer(trainer: AnyTrainer) -> AnyTrainer:
    """Make a trainer skip padding and repeated prompts, in place. Returns the trainer.

    It suits `Trainer`, and TRL's trainers for SFT, DPO, KTO, ORPO, CPO, GRPO, RLOO, GKD,
    distillation and reward models. The model, and any reference model or teacher, is patched with
    `share_prefixes=True`. The logs gain `tokens_saved`: the tokens, padding included, that were not
    computed since the last entry. For GRPO, the rows of each optimizer step are regrouped so that a
    prompt's completions share a micro-batch.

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
    assert trainer.model is not None
    reads_logits = not is_stock(type(trainer).compute_loss)  # or may
    models = [patch(trainer.model, share_prefixes=True, fused_loss=not reads_logits)]
    for name, model in _frozen_models(trainer, trainer.model).items():
        try:
            models.append(patch(model, share_prefixes=True, fused_loss=not reads_logits))
        except UnsupportedError as error:
            warnings.warn(f"hf_attn.patch_trainer leaves {name} as it is: {error}", stacklevel=2)
        else:  # Unasked, it would fill a cache, for which left-padded rows cannot share a prompt.
            model_parts(model)[1].config.use_cache = False
    if SAVINGS in vars(trainer):
        return trainer
    savings = vars(trainer)[SAVINGS] = Savings()
    for decoder in {model_parts(model)[1] for model in models}:
        decoder.register_forward_pre_hook(savings.count, with_kwargs=True)
    vars(trainer)["log"] = partial(_log, trainer, trainer.log, savings)
    if any(cls.__name__ == "GRPOTrainer" for cls in type(trainer).__mro__):
        _regroup_rows(trainer)
    return trainer


def _frozen_models(trainer: "Trainer", trained: nn.Module) -> dict[str, nn.Module]:
    """The reference model and the teachers, by the names that TRL's trainers keep them under."""
    found = {name: getattr(trainer, name, None) for name in ("ref_model", "teacher_model")}
    for key, teacher in getattr(trainer, "teacher_models", {}).items():
        found[f"teacher_models[{key!r}]"] = teacher
    own = set(trained.modules())  # A model may be its own teacher.
    return {name: x for name, x in found.items() if isinstance(x, nn.Module) and x not in own}


class Savings:
    """A count of the tokens that the entry took out of the batches."""

    def __init__(self) -> None:
        self.tokens = 0

    def count(self, backbone: nn.Module, args: object, kwargs: Arguments) -> None:
        if (layout := layout_in(kwargs)) is None or torch.compiler.is_compiling():
            return
        repacking = layout.repacking
        if repacking is not None and repacking.shape and repacking.source is not None:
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


def _regroup_rows(trainer: Any) -> None:
    """Put a prompt's completions into one micro-batch of `GRPOTrainer`, where they can share it.

    TRL shuffles the completions before it cuts them into micro-batches. Here rows move between the
    micro-batches of one optimizer step alone, and only if that leaves the update the same.
    """
    if trainer.args.gradient_accumulation_steps == 1:
        return
    if reason := _why_order_matters(trainer):
        _warn_of_order(reason)
    else:
        trainer._prepare_inputs = Regrouping(trainer)


class Regrouping:
    """A wrapper of `_prepare_inputs`, which generates and hands out the micro-batches."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.prepare = trainer, trainer._prepare_inputs
        self.step, self.place = -1, 0  # the optimizer step, and the micro-batch within it

    def __call__(self, generation_batch: object) -> Batch:
        trainer, before = self.trainer, self.trainer._buffered_inputs
        inputs: Batch = self.prepare(generation_batch)
        if not trainer.model.training:
            return inputs
        step = trainer.state.global_step
        self.step, self.place = step, self.place + 1 if step == self.step else 0
        batches = trainer._buffered_inputs
        if batches is before:
            return inputs
        if any("pixel" in name for name in inputs):
            _warn_of_order("token ids do not tell images apart")
            return inputs
        current = next(number for number, batch in enumerate(batches) if batch is inputs)
        for numbers in self._in_the_same_steps(len(batches), current):
            for number, batch in zip(
                numbers, _by_prompt([batches[n] for n in numbers]), strict=True
            ):
                batches[number] = batch
        regrouped: Batch = batches[current]
        return regrouped

    def _in_the_same_steps(self, count: int, current: int) -> list[list[int]]:
        """Micro-batches that share an optimizer step in every pass over this generation."""
        accumulation, together = self.trainer.args.gradient_accumulation_steps, defaultdict(list)
        for number in range(count):
            first = self.place + number - current
            places = (first + n * count for n in range(self.trainer.num_iterations))
            together[tuple(place // accumulation for place in places)].append(number)
        return list(together.values())


def _by_prompt(batches: list[Batch]) -> list[Batch]:
    """The same rows in as many micro-batches, with equal prompts side by side."""
    prompts = torch.cat([batch["prompt_ids"] for batch in batches]).tolist()
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    size, regrouped = len(order) // len(batches), [dict(batch) for batch in batches]
    for name, value in batches[0].items():
        if value is None or (isinstance(value, Tensor) and value.ndim == 0):
            continue
        parts = [batch[name] for batch in batches]
        if isinstance(value, Tensor):
            rows: Any = _joined(parts, fill=-1 if name == "sampling_mask" else 0)[order]
        else:
            flat = [row for part in parts for row in part]
            rows = [flat[index] for index in order]
        for number, batch in enumerate(regrouped):
            batch[name] = rows[number * size : (number + 1) * size]
    return regrouped


def _joined(parts: list[Tensor], fill: int) -> Tensor:
    """TRL has cut each micro-batch to its longest completion, so they are padded to one length."""
    if parts[0].ndim == 1:
        return torch.cat(parts)
    width, inner = max(part.shape[1] for part in parts), (0, 0) * (parts[0].ndim - 2)
    return torch.cat([F.pad(x, (*inner, 0, width - x.shape[1]), value=fill) for x in parts])


def _why_order_matters(trainer: "GRPOTrainer") -> str | None:
    if trainer.loss_type not in ROW_WISE_LOSSES:
        return f'loss_type="{trainer.loss_type}" takes its mean within each micro-batch'
    within_a_batch = {
        "top_entropy_quantile": trainer.top_entropy_quantile < 1,
        "the entropy bonus": getattr(trainer, "_entropy_bonus_enabled", False),
        "the router loss": getattr(trainer, "aux_loss_enabled", False),
    }
    causes = (name for name, holds in within_a_batch.items() if holds)
    return next((f"{name} is computed within each micro-batch" for name in causes), None)


def _warn_of_order(reason: str) -> None:
    warnings.warn(
        f"hf_attn.patch_trainer keeps GRPO's order of rows, as {reason}. Prompts are shared only "
        "where their completions happen to meet in a micro-batch.",
        stacklevel=1,
    )
