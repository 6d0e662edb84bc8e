"""What a `source` argument stands for: files, a data set, or a name."""

import glob
import hashlib
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from hf_attn.data import docstrings
from hf_attn.data.columns import Columns
from hf_attn.data.files import SUFFIXES, file_records, suffix
from hf_attn.data.records import Record
from hf_attn.data.report import Report
from hf_attn.errors import InputError, as_input_error

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

AnyDataset: TypeAlias = "Dataset | IterableDataset"
Location: TypeAlias = str | os.PathLike[str]
SourceLike: TypeAlias = (
    "Location | Sequence[Location] | AnyDataset | DatasetDict | IterableDatasetDict"
)

HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")  # owner/name:configuration
HELD_OUT = {"test", "testing", "testset", "validation", "valid", "val", "dev", "eval", "evaluation"}
HELD_OUT |= {"holdout", "heldout", "testdata", "validate", "valset", "devset", "evalset", "evals"}
UNREAD = "Files of another split or an unknown format, not read"
MATCHED = "Files that are named as held-out data, but read because the pattern matches them"
NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Source:
    """Records that can be read any number of times."""

    name: str
    records: Callable[[Columns, Report], Iterator[Record]]
    identity: Callable[[], object]  # changes whenever the records do, however the path is spelled
    modified: Callable[[], object] = tuple  # changes with every write, even one that is undone


def resolve(source: SourceLike, split: str | None, *, streaming: bool) -> Source:
    if isinstance(source, str | os.PathLike):
        return _named(os.path.expanduser(source), split, streaming)
    if isinstance(source, list | tuple) and all(isinstance(s, str | os.PathLike) for s in source):
        paths = [os.path.expanduser(path) for path in source]
        return _local(", ".join(paths) or "The list of files", paths, split)
    import datasets

    if isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        source, split = _pick(source, split, "The data set"), None
    if not isinstance(source, datasets.Dataset | datasets.IterableDataset):
        raise InputError(
            f"The source is a {type(source).__name__}. Give a path, a Hub name or a data set, such "
            "as datasets.Dataset.from_list(rows)."
        )
    if isinstance(source, datasets.IterableDataset) and not streaming:
        raise InputError("The source is an IterableDataset. Pass streaming=True.")
    _no_split(split, "The data set")
    return _dataset(source, "the data set")


def _named(name: str, split: str | None, streaming: bool) -> Source:
    path = Path(name)
    if name == docstrings.NAME:
        _no_split(split, name)
        return Source(name=name, records=_docstrings, identity=platform.python_version)
    if (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    ):
        import datasets

        with as_input_error(f"the saved data set {name} is damaged", ValueError, KeyError):
            saved = datasets.load_from_disk(str(path.resolve()))
        if isinstance(saved, Mapping):
            saved, split = _pick(saved, split, name), None
        _no_split(split, name)
        return _dataset(saved, name)
    hub = HUB_NAME.fullmatch(name)
    if hub and not path.exists() and suffix(path) not in SUFFIXES:
        return _dataset(_from_hub(hub[1], hub[2], split, streaming), name)
    return _local(name, [name], split)


def _docstrings(columns: Columns, report: Report) -> Iterator[Record]:
    return docstrings.docstring_records()


def _from_hub(
    name: str, configuration: str | None, split: str | None, streaming: bool
) -> AnyDataset:
    import datasets

    try:
        loaded = datasets.load_dataset(name, configuration, split=split, streaming=streaming)
    except OSError as error:
        raise FileNotFoundError(
            f"{name} is not a file or folder here, and did not load from the Hub: {error}"
        ) from error
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise InputError(
            f"{name} did not load from the Hub: {error}\nA configuration is named as in "
            f"{name}:CONFIGURATION."
        ) from error
    return _pick(loaded, None, name) if isinstance(loaded, Mapping) else loaded


def _pick(splits: Mapping[str, AnyDataset], split: str | None, name: str) -> AnyDataset:
    if (split or "train") not in splits:
        raise InputError(
            f"{name} has no split {split or 'train'!r}. Set split to one of: {', '.join(splits)}."
        )
    return splits[split or "train"]


def _no_split(split: str | None, name: str) -> None:
    if split not in (None, "train"):
        raise InputError(f"{name} has no split {split!r}. Leave split out.")


def _dataset(dataset: AnyDataset, name: str) -> Source:
    from hf_attn.data.arrow import dataset_records

    records = partial(dataset_records, dataset, name)
    return Source(name=name, records=records, identity=partial(_fingerprint, dataset))


def _fingerprint(dataset: AnyDataset) -> object:
    files = [Path(file["filename"]) for file in dataset.cache_files]
    return dataset._fingerprint, [(str(file.resolve()), file.stat().st_mtime_ns) for file in files]


def _local(name: str, patterns: list[str], split: str | None) -> Source:
    files: list[Path] = []
    remarks: list[tuple[str, Path]] = []
    for pattern in patterns:
        found = [pattern]
        if not os.path.exists(pattern):
            matches = glob.glob(pattern, recursive=True)
            found = [match for match in matches if not NOT_DATA.fullmatch(Path(match).name)]
            held_out = [match for match in found if (_words(match) - _words(pattern)) & HELD_OUT]
            remarks += [(MATCHED, Path(match)) for match in sorted(held_out)]
        if not found:
            raise FileNotFoundError(f"{pattern}: no such file or folder. Check the path.")
        for path in sorted(map(Path, found)):
            if path.is_file():
                _no_split(split, str(path))
                files.append(path)
            elif not path.is_dir():
                raise InputError(f"{path} is not a regular file. Save its content to one.")
            elif "**" not in pattern:  # which matches the folder's files by itself
                chosen, others = _in_folder(path, split)
                files += chosen
                remarks += [(UNREAD, other) for other in others]
    files = list(dict.fromkeys(files))
    return Source(
        name=name,
        records=partial(_read, files, remarks),
        identity=partial(_contents, files, remarks),
        modified=partial(_modification_times, files),
    )


def _read(
    files: list[Path], remarks: list[tuple[str, Path]], columns: Columns, report: Report
) -> Iterator[Record]:
    for what, path in remarks:
        report.add(what, str(path))
    for path in files:
        yield from file_records(path, columns, report)


def _in_folder(folder: Path, split: str | None) -> tuple[list[Path], list[Path]]:
    """The files to read and the others. Where their names tell splits, one split is read."""
    words = {}
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        if path.is_file() and not hidden and not NOT_DATA.fullmatch(path.name):
            words[path] = _words("/".join(parts))
    files = [path for path in words if suffix(path) in SUFFIXES]
    if not files:
        raise FileNotFoundError(f"{folder} has no file that ends in {', '.join(SUFFIXES)}.")
    wanted = [path for path in files if words[path] >= _words(split or "train")]
    held_out = {path for path in files if words[path] & HELD_OUT}
    if wanted and (split or held_out):
        files = wanted
    elif split not in (None, "train"):
        raise InputError(f"{folder} has no file with {split!r} in its name. Check split.")
    elif len(held_out) < len(files):
        files = [path for path in files if path not in held_out]
    elif not HELD_OUT.intersection(*(words[path] for path in files)):
        named = sorted(HELD_OUT & set().union(*(words[path] for path in files)))
        raise InputError(
            f"{folder} has no training files. Set split to one of: {', '.join(named)}."
        )
    return files, sorted(words.keys() - set(files))


def _words(name: str) -> set[str]:
    """
    >>> sorted(_words("chatsTest_2.JSONL"))
    ['chats', 'jsonl', 'test']
    """
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _modification_times(files: list[Path]) -> list[int]:
    return [path.stat().st_mtime_ns for path in files]


def _contents(files: list[Path], remarks: list[tuple[str, Path]]) -> object:
    digests = []
    for path in files:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        digests.append((str(path.resolve()), suffix(path), digest.hexdigest()))
    return digests, [(what, str(path.resolve())) for what, path in remarks]
