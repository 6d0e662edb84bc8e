"""Checkpoints: what they hold beyond Trainer's files, whether they are whole, and loading them.

Their files hold whole tensors, so they move between one process, DDP, FSDP2 and tensor parallelism.
Trainer itself cannot resume a model that transformers has sharded, nor one whose weights are
renamed as they are saved, such as a mixture of experts.
"""

import copy
import json
import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import PreTrainedModel

from hf_attn.errors import InputError
from hf_attn.parallel.ranks import fsdp_units, is_sharded

SavedState = dict[str, Any]  # the place in the data, and what else to expect, as JSON holds it
FORMAT = 1  # of that state
STATE = "hf_attn_state.json"  # written first
OPTIMIZER, SCHEDULER = "optimizer.pt", "scheduler.pt"
TRAINER_STATE = "trainer_state.json"  # which Trainer writes last
LAST = ("last", "true")  # what the command line takes for the last checkpoint of its own folder
# Left beside a new model, any of these could be loaded in its place.
WEIGHTS = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
)
RENAMES_KEYS = "laguna"  # the model type whose adapters are saved under other keys
SENT_AT_ONCE = 2**26  # bytes of a file, from one node to the others


def begin(folder: Path, state: SavedState, *, only_model: bool) -> None:
    """Start a checkpoint, with a list of the files that will make it whole."""
    folder.mkdir(parents=True, exist_ok=True)
    # An earlier attempt may have left these. peft would read its model card, even if cut short.
    for pattern in (TRAINER_STATE, OPTIMIZER, SCHEDULER, "README.md", *WEIGHTS):
        for file in folder.glob(pattern):
            file.unlink(missing_ok=True)
    files = ["*model*.safetensors", *([] if only_model else [OPTIMIZER, SCHEDULER])]
    (folder / STATE).write_text(json.dumps(state | {"files": files}, indent=2))


def copy_model_to_each_node(folder: Path, *, saves: bool) -> None:
    """transformers writes a whole model only in the first process, despite `save_on_each_node`.

    Every process calls this. `saves` says whether this one is to get the files.
    """

    def from_first(value: Any = None) -> Any:
        dist.broadcast_object_list(received := [value], src=0)
        return received[0]

    if dist.get_rank() == 0:
        patterns = (*WEIGHTS, "generation_config.json")
        for name in from_first([file.name for x in patterns for file in folder.glob(x)]):
            with (folder / name).open("rb") as source:
                while from_first(source.read(SENT_AT_ONCE)):
                    pass
        return
    unfinished = folder / f".tmp{dist.get_rank()}"  # The nodes may share a disk after all.
    for name in from_first():
        with open(unfinished if saves else os.devnull, "wb") as target:
            target.writelines(iter(from_first, b""))
        if saves:
            unfinished.replace(folder / name)


def with_loadable_keys(adapter: dict[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """Laguna's `shared_experts` get the name in its own files, since peft garbles the other."""
    if model_type != RENAMES_KEYS:
        return adapter
    return {
        key.replace(".shared_experts.", ".shared_expert.") if ".lora_" in key else key: weight
        for key, weight in adapter.items()
    }


def make_adapter_loadable(folder: Path, model_type: str) -> None:
    if model_type != RENAMES_KEYS:
        return
    for file in folder.glob("adapter_model.safetensors"):
        renamed = with_loadable_keys(saved := load_file(file), model_type)
        if renamed.keys() != saved.keys():
            save_file(renamed, file, {"format": "pt"})


def check_format(state: SavedState) -> None:
    if state.get("format") != FORMAT:
        raise InputError(
            f"this checkpoint has format {state.get('format')}, and this hf_attn reads format "
            f"{FORMAT}. Upgrade hf_attn."
        )


def read_state(folder: Path) -> SavedState | None:
    """None in a checkpoint of a stock Trainer."""
    if not (folder / STATE).exists():
        return None
    state: SavedState = json.loads((folder / STATE).read_text())
    check_format(state)
    return state


def numbered(run: Path) -> list[Path]:
    """A folder's checkpoints: the latest run's first, and of those the last step's."""

    def age(folder: Path) -> tuple[float, int]:
        whole = (folder / STATE).exists() and _is_whole(folder / STATE)
        started = json.loads((folder / STATE).read_text()).get("run_started", 0) if whole else 0
        return started, int(folder.name.split("-")[1])

    found = [x for x in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", x.name)]
    return sorted(found, key=age, reverse=True)


def resolve(place: Path) -> Path:
    """`place` itself, or the last whole checkpoint of the run that it holds."""
    if not place.is_dir():
        raise InputError(f"cannot resume: {place} is not a folder")
    candidates = numbered(place)
    if not candidates and (place.name.startswith("checkpoint-") or (place / STATE).exists()):
        if problem := damage(place):
            raise InputError(
                f"cannot resume from {place}, which was cut short: {problem}. Resume from "
                f"{place.parent} to use the last whole checkpoint."
            )
        return place
    for folder in candidates:
        if not (problem := damage(folder)):
            return folder
        warnings.warn(f"hf_attn: passing over {folder}, cut short: {problem}.", stacklevel=1)
    raise InputError(f"cannot resume: {place} holds no whole checkpoint")


def damage(folder: Path) -> str | None:
    """Why the checkpoint is not whole, or None."""
    for file in sorted(folder.rglob("*")):
        if file.is_file() and not _is_whole(file):
            return f"{file.name} is incomplete"
    state = read_state(folder)
    needed = [TRAINER_STATE, *(state["files"] if state else ["*model*.safetensors"])]
    for index in folder.glob("*.safetensors.index.json"):
        needed += set(json.loads(index.read_text())["weight_map"].values())
    missing = [name for name in needed if not any(folder.rglob(name))]
    return f"{missing[0]} is missing" if missing else None


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, "pt")
    except (ValueError, SafetensorError):
        return False
    return file.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(file)


@torch.no_grad()
def load_converted_weights(model: nn.Module, folder: Path) -> bool:
    """Load what Trainer's `load_state_dict` would fail on or pass over. False if it would not."""
    for unit in fsdp_units(model):  # An evaluation leaves some weights gathered.
        unit.reshard()
    if (named := _saved_by_accelerate(folder, "pytorch_model_fsdp")) is not None:
        own = model.state_dict()
        if hasattr(model, "peft_config") and not named.keys() <= own.keys():
            from peft import set_peft_model_state_dict  # whose keys lack the adapter's name

            set_peft_model_state_dict(model, named)
        for name in named.keys() & own.keys():  # The optimizer's check refuses another model's.
            own[name].copy_(_like(named[name], own[name]))
        return True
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
    if (saved := _saved_by_accelerate(folder, "optimizer")) is not None:
        keys = {name: name for group in saved["param_groups"] for name in group["params"]}
        saved = _in_own_layout(saved, keys, model, optimizer)
    else:  # A rank of a sharded model reads only its own part of the file.
        saved = torch.load(folder / OPTIMIZER, "cpu", weights_only=True, mmap=is_sharded(model))
        state = read_state(folder)
        if state is not None and (state["sharded"] or is_sharded(model)):
            keys = {name: number for number, name in enumerate(state["optimized"])}
            saved = _in_own_layout(saved, keys, model, optimizer)
    optimizer.load_state_dict(saved)
    _load_scheduler(scheduler, optimizer, folder / SCHEDULER)


def _saved_by_accelerate(folder: Path, name: str) -> dict[str, Any] | None:
    """A state by its weights' names, if an earlier release let accelerate's FSDP save it."""
    file, shards = folder / f"{name}.bin", folder / f"{name}_0"
    saved = torch.load(file, "cpu", weights_only=True, mmap=True) if file.exists() else None
    if shards.is_dir():
        with tempfile.TemporaryDirectory() as scratch:
            dcp_to_torch_save(shards, whole := Path(scratch, name))
            (saved,) = torch.load(whole, "cpu", weights_only=True, mmap=True).values()
    return saved


def _in_own_layout(
    saved: dict[str, Any], keys: Mapping[str, int | str], model: nn.Module, optimizer: Optimizer
) -> dict[str, Any]:
    """An optimizer's state, matched by name, since Trainer groups weights by their sharding.

    `keys` gives each weight's key in `saved`.
    """
    own = optimized_names(model, optimizer)
    if keys.keys() != set(own):
        raise InputError("cannot resume: the checkpoint was saved while other weights were trained")
    old_keys = [keys[str(name)] for name in own]
    state = {
        new: {key: _like(value, weight) for key, value in saved["state"][old].items()}
        for new, (old, weight) in enumerate(zip(old_keys, _weights(optimizer), strict=True))
        if old in saved["state"]
    }
    settings = {key: group for group in saved["param_groups"] for key in group["params"]}
    groups = [
        {**settings[old_keys[group["params"][0]]], "params": group["params"]}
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
