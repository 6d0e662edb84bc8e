"""Tokenised rows in an Arrow file, written once by whichever process gets there first."""

import hashlib
import json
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

from hf_attn.data.report import Report
from hf_attn.data.samples import Options
from hf_attn.data.sources import Source
from hf_attn.data.tables import record_batches
from hf_attn.errors import InputError

ATTEMPTS = 3  # to read a source from start to end without its changing


def cached_dataset(source: Source, options: Options) -> datasets.Dataset:
    for _ in range(ATTEMPTS):
        modified, identity = source.modified(), source.identity()
        folder = Path(datasets.config.HF_DATASETS_CACHE, "hf_attn", _key(identity, options))
        folder.mkdir(parents=True, exist_ok=True)
        table, receipt = folder / "rows.arrow", folder / "receipt.json"
        with FileLock(folder / "lock"):
            if (report := _finished(table, receipt)) is None:
                receipt.unlink(missing_ok=True)
                _write(source, options, table, report := Report())
                if (source.modified(), source.identity()) != (modified, identity):
                    table.unlink()
                    continue
                receipt.write_text(json.dumps({"bytes": table.stat().st_size, **asdict(report)}))
        report.warn(stacklevel=3)
        return datasets.Dataset.from_file(str(table))
    raise InputError(f"{source.name} keeps changing while it is read. Let its writer finish first.")


def _finished(table: Path, receipt: Path) -> Report | None:
    """The report of a table that is whole. Arrow reads a cut one as a shorter table."""
    with suppress(FileNotFoundError, ValueError):
        saved = json.loads(receipt.read_text())
        if saved.pop("bytes") == table.stat().st_size:
            return Report(**saved)
    return None


def _write(source: Source, options: Options, table: Path, report: Report) -> None:
    """Another process may have the old table mapped, so the new one is moved into its place."""
    batches, unfinished = record_batches(source, options, report), table.with_suffix(".part")
    first = next(batches)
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


def _key(identity: object, options: Options) -> str:
    tokenizer = options.tokenizer
    tokenizer("")  # clears the truncation and padding that the caller's last call left in it
    backend = tokenizer.backend_tokenizer
    parts = [
        [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))],
        [transformers.__version__, tokenizers.__version__],
        identity,
        [backend.to_str(), backend.encode_special_tokens],
        [tokenizer.chat_template, tokenizer.special_tokens_map, options.variables],
        [options.columns.mapping, options.columns.keep],
        [options.train_on, options.skip_bad_rows, options.pairs],
    ]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
