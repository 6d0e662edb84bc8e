"""Tokenised rows in an Arrow file, written once by whichever process gets there first."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import datasets
import pyarrow as pa
import tokenizers
import transformers
from filelock import FileLock
from transformers.utils.logging import tqdm

from hf_attn.data.records import Report, cache_folder, stamp
from hf_attn.data.sources import Source, checksum
from hf_attn.data.tokenise import LoadOptions
from hf_attn.errors import InputError
from hf_attn.packing import pixels, sample

ATTEMPTS = 3  # to read a source from start to end without its changing


def cached(
    source: Source, options: LoadOptions, batches: Callable[[Report], Iterator[pa.RecordBatch]]
) -> datasets.Dataset:
    """The rows that `batches` makes of this source, unless they have been made before."""

    def version() -> tuple[list[int], object]:  # The times tell of a write that was undone.
        return [path.stat().st_mtime_ns for path in source.files], source.identity()

    for _ in range(ATTEMPTS):
        before = version()
        folder = cache_folder(_key(source, before[1], options))
        table, receipt = folder / "rows.arrow", folder / "receipt.json"
        with FileLock(folder / "lock"):
            if (report := _report_if_intact(table, receipt)) is None:
                receipt.unlink(missing_ok=True)
                _write(batches(report := Report()), table)
                if version() != before:
                    table.unlink()
                    continue
                receipt.write_text(json.dumps({"checksum": checksum(table), **asdict(report)}))
        report.warn(stacklevel=4)
        return datasets.Dataset.from_file(str(table))
    raise InputError(f"{source.name} keeps changing while it is read. Let its writer finish first.")


def _key(source: Source, identity: object, options: LoadOptions) -> str:
    tokenizer, columns = options.tokenizer, options.columns
    tokenizer("")  # clears the truncation and padding that the caller's last call left in it
    backend = tokenizer.backend_tokenizer
    digest = hashlib.sha256(backend.to_str().encode())
    code = [*sorted(Path(__file__).parent.rglob("*.py")), sample.__file__, pixels.__file__]
    digest.update(b"".join(Path(str(path)).read_bytes() for path in code))
    parts = [
        [transformers.__version__, tokenizers.__version__, identity, backend.encode_special_tokens],
        [tokenizer.chat_template, tokenizer.special_tokens_map, options.variables],
        [columns.mapping, sorted(columns.left_out), columns.keep],
        [options.train_on, options.skip_bad_rows, options.pairs],
    ]
    if options.image_reader:  # whose paths start from these folders
        folders = [path.absolute().parent for path in source.files] or [Path.cwd()]
        parts.append([options.image_reader.key, folders])
    digest.update(ascii(parts).encode())
    return digest.hexdigest()[:32]


def _report_if_intact(table: Path, receipt: Path) -> Report | None:
    """Arrow would read a table that is cut short, or that a crash has left zeros in, as it is."""
    with suppress(FileNotFoundError, ValueError):
        saved = json.loads(receipt.read_text())
        is_current = all(stamp(Path(path)) == then for path, then in saved["files"].items())
        if is_current and saved.pop("checksum") == checksum(table):
            return Report(**saved)
    return None


def _write(batches: Iterator[pa.RecordBatch], table: Path) -> None:
    """Another process may have the old table mapped, so the new one is moved into its place."""
    first, unfinished = next(batches), table.with_suffix(".part")
    try:
        with (
            pa.OSFile(str(unfinished), "wb") as file,
            pa.ipc.new_stream(file, first.schema) as writer,
            tqdm(desc="Tokenising", unit=" rows", delay=1) as progress,
        ):
            for batch in chain([first], batches):
                writer.write_batch(batch)
                progress.update(len(batch))
        unfinished.replace(table)
    finally:
        unfinished.unlink(missing_ok=True)
