"""What a `source` argument stands for: files, a data set, or a name."""

import glob
import hashlib
import io
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from hf_attn.data.readers import docstrings
from hf_attn.data.readers.csv_file import csv_records
from hf_attn.data.readers.json_file import json_records
from hf_attn.data.readers.parquet_file import check_no_unread_files, parquet_records, python_rows
from hf_attn.data.readers.streams import read_lines
from hf_attn.data.readers.text_file import text_records
from hf_attn.data.readers.xlsx_file import xlsx_records
from hf_attn.data.records import Record, Report
from hf_attn.data.shapes.columns import Columns
from hf_attn.errors import InputError, as_input_error

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

AnyDataset: TypeAlias = "Dataset | IterableDataset"
Location: TypeAlias = str | os.PathLike[str]
SourceLike: TypeAlias = "Location | Sequence[Location] | AnyDataset | Mapping[str, AnyDataset]"

JSON, CSV, TEXT = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md")
SUFFIXES, COMPRESSIONS = (*JSON, *CSV, ".xlsx", ".parquet", *TEXT), (".gz", ".bz2", ".xz")
HELD_OUT = {"test", "testing", "testset", "validation", "valid", "val", "dev", "eval", "evaluation"}
HELD_OUT |= {"holdout", "heldout", "testdata", "validate", "valset", "devset", "evalset", "evals"}
HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")  # owner/name:configuration
NOT_DATA = re.compile(  # What else lies in a folder is read, or refused.
    r"(readme(.\w\w)?|licen[cs]e|dataset_infos?|makefile)(\.\w+)?|(\.|~\$).*"
    r"|.*\.(pyc?|ipynb|sh|ya?ml|toml|ini|cfg|log|lock|bak|md5|sha\d+|cff|bib|png|jpe?g|gif|svg|webp)"
    r"|thumbs\.db",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Source:
    """Records that can be read any number of times."""

    name: str
    records: Callable[[Columns, Report], Iterator[Record]]
    identity: Callable[[], object]  # changes whenever the records do, however the path is spelled
    files: Sequence[Path] = ()


def open_source(
    source: SourceLike, split: str | None, encoding: str | None, *, streaming: bool
) -> Source:
    with as_input_error("encoding", LookupError):
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    if isinstance(source, str | os.PathLike):
        name = os.path.expanduser(source)
        if name == docstrings.NAME:
            _no_split(split, name)
            records = docstrings.docstring_records
            return Source(name=name, records=records, identity=platform.python_version)
        if is_dataset(name):
            return _open_dataset(_load_dataset(name, split, streaming), None, name)
        source = [name]
    if isinstance(source, list | tuple) and all(isinstance(s, str | os.PathLike) for s in source):
        return _open_files([os.path.expanduser(path) for path in source], split, encoding)
    import datasets

    if isinstance(source, datasets.IterableDataset) and not streaming:
        raise InputError("The source is an IterableDataset. Pass streaming=True.")
    return _open_dataset(source, split, "the data set")


def is_dataset(name: str) -> bool:
    """Whether this is a name on the Hub, or a folder that `save_to_disk` wrote."""
    path = Path(name)
    if not path.exists():
        return bool(HUB_NAME.fullmatch(name)) and _format_of(path) not in SUFFIXES
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()


def _load_dataset(name: str, split: str | None, streaming: bool) -> AnyDataset:
    import datasets

    if Path(name).exists():
        with as_input_error(f"the saved data set {name} is damaged", ValueError, KeyError):
            return _split_of(datasets.load_from_disk(str(Path(name).resolve())), split, name)
    path, _, configuration = name.partition(":")
    try:
        return datasets.load_dataset(path, configuration or None, split=split, streaming=streaming)
    except OSError as error:
        raise FileNotFoundError(
            f"{path} is not a file or folder here, and did not load from the Hub: {error}"
        ) from error
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise InputError(
            f"{path} did not load from the Hub: {error}\nA configuration is named as in "
            f"{path}:CONFIGURATION."
        ) from error


def _split_of(data: object, split: str | None, name: str) -> AnyDataset:
    if not isinstance(data, Mapping):
        _no_split(split, name)
        return data
    if (split := split or "train") not in data:
        raise InputError(f"{name} has no split {split!r}. Set split to one of: {', '.join(data)}.")
    return data[split]


def _no_split(split: str | None, name: str) -> None:
    if split not in (None, "train"):
        raise InputError(f"{name} has no split {split!r}. Leave split out.")


def _open_dataset(data: object, split: str | None, name: str) -> Source:
    import datasets

    dataset = _split_of(data, split, name)
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        raise InputError(
            f"The source is a {type(dataset).__name__}. Give a path, a Hub name or a data set, "
            "such as datasets.Dataset.from_list(rows)."
        )
    records = partial(_dataset_records, dataset, name)
    return Source(name=name, records=records, identity=partial(_fingerprint, dataset))


def _dataset_records(
    dataset: AnyDataset, name: str, columns: Columns, report: Report
) -> Iterator[Record]:
    is_transformed = getattr(dataset, "format", {}).get("type") == "custom"
    rows = dataset if is_transformed else dataset.with_format(None)
    if from_arrow := not is_transformed and dataset.features is not None:
        check_no_unread_files(dataset.features.arrow_schema, columns, name)
        if columns.fit(rows.column_names):
            rows = rows.select_columns(list(filter(columns.reads, rows.column_names)))
        rows = chain.from_iterable(map(python_rows, rows.with_format("arrow").iter(256)))
    for number, row in enumerate(rows, start=1):
        yield Record(f"{name}, row {number}", row, from_arrow=from_arrow)


def _fingerprint(dataset: AnyDataset) -> object:
    files = [Path(file["filename"]) for file in dataset.cache_files]
    return dataset._fingerprint, [(str(file.resolve()), file.stat().st_mtime_ns) for file in files]


def _open_files(patterns: list[str], split: str | None, encoding: str | None) -> Source:
    found = [find_files(pattern, split) for pattern in patterns]
    once: dict[Path, Path] = {}  # A file may be named twice, or reached through a link too.
    for path in (path for chosen, _ in found for path in chosen):
        once.setdefault(path.resolve(), path)
    files, others = list(once.values()), [path for _, unread in found for path in unread]
    if unknown := [path for path in files if _format_of(path) not in SUFFIXES]:
        raise InputError(
            f"{unknown[0]}: the name does not tell a known format. Save it as one of "
            f"{', '.join(SUFFIXES + COMPRESSIONS)}. If it is no data, name the other files."
        )
    return Source(
        name=", ".join(patterns) or "The list of files",
        records=partial(_file_records, files, others, encoding),
        identity=partial(_contents, files, others, encoding),
        files=files,
    )


def find_files(pattern: str, split: str | None) -> tuple[list[Path], list[Path]]:
    """The files that a path or a glob gives for a split, and those of other splits."""
    if os.path.isfile(pattern):
        _no_split(split, pattern)
        return [Path(pattern)], []
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        raise InputError(f"{pattern} is not a regular file. Save its content to one.")
    matches = [pattern] if os.path.isdir(pattern) else glob.glob(pattern, recursive=True)
    if not matches:
        raise FileNotFoundError(f"{pattern}: no such file or folder. Check the path.")
    below = (x for path in map(Path, matches) for x in (_walk(path) if path.is_dir() else [path]))
    paths = sorted({path for path in below if not NOT_DATA.fullmatch(path.name)})
    if not any(_format_of(path) in SUFFIXES for path in paths):
        raise FileNotFoundError(f"{pattern} has no file that ends in {', '.join(SUFFIXES)}.")
    # The folders that all files share tell no split, and nor does a word that the glob spells out.
    root = os.path.commonpath([*(path.parent for path in paths), *matches])
    asked_for = set() if split or matches == [pattern] else words_in(Path(pattern).name) & HELD_OUT
    words = {path: words_in(os.path.relpath(path, root or ".")) - asked_for for path in paths}
    if not split and not any("train" in own for own in words.values()):
        # A document may be about tests.
        titled = (x for x in paths if _format_of(x) in TEXT and not names_only_a_split(words[x]))
        words |= {path: set() for path in titled}
    files = _in_split(words, split, pattern)
    if 0 < len(texts := [path for path in files if _format_of(path) in TEXT]) < len(files):
        raise InputError(
            f"{pattern} has plain text beside other files, so {texts[0]} may be notes and no "
            "data. Name the files to read, or give a glob for each kind, such as *.jsonl."
        )
    return files, sorted(set(paths) - set(files))


def words_in(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def names_only_a_split(words: set[str]) -> bool:
    """Whether a path's words are those of `test.txt` or `dev/01.jsonl`, not `how-to-test.md`."""
    named = {word for word in words if f".{word}" not in (*SUFFIXES, *COMPRESSIONS)}
    return bool(named) and named <= HELD_OUT | {"of"}


def _in_split(words: dict[Path, set[str]], split: str | None, whole: str) -> list[Path]:
    """The files to read. Unless `split` asks for them, held-out ones are never read with others."""
    named = [path for path in words if words[path] >= words_in(split or "train")]
    rest = [path for path in words if not words[path] & HELD_OUT]
    if split and named:
        return named
    if split not in (None, "train"):
        raise InputError(f"{whole} has no file with {split!r} in its name. Check split.")
    if named and len(rest) < len(words):
        if unnamed := [path for path in rest if path not in named]:
            raise InputError(
                f"{whole} has a train split and a held-out one, and {unnamed[0]} is in neither. "
                'Put "train" in its name, or leave it out with --split train.'
            )
        return rest or named
    if not rest and not HELD_OUT.intersection(*words.values()):
        splits = ", ".join(sorted(HELD_OUT & set().union(*words.values())))
        raise InputError(f"{whole} has nothing to train on. Set split to one of: {splits}.")
    return rest or list(words)


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files below a folder, through any link but one that leads back up."""
    above |= {folder.resolve(), *folder.resolve().parents}
    for path in folder.iterdir():
        if not path.is_dir():
            yield path
        elif not path.name.startswith((".", "__MACOSX")) and path.resolve() not in above:
            yield from _walk(path, above)


def _file_records(
    files: list[Path], others: list[Path], encoding: str | None, columns: Columns, report: Report
) -> Iterator[Record]:
    for path in others:
        report.add("Files of another split, not read", str(path))
    for path in files:
        suffix, lines, folder = _format_of(path), read_lines(path, encoding), path.parent
        if suffix in JSON:
            records = json_records(path, lines)
        elif suffix in CSV:
            records = csv_records(path, lines, columns, report, tabs=suffix == ".tsv")
        elif suffix in TEXT:
            records = text_records(path, lines, columns, report)
        elif suffix == ".xlsx":
            records = xlsx_records(path, columns, report)
        else:
            records = parquet_records(path, columns)
        yield from (record._replace(folder=folder) for record in records)


def _format_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _contents(files: list[Path], others: list[Path], encoding: str | None) -> object:
    contents = [(str(path.resolve()), _format_of(path), checksum(path)) for path in files]
    return contents, [str(path.resolve()) for path in others], encoding


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
