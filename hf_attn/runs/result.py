"""`Result`: the files that a command wrote into a folder, and how they get there in one move.

New files are written aside, with their record. One rename commits them. They then take the place of
the earlier result, and whoever locks the folder next finishes that if a kill has cut it short.
"""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_attn.errors import InputError, as_input_error

RECORD, FORMAT = "hf_attn_result.json", 1
TEMPORARY = "_hf_attn_"  # starts the name of all that we keep in a folder only while we work
SCRATCH, COMMITTED = f"{TEMPORARY}saving", f"{TEMPORARY}committed"
CONFIGS = ("config.json", "adapter_config.json")  # by which a loader takes a folder for a model
# The names that peft and transformers load as part of an adapter, of a whole model, and of either.
ADAPTER = r"adapter_config\.json|adapter_model\.safetensors"
MODEL = (
    r"config\.json|model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
    r"|(processor|preprocessor|video_preprocessor)_config\.json"
)
EITHER = (
    r"(generation_config|tokenizer|tokenizer_config)\.json|chat_template\.jinja|training_args\.bin"
    r"|additional_chat_templates/[^/]+\.jinja"
)
LOADED = rf"{ADAPTER}|{MODEL}|{EITHER}|(special_tokens_map|added_tokens)\.json"
MERGED = "merged"  # the folder of a run's merged model
Stamp = dict[str, int]  # a file's size and checksum


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `hf_attn_result.json` holds. No other file of the folder is ever replaced or uploaded.

    Attributes:
        files: Each file's stamp, by its path in the folder.
        base_checksum: That of the weights that training started from.
        reading: The settings with which the run read its data, for `eval` and `generate`.
    """

    files: Mapping[str, Stamp] = field(default_factory=dict)
    base_checksum: int | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Result":
        """An empty one if the folder has no record."""
        if not (file := folder / RECORD).exists():
            return cls()
        with as_input_error(f"{file} is damaged. Delete it", ValueError, TypeError, KeyError):
            saved = {**json.loads(file.read_bytes())}
            if (version := saved.pop("format")) != FORMAT:
                raise InputError(f"{file} has format {version}. Upgrade hf_attn to read it.")
            return cls(**saved)

    def unchanged_files(self, folder: Path) -> list[Path]:
        """Those that are still as they were written. The others are the user's now."""
        return [
            folder / name
            for name, stamp in self.files.items()
            if is_plain_file(folder, name) and stamp_of(folder / name) == stamp
        ]


def stamp_of(file: Path) -> Stamp:
    checksum = 0
    with file.open("rb") as content:
        while block := content.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return {"size": file.stat().st_size, "crc32": checksum}


def is_plain_file(folder: Path, name: str) -> bool:
    """Whether the file lies in the folder itself, with no link on the way."""
    return (folder / name).is_file() and (folder / name).resolve() == folder.resolve() / name


def is_empty(folder: Path) -> bool:
    return all(path.name.startswith(TEMPORARY) for path in folder.glob("*"))


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Keep other commands out of the folder, for no longer than this process lives.

    It gives whether the last command was killed while its result moved into place.
    """
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose another --output_dir.")
    is_new, lock = not folder.exists(), FileLock(folder / f"{TEMPORARY}lock")
    with as_input_error(f"cannot write to {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"{folder} is in use by another run. Stop that run, or choose another --output_dir."
            ) from None
    try:
        yield recover(folder)
    finally:
        with suppress(OSError):  # The folder stays if anything was written to it.
            os.unlink(lock.lock_file)
            if is_new:
                folder.rmdir()
        lock.release()


def recover(folder: Path) -> bool:
    """Clear up after a kill. True if that has put a committed result in place."""
    for abandoned in folder.glob(f"{SCRATCH}*"):
        shutil.rmtree(abandoned)
    if was_committed := (folder / COMMITTED).exists():
        _move_into_place(folder)
    return was_committed


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder) as name:
        yield Path(name)


@contextmanager
def publishing(folder: Path, result: Result) -> Iterator[Path]:
    """A place to write the files of `result`. Of the earlier result, only those it lists stay."""
    with scratch(folder) as staging:
        yield staging
        files = [path for path in staging.rglob("*") if path.is_file()]
        stamps = {file.relative_to(staging).as_posix(): stamp_of(file) for file in files}
        record = asdict(replace(result, files={**result.files, **stamps}))
        (staging / RECORD).write_text(json.dumps({"format": FORMAT, **record}, indent=2))
        for file in (*files, staging / RECORD):
            shutil.copymode(staging / RECORD, file)  # safetensors ignores the umask.
            flush(file)
        staging.rename(folder / COMMITTED)
    _move_into_place(folder)


def flush(file: Path) -> None:
    with file.open("rb+") as written:
        os.fsync(written.fileno())


def remove(files: Iterable[Path], *, inside: Path) -> None:
    """Remove the files in this order, and the folders in `inside` that this leaves empty."""
    parents: set[Path] = set()
    for file in files:
        file.unlink(missing_ok=True)
        parents.update(file.relative_to(inside).parents[:-1])
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):  # It holds something of the user's.
            (inside / parent).rmdir()


def _move_into_place(folder: Path) -> None:
    """Configs go first and come last, so that old and new weights never load as one model."""
    committed = folder / COMMITTED
    if (committed / RECORD).exists():
        earlier, listed = Result.read(folder), Result.read(committed).files
        new = [name for name in listed if (committed / name).exists()]
        old = {name: x for name, x in earlier.files.items() if name in new or name not in listed}
        replaced = Result(files=old).unchanged_files(folder)
        remove(sorted(replaced, key=lambda file: file.name not in CONFIGS), inside=folder)
        for name in (*sorted(new, key=lambda name: Path(name).name in CONFIGS), RECORD):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (committed / name).replace(folder / name)
    shutil.rmtree(committed)
