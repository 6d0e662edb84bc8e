"""What a `source` argument stands for, and which of its files and rows are the split to read."""

import ast
import glob
import hashlib
import io
import os
import platform
import re
import sysconfig
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from hf_attn.data.readers.files import COMPRESSIONS, SUFFIXES, TEXT, file_records, format_of
from hf_attn.data.readers.parquet_file import columns_to_read, python_rows
from hf_attn.data.records import Record, Report
from hf_attn.data.shapes.columns import Columns
from hf_attn.errors import InputError, as_input_error

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

AnyDataset: TypeAlias = "Dataset | IterableDataset"
Location: TypeAlias = str | os.PathLike[str]
SourceLike: TypeAlias = "Location | Sequence[Location] | AnyDataset | Mapping[str, AnyDataset]"
Words = frozenset[str]

DOCSTRINGS = "stdlib-docstrings"
HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")  # owner/name:configuration
NOT_DATA = re.compile(  # What else lies in a folder is read, or refused.
    r"(readme(.\w\w)?|licen[cs]e|dataset_infos?|makefile)(\.\w+)?|(\.|~\$).*|thumbs\.db"
    r"|.*\.(pyc?|ipynb|sh|ya?ml|toml|ini|cfg|log|lock|bak|md5|sha\d+|cff|bib|png|jpe?g|gif|svg|webp)",
    re.IGNORECASE,
)
HELD_OUT = {"test", "testing", "testset", "validation", "valid", "val", "dev", "eval", "evaluation"}
HELD_OUT |= {"holdout", "heldout", "testdata", "validate", "valset", "devset", "evalset", "evals"}
# Words that say nothing about what is in a file.
FILLERS = {"train", "training", "data", "dataset", "set", "split", "part", "shard", "of", "my"}
FILLERS |= {suffix.strip(".2") for suffix in SUFFIXES + COMPRESSIONS}


@dataclass(frozen=True, kw_only=True)
class Source:
    """Records that can be read any number of times: from files, a data set, or `DOCSTRINGS`."""

    name: str
    split: str | None  # that which was asked for
    has_split: bool = False  # Whether a name has chosen it. Otherwise only a column can.
    files: Sequence[Path] = ()
    unread: Sequence[Path] = ()  # the files of other splits
    encoding: str | None = None
    dataset: "AnyDataset | None" = None

    def records(self, columns: Columns, report: Report) -> Iterator[Record]:
        """Unless `split` says which to read, held-out rows are refused beside others."""
        for path in self.unread:
            report.add("Files of another split, not read", str(path))
        seen, wants_training = set(), "train" in words_in(self.split or "")
        is_chosen = self.has_split or self.split in (None, "train")
        for record in self._all_records(columns, report):
            if not isinstance(record.fields, dict):  # a bad row, of whichever split
                yield record
                continue
            column, name = split_of(record, columns)
            seen.add(held_out := is_held_out(name))
            if not self.split and len(seen) > 1:
                raise InputError(
                    f"{record.where}: {self.name} has held-out rows beside others, by their "
                    f"{column or 'split'} column. Choose with --split train, or with a source's "
                    f"own split. Or read them all: --columns {column or 'split'}="
                )
            is_named = is_chosen or _names_split(name, str(self.split))
            if is_named and not (held_out and wants_training):
                yield record
            elif column:
                report.add("Rows of another split, not read", record.where)
            else:
                raise InputError(f"{self.name} has no split {self.split!r}. Leave split out.")

    def _all_records(self, columns: Columns, report: Report) -> Iterator[Record]:
        for path in self.files:
            folder = path.parent
            for where, fields, from_arrow, _ in file_records(path, self.encoding, columns, report):
                yield Record(where, fields, from_arrow, folder)
        if self.dataset is not None:
            yield from _dataset_records(self.dataset, self.name, columns)
        elif self.name == DOCSTRINGS:
            yield from _docstring_records()

    def identity(self) -> object:
        """What changes whenever the records do, however their path is spelled."""
        parts: list[object] = [self.split, self.has_split, self.encoding]
        parts += [platform.python_version()] if self.name == DOCSTRINGS else []
        parts += [(path.resolve(), format_of(path), checksum(path)) for path in self.files]
        if self.dataset is not None:
            stored = [Path(file["filename"]).resolve() for file in self.dataset.cache_files]
            parts += [self.dataset._fingerprint, [(x, x.stat().st_mtime_ns) for x in stored]]
        return parts, [path.resolve() for path in self.unread]


def open_source(
    source: SourceLike, split: str | None, encoding: str | None, *, streaming: bool
) -> Source:
    with as_input_error("encoding", LookupError):
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    if isinstance(source, str | os.PathLike):
        if (name := os.path.expanduser(source)) == DOCSTRINGS:
            return Source(name=name, split=split)
        if HUB_NAME.fullmatch(name) and not (os.path.exists(name) or _is_known(Path(name))):
            return _open_dataset(_from_hub(name, split, streaming), split, name, has_split=True)
        if _is_saved_dataset(Path(name)):
            import datasets  # slow to import

            with as_input_error(f"the saved data set {name} is damaged", ValueError, KeyError):
                return _open_dataset(datasets.load_from_disk(os.path.realpath(name)), split, name)
        source = [name]
    if isinstance(source, list | tuple) and all(isinstance(x, str | os.PathLike) for x in source):
        return _open_files([os.path.expanduser(path) for path in source], split, encoding)
    found = _open_dataset(source, split, "the data set")
    if not (streaming or hasattr(found.dataset, "cache_files")):
        raise InputError("The source is an IterableDataset. Pass streaming=True.")
    return found


def _is_known(path: Path) -> bool:
    return format_of(path) in SUFFIXES


def _is_saved_dataset(path: Path) -> bool:
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()


def _from_hub(name: str, split: str | None, streaming: bool) -> object:
    import datasets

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


def _open_dataset(data: object, split: str | None, name: str, *, has_split: bool = False) -> Source:
    import datasets

    if isinstance(data, Mapping):
        if (key := split or "train") not in data:
            raise InputError(f"{name} has no split {key!r}. Set split to one of: {', '.join(data)}")
        data, has_split = data[key], True
    if not isinstance(data, datasets.Dataset | datasets.IterableDataset):
        raise InputError(
            f"The source is a {type(data).__name__}. Give a path, a Hub name or a data set, "
            "such as datasets.Dataset.from_list(rows)."
        )
    return Source(name=name, split=split, has_split=has_split, dataset=data)


def _dataset_records(dataset: AnyDataset, name: str, columns: Columns) -> Iterator[Record]:
    is_transformed = getattr(dataset, "format", {}).get("type") == "custom"
    rows = dataset if is_transformed else dataset.with_format(None)
    if from_arrow := not is_transformed and dataset.features is not None:
        rows = rows.select_columns(columns_to_read(dataset.features.arrow_schema, columns, name))
        rows = chain.from_iterable(map(python_rows, rows.with_format("arrow").iter(256)))
    for number, row in enumerate(rows, start=1):
        yield Record(f"{name}, row {number}", row, from_arrow)


def _docstring_records() -> Iterator[Record]:
    """Real text that needs no download: short functions of the standard library."""
    seen = set()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            functions = [x for x in ast.walk(ast.parse(file.read())) if type(x) is ast.FunctionDef]
        for node in functions:
            answer, node.body = ast.get_docstring(node), node.body[1:]
            if answer and node.body and len(answer) <= 200 and answer not in seen:
                prompt = f"Write this function's docstring.\n\n{ast.unparse(node)}"
                if len(prompt) <= 294 and answer not in prompt:
                    seen.add(answer)
                    fields = {"prompt": prompt, "completion": answer}
                    yield Record(f"{path}, line {node.lineno}", fields)


def _open_files(patterns: list[str], split: str | None, encoding: str | None) -> Source:
    if split and not {"[", "+"}.isdisjoint(split):
        raise InputError(
            f"only a data set on the Hub takes the split {split!r}. Name one split, and use "
            "--max_samples or --holdout for a part of it."
        )
    once: dict[Path, Path] = {}  # A file may be named twice, or reached through a link too.
    unread, has_split = [], bool(patterns)
    for pattern in patterns:
        names = _files_of(pattern)
        named = [path for path in names if _names_split(names[path], split or "train")]
        files = named if split and named else _training_files(names, named, split, pattern)
        if 0 < len(texts := [path for path in files if format_of(path) in TEXT]) < len(files):
            raise InputError(
                f"{pattern} has plain text beside other files, so {texts[0]} may be notes and no "
                "data. Name the files to read, or give a glob for each kind, such as *.jsonl."
            )
        for path in files:
            once.setdefault(path.resolve(), path)
        unread += sorted(names.keys() - files)
        has_split &= bool(named)
    if unknown := [path for path in once.values() if not _is_known(path)]:
        raise InputError(
            f"{unknown[0]}: the name does not tell a known format. Save it as one of "
            f"{', '.join(SUFFIXES + COMPRESSIONS)}. If it is no data, name the other files."
        )
    name, files = ", ".join(patterns) or "The list of files", list(once.values())
    return Source(
        name=name, split=split, has_split=has_split, files=files, unread=unread, encoding=encoding
    )


def _files_of(pattern: str) -> dict[Path, str]:
    """The files of a path or a glob, in order, each with the name that may tell its split."""
    if os.path.isfile(pattern):
        return {Path(pattern): ""}
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        raise InputError(f"{pattern} is not a regular file. Save its content to one.")
    matches = [pattern] if os.path.isdir(pattern) else glob.glob(pattern, recursive=True)
    if not matches:
        raise FileNotFoundError(f"{pattern}: no such file or folder. Check the path.")
    below = (x for path in map(Path, matches) for x in (_walk(path) if path.is_dir() else [path]))
    paths = sorted({path for path in below if not NOT_DATA.fullmatch(path.name)})
    if not any(map(_is_known, paths)):
        raise FileNotFoundError(f"{pattern} has no file that ends in {', '.join(SUFFIXES)}.")
    return _names_of(paths, matches)


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files below a folder, through any link but one that leads back up."""
    above |= {folder.resolve(), *folder.resolve().parents}
    for path in folder.iterdir():
        if not path.is_dir():
            yield path
        elif not path.name.startswith((".", "__MACOSX")) and path.resolve() not in above:
            yield from _walk(path, above)


def _training_files(
    names: dict[Path, str], named: list[Path], split: str | None, pattern: str
) -> list[Path]:
    """All files but the held-out ones. Those that are `named` have "train" in their path."""
    if split not in (None, "train") or HELD_OUT.intersection(*map(words_in, names.values())):
        return list(names)
    spelled = HELD_OUT & words_in("" if os.path.isdir(pattern) else Path(pattern).name)
    held_out = _held_out(names, HELD_OUT - spelled)
    rest = [path for path in names if path not in held_out]
    doubtful = [path for path, is_sure in held_out.items() if not is_sure]
    doubtful += [path for path in rest if named and held_out and path not in named]
    if doubtful and not split:
        raise InputError(
            f"the name of {doubtful[0]} leaves open whether it is held out. Rename it, name the "
            "files to read, or say --split train to read only what is plainly for training."
        )
    if not rest:
        splits = ", ".join(sorted(HELD_OUT & words_in(" ".join(names.values()))))
        raise InputError(f"{pattern} has nothing to train on. Set split to one of: {splits}.")
    return rest


def _names_of(paths: list[Path], folders: Sequence[str] = ()) -> dict[Path, str]:
    """The paths without the folders that they all share, which tell no split."""
    above = [*(str(path.parent) for path in paths), *folders]
    root = os.path.commonpath(list(map(os.path.abspath, above)))
    return {path: os.path.relpath(path, root) for path in paths}


def _held_out(names: dict[Path, str], marks: set[str]) -> dict[Path, bool]:
    """The files with one of the `marks`, such as `test`, and whether each is surely a split.

    One is if its path says no more than that, or than another file's: `chats_test.jsonl` beside
    `chats.jsonl`. `unit-test-questions.jsonl` may be data, and `how-to-test.md` is.
    """
    words = {path: words_in(name) for path, name in names.items()}
    plain = {frozenset(), *(own - FILLERS for own in words.values() if not own & marks)}
    has_train, found = any("train" in own for own in words.values()), {}
    for path, own in words.items():
        is_in_folder = has_train and not marks.isdisjoint(Path(names[path].lower()).parts)
        is_sure = "train" not in own and (is_in_folder or own - marks - FILLERS in plain)
        if own & marks and (is_sure or has_train or format_of(path) not in TEXT):
            found[path] = is_sure
    return found


def held_out_among(paths: list[Path]) -> list[Path]:
    """Of files that were named one by one, those that look held out."""
    names = _names_of(paths)
    has_train = "train" in words_in(" ".join(names.values()))
    return [path for path, is_sure in _held_out(names, HELD_OUT).items() if is_sure or has_train]


def split_of(record: Record, columns: Columns) -> tuple[str | None, str]:
    """The column that names a record's split, and that name."""
    column = columns.split_column(record.fields)
    name = record.fields[column] if column else ""
    # A `subset` such as "unit test generation" is a topic.
    return column, name if len(words_in(name)) < 2 or "split" in str(column).lower() else ""


def is_held_out(split: str) -> bool:
    return not HELD_OUT.isdisjoint(words_in(split))


def _names_split(name: str, split: str) -> bool:
    """Whether it holds the split's words and numbers in a row, as `Fold_1-a.csv` does `fold1`."""
    return name == split or f" {_spaced(split)} " in f" {_spaced(name)} "


def words_in(name: str) -> Words:
    return frozenset(word for word in _spaced(name).split() if not word.isdigit())


@lru_cache(maxsize=1024)
def _spaced(name: str) -> str:
    """Its words and numbers, in lower case and with a space between them."""
    name = re.sub(r"[0-9a-f]{16}", "", name)  # the hash in the name of a shard on the Hub
    parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_a-zA-Z]+", name)
    return " ".join(parts).lower()


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
