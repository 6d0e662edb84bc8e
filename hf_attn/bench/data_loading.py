"""The benchmark of loading data."""

import copy
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_attn.bench.measure import Table, Work, in_fresh_process, race
from hf_attn.bench.setup import Setup
from hf_attn.data.load import CHUNK_ROWS, load_samples, worker_count
from hf_attn.data.shapes.messages import Message
from hf_attn.planning.epoch import StepSize
from hf_attn.training.dataset import open_data
from hf_attn.training.metrics import peak_memory
from hf_attn.training.rows import RowReader

WORDS = "the a of model token sample pack rank step loss learns reads writes 7 42 , . why".split()
STEP = StepSize(tokens=4096, samples=1)
TEMPLATE_WITH_TOOL_CALLS = (  # A model's own may leave them out, and such a record is refused.
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def bench_loading(setup: Setup) -> Iterator[Table]:
    """A first load against the tokenizer alone, a start from the cache, and how work scales."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        yield _by_size(setup, path)
        for turns in (1, 4):
            yield _against_the_tokenizer(setup, path, turns)
        yield _scaling(setup, path)


def _by_size(setup: Setup, path: Path) -> Table:
    table = Table(f"loading JSON Lines on {worker_count()} cores")
    table.notes.append("A start loads from the cache, surveys the rows and plans an epoch.")
    for rows in map(setup.scaled, (10**5, 10**6)):
        exchanges = _conversations(rows, 1)
        _save(path, ({"prompt": q["content"], "completion": a["content"]} for q, a in exchanges))
        table.add(f"{rows:,} rows", in_fresh_process(_load_and_start, path, setup.tokenizer))
    return table


def _load_and_start(path: Path, tokenizer: PreTrainedTokenizerBase) -> dict[str, float]:
    datasets.config.HF_DATASETS_CACHE = path.parent / "cache"
    before, start = peak_memory("cpu"), time.perf_counter()
    rows = len(load_samples(path, tokenizer))
    seconds, peak = time.perf_counter() - start, peak_memory("cpu")
    reader = RowReader(max_length=None, overlong="error", vocabulary=len(tokenizer))
    cached = _cpu_ms(
        lambda: next(open_data(load_samples(path, tokenizer), reader).batches(STEP, 0, 0))
    )
    return {
        "rows": rows,
        "seconds": seconds,
        "start, ms of CPU": cached,
        "added MiB": (peak - before) / 2**20,
    }


def _against_the_tokenizer(setup: Setup, path: Path, turns: int) -> Table:
    """The tokenizer gets the rows from memory, finds no targets and stores nothing."""
    rows, tokenizer = setup.scaled(40_000 // turns), setup.tokenizer
    conversations = list(_conversations(rows, turns))
    _save(path, ({"messages": messages} for messages in conversations))

    def template_alone() -> None:
        for start in range(0, rows, CHUNK_ROWS):
            tokenizer.apply_chat_template(conversations[start : start + CHUNK_ROWS])

    def first_load() -> None:
        with (
            tempfile.TemporaryDirectory() as empty,
            patch.object(datasets.config, "HF_DATASETS_CACHE", empty),
        ):
            load_samples(path, tokenizer)

    contenders = {"apply_chat_template": template_alone, "hf_attn": first_load}
    title = f"first load of {rows:,} conversations of {2 * turns} messages"
    return race(title, contenders, setup.rounds, warm=True)


def _scaling(setup: Setup, path: Path) -> Table:
    """Whether ten times the size costs ten times as much. A case prepares work of one size."""
    tokenizer = copy.copy(setup.tokenizer)
    tokenizer.chat_template = TEMPLATE_WITH_TOOL_CALLS

    def one_record(turn: list[Message], turns: int) -> Work:
        _save(path, [{"messages": [{"role": "user", "content": "Go."}, *turn * turns]}])
        return partial(list, load_samples(path, tokenizer, streaming=True))

    reply = {"role": "assistant", "content": "One more step."}
    call = {**reply, "tool_calls": [{"name": "look", "arguments": {"at": "this"}}]}
    cases: dict[str, tuple[Callable[[int], Work], int]] = {
        "tool turns in a record": (
            partial(one_record, [call, {"role": "tool", "content": "7"}]),
            99,
        ),
        "replies in a row": (partial(one_record, [reply]), 199),
        "tokens of a split document": (_split_document, 100_000),
        "rows of 100 tokens before the first step": (_first_step, 100_000),
        "samples in a stream's step": (_streamed_step, 5_000),
    }
    table = Table("ten times the size, in ms of CPU")
    for name, (prepare, full_size) in cases.items():
        size = min(setup.scaled(full_size), full_size)
        once, tenfold = (
            min(_cpu_ms(work) for _ in range(setup.rounds + 1))
            for work in map(prepare, (size, 10 * size))
        )
        table.add(name, {"size": size, "once": once, "tenfold": tenfold, "ratio": tenfold / once})
    return table


def _split_document(tokens: int) -> Work:
    data = datasets.Dataset.from_dict({"input_ids": [np.full(tokens, 5)]})
    reader = RowReader(max_length=256, overlong="split", vocabulary=8)

    def epoch() -> None:
        for batch in open_data(data, reader).batches(STEP, 0, 0):
            list(map(batch.fetch, range(len(batch.lengths))))
            if batch.ends_epoch:
                return

    return epoch


def _first_step(rows: int) -> Work:
    ids = np.arange(100, dtype=np.int32)
    some = datasets.Dataset.from_dict({name: [ids] * 1000 for name in ("input_ids", "labels")})
    data = datasets.concatenate_datasets([some] * -(-rows // 1000))
    reader = RowReader(max_length=None, overlong="error", vocabulary=100)
    return lambda: next(open_data(data, reader).batches(STEP, 0, 0))


def _streamed_step(samples: int) -> Work:
    reader = RowReader(max_length=None, overlong="error", vocabulary=8)
    rows, step = [{"input_ids": [5, 6, 7]}] * samples, StepSize(tokens=None, samples=samples)
    return lambda: next(open_data(iter(rows), reader).batches(step, 0, 0))


def _conversations(rows: int, turns: int) -> Iterator[list[Message]]:
    rng = random.Random(0)
    for _ in range(rows):
        yield [
            {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(5, 55)))}
            for role in ("user", "assistant") * turns
        ]


def _save(path: Path, records: Iterable[object]) -> None:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(record)}\n" for record in records)


def _cpu_ms(work: Work) -> float:
    start = time.process_time()
    work()
    return 1e3 * (time.process_time() - start)
