"""`load_samples` on files of growing size: CPU time and peak memory."""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_attn.bench.measure import apart
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table
from hf_attn.data.load import load_samples
from hf_attn.training.meter import peak_memory

WORDS = "the a of model token sample pack rank step loss learns reads writes 7 42 , . why".split()


def run(setup: Setup) -> Iterator[Table]:
    table = Table("loading JSON Lines, in seconds of CPU")
    for rows in map(setup.scaled, (10**5, 10**6)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            with path.open("w") as file:
                file.writelines(f"{json.dumps(record)}\n" for record in _records(rows))
            table.add(f"{rows:,} rows", apart(_measure, path, setup.tokenizer))
    yield table


def _records(rows: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for _ in range(rows):
        prompt, completion = (" ".join(rng.choices(WORDS, k=rng.randint(5, 55))) for _ in range(2))
        yield {"prompt": prompt, "completion": completion}


def _measure(path: Path, tokenizer: Any) -> dict[str, float]:
    import datasets

    datasets.config.HF_DATASETS_CACHE = path.parent / "cache"
    before, start = peak_memory("cpu"), time.process_time()
    rows = len(load_samples(path, tokenizer))
    seconds, peak = time.process_time() - start, peak_memory("cpu")
    load_samples(path, tokenizer)
    return {
        "rows": rows,
        "seconds": seconds,
        "cached, ms": 1e3 * (time.process_time() - start - seconds),
        "peak MiB": peak / 2**20,
        "added MiB": (peak - before) / 2**20,
    }
