"""Which files in a folder a run of ours wrote. No other file is ever removed or replaced."""

import re
from contextlib import suppress
from pathlib import Path

from hf_attn.runs import card, recipes
from hf_attn.training import checkpoints

SETTINGS, MERGED = "settings.yaml", "merged"
ADAPTER = r"adapter_config\.json|adapter_model\.safetensors"
MODEL = (
    r"config\.json|model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
    r"|(processor|preprocessor|video_preprocessor)_config\.json"
)
EITHER = (
    r"(generation_config|tokenizer|tokenizer_config)\.json|chat_template\.jinja|training_args\.bin"
    r"|additional_chat_templates/[^/]+\.jinja"
)
OLD_TOKENIZER = r"(special_tokens_map|added_tokens)\.json"  # No run writes these, but they load.
TRAINING_STATE = (
    r"(hf_attn|trainer)_state\.json|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|reference_logprobs\.safetensors|README\.md|pytorch_model_fsdp\.bin|\.tmp\w+"
    r"|(pytorch_model_fsdp|optimizer)_\d+/[^/]+"
)


def written_by_a_run(folder: Path) -> list[Path]:
    """The files of the run in this folder, apart from its settings."""
    files = [file for place in checkpoints.numbered(folder) for file in checkpoint_files(place)]
    if (saved := recipes.saved_in(folder / SETTINGS)) is None:
        return files
    files += _named(folder, ADAPTER if saved["lora_rank"] else MODEL, EITHER)
    files += card.written_in(folder)
    return files + (_named(folder / MERGED, MODEL, EITHER) if saved.get("merge") else [])


def checkpoint_files(place: Path) -> list[Path]:
    """In an order to remove them in: half removed, a checkpoint is not whole, but still ours."""
    if not (place / checkpoints.STATE).exists() or place.is_symlink():
        return []
    order = {checkpoints.TRAINER_STATE: -1, checkpoints.STATE: 1}
    files = _named(place, ADAPTER, MODEL, EITHER, TRAINING_STATE)
    return sorted(files, key=lambda file: order.get(file.name, 0))


def in_the_way(folder: Path, *, merge: bool) -> list[Path]:
    """Others' files that a new run would write over, or that would be loaded as its result."""
    places = [folder, *checkpoints.numbered(folder), *([folder / MERGED] if merge else [])]
    loaded = (ADAPTER, MODEL, EITHER, OLD_TOKENIZER)
    found = {file for place in places for file in _named(place, *loaded)}
    return sorted(found - set(written_by_a_run(folder)))


def remove(files: list[Path], *, inside: Path) -> None:
    """Remove the files, and the folders in `inside` that this leaves empty."""
    for file in files:
        file.unlink(missing_ok=True)
    parents = {parent for file in files for parent in file.relative_to(inside).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):  # It holds something of the user's.
            (inside / parent).rmdir()


def _named(folder: Path, *patterns: str) -> list[Path]:
    wanted = re.compile("|".join(patterns))
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [x for x in paths if wanted.fullmatch(x.relative_to(folder).as_posix()) and x.is_file()]
