"""The benchmarks run. Nothing here is timed."""

import json
import pickle
from functools import partial

import pytest
import torch

from hf_attn import PackedTrainer, run_attention
from hf_attn.bench import data_loading, measure, operators, trainer_race
from hf_attn.bench.measure import OwnTiming, race
from hf_attn.cli.main import main


@pytest.fixture
def bench(model_folder, capsys):
    def tables(flags, status=0):
        small = f"--model {model_folder} --scale 0.01 --rounds 1 --samples 4 --batch_size 2"
        assert main(["bench", *f"{flags} {small} --max_length 60 --json".split()]) == status
        return json.loads(capsys.readouterr().out)["tables"]

    return tables


@pytest.fixture
def in_process(monkeypatch):
    def as_if_sent(function):
        return pickle.loads(pickle.dumps(function))()

    for module in (measure, data_loading):
        monkeypatch.setattr(module, "in_fresh_process", as_if_sent)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", None)  # which `loading` moves


def test_the_lead_over_trl_is_measured_and_drawn(bench, in_process, monkeypatch, tmp_path):
    with_onednn, stock = [], PackedTrainer.train

    def train(trainer):
        with_onednn.append(torch.backends.mkldnn.enabled)
        return stock(trainer)

    monkeypatch.setattr(PackedTrainer, "train", train)
    chats, episode, short, long, mixture = bench(
        f"training episodes experts --plot {tmp_path}/a.svg"
    )
    assert all(table["baseline"].startswith("TRL, ") for table in (chats, episode, mixture))
    ours = [chats["rows"][name] for name in ("hf_attn", "hf_attn, without oneDNN")]
    assert all(row["of floor"] > 0 for row in ours) and with_onednn[:4] == [False, True] * 2
    assert chats["rows"][chats["baseline"]]["peak MiB"] > 0
    assert 0 < short["rows"]["hf_attn"]["kept MiB"] < long["rows"]["hf_attn"]["kept MiB"]
    drawing = (tmp_path / "a.svg").read_text()
    for table in (chats, episode, mixture):
        speedup = table["rows"]["hf_attn, share_prefixes"]["speedup"]
        assert all(x in drawing for x in (table["label"], table["title"], f" {speedup:.1f}"))
    assert short["title"] not in drawing


def test_the_other_benchmarks_run(bench, in_process, monkeypatch, tmp_path):
    monkeypatch.setattr(operators, "GRIDS", [(8, 9), (7, 7)])
    monkeypatch.setattr(operators, "LARGER_GRIDS", [(9, 9)])
    tables = bench("attention prefixes planner decoding patch top_k loss grids loading")
    assert len(tables) == 19 and all(len(table["rows"]) > 1 for table in tables)
    pairs = [{"prompt": f"say {n}", "chosen": "yes" * n, "rejected": "no"} for n in range(1, 9)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    assert len(bench(f"dpo --data {tmp_path}/pairs.jsonl")[0]["rows"]) == 4


def test_a_benchmark_that_fails_loses_no_other(bench, tmp_path):
    tables = bench(f"dpo top_k --no_memory --plot {tmp_path}/a.svg", status=2)  # dpo lacks --data
    assert len(tables) == 1 and "DeepSeek" in (tmp_path / "a.svg").read_text()


def test_speedups_are_against_the_fastest_rival_round_by_round():
    times = {
        "padded": [9, 8, 8, 8],
        "TRL, a": [1, 5, 5, 5],
        "TRL, b": [9, 4, 6, 4],
        "ours": [9, 1, 2, 2],
    }
    works = {name: partial(next, map(OwnTiming, seconds)) for name, seconds in times.items()}
    table = race("", works, 3, against="TRL, ")
    assert table.baseline == "TRL, b"
    assert table.rows["ours"] == {"seconds": 2, "speedup": 3, "lowest": 2, "highest": 4}


def test_peak_memory_is_that_of_a_fresh_process():
    ballast = torch.ones(2**28)  # 1 GiB
    assert 0 < measure.in_fresh_process(partial(measure.peak_memory, "cpu")) < ballast.nbytes


def test_a_contender_that_computes_something_else_stops_the_race(bench, monkeypatch):
    monkeypatch.setattr(operators, "run_attention", lambda q, k, v, context: run_attention(q, k, v))
    with pytest.raises(RuntimeError, match="result differs"):
        bench("attention")
    stock = trainer_race.padded_batch

    def learning_its_padding(rows):
        return (batch := stock(rows)) | {"labels": batch["labels"].clamp(min=0)}

    monkeypatch.setattr(trainer_race, "padded_batch", learning_its_padding)
    with pytest.raises(RuntimeError, match=r"the loss of .* differs"):
        bench("training")
