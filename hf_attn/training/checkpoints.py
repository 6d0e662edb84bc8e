"""What a checkpoint holds beyond Trainer's files, and whether it was written to the end."""

import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hf_attn.training.loader import check_format

STATE = "hf_attn_state.json"  # written first
TRAINER_STATE = "trainer_state.json"  # which Trainer writes last


def begin(folder: Path, state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / TRAINER_STATE).unlink(missing_ok=True)  # An earlier run's would vouch for a mixture.
    (folder / STATE).write_text(json.dumps(state, indent=2))


def read_state(folder: Path) -> dict[str, Any] | None:
    """None in a checkpoint of a stock Trainer."""
    if not (folder / STATE).exists():
        return None
    state: dict[str, Any] = json.loads((folder / STATE).read_text())
    check_format(state)
    return state


def numbered(run: Path) -> list[Path]:
    """A run's checkpoints, the newest first."""
    found = [x for x in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", x.name)]
    return sorted(found, key=lambda folder: -int(folder.name.split("-")[1]))


def resolve(place: Path) -> Path:
    """`place` itself, or the last whole checkpoint of the run that it holds."""
    if not place.is_dir():
        raise ValueError(f"cannot resume: {place} is not a folder")
    candidates = numbered(place)
    if not candidates and (place.name.startswith("checkpoint-") or (place / STATE).exists()):
        if problem := damage(place):
            raise ValueError(
                f"cannot resume from {place}, which was cut short: {problem}. Resume from "
                f"{place.parent} to use the last whole checkpoint."
            )
        return place
    for folder in candidates:
        if not (problem := damage(folder)):
            return folder
        warnings.warn(f"hf_attn: passing over {folder}, cut short: {problem}.", stacklevel=1)
    raise ValueError(f"cannot resume: {place} holds no whole checkpoint")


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
