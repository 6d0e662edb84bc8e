"""What `PackedTrainer` refuses, since it would be ignored or go silently wrong."""

import os
import warnings
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import Trainer
from transformers.training_args import OptimizerNames, TrainingArguments

from hf_attn.errors import InputError, UnsupportedError
from hf_attn.integration.layout import Arguments, layout_in, request_in
from hf_attn.models.parts import model_parts
from hf_attn.packing.collator import ModelInputs, PackingCollator
from hf_attn.parallel.ranks import is_sharded
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.objectives.base import Objective
from hf_attn.training.objectives.tokens import NextToken

OWN_METHOD = "a compute_loss method"


def check_arguments(args: TrainingArguments, model: nn.Module | None, collator: object) -> None:
    if not isinstance(args, PackedTrainingArguments):
        raise InputError(f"PackedTrainer needs PackedTrainingArguments, got {type(args).__name__}")
    if collator is not None and collator != PackingCollator():
        raise InputError(
            "PackedTrainer packs the samples itself: leave out data_collator. Put labels in the "
            "data set, and share_prefixes in the arguments."
        )
    has_layout = getattr(model, "_device_mesh", None) is not None
    if has_layout and not hasattr(model, "is_distributed_loading_by_transformers"):
        raise InputError("this Trainer cannot train with a DistributedConfig: upgrade transformers")
    has_shards = args.expert_parallel > 1 or (model is not None and is_sharded(model))
    layout, optimizer = args.parallelism_config, OptimizerNames(args.optim).value
    shard = "load the model with distributed_config=DistributedConfig(fsdp_size=N), or use --shard"
    refused = {
        f"DeepSpeed: {shard}": args.deepspeed_plugin is not None,
        f"accelerate's FSDP: {shard}": args.fsdp
        or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true",
        "context or sequence parallelism in parallelism_config: use context_parallel": layout
        and (layout.cp_enabled or layout.sp_enabled),
        "auto_find_batch_size: lower max_tokens to save memory": args.auto_find_batch_size,
        "Adafactor on a sharded model": has_shards and optimizer == "adafactor",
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


def shardable(model: nn.Module | None, named: dict[str, Any]) -> nn.Module:
    """The model, if its weights may be replaced by shards. `named` holds Trainer's keywords."""
    has_optimizer = any(named.get("optimizers", ()))
    if model is None or named.get("model_init") or (has_optimizer and not is_sharded(model)):
        raise InputError(
            "expert_parallel shards the model that it is given, so it takes neither model_init nor "
            "an optimizer that is already made. Leave them out, or use optimizer_cls_and_kwargs."
        )
    return model


def losses_on_logits(trainer: Trainer) -> list[str]:
    """Those of Trainer's ways to change the loss that are in use. They read whole samples."""
    ways = {
        OWN_METHOD: type(trainer).compute_loss is not Trainer.compute_loss,
        "compute_loss_func": trainer.compute_loss_func is not None,
        "label_smoothing_factor": bool(trainer.args.label_smoothing_factor),
    }
    return [way for way, is_used in ways.items() if is_used]


def check_one_loss(args: PackedTrainingArguments, used: list[str], objective: Objective) -> None:
    """`used` comes from `losses_on_logits`. An objective with its own loss would ignore them."""
    if used and not isinstance(objective, NextToken):
        raise InputError(f"{type(objective).__name__} has its own loss, so leave out {used[0]}")
    if used and args.context_parallel and args.world_size > 1:
        raise UnsupportedError(
            f"{used[0]} needs each sample's logits in one piece, and context_parallel cuts samples "
            "over the ranks. Switch that off, or give PackedTrainer a token_loss instead."
        )
    if args.keep_columns and isinstance(objective, NextToken) and OWN_METHOD not in used:
        raise InputError(
            "no loss reads keep_columns. Pass token_loss to PackedTrainer, or leave them out."
        )


def requiring_boundaries(model: nn.Module, batch: ModelInputs) -> RemovableHandle:
    """Use it around a user's `compute_loss` or `forward`, which may pass on only some inputs."""
    several = len(batch["seq_info"].lengths) > 1
    remote = request_in(batch).remote

    def check(_: nn.Module, args: object, kwargs: Arguments) -> None:
        layout = layout_in(kwargs)
        if layout is None or (several and layout.slices is None) or layout.request.remote != remote:
            raise InputError(
                "compute_loss or the model's own forward did not pass the pack's boundaries on, so "
                "its samples would see each other. Call model(**inputs), and hand **kwargs on to "
                "the backbone."
            )

    return model_parts(model)[1].register_forward_pre_hook(check, with_kwargs=True)
