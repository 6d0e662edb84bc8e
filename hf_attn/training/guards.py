"""What `PackedTrainer` refuses, since it would be ignored or go silently wrong."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.training_args import OptimizerNames, TrainingArguments

from hf_attn.errors import InputError
from hf_attn.integration.callers import model_calls
from hf_attn.packing.collator import ModelInputs, PackingCollator
from hf_attn.patches.apply import model_parts
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.options import is_checkpointed


def check_arguments(args: TrainingArguments, model: nn.Module | None, collator: object) -> None:
    if not isinstance(args, PackedTrainingArguments):
        raise InputError(f"PackedTrainer needs PackedTrainingArguments, got {type(args).__name__}")
    if collator is not None and collator != PackingCollator():
        raise InputError(
            "PackedTrainer packs the samples itself: leave out data_collator. Put labels in the "
            "data set, and share_prefixes in the arguments."
        )
    layout, optimizer = args.parallelism_config, OptimizerNames(args.optim).value
    refused = {
        "DeepSpeed: use FSDP": args.deepspeed_plugin is not None,
        "context or sequence parallelism": layout and (layout.cp_enabled or layout.sp_enabled),
        "auto_find_batch_size: lower max_tokens to save memory": args.auto_find_batch_size,
        "Adafactor on a sharded model": is_distributed(model) and optimizer == "adafactor",
        "dataloader_drop_last: every sample counts": args.dataloader_drop_last,
        f"optim={optimizer}, which updates weights in each backward": any(
            word in optimizer for word in ("lomo", "layerwise")
        ),
    }
    for what, asked in refused.items():
        if asked:
            raise InputError(f"PackedTrainer does not support {what}.")
    if args.n_gpu > 1:  # Trainer would use nn.DataParallel, which cannot split a pack.
        warnings.warn(
            f"hf_attn: using one GPU of {args.n_gpu}. Launch with torchrun to use them all.",
            stacklevel=3,
        )
        args._n_gpu = 1


def is_distributed(model: nn.Module | None) -> bool:
    if getattr(model, "_device_mesh", None) is None:
        return False
    if not hasattr(model, "is_distributed_loading_by_transformers"):
        raise InputError("this Trainer cannot train with a DistributedConfig: upgrade transformers")
    return True


def may_leave_weights_unused(model: nn.Module, args: TrainingArguments) -> bool:
    """Trainer's own guess takes any PEFT model for one, which breaks reentrant checkpointing."""
    root, decoder = model_parts(model)
    asked = vars(args).get("activation_checkpointing") or vars(args).get("gradient_checkpointing")
    return root.config is not decoder.config or not (asked or is_checkpointed(model))


@contextmanager
def boundaries_arrive(model: nn.Module, batch: ModelInputs) -> Iterator[None]:
    """Around a user's `compute_loss`, which may pass on only the inputs that it knows."""

    own = batch["position_ids"]

    def check(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        calls = [kwargs, *(call.arguments for call in model_calls())]
        if not any("seq_info" in call or call.get("position_ids") is own for call in calls):
            raise InputError(
                "compute_loss did not pass the pack's boundaries on, so its samples would see "
                "each other. Call model(**inputs)."
            )

    with model_parts(model)[1].register_forward_pre_hook(check, with_kwargs=True):
        yield
