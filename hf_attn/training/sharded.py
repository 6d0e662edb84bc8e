"""Checkpoints that move between layouts: one process, DDP, FSDP2 and tensor parallelism.

Trainer cannot resume a model that transformers has sharded, nor one whose weights are renamed as
they are saved, such as a mixture of experts. Files hold whole tensors, as on one process.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from hf_attn.errors import InputError


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(weight, DTensor) for weight in model.parameters())


def needs_conversion(model: nn.Module, folder: Path) -> bool:
    """Whether `load_state_dict`, as Trainer uses it, would fail or pass over weights."""
    if not isinstance(model, PreTrainedModel):
        return False
    saved = {key for file in folder.glob("model*.safetensors") for key in _keys(file)}
    return bool(saved) and (is_sharded(model) or not saved <= model.state_dict().keys())


@torch.no_grad()
def load_weights(model: PreTrainedModel, folder: Path) -> None:
    stock: type[PreTrainedModel] = next(
        cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP")
    )
    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)
    whole = stock.from_pretrained(folder, config=config, dtype=model.dtype).state_dict()
    for name, weight in model.state_dict().items():
        weight.copy_(_like(whole[name], weight))


def optimized_names(model: nn.Module, optimizer: Any) -> list[str | None]:
    """Each weight's name, in the order in which the optimizer's state numbers them."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    return [names.get(id(weight)) for weight in _weights(optimizer)]


def whole_optimizer_state(optimizer: Any, *, keep: bool) -> dict[str, object]:
    """Every rank calls this. Only those that `keep` the result get the tensors."""
    saved = optimizer.state_dict()
    state: dict[int, dict[str, object]] = {}
    for number, values in sorted(saved["state"].items()):
        whole = {
            key: value.full_tensor().cpu() if isinstance(value, DTensor) else value
            for key, value in values.items()
        }
        state[number] = whole if keep else {}
    return {**saved, "state": state}


def load_optimizer_state(model: nn.Module, optimizer: Any, file: Path, names: list[str]) -> None:
    """By name, since Trainer groups the weights by how they are sharded."""
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    number_of = {name: number for number, name in enumerate(names)}
    own = optimized_names(model, optimizer)
    if number_of.keys() != set(own):
        raise InputError(f"cannot resume: {file} was saved while other weights were being trained")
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
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def load_scheduler_state(scheduler: Any, optimizer: Any, file: Path) -> None:
    saved = torch.load(file, weights_only=True)
    groups = optimizer.param_groups
    if len(saved.get("base_lrs", groups)) != len(groups):  # These have an entry for each group.
        saved["base_lrs"] = [group["initial_lr"] for group in groups]
        saved["_last_lr"] = [group["lr"] for group in groups]
        if "lr_lambdas" in saved:
            saved["lr_lambdas"] = saved["lr_lambdas"][:1] * len(groups)
    scheduler.load_state_dict(saved)


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _keys(file: Path) -> list[str]:
    return list(safe_open(file, "pt").keys())


def _like(value: Any, weight: Tensor) -> Any:
    """This rank's shard of a tensor that is shaped like the weight."""
    if not isinstance(weight, DTensor) or getattr(value, "shape", None) != weight.shape:
        return value
    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
