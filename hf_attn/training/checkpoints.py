"""What a checkpoint holds beyond Trainer's files, and whether it was written to the end."""

import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hf_attn.errors import InputError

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


def begin(folder: Path, state: SavedState, *, only_model: bool) -> None:
    """Start a checkpoint, with a list of the files that will make it whole."""
    folder.mkdir(parents=True, exist_ok=True)
    # An earlier attempt may have left these. peft would read its model card, even if cut short.
    for pattern in (TRAINER_STATE, OPTIMIZER, SCHEDULER, "README.md", *WEIGHTS):
        for file in folder.glob(pattern):
            file.unlink(missing_ok=True)
    files = ["*model*.safetensors", *([] if only_model else [OPTIMIZER, SCHEDULER])]
    (folder / STATE).write_text(json.dumps(state | {"files": files}, indent=2))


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
    needed = [TRAINER_STATE, "*model*.safetensors"]
    if state is not None:
        needed = [TRAINER_STATE, *state["files"]]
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
