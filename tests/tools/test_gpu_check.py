"""The GPU checks run, and can fail. Those that need CUDA's branches run on the pretend GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_attn.attention.backends import torch_varlen
from tools.gpu_check import kernel_checks, model_checks, trainer_checks
from tools.gpu_check.__main__ import STAGES, main

CPU = torch.device("cpu")


def run(tmp_path, stages, *flags):
    """The exit status, and the report."""
    stages = [{f"sample_checks:{name}": limit for name, limit in x.items()} for x in stages]
    file = tmp_path / "report.json"
    status = main(["--device", "cpu", "--report", str(file), *flags], stages, "tests.tools")
    return status, json.loads(file.read_text())


def test_a_crash_or_a_hang_costs_only_its_own_check(tmp_path):
    status, report = run(tmp_path, [{"crashes": 120, "hangs": 0.5}, {"passes": 120}])
    assert [result["status"] for result in report.values()] == ["FAILED", "TIMED OUT", "passed"]
    assert status == 1 and "the last words" in report["crashes"]["output"]
    assert report["passes"]["figures"] == {"device": "cpu"}


def test_checks_that_the_total_time_leaves_no_room_for_are_reported(tmp_path):
    _, report = run(tmp_path, [{"hangs": 600}, {"passes": 600}], "--seconds", "0.5")
    assert [result["status"] for result in report.values()] == ["not run"] * 2


def test_the_checks_load_and_train_with_only_the_packages_that_the_docs_name():
    script = f"""
import pkgutil, sys, torch
sys.modules.update(dict.fromkeys("datasets trl ftfy pyarrow pandas matplotlib PIL".split()))
for check in {[check for stage in STAGES for check in stage]}:
    pkgutil.resolve_name("tools.gpu_check." + check)
print(pkgutil.resolve_name("{trainer_checks.__name__}:one_rank_follows_eager")(torch.device("cpu")))
"""
    root = Path(__file__).parents[2]
    assert "gloo" in subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)


def test_the_gpu_training_checks_pass_on_stand_ins_and_can_fail(gpu, monkeypatch):
    gpu((8, 0))
    model_checks.patched_training_follows_eager(CPU)
    monkeypatch.setenv("HF_ATTN_BACKEND", "torch_varlen")
    model_checks.bf16_training_follows_eager(CPU, steps=2)
    model_checks.compiled_model_matches(CPU)
    monkeypatch.setattr(torch_varlen, "flash_window", lambda config: None)
    with pytest.raises(AssertionError, match="twice as far"):
        model_checks.bf16_training_follows_eager(CPU)


def test_the_dropout_check_passes_sdpa_and_fails_a_kernel_that_drops_nothing(gpu):
    kernel_checks.dropout_is_replayed_in_backward(CPU)
    gpu((8, 0))
    with pytest.raises(AssertionError, match="dropout is wrong in flash-attn 2"):
        kernel_checks.dropout_is_replayed_in_backward(CPU)
