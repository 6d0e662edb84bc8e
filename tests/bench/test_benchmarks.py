"""The benchmarks run. Nothing here is timed."""

import json

import pytest
import torch

from hf_attn import SeqInfo, run_attention
from hf_attn.bench import data_loading, measure, operators, training_speed
from hf_attn.cli.main import main
from tests.helpers import assert_same

CPU = torch.device("cpu")


@pytest.fixture
def bench(model_folder, capsys):
    def tables(flags):
        small = f"--model {model_folder} --scale 0.01 --rounds 1 --samples 9 --max_length 99 --json"
        assert main(["bench", *flags.split(), *small.split()]) == 0
        return json.loads(capsys.readouterr().out)["tables"]

    return tables


@pytest.fixture
def in_process(monkeypatch):
    for module in (measure, data_loading):
        monkeypatch.setattr(
            module, "in_fresh_process", lambda function, *arguments: function(*arguments)
        )
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", None)  # which `loading` moves


def test_the_usual_benchmarks_run_and_are_drawn(bench, tmp_path):
    tables = bench(f"--no_memory --plot {tmp_path}/chart.svg")
    (rows,) = [table["rows"] for table in tables if table["title"].startswith("training")]
    assert len(tables) == 15 and len(rows) == 10 and rows["hf_attn"]["of floor"] > 0
    assert "batch_rebalance" in (tmp_path / "chart.svg").read_text()


def test_the_other_benchmarks_run(bench, in_process, tmp_path):
    patch, loss, loaded, *raced, scaling = bench("patch loss loading")
    assert patch["rows"]["stock"]["peak MiB"] > 0 and len(loss["rows"]) == 4
    assert [row["rows"] for row in loaded["rows"].values()] == [1000, 10000]
    assert all(table["rows"]["hf_attn"]["speedup"] > 0 for table in raced) and len(raced) == 2
    assert len(scaling["rows"]) == 5
    pairs = [{"prompt": f"say {n}", "chosen": "yes" * n, "rejected": "no"} for n in range(1, 9)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    assert len(bench(f"dpo --data {tmp_path}/pairs.jsonl")[0]["rows"]) == 4


def test_the_experts_benchmark_runs(bench):
    short, long = (table["rows"]["hf_attn"] for table in bench("experts"))
    assert 0 < short["kept MiB"] < long["kept MiB"]


def test_peak_memory_is_that_of_a_fresh_process():
    ballast = torch.ones(2**28)  # 1 GiB
    assert 0 < measure.in_fresh_process(measure.peak_memory, "cpu") < ballast.nbytes


def test_a_contender_that_computes_something_else_stops_the_race(bench, monkeypatch):
    monkeypatch.setattr(operators, "run_attention", lambda q, k, v, context: run_attention(q, k, v))
    with pytest.raises(SystemExit, match="differs from SDPA"):
        bench("attention")
    stock = training_speed.padded_batch

    def learning_its_padding(rows):
        return (batch := stock(rows)) | {"labels": batch["labels"].clamp(min=0)}

    monkeypatch.setattr(training_speed, "padded_batch", learning_its_padding)
    with pytest.raises(SystemExit, match="has a loss of"):
        bench("training")


@pytest.mark.parametrize("name", ["torch flash, direct", "flash-attn 2, direct"])
def test_direct_kernel_calls_compute_the_same(name, gpu):
    gpu()
    q, k, v = (torch.randn(1, heads, 9, 16).half() for heads in (4, 2, 2))
    rival = operators.direct_gpu_kernels(q, k, v, SeqInfo.from_lengths([9]), torch.zeros(9))[name]
    assert_same(rival(), run_attention(q.float(), k.float(), v.float()), 4e-3)
