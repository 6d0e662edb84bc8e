"""The cache is trusted only while it is whole, and all cores give the rows that one does."""

import copy
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hf_attn.data import cache, load
from hf_attn.data.load import load_samples
from tests.data.support import ids
from tests.data.test_data import ROWS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def writes(monkeypatch):
    calls, write = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *args: calls.append(write(*args)))
    return calls


def test_the_cache_is_redone_when_file_tokenizer_or_options_change(jsonl, tokenizer, writes):
    tokenizer, path = copy.deepcopy(tokenizer), jsonl({"prompt": "ab", "completion": "c"})
    results = [load_samples(path, tokenizer)[:]]
    tokenizer("abc", truncation=True, max_length=2)
    assert load_samples(path, tokenizer)[:] == results[0]
    assert len(writes) == 1
    results.append(load_samples(path, tokenizer, train_on="all")[:])
    results.append(load_samples(jsonl({"prompt": "ab", "completion": "d"}), tokenizer)[:])
    tokenizer.add_tokens(["ab"])
    results.append(load_samples(path, tokenizer)[:])
    tokenizer.chat_template = f"!{tokenizer.chat_template}"
    results.append(load_samples(path, tokenizer)[:])
    assert len(set(map(str, results))) == 5


def test_loaders_that_start_together_tokenise_once(jsonl, tokenizer, writes):
    path, barrier = jsonl(*ROWS), threading.Barrier(3)
    expected = ids(load_samples(path, tokenizer, streaming=True))

    def load_ids(own):
        barrier.wait()
        return ids(load_samples(path, own))

    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(load_ids, [copy.deepcopy(tokenizer) for _ in range(3)])) == [expected] * 3
        )
    assert len(writes) == 1


def test_a_failed_load_leaves_no_rows_in_the_cache(jsonl, tokenizer, monkeypatch):
    monkeypatch.setattr(load, "CHUNK_ROWS", 2)
    for _ in range(2):
        with pytest.raises(ValueError, match="line 6"):
            load_samples(jsonl(*ROWS, {}), tokenizer)


@pytest.mark.parametrize("share", [0, 0.3, 0.6, 0.99])
@pytest.mark.parametrize("name", ["rows.arrow", "receipt.json"])
def test_a_cache_file_that_was_cut_short_is_rebuilt(name, share, jsonl, tokenizer, monkeypatch):
    monkeypatch.setattr(load, "CHUNK_ROWS", 3)
    data = load_samples(path := jsonl(*ROWS), tokenizer)
    rows, file = data[:], Path(data.cache_files[0]["filename"]).with_name(name)
    os.truncate(file, int(share * file.stat().st_size))
    assert load_samples(path, tokenizer)[:] == rows


@pytest.mark.parametrize("share", [0, 0.5, 0.8])
def test_a_cache_file_that_a_crash_left_zeros_in_is_rebuilt(share, jsonl, tokenizer):
    data = load_samples(path := jsonl({"text": "abc" * 1000}), tokenizer)
    rows, file = data[:], Path(data.cache_files[0]["filename"])
    with file.open("r+b") as table:
        table.seek(int(share * file.stat().st_size))
        table.write(bytes(64))
    assert load_samples(path, tokenizer)[:] == rows


@pytest.mark.parametrize("undone", [False, True])
def test_rows_of_a_source_that_changed_meanwhile_are_not_kept(
    undone, jsonl, tokenizer, monkeypatch
):
    path, write = jsonl(*ROWS), cache._write

    def disturbed(*arguments):
        monkeypatch.setattr(cache, "_write", write)
        jsonl(*ROWS[:2])
        write(*arguments)
        if undone:
            os.utime(jsonl(*ROWS), ns=(0, 0))

    monkeypatch.setattr(cache, "_write", disturbed)
    assert len(load_samples(path, tokenizer)) == (5 if undone else 2)
    assert len(load_samples(jsonl(*ROWS), tokenizer)) == 5


def test_a_source_that_never_holds_still_is_refused(jsonl, tokenizer, monkeypatch):
    rows, write = list(ROWS), cache._write

    def growing(*arguments):
        write(*arguments)
        rows.append(ROWS[0])
        jsonl(*rows)

    monkeypatch.setattr(cache, "_write", growing)
    with pytest.raises(ValueError, match=r"a\.jsonl keeps changing"):
        load_samples(jsonl(*rows), tokenizer)


def test_another_spelling_of_a_path_is_not_tokenised_again(jsonl, tokenizer, writes, monkeypatch):
    folder = jsonl(*ROWS).parent
    monkeypatch.chdir(folder)
    Path("link").symlink_to(folder)
    spellings = ["a.jsonl", "./a.jsonl", folder / "a.jsonl", f"../{folder.name}/a.jsonl"]
    for spelling in [*spellings, "link/a.jsonl", "*.jsonl", ["a.jsonl"], "."]:
        assert len(load_samples(spelling, tokenizer)) == 5
    assert len(writes) == 1


def test_workers_keep_the_rows_their_order_and_the_first_fault(jsonl, tokenizer, monkeypatch):
    monkeypatch.setattr(load, "CHUNK_ROWS", 2)
    monkeypatch.setattr(load, "worker_count", lambda: 2)
    path = jsonl({}, {}, *ROWS, {"text": ""}, *ROWS, 7, *ROWS)
    results, random_state = [], torch.get_rng_state()
    for streaming in (True, False):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            options = {"skip_bad_rows": True, "train_on": "each_turn", "streaming": streaming}
            rows = list(load_samples(path, tokenizer, **options))
        results.append((rows, [str(each.message) for each in caught[-2:]]))
    assert results[0] == results[1] and len(rows) == 16
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(ValueError, match=r"\A[^\n]*line 6: the record has no known shape"):
        load_samples(jsonl(*ROWS, {}, *ROWS, 7), tokenizer)
