"""Writing into a folder safely: one process at a time, and each file whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hf_attn.errors import InputError, as_input_error

TEMPORARY = "_hf_attn_"  # Trainer uploads nothing whose name starts with an underscore.
CONFIGS = ("config.json", "adapter_config.json")  # by which a loader takes a folder for a model


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The lock ends with this process, however that ends."""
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
        for abandoned in folder.glob(f"{TEMPORARY}saving*"):
            shutil.rmtree(abandoned)
        yield
    finally:
        with suppress(OSError):  # The folder stays if anything was written to it.
            os.unlink(lock.lock_file)
            if is_new:
                folder.rmdir()
        lock.release()


def is_empty(folder: Path) -> bool:
    return all(path.name.startswith(TEMPORARY) for path in folder.glob("*"))


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place to write files, which move into `folder` only once all of them are on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{TEMPORARY}saving", dir=folder) as name:
        yield (staging := Path(name))
        files = [path for path in staging.rglob("*") if path.is_file()]
        for file in files:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if sum(file.suffix == ".safetensors" for file in files) > 1:
            (folder / "config.json").unlink(missing_ok=True)  # Old and new shards must not load.
        for file in sorted(files, key=lambda file: file.name in CONFIGS):
            target = folder / file.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
