"""The benchmark of loading data."""

import json
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import datasets
from transformers import PreTrainedTokenizerBase

from hf_attn.bench.measure import Table, in_fresh_process, race
from hf_attn.bench.setup import Setup
from hf_attn.data.load import load_samples
from hf_attn.training.metrics import peak_memory

WORDS = "the a of model token sample pack rank step loss learns reads writes 7 42 , . why".split()
TOKENIZER_BATCH = 1000


def bench_loading(setup: Setup) -> Iterator[Table]:
    """How a load grows with the rows, and a first load against the tokenizer alone."""
    with tempfile.TemporaryDirectory() as folder:
        path, table = Path(folder, "rows.jsonl"), Table("loading prompts and completions")
        for rows in map(setup.scaled, (10**5, 10**6)):
            pairs = _conversations(rows, 1)
            _save(path, ({"prompt": q["content"], "completion": a["content"]} for q, a in pairs))
            figures = in_fresh_process(partial(_load_twice, path, setup.tokenizer))
            table.add(f"{rows:,} rows", figures)
        yield table
        for turns in (1, 4):
            yield _against_the_tokenizer(setup, path, turns)


def _load_twice(path: Path, tokenizer: PreTrainedTokenizerBase) -> dict[str, float]:
    datasets.config.HF_DATASETS_CACHE = path.parent / "cache"
    before, figures = peak_memory("cpu"), {}
    for column in ("first load, ms", "from the cache, ms"):
        start = time.perf_counter()
        load_samples(path, tokenizer)
        figures[column] = 1e3 * (time.perf_counter() - start)
    return figures | {"added MiB": (peak_memory("cpu") - before) / 2**20}


def _against_the_tokenizer(setup: Setup, path: Path, turns: int) -> Table:
    """The tokenizer gets the rows from memory, finds no targets and stores nothing."""
    rows, tokenizer = setup.scaled(40_000 // turns), setup.tokenizer
    conversations = list(_conversations(rows, turns))
    _save(path, ({"messages": messages} for messages in conversations))

    def template_alone() -> None:
        for start in range(0, rows, TOKENIZER_BATCH):
            tokenizer.apply_chat_template(conversations[start : start + TOKENIZER_BATCH])

    def first_load() -> None:
        with (
            tempfile.TemporaryDirectory() as empty,
            patch.object(datasets.config, "HF_DATASETS_CACHE", empty),
        ):
            load_samples(path, tokenizer)

    contenders = {"apply_chat_template": template_alone, "hf_attn": first_load}
    title = f"first load of {rows:,} conversations of {2 * turns} messages"
    return race(title, contenders, setup.rounds, warm=True)


def _conversations(rows: int, turns: int) -> Iterator[list[dict[str, str]]]:
    rng = random.Random(0)
    for _ in range(rows):
        yield [
            {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(5, 55)))}
            for role in ("user", "assistant") * turns
        ]


def _save(path: Path, records: Iterable[object]) -> None:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(record)}\n" for record in records)
