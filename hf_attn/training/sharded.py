"""Checkpoints that move between layouts: one process, DDP, FSDP2 and tensor parallelism.

Trainer cannot resume a model that transformers has sharded, nor one whose weights are renamed as
they are saved, such as a mixture of experts. Files hold whole tensors, as on one process.
"""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import PreTrainedModel

from hf_attn.errors import InputError
from hf_attn.training.checkpoints import OPTIMIZER, SCHEDULER, read_state


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(weight, DTensor) for weight in model.parameters())


@torch.no_grad()
def load_converted_weights(model: nn.Module, folder: Path) -> bool:
    """Load what Trainer's `load_state_dict` would fail on or pass over. False if it would not."""
    for module in model.modules():
        if isinstance(module, FSDPModule):  # An evaluation leaves some weights gathered.
            module.reshard()
    saved = {key for file in folder.glob("model*.safetensors") for key in _keys(file)}
    if not (saved and isinstance(model, PreTrainedModel)):
        return False
    if saved <= model.state_dict().keys() and not is_sharded(model):
        return False
    stock: type[PreTrainedModel] = next(
        cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP")
    )
    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)
    whole = stock.from_pretrained(folder, config=config, dtype=model.dtype).state_dict()
    for name, weight in model.state_dict().items():
        weight.copy_(_like(whole[name], weight))
    return True


def optimized_names(model: nn.Module, optimizer: Optimizer) -> list[str | None]:
    """Each weight's name, in the order in which the optimizer's state numbers them."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    return [names.get(id(weight)) for weight in _weights(optimizer)]


def save_optimizer_and_scheduler(
    optimizer: Optimizer, scheduler: LRScheduler, folder: Path | None
) -> None:
    """Every rank calls this, to gather the shards. Only those with a `folder` save them."""
    saved, state = optimizer.state_dict(), {}
    for number, values in sorted(saved["state"].items()):
        whole = {
            key: value.full_tensor().cpu() if isinstance(value, DTensor) else value
            for key, value in values.items()
        }
        if folder is not None:
            state[number] = whole
    if folder is not None:
        torch.save({**saved, "state": state}, folder / OPTIMIZER)
        torch.save(scheduler.state_dict(), folder / SCHEDULER)


def load_optimizer_and_scheduler(
    model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler, folder: Path
) -> None:
    if not (folder / SCHEDULER).exists():
        warnings.warn(
            f"hf_attn: {folder} was saved with save_only_model, so the optimizer and the schedule "
            "start anew, and the result differs from an unbroken run's.",
            stacklevel=1,
        )
        return
    if not (folder / OPTIMIZER).exists():
        raise InputError(
            f"cannot resume: {folder} was saved by accelerate's FSDP, whose optimizer's files we "
            "cannot read. Start a new run from its weights, or finish this one with the hf_attn "
            "that began it."
        )
    # A rank of a sharded model reads only its own part of the file.
    saved = torch.load(folder / OPTIMIZER, "cpu", weights_only=True, mmap=is_sharded(model))
    state = read_state(folder)
    if state is not None and (state["sharded"] or is_sharded(model)):
        saved = _in_own_layout(saved, state["optimized"], model, optimizer)
    optimizer.load_state_dict(saved)
    _load_scheduler(scheduler, optimizer, folder / SCHEDULER)


def _in_own_layout(
    saved: dict[str, Any], names: list[str], model: nn.Module, optimizer: Optimizer
) -> dict[str, Any]:
    """An optimizer's state, matched by name, since Trainer groups weights by their sharding."""
    number_of = {name: number for number, name in enumerate(names)}
    own = optimized_names(model, optimizer)
    if number_of.keys() != set(own):
        raise InputError("cannot resume: the checkpoint was saved while other weights were trained")
    numbers = [number_of[str(name)] for name in own]
    state = {
        new: {key: _like(value, weight) for key, value in saved["state"][old].items()}
        for new, (old, weight) in enumerate(zip(numbers, _weights(optimizer), strict=True))
        if old in saved["state"]
    }
    settings = {number: group for group in saved["param_groups"] for number in group["params"]}
    groups = [
        {**settings[numbers[group["params"][0]]], "params": group["params"]}
        if group["params"]
        else {**group, "lr": saved["param_groups"][0]["lr"]}
        for group in optimizer.state_dict()["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


def _load_scheduler(scheduler: LRScheduler, optimizer: Optimizer, file: Path) -> None:
    saved, groups = torch.load(file, weights_only=True), optimizer.param_groups
    if len(saved.get("base_lrs", groups)) != len(groups):  # These have an entry for each group.
        saved["base_lrs"] = [group["initial_lr"] for group in groups]
        saved["_last_lr"] = [group["lr"] for group in groups]
        if "lr_lambdas" in saved:
            saved["lr_lambdas"] = saved["lr_lambdas"][:1] * len(groups)
    scheduler.load_state_dict(saved)
    if isinstance(scheduler, LambdaLR):
        # A run may have been made longer. The saved rate is then the old schedule's end, or 0.
        for group, base, factor in zip(
            groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
        ):
            group["lr"] = base * factor(scheduler.last_epoch)
        scheduler.load_state_dict(saved | {"_last_lr": [group["lr"] for group in groups]})


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _keys(file: Path) -> list[str]:
    return list(safe_open(file, "pt").keys())


def _like(value: Any, weight: Tensor) -> Any:
    """This rank's shard of a tensor that is shaped like the weight."""
    if not isinstance(weight, DTensor) or getattr(value, "shape", None) != weight.shape:
        return value
    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
