"""`load_samples` on files of growing size: CPU time and peak memory, each size in its own process.

python -m hf_attn.bench.loading [--rows 100000 1000000 --format jsonl]
"""

import argparse
import csv
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from transformers import AutoTokenizer

from hf_attn.bench.memory import _peak
from hf_attn.data.load import load_samples

WORDS = "the a of model token sample pack rank step loss learns reads writes 7 42 , . why".split()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", choices=["jsonl", "json", "csv"], default="jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args(argv)
    for rows in options.rows:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            path = Path(folder, f"rows.{options.format}")
            _write(path, rows)
            print(process.submit(_measure, path, options.tokenizer).result(), flush=True)


def _records(rows: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for _ in range(rows):
        prompt, completion = (" ".join(rng.choices(WORDS, k=rng.randint(5, 55))) for _ in range(2))
        yield {"prompt": prompt, "completion": completion}


def _write(path: Path, rows: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(_records(rows))
        elif path.suffix == ".json":  # one array on one line, the hardest to read in pieces
            for number, record in enumerate(_records(rows)):
                file.write(("," if number else "[") + json.dumps(record))
            file.write("]")
        else:
            file.writelines(f"{json.dumps(record)}\n" for record in _records(rows))


def _measure(path: Path, name: str) -> str:
    import datasets

    datasets.config.HF_DATASETS_CACHE = path.parent / "cache"
    tokenizer = AutoTokenizer.from_pretrained(name)
    before, start = _peak("cpu"), time.process_time()
    rows = len(load_samples(path, tokenizer))
    first, peak = time.process_time() - start, _peak("cpu")
    data = load_samples(path, tokenizer)
    again = time.process_time() - start - first
    batches = data.data.column("input_ids").chunks
    tokens = sum(len(batch.values) for batch in batches)
    return (
        f"{rows:>9,} rows, {path.stat().st_size / 2**20:,.0f} MiB, {tokens:,} tokens: "
        f"{first:,.1f} s of CPU ({first / rows * 1e6:,.0f} us a row), {again:.1f} s cached; "
        f"peak {peak / 2**20:,.0f} MiB, of which loading adds {(peak - before) / 2**20:,.0f} MiB"
    )


if __name__ == "__main__":
    main()
