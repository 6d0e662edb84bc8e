"""The benchmarks and GPU checks run. Nothing here is timed."""

import re

import pytest
import torch

from hf_attn import SeqInfo, run_attention
from hf_attn.attention.backends import torch_varlen
from hf_attn.bench import attention, generation, loss, training
from hf_attn.bench.rivals import gpu_rivals
from hf_attn.checks import gpu as gpu_checks
from tests.helpers import assert_same

CPU = torch.device("cpu")


def test_the_attention_benchmark_compares_results_before_timing(capsys, monkeypatch):
    attention.main(["--tokens", "512", "--rounds", "1"])
    assert capsys.readouterr().out.count("hf_attn (sdpa)") == 2
    monkeypatch.setattr(attention, "run_attention", lambda q, k, v, context: run_attention(q, k, v))
    with pytest.raises(SystemExit, match="differs from SDPA"):
        attention.main(["--tokens", "512", "--rounds", "1"])


def test_the_generation_benchmark_runs(model_folder, capsys):
    generation.main(["--model", model_folder, "--rounds", "1"])
    assert capsys.readouterr().out.count("hf_attn") == 3


@pytest.mark.parametrize("name", ["torch flash, direct", "flash-attn 2, direct"])
def test_direct_kernel_calls_compute_the_same(name, gpu):
    gpu()
    q, k, v = (torch.randn(1, heads, 9, 16).half() for heads in (4, 2, 2))
    rival = gpu_rivals(q, k, v, SeqInfo.from_lengths([9]), torch.zeros(9))[name]
    assert_same(rival(), run_attention(q.float(), k.float(), v.float()), 4e-3)


def test_the_gpu_training_checks_pass_on_stand_ins_and_can_fail(gpu, monkeypatch):
    gpu((8, 0))
    monkeypatch.setenv("HF_ATTN_BACKEND", "torch_varlen")
    gpu_checks.bf16_training_follows_eager(CPU)
    gpu_checks.compiled_model_matches(CPU)
    monkeypatch.setattr(torch_varlen, "flash_window", lambda config: None)
    with pytest.raises(AssertionError, match="twice as far"):
        gpu_checks.bf16_training_follows_eager(CPU)


def test_the_dropout_check_passes_sdpa_and_fails_a_kernel_that_drops_nothing(gpu):
    gpu_checks.dropout_is_replayed_in_backward(CPU)
    gpu((8, 0))
    with pytest.raises(AssertionError, match="dropout is wrong in flash-attn 2"):
        gpu_checks.dropout_is_replayed_in_backward(CPU)


def test_the_training_benchmark_runs(model_folder, tmp_path, capsys):
    (data := tmp_path / "data.jsonl").write_text(
        "".join(f'{{"text": "{"a" * n}"}}\n' for n in range(1, 20))
    )
    training.main(["--model", model_folder, "--data", str(data), "--rounds", "1"])
    printed = capsys.readouterr().out
    assert (
        float(re.search(r"differ by at most (\S+)", printed)[1]) < 1e-4
        and printed.count("MiB") == 4
    )


def test_the_loss_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setattr(loss, "compare_memory", lambda *_: None)
    loss.main(["--targets", "8", "--vocabulary", "50", "--rounds", "1"])
    assert capsys.readouterr().out.count("fused") == 2
